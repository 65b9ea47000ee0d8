"""The memory plan: one budget for all processes, from the config alone.

It is spent in this order: the processes themselves, sequence state, working space, the slots that
keep the drives busy, the trunk, the cache. Every token uses all of the trunk and a sliver of the
cache, so the trunk comes first. Paging would be worse than any smaller cache.

A CUDA card is a second pool, spent in the same order. The host then holds the processes, the
slots, as much as fits of the trunk that the card lacks, and the rest of the cache.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from deltafin_pipe.checkpoint.int8.quantize import int8_form
from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.compute.backends.mlx import FREED_BUFFERS, STAGING_FRAMES
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.mailbox import mailbox_bytes
from deltafin_pipe.compute.residency import Residency
from deltafin_pipe.readers.layout import Weight
from deltafin_pipe.readers.util.errors import InputError
from deltafin_pipe.readers.util.units import format_size
from deltafin_pipe.router.scheduler import FEWEST_SLOTS

# Interpreters, libraries and the tokenizer; then tables that grow with the model.
_PROCESSES = {"native": 260_000_000, "mlx": 700_000_000}
_CUDA_LIBRARIES = 1_300_000_000  # in host memory
_CUDA_KERNELS = 600_000_000  # on the card: code, and cuBLAS's working space
_READER = 20_000_000
_PER_RANGE_AND_DRIVE = 1500
_BUSY_RING = 1 << 30
_DEFAULT_CONTEXT = 8192
_LONG_PROMPT = 64
_SCORE_ROWS = 128  # of attention scores at a time


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What must fit. None leaves the choice to the plan."""

    context: int | None = None  # tokens in one sequence
    at_least: int = 0  # tokens, if the plan chooses the context
    prompt: int | None = None  # tokens in the longest prefill
    sequences: int = 1
    fit_sequences: bool = False  # `sequences` is only the most: the plan takes as many as suit
    pack: str = "auto"
    kept_state: int = 0  # bytes of finished sequences' state, kept for reuse
    prefill_rows: int | None = None
    cache: int | None = None
    ring: int | None = None
    predict: bool = True
    drives: int = 1
    owned: int | None = None  # of each layer's experts, for one of several ranks


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    budget: int
    context: int
    sequences: int
    pool_tokens: int  # of KV cache, which the running sequences share
    rows_per_pass: int
    predict: bool
    ring_slots: int  # for reads and read-ahead, beside the cache's
    cache_slots: int
    streamed: frozenset[str]  # trunk matrices that pass through the ring on every pass
    streamed_bytes: int  # of those that are read from the drives each time
    parts: dict[str, int]  # where the budget goes, in bytes
    # Only with a CUDA card:
    card: dict[str, int] = field(default_factory=dict)  # where its memory goes
    frames: int = 0  # experts that it can keep
    parked: frozenset[int] = frozenset()  # slabs of streamed matrices that stay in the ring

    @property
    def residency(self) -> Residency:
        return Residency(self.streamed)

    @property
    def slots(self) -> int:
        return self.ring_slots + self.cache_slots + len(self.parked)


def usable_memory(available: int, hardware: Hardware) -> int:
    """Metal may work in only part of a Mac's memory."""
    if hardware.device == "metal" and hardware.device_bytes:
        return min(available, hardware.device_bytes)
    return available


