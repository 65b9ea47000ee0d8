"""The speed of decode and of a prefill, given the memory plan and the machine."""

import copy
from dataclasses import dataclass
from typing import Any

from deltafin_pipe.checkpoint.int8.quantize import int8_layout
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.memory.needs import Demand
from deltafin_pipe.planning.memory.loans import Loan, loan
from deltafin_pipe.planning.memory.plan import MemoryPlan, Workload, plan_memory
from deltafin_pipe.planning.memory.workload import MOST_SEQUENCES
from deltafin_pipe.planning.projection import routing
from deltafin_pipe.planning.projection.cost import Cost, Costs, Target, total
from deltafin_pipe.util.errors import InputError

COMMANDS = ("run", "chat", *MOST_SEQUENCES)


@dataclass(frozen=True, kw_only=True)
class Projection:
    """Times are None where they depend on drives whose rates are unknown."""

    memory: MemoryPlan
    in_prefill: Loan
    in_decode: Loan
    sequences: int  # that decode together
    hit_rate: float
    step: Cost
    bytes_per_token: float
    tok_s: float | None  # of all sequences together
    passes: int
    rows_per_pass: int
    prefill: Cost  # of one prompt
    ttft_s: float | None
    load_s: float | None


def project(
    family: Family,
    target: Target,
    *,
    command: str = "run",
    prompt: int = 512,
    max_new: int = 256,
    sequences: int | None = None,
    state_memory: int | None = None,
    trunk: str = "exact",
    **settings: Any,
) -> Projection:
    """`family` has the exact trunk, and `settings` are fields of `Workload`."""
    experts, machines = family.layout.experts, target.machines
    if machines > experts.per_layer:
        raise InputError(
            f"{machines} machines cannot share a layer's {experts.per_layer} experts: give fewer"
        )
    if trunk == "int8":
        family = copy.copy(family)
        family.layout = int8_layout(family.layout)
    settings.setdefault("drafts", target.hardware.profile.exact_rows)
    work = Workload(
        **settings,
        state_memory=0 if command == "run" else state_memory,
        drives=max(1, len(target.rates)),
        owned=-(-experts.per_layer // machines) if machines > 1 else None,
        budget_option=target.budget_option,
    )
    _check_context(family, prompt, work.context)
    if command == "run":
        work = work.for_prompt(prompt, max_new)
    work = work.shared(sequences, MOST_SEQUENCES.get(command, 1))
    memory = plan_memory(family, target.hardware, target.budget, work)
    _check_context(family, prompt, memory.context)

    count = sequences or (memory.sequences if command == "batch" else 1)
    decoding = Demand([min(prompt + max_new, memory.context)] * count)
    if not memory.lender.fits(decoding):
        raise InputError(
            f"{count:,} sequences of {decoding.lengths[0]:,} tokens do not fit at once: lower "
            f"--sequences, or raise {target.budget_option}"
        )
    in_decode = loan(memory, decoding, conversations=count)
    hits, card_hits = (
        routing.hit_rate(experts.per_layer, family.top_k, slots, count)
        for slots in _layer_slots(family, target, in_decode)
    )
    step = Costs(family, target, in_decode).decode(count, hits, card_hits, prompt)

    rows = memory.lender.most_rows(Demand.prefill(prompt, work.prefill_rows))
    in_prefill = loan(memory, Demand.prefill(prompt, rows))
    prefill, passes = _prefill(family, target, in_prefill, prompt, rows)

    loaded = sum(w.form.nbytes for w in family.layout.trunk.values() if w.role == "matrix")
    loaded -= memory.streamed_bytes
    return Projection(
        memory=memory,
        in_prefill=in_prefill,
        in_decode=in_decode,
        sequences=count,
        hit_rate=hits,
        step=step,
        bytes_per_token=step.nbytes / count,
        tok_s=count / step.seconds if step.seconds else None,
        passes=passes,
        rows_per_pass=rows,
        prefill=prefill,
        ttft_s=prefill.seconds,
        load_s=loaded / (sum(target.rates) * target.balance.prefill) if target.rates else None,
    )


def _layer_slots(family: Family, target: Target, left: Loan) -> list[float]:
    """Cache slots for each layer: in the whole cache, and in the part of it on a CUDA card."""
    layers = len(family.layout.experts.layers)
    return [n * target.machines / layers for n in (left.cache_slots + left.frames, left.frames)]


def _prefill(
    family: Family, target: Target, left: Loan, prompt: int, rows: int
) -> tuple[Cost, int]:
    """Its cost and its passes. Only the passes after the first find experts in the cache."""
    costs, experts = Costs(family, target, left), family.layout.experts.per_layer
    hits, card_hits = (min(1.0, slots / experts) for slots in _layer_slots(family, target, left))
    later, rest = divmod(prompt - rows, rows)
    passes = [
        (1, costs.prefill(rows, 0, 0, 0)),
        (later, costs.prefill(rows, hits, card_hits, (prompt - rest) // 2)),  # the average one
        (int(rest > 0), costs.prefill(rest or 1, hits, card_hits, prompt - rest)),
    ]
    return total(passes), sum(count for count, _ in passes)


def _check_context(family: Family, prompt: int, context: int | None) -> None:
    if context is not None and context > family.context:
        raise InputError(
            f"a context of {context:,} tokens is more than the model's {family.context:,}: lower it"
        )
    if prompt >= (room := context or family.context):
        raise InputError(
            f"a prompt of {prompt:,} tokens leaves no room for a reply in a context of {room:,}: "
            "lower --prompt-tokens"
        )
