"""What a plan's memory holds while requests run, by the arithmetic that the engine uses."""

from typing import NamedTuple

from deltafin_pipe.compute.memory.needs import Demand
from deltafin_pipe.planning.memory.plan import MemoryPlan, weight_names

_CHECKPOINTS = 3  # of a conversation: after its system prompt, its last prompt and its last reply


class Loan(NamedTuple):
    """Sizes are in bytes, and those of the trunk are as published."""

    requests: int  # their state and working space
    prefix_cache: int
    cache_slots: int
    frames: int
    trunk_read: int  # from the drives, on every pass
    trunk_copied: int  # to where the kernels work, on every pass
    trunk_packed: int
    trunk_hosted: int  # kept only in the host's memory, beside a card
    hosted_packed: int  # the part of `trunk_hosted` that is packed
    predict: bool


def loan(plan: MemoryPlan, demand: Demand, conversations: int = 0) -> Loan:
    """The prefix cache holds so many conversations as long as the longest sequence."""
    lender, needs, residency = plan.lender, plan.lender.needs, plan.residency
    snapshots = conversations * (_CHECKPOINTS if needs.recurrent else 1)
    prefixes = min(snapshots, plan.checkpoints) * needs.snapshot(max(demand.lengths))
    prefixes = min(prefixes, plan.state_memory, lender.prefix_room(demand))
    left = lender.allot(demand, prefix=prefixes)
    spilled, hosted = weight_names(left.spilled), residency.hosted - weight_names(left.cached)

    def size(names: frozenset[str]) -> int:
        return sum(needs.family.layout.trunk[name].form.nbytes for name in names)

    return Loan(
        requests=needs.total(demand),
        prefix_cache=prefixes,
        cache_slots=left.cache_slots,
        frames=left.frames,
        trunk_read=plan.streamed_bytes + size(spilled),
        trunk_copied=size(residency.streamed | spilled),
        trunk_packed=size(residency.packed - spilled),
        trunk_hosted=size(hosted),
        hosted_packed=size(hosted & residency.packed),
        predict=plan.predict,
    )
