"""The memory plan: one budget for all processes, from the config alone.

It is spent in this order: the processes themselves, sequence state, working space, the slots that
keep the drives busy, the trunk, the cache. Every token uses all of the trunk and a sliver of the
cache, so the trunk comes first. Paging would be worse than any smaller cache.
"""

from dataclasses import dataclass

from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.mailbox import mailbox_bytes
from deltafin_pipe.compute.messages import Hardware
from deltafin_pipe.readers.errors import InputError
from deltafin_pipe.readers.layout import Weight
from deltafin_pipe.readers.units import format_size
from deltafin_pipe.router.scheduler import FEWEST_SLOTS

# Interpreters, libraries and the tokenizer; then tables that grow with the model.
_PROCESSES = {"native": 260_000_000, "mlx": 700_000_000}
_READER = 20_000_000
_PER_RANGE_AND_DRIVE = 1500
_BUSY_RING = 1 << 30
_DEFAULT_CONTEXT = 8192
_SCORE_ROWS = 128  # of attention scores at a time


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What must fit. None leaves the choice to the plan."""

    context: int | None = None  # tokens in one sequence
    at_least: int = 0  # tokens, if the plan chooses the context
    prompt: int | None = None  # tokens in the longest prefill
    sequences: int = 1
    kept_state: int = 0  # bytes of finished sequences' state, kept for reuse
    prefill_rows: int | None = None
    cache: int | None = None
    ring: int | None = None
    predict: bool = True
    drives: int = 1


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    budget: int
    context: int
    rows_per_pass: int
    ring_slots: int  # for reads and read-ahead, beside the cache's
    cache_slots: int
    streamed: frozenset[str]  # trunk matrices that are read on every pass
    streamed_bytes: int
    parts: dict[str, int]  # where the budget goes, in bytes


def default_budget(available: int) -> int:
    """Leave the system a twentieth, and on a small machine at least half a gigabyte."""
    return max(available // 2, available - max(available // 20, 500_000_000))


def plan_memory(family: Family, hardware: Hardware, budget: int, work: Workload) -> MemoryPlan:
    layout, item, slot = family.layout, hardware.item, family.layout.slot_bytes
    matrices = [weight for weight in layout.trunk.values() if weight.role == "matrix"]
    usual = _default_context(family, item, budget // 4 // work.sequences)
    context = work.context or min(family.context, max(usual, work.at_least))
    parts = {
        "processes": _process_bytes(family, hardware, work),
        # A growing buffer has spare rows, and is there twice while it moves.
        "state": work.sequences * family.state_bytes(context + context // 4 + 256, item),
        "kept_state": work.kept_state,
        "working": _fixed_working_bytes(family, hardware, work, context),
    }
    transient = _streaming_bytes(hardware, matrices)
    row = family.row_bytes(item) * (2 if hardware.backend == "mlx" else 1)  # lazy: frees late
    wanted_slots = max(FEWEST_SLOTS, busy_slots(family) if work.ring is None else work.ring // slot)
    fewest_slots = FEWEST_SLOTS if work.ring is None else wanted_slots
    rows = min(work.prefill_rows or context, work.prompt or context * work.sequences)
    fewest_rows = rows if work.prefill_rows else 1

    spare = budget - sum(parts.values()) - work.sequences * row
    least = fewest_rows * row + fewest_slots * slot + transient
    if spare < least:
        raise InputError(
            f"{family.name} with {context:,} tokens needs at least "
            f"{format_size(budget - spare + least)} of memory ({format_size(parts['state'])} of "
            f"it for their state), and the budget is {format_size(budget)}: shorten the prompt, "
            "lower --max-new or --prefill-rows, or raise --memory"
        )
    busy = min(wanted_slots * slot, max(fewest_slots * slot, (spare - least) // 4))
    rows = max(fewest_rows, min(rows, (spare - transient - busy) // row))
    parts["working"] += (rows + work.sequences) * row
    spare -= rows * row
    ring_slots = min(wanted_slots, (spare - transient) // slot)
    parts["ring"] = ring_slots * slot
    spare -= parts["ring"]

    streamed: list[Weight] = []
    total = sum(weight.form.nbytes for weight in matrices)
    if total > spare:
        parts["working"] += transient
        streamed = _choose_streamed(matrices, spare - transient)
    streamed_bytes = sum(weight.form.nbytes for weight in streamed)
    parts["trunk"] = total - streamed_bytes
    room = 0 if streamed else spare - total
    cache_slots = min(
        layout.expert_slabs, (room if work.cache is None else min(room, work.cache)) // slot
    )
    parts["cache"] = cache_slots * slot
    return MemoryPlan(
        budget=budget,
        context=context,
        rows_per_pass=rows,
        ring_slots=ring_slots,
        cache_slots=cache_slots,
        streamed=frozenset(weight.name for weight in streamed),
        streamed_bytes=streamed_bytes,
        parts=parts,
    )


def _default_context(family: Family, item: int, room: int) -> int:
    per_token = family.state_bytes(1, item) - family.state_bytes(0, item)
    return min(family.context, _DEFAULT_CONTEXT, max(256, room // max(1, per_token)))


def _process_bytes(family: Family, hardware: Hardware, work: Workload) -> int:
    layout = family.layout
    total = _PROCESSES[hardware.backend]
    total += work.drives * (_READER + layout.ranges * _PER_RANGE_AND_DRIVE)
    total += sum(8 * w.form.rows for w in layout.trunk.values() if w.role == "vector")
    if work.predict:
        gates = (layout.trunk[family.gate(layer).matrix] for layer in layout.experts.layers[1:])
        total += sum(gate.form.nbytes for gate in gates) + mailbox_bytes(family.hidden_size)
    return total


def _fixed_working_bytes(family: Family, hardware: Hardware, work: Workload, context: int) -> int:
    logits = work.sequences * family.vocab_size * 4 * 8
    if hardware.backend == "native":
        return logits
    scores = 3 * 4 * family.attention_heads() * min(_SCORE_ROWS, context) * context
    # A float32 product makes a float32 copy of a narrower matrix.
    widened = max(w.form.rows * w.form.cols * 4 for w in family.layout.trunk.values())
    return logits + scores + (widened if hardware.item == 4 else 0)


def _streaming_bytes(hardware: Hardware, matrices: list[Weight]) -> int:
    """MLX copies a streamed matrix out whole; the native backend only the sensitive ones."""
    copied = (w for w in matrices if hardware.backend == "mlx" or w.sensitive)
    return max((weight.form.nbytes for weight in copied), default=0)


def busy_slots(family: Family) -> int:
    """Two layers' worth where that is small, so that a prefill can read a whole layer ahead."""
    layout = family.layout
    most = max(2 * family.top_k, _BUSY_RING // layout.slot_bytes)
    return min(max(2 * layout.experts.per_layer, 16), most)


def _choose_streamed(matrices: list[Weight], room: int) -> list[Weight]:
    """Spread evenly over the pass, so that read-ahead always has something near to read."""
    streamed, kept, seen = [], 0, 0
    total = sum(weight.form.nbytes for weight in matrices)
    # The head goes first: it is far larger than any read-ahead.
    for weight in (matrices[-1], *matrices[:-1]):
        size = weight.form.nbytes
        seen += size
        if kept + size <= room and kept * total <= room * (seen - size // 2):
            kept += size
        else:
            streamed.append(weight)
    return streamed
