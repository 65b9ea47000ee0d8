"""The memory plan: one budget for all processes, from the config alone.

The budget is spent in this order: the processes themselves, one short request, the slots that keep
the drives busy, the trunk, the expert cache. Every token uses all of the trunk and a sliver of the
cache, so the trunk comes first. Paging would be worse than any smaller cache. Longer requests and
the prefix cache borrow while they run (`compute.memory`), so the plan only sets their limits.

A CUDA card is a second pool, spent in the same order. The host then holds the processes, the
slots, the trunk's matrices that the card has no room for (if they fit), and the rest of the cache.
A CUDA GPU that works in the host's memory has no pool of its own.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.compute.backends.mlx import STAGING_FRAMES
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.memory.lending import Lender, Pools, largest
from deltafin_pipe.compute.memory.needs import USUAL_CHAT, Demand, Needs
from deltafin_pipe.compute.products import Part, trunk_products
from deltafin_pipe.compute.residency import Residency, streaming_bytes
from deltafin_pipe.planning.memory.residency import TrunkPlan, plan_beside_card, plan_trunk
from deltafin_pipe.planning.memory.workload import Workload as Workload
from deltafin_pipe.router.scheduler import FEWEST_SLOTS
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.units import format_size

_READER = 20_000_000
_PER_RANGE_AND_DRIVE = 1500
_BUSY_RING = 1 << 30
_SMALL_RING = 16  # slots
_LONG_PROMPT = 64
# The trunk is packed to make room for this many tokens' experts in the cache. A larger cache gains
# so few hits that unpacking would cost more time than they save.
_CACHE_WORTH_PACKING = 2
_PACKING_SLACK = 400  # a packed trunk gets a margin of 1/400 of its size, if there is room
_AGENT_CONTEXT = 32768  # a coding agent's first request has up to 30,000 tokens


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """The sizes are those of an engine that has lent nothing."""

    budget: int
    # The limits of what may borrow:
    context: int
    sequences: int
    rows_per_pass: int
    largest_image: int  # in tokens; 0 for a model that has no vision tower
    state_memory: int  # bytes of the prefix cache
    checkpoints: int  # snapshots in it that have a recurrent state
    lender: Lender = field(compare=False)
    predict: bool
    ring_slots: int  # for reads and read-ahead, beside the cache's
    cache_slots: int
    residency: Residency
    streamed_bytes: int  # of the streamed matrices that are read from the drives each time
    parts: dict[str, int]  # where the budget goes, in bytes
    # Only with a CUDA card:
    card: dict[str, int]  # where its memory goes
    frames: int  # experts that the card can keep

    @property
    def streamed(self) -> frozenset[str]:
        return self.residency.streamed

    def holds_image(self, tokens: int, prompt: int) -> bool:
        """Whether the vision tower has room for an image of so many tokens, in such a prompt."""
        return tokens <= self.largest_image and self.lender.fits(Demand.prefill(prompt, 1, tokens))

    @property
    def slots(self) -> int:
        return self.ring_slots + self.cache_slots


class _Pool(NamedTuple):
    """How the host's memory, or a card's, is spent."""

    parts: dict[str, int]
    ring_slots: int
    cache_slots: int
    movable: int  # bytes: see `Pools`
    lendable: int  # bytes of the cache, and those that are not spent


def usable_memory(available: int, hardware: Hardware) -> int:
    """Metal may work in only part of a Mac's memory."""
    if hardware.profile.wired and hardware.device_bytes:
        return min(available, hardware.device_bytes)
    return available