def default_budget(available: int) -> int:
    """Leave the system a twentieth, and on a small machine at least half a gigabyte."""
    return max(available // 2, available - max(available // 20, 500_000_000))


def run_budget(asked: int | None, available: int) -> int:
    """A run never has more than is free."""
    return default_budget(available) if asked is None else min(asked, available)


def plan_memory(family: Family, hardware: Hardware, budget: int, work: Workload) -> MemoryPlan:
    """`budget` is of host memory. A CUDA card's is `hardware.device_bytes`."""
    plan = _plan(family, hardware, budget, work)
    layout = family.layout
    experts_a_token = len(layout.experts.layers) * family.top_k * layout.expert_bytes
    if work.predict and plan.streamed_bytes > experts_a_token // 4:
        # Trunk read ahead leaves the drives no idle time for guesses, so the predictor's copy of
        # the gates is better spent on more trunk.
        return _plan(family, hardware, budget, replace(work, predict=False))
    return plan


def _plan(family: Family, hardware: Hardware, budget: int, work: Workload) -> MemoryPlan:
    processes = _process_bytes(family, hardware, work)
    if hardware.device != "cuda":
        return _plan_pool(family, hardware, budget, work, processes)
    staging = replace(work, ring=STAGING_FRAMES * family.layout.slot_bytes)
    reserve = _CUDA_KERNELS + FREED_BUFFERS["cuda"] + _vector_bytes(family)
    card = _plan_pool(family, hardware, hardware.device_bytes or 0, staging, reserve)
    return _add_host(family, card, budget, work, processes + _CUDA_LIBRARIES)


def _plan_pool(
    family: Family, hardware: Hardware, budget: int, work: Workload, processes: int
) -> MemoryPlan:
    """The memory that kernels work in."""
    layout, item, slot = family.layout, hardware.item, family.layout.slot_bytes
    matrices = [weight for weight in layout.trunk.values() if weight.role == "matrix"]
    usual = _default_context(family, item, budget // 4 // work.sequences)
    context = work.context or min(family.context, max(usual, work.at_least))
    parts = {
        "processes": processes,
        # A growing buffer has spare rows, and is there twice while it moves.
        "state": work.sequences * family.state_bytes(context + context // 4 + 256, item),
        "kept_state": work.kept_state,
        "working": _fixed_working_bytes(family, hardware, work, context),
    }
    transient = _streaming_bytes(hardware, matrices)
    row = family.row_bytes(item) * (2 if hardware.backend == "mlx" else 1)  # lazy: frees late
    if work.owned:  # the exchange copies the experts' outputs: with MLX, to the host and back
        copies = 3 if hardware.backend == "mlx" else 1
        row += copies * 4 * family.top_k * family.expert_form.down.rows
    fewest_slots, wanted_slots = _ring_slots(family, work)
    # Short prompts of several sequences share a pass, up to the rows of one usual context.
    together = max(context, min(context * work.sequences, _DEFAULT_CONTEXT))
    rows = min(work.prefill_rows or together, work.prompt or context * work.sequences)
    fewest_rows = rows if work.prefill_rows else 1

    spare = budget - sum(parts.values()) - work.sequences * row
    least = fewest_rows * row + fewest_slots * slot + transient
    if spare < least:
        limit, remedy = "the budget is", "raise --memory"
        if hardware.device == "cuda":
            limit, remedy = "the GPU has room for", "use --backend native"
        raise InputError(
            f"{family.name} with {context:,} tokens needs at least "
            f"{format_size(budget - spare + least)} of memory ({format_size(parts['state'])} of "
            f"it for their state), and {limit} {format_size(budget)}: {_savings(work)}, or {remedy}"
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
        owned_slabs(family, work), (room if work.cache is None else min(room, work.cache)) // slot
    )
    parts["cache"] = cache_slots * slot
    return MemoryPlan(
        budget=budget,
        context=context,
        sequences=work.sequences,
        pool_tokens=context * work.sequences,
        rows_per_pass=rows,
        predict=work.predict,
        ring_slots=ring_slots,
        cache_slots=cache_slots,
        streamed=frozenset(weight.name for weight in streamed),
        streamed_bytes=streamed_bytes,
        parts=parts,
    )


def _savings(work: Workload) -> str:
    """A known prompt sets the context. Otherwise an option does."""
    options = ["--max-new" if work.prompt else "--context"]
    options += ["--sequences"] if work.sequences > 1 else []
    options += ["--prefill-rows"] if work.prefill_rows else []
    return f"{'shorten the prompt, ' if work.prompt else ''}lower {' or '.join(options)}"


def _add_host(
    family: Family, card: MemoryPlan, budget: int, work: Workload, processes: int
) -> MemoryPlan:
    layout, slot = family.layout, family.layout.slot_bytes
    fewest_slots, wanted_slots = _ring_slots(family, work)
    spare = (budget - processes) // slot
    if spare < fewest_slots:
        raise InputError(
            f"{family.name} needs at least {format_size(processes + fewest_slots * slot)} of "
            f"memory beside the GPU's, and the budget is {format_size(budget)}: raise --memory"
        )
    ring_slots = min(wanted_slots, spare)
    spare -= ring_slots

    def slots_for(weight: Weight) -> int:
        return len(layout.tiles(weight.name))

    lacking = [weight for weight in layout.trunk.values() if weight.name in card.streamed]
    read: list[Weight] = []
    if sum(map(slots_for, lacking)) > spare:
        read = _choose_streamed(lacking, spare, slots_for)
    parked = [s for name in card.streamed - {w.name for w in read} for s in layout.tiles(name)]
    wanted = layout.expert_slabs if work.cache is None else work.cache // slot
    wanted = min(wanted, owned_slabs(family, work)) - card.cache_slots
    cache_slots = 0 if read else min(wanted, spare - len(parked))
    slots = {"ring": ring_slots, "trunk": len(parked), "cache": cache_slots}
    return replace(
        card,
        budget=budget,
        ring_slots=ring_slots,
        cache_slots=cache_slots,
        streamed_bytes=sum(weight.form.nbytes for weight in read),
        parts={
            "processes": processes,
            **dict.fromkeys(("state", "kept_state", "working"), 0),
            **{name: count * slot for name, count in slots.items()},
        },
        card={"budget": card.budget, **card.parts},
        frames=card.cache_slots,
        parked=frozenset(parked),
    )


def owned_slabs(family: Family, work: Workload) -> int:
    experts = family.layout.experts
    return len(experts.layers) * (work.owned or experts.per_layer)


def _ring_slots(family: Family, work: Workload) -> tuple[int, int]:
    """The fewest that will do, and how many are wanted."""
    if work.ring is None:
        wanted = busy_slots(family)
        if work.cache is None and work.prompt is not None and work.prompt < _LONG_PROMPT:
            # Decode has a layer's demands and the next one's guesses; the cache can use the rest.
            wanted = min(wanted, 3 * family.top_k)
        return FEWEST_SLOTS, max(FEWEST_SLOTS, wanted)
    asked = max(FEWEST_SLOTS, work.ring // family.layout.slot_bytes)
    return asked, asked


def _default_context(family: Family, item: int, room: int) -> int:
    per_token = family.state_bytes(1, item) - family.state_bytes(0, item)
    return min(family.context, _DEFAULT_CONTEXT, max(256, room // max(1, per_token)))


def _process_bytes(family: Family, hardware: Hardware, work: Workload) -> int:
    layout = family.layout
    total = _PROCESSES[hardware.backend]
    total += work.drives * (_READER + layout.ranges * _PER_RANGE_AND_DRIVE)
    total += 2 * _vector_bytes(family)
    if work.predict:
        gates = (layout.trunk[family.gate(layer).matrix] for layer in layout.experts.layers[1:])
        total += sum(int8_form(gate.form).nbytes for gate in gates)
        total += mailbox_bytes(family.hidden_size)
    return total


def _vector_bytes(family: Family) -> int:
    return sum(4 * w.form.rows for w in family.layout.trunk.values() if w.role == "vector")


def _fixed_working_bytes(family: Family, hardware: Hardware, work: Workload, context: int) -> int:
    logits = work.sequences * family.vocab_size * 4 * 8
    if hardware.backend == "native":
        return logits
    scores = 3 * 4 * family.attention_heads() * min(_SCORE_ROWS, context) * context
    # A float32 product makes a float32 copy of a narrower matrix, and CUDA decodes a quantised one.
    forms = [weight.form for weight in family.layout.trunk.values()]
    if hardware.item == 2:
        forms = [f for f in forms if hardware.device == "cuda" and f.encoding.kind != "float"]
    return logits + scores + max((f.rows * f.cols * hardware.item for f in forms), default=0)


def _streaming_bytes(hardware: Hardware, matrices: list[Weight]) -> int:
    """MLX copies a streamed matrix out whole, and the native backend only a sensitive one.

    MLX has two copies at once, one in use and one arriving, and a family may hold a third.
    """
    if hardware.backend == "native":
        return max((weight.form.nbytes for weight in matrices if weight.sensitive), default=0)
    *layers, head = (weight.form.nbytes for weight in matrices)
    return max(3 * max(layers), head + max(layers))


def busy_slots(family: Family) -> int:
    """Two layers' worth where that is small, so that a prefill can read a whole layer ahead."""
    layout = family.layout
    most = max(2 * family.top_k, _BUSY_RING // layout.slot_bytes)
    return min(max(2 * layout.experts.per_layer, 16), most)


def _choose_streamed(
    matrices: list[Weight], room: int, cost: Callable[[Weight], int] = lambda w: w.form.nbytes
) -> list[Weight]:
    """Spread evenly over the pass, so that read-ahead always has something near to read."""
    streamed, kept, seen = [], 0, 0
    total = sum(map(cost, matrices))
    # The head goes first: it is far larger than any read-ahead.
    for weight in (matrices[-1], *matrices[:-1]):
        size = cost(weight)
        seen += size
        if kept + size <= room and kept * total <= room * (seen - size // 2):
            kept += size
        else:
            streamed.append(weight)
    return streamed