def default_budget(available: int) -> int:
    """Leave the system a twentieth, and on a small machine at least half a gigabyte."""
    return max(available // 2, available - max(available // 20, 500_000_000))


def run_budget(asked: int | None, available: int) -> int:
    """The budget that was asked for, or else the default, and never more than is available."""
    return default_budget(available) if asked is None else min(asked, available)


def plan_memory(family: Family, hardware: Hardware, budget: int, work: Workload) -> MemoryPlan:
    """`budget` is of host memory. A CUDA card's is `hardware.device_bytes`."""
    try:
        plan = _plan(family, hardware, budget, work)
    except InputError:
        if work.state_memory is not None:
            raise
        return plan_memory(family, hardware, budget, replace(work, state_memory=0))
    layout = family.layout
    experts_a_token = len(layout.experts.layers) * family.top_k * layout.expert_bytes
    # Much trunk to read ahead leaves the drives no idle time for prefetching experts.
    return replace(plan, predict=False) if plan.streamed_bytes > experts_a_token // 4 else plan


def _plan(family: Family, hardware: Hardware, budget: int, work: Workload) -> MemoryPlan:
    needs, profile, slot = work.needs(family, hardware), hardware.profile, family.layout.slot_bytes
    processes = _process_bytes(family, hardware, work)
    # The prefix cache is sure of room for an agent's conversation, even where the trunk streams.
    agent = min(work.context or family.context, _AGENT_CONTEXT)
    floor = min(budget // 25, 3 * needs.snapshot(agent))
    promised = floor if work.state_memory is None else work.state_memory
    floor, size, card = min(floor, promised), budget, None
    if profile.card:
        size = hardware.device_bytes or 0
        promised += needs.beside_card(Demand([max(agent, *work.required(family).lengths)]))
        on_host = budget - processes - promised - _ring_slots(family, work)[1] * slot
        staging = replace(work, ring=STAGING_FRAMES * slot)
        reserve = profile.card_bytes + profile.freed_bytes + _vector_bytes(family)
        card, trunk, slack = _plan_device(needs, size, staging, reserve, 0, max(0, on_host))
        beside = plan_beside_card(trunk.streamed, hardware, max(0, on_host), work.pack)
        host, host_slack = _plan_host(needs, budget, work, processes, promised, card, beside)
        pools = Pools(card.movable, host.movable, host.cache_slots, card.cache_slots, floor)
    else:
        host, trunk, slack = _plan_device(needs, budget, work, processes, promised)
        beside, host_slack = TrunkPlan([], trunk.streamed, {}, 0), 0
        pools = Pools(host.movable, 0, host.cache_slots, 0, floor)
    lender = Lender(needs, pools, trunk.sizes, trunk.streamed, beside.sizes)

    context, sequences = work.context or _usual_context(lender, work), work.sequences
    if work.fit_sequences:
        sequences = _usual_sequences(lender, work, size, context)
    state_memory, checkpoints = work.state_memory, sys.maxsize
    if state_memory is None:
        state_memory = max(floor, min(budget // 10, host.lendable // 2))
        # Each takes much of the expert cache, however short its conversation.
        checkpoints = max(2 * sequences + 3, host.lendable // 8 // max(1, needs.recurrent))
    return MemoryPlan(
        budget=budget,
        context=context,
        sequences=sequences,
        rows_per_pass=work.prefill_rows or _longest_pass(lender, work, context * sequences),
        largest_image=_largest_image(lender, context) if family.tower else 0,
        state_memory=state_memory,
        checkpoints=checkpoints,
        lender=lender,
        predict=work.predict,
        ring_slots=host.ring_slots,
        cache_slots=host.cache_slots,
        residency=Residency(
            streamed=weight_names(beside.streamed),
            packed=weight_names([*trunk.packed, *beside.packed]),
            slack=slack,
            buffers=trunk.buffer_bytes,
            hosted=weight_names(beside.sizes),
            host_slack=host_slack,
        ),
        streamed_bytes=sum(part.form.nbytes for part in beside.streamed),
        parts=host.parts,
        card={"budget": size, **card.parts} if card else {},
        frames=pools.frames,
    )


def _usual_context(lender: Lender, work: Workload) -> int:
    """As long as the model allows, if its state leaves half of the room to the rows of a pass."""
    needs, family = lender.needs, lender.needs.family
    required = work.required(family)
    rows = (lender.capacity - needs.total(Demand.prefill(1))) // 2
    usual = largest(
        family.context, lambda n: lender.fits(Demand.prefill(n, required.rows), extra=rows)
    )
    return max(usual, *required.lengths)


def _largest_image(lender: Lender, context: int) -> int:
    return largest(context, lambda n: lender.fits(Demand.prefill(n, 1, image=n)))


def _usual_sequences(lender: Lender, work: Workload, budget: int, context: int) -> int:
    """As many as a quarter of the budget holds, or somewhat fewer if that spares the trunk."""
    chat = lender.needs.snapshot(min(context, USUAL_CHAT))
    most, short = min(work.sequences, budget // 4 // chat), work.short(lender.needs.family)
    sparing = largest(most, lambda n: lender.spares_trunk(Demand([*short.lengths] * n)))
    return max(1, sparing if 2 * sparing > most else most)


def _longest_pass(lender: Lender, work: Workload, most: int) -> int:
    """The rows of the longest prompt that takes one pass, or fewer if a longer one is to come."""
    rows = largest(most, lambda n: lender.fits(Demand.prefill(n)))
    if work.prompt and work.prompt > rows:
        return lender.most_rows(Demand.prefill(work.prompt))
    return max(1, rows)


def _plan_device(
    needs: Needs, budget: int, work: Workload, processes: int, prefixes: int, on_host: int = 0
) -> tuple[_Pool, TrunkPlan, int]:
    """Plans the memory that kernels work in. Also returns the trunk's `Residency.slack`.

    `prefixes` are bytes that the prefix cache must be able to have beside the trunk. For a card,
    `on_host` is the host memory that is also free for the expert cache.
    """
    family, hardware = needs.family, needs.hardware
    slot, matrices, required = family.layout.slot_bytes, _parts(family), work.required(family)
    fewest_slots, wanted_slots = _ring_slots(family, work)
    # For the ring and the requests, were the whole trunk to stream.
    spare = budget - processes - prefixes - streaming_bytes(matrices, hardware, required.rows)
    least = needs.total(required) + fewest_slots * slot
    if spare < least:
        raise _refusal(needs, work, budget - spare + least, budget)
    # The ring lends nothing, so it takes only a quarter. A prefill reads ahead into the cache too.
    ring_slots = min(wanted_slots, max(fewest_slots, (spare - least) // 4 // slot))
    short = work.short(family)
    reserved = min(needs.total(short), spare - ring_slots * slot)
    room = budget - processes - ring_slots * slot - reserved

    wanted = owned_slabs(family, work) * slot
    wanted = wanted if work.cache is None else min(wanted, work.cache)
    a_token = len(family.layout.experts.layers) * family.top_k * slot
    worth = min(wanted, _CACHE_WORTH_PACKING * a_token) - on_host - prefixes
    worth = max(0, worth, needs.total(work.expected(family)) - reserved)
    trunk = plan_trunk(matrices, hardware, room - prefixes, worth, work.pack)
    left = room - trunk.nbytes
    margin = min(left - prefixes, trunk.kept_bytes // _PACKING_SLACK) if trunk.packed else 0
    # A cache that holds every expert needs no reads, messages or prediction, so the ring gives way.
    yielded = max(0, ring_slots - max(3 * family.top_k, _SMALL_RING))
    is_default = work.ring is None and work.cache is None and not trunk.streamed
    if is_default and 0 < wanted - (left - margin) <= yielded * slot:
        ring_slots, left = ring_slots - yielded, left + yielded * slot
    cache_slots = 0 if trunk.streamed else min(left - margin, wanted) // slot
    state = min(reserved, needs.state(short))
    parts = {
        "processes": processes,
        "state": state,
        "kept_state": max(0, prefixes - cache_slots * slot),
        "working": reserved - state + trunk.buffer_bytes + margin,
        "ring": ring_slots * slot,
        "trunk": trunk.kept_bytes,
        "cache": cache_slots * slot,
    }
    movable = left + reserved + trunk.kept_bytes + streaming_bytes(trunk.streamed, hardware)
    slack = left - parts["cache"] - parts["kept_state"]
    return _Pool(parts, ring_slots, cache_slots, movable, left), trunk, slack


def _refusal(needs: Needs, work: Workload, least: int, budget: int) -> InputError:
    required = work.required(needs.family)
    limit, remedy = "the budget is", f"raise {work.budget_option}"
    if needs.hardware.profile.card:
        limit, remedy = "the GPU has room for", "use --backend native"
    options = ["--max-new" if work.prompt and not work.context else "--context"]
    options += ["--state-memory"] if work.state_memory else []
    options += ["--prefill-rows"] if work.prefill_rows else []
    return InputError(
        f"{needs.family.name} with {required.lengths[0]:,} tokens needs at least "
        f"{format_size(least)} of memory ({format_size(needs.state(required))} of it for their "
        f"state), and {limit} {format_size(budget)}: "
        f"{'shorten the prompt, ' if work.prompt else ''}lower {' or '.join(options)}, or {remedy}"
    )


def _parts(family: Family) -> list[Part]:
    return [part for parts in trunk_products(family).values() for part in parts]


def weight_names(parts: Iterable[Part]) -> frozenset[str]:
    return frozenset(name for part in parts for name in part.names)


def _plan_host(
    needs: Needs,
    budget: int,
    work: Workload,
    processes: int,
    prefixes: int,
    card: _Pool,
    trunk: TrunkPlan,
) -> tuple[_Pool, int]:
    """Beside a card, with the `trunk` that is kept here. Also returns `Residency.host_slack`."""
    family, slot = needs.family, needs.family.layout.slot_bytes
    fewest_slots, wanted_slots = _ring_slots(family, work)
    spare = (budget - processes - prefixes) // slot
    if spare < fewest_slots:
        raise InputError(
            f"{family.name} needs at least "
            f"{format_size(processes + prefixes + fewest_slots * slot)} of memory beside the "
            f"GPU's, and the budget is {format_size(budget)}: raise {work.budget_option}"
        )
    ring_slots = min(wanted_slots, spare)
    left = budget - processes - ring_slots * slot - trunk.kept_bytes
    margin = min(left - prefixes, trunk.kept_bytes // _PACKING_SLACK) if trunk.packed else 0
    left -= margin
    wanted, frames = owned_slabs(family, work), card.cache_slots
    if work.cache is None:  # the host also has places for the experts whose frames may be lent
        lent = needs.total(work.longest(family)) - needs.total(work.short(family))
        wanted -= min(frames, max(0, card.lendable - lent) // slot)
    else:
        wanted = min(wanted, work.cache // slot) - frames
    cache_slots = 0 if trunk.streamed else min(wanted, left // slot)
    parts = {
        "processes": processes,
        "state": 0,
        "kept_state": max(0, prefixes - cache_slots * slot),
        "working": margin,
        "ring": ring_slots * slot,
        "trunk": trunk.kept_bytes,
        "cache": cache_slots * slot,
    }
    slack = margin + left - parts["cache"] - parts["kept_state"]
    return _Pool(parts, ring_slots, cache_slots, left, left), slack


def owned_slabs(family: Family, work: Workload) -> int:
    experts = family.layout.experts
    return len(experts.layers) * (work.owned or experts.per_layer)


def _ring_slots(family: Family, work: Workload) -> tuple[int, int]:
    """The fewest slots that the ring can work with, and the number that it should have."""
    if work.ring is None:
        wanted = busy_slots(family)
        if work.cache is None and work.prompt is not None and work.prompt < _LONG_PROMPT:
            # Decode holds a layer's experts and the next one's prefetches. The cache gets the rest.
            wanted = min(wanted, 3 * family.top_k)
        return FEWEST_SLOTS, max(FEWEST_SLOTS, wanted)
    asked = max(FEWEST_SLOTS, work.ring // family.layout.slot_bytes)
    return asked, asked


def _process_bytes(family: Family, hardware: Hardware, work: Workload) -> int:
    layout = family.layout
    total = hardware.profile.process_bytes
    total += work.drives * (_READER + layout.ranges * _PER_RANGE_AND_DRIVE)
    total += 2 * _vector_bytes(family)
    if hardware.profile.staged and not hardware.profile.card:
        total += STAGING_FRAMES * layout.slot_bytes
    return total


def _vector_bytes(family: Family) -> int:
    return sum(4 * w.form.rows for w in family.layout.trunk.values() if w.role == "vector")


def busy_slots(family: Family) -> int:
    """The slots that keep the drives busy.

    Two layers' experts let a prefill read a whole layer ahead. Large layers get only `_BUSY_RING`.
    """
    layout = family.layout
    most = max(2 * family.top_k, _BUSY_RING // layout.slot_bytes)
    return min(max(2 * layout.experts.per_layer, _SMALL_RING), most)
