"""The bytes and seconds of one pass. docs/internals/projection.md explains the model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple

from deltafin_pipe.compute.backends.base import BLOCK_ROWS, FEW_ROWS
from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.compute.blocks import block_spans
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.kernels import relay_reads
from deltafin_pipe.compute.products import trunk_products
from deltafin_pipe.planning.memory.loans import Loan
from deltafin_pipe.planning.projection import routing
from deltafin_pipe.planning.projection.presets import Compute
from deltafin_pipe.readers.tensors import Form

_RECALL = 0.6  # of a layer's experts, those that prediction can name a layer early
_PRECISION = 0.7  # of the bytes that prediction reads, those that are then used
_PREVIEW_RECALL, _PREVIEW_PRECISION = 0.9, 0.95  # the same, for a preview of the next layer
_PREVIEW_OVERLAP = 0.7  # of the shorter of reads and compute, the share that the longer then hides
_PACKED = 0.75  # of a plain matrix's bytes
_UNPACKING = 1 + _PACKED  # bytes moved for each plain byte: 12 bits are read, and 16 written


class Link(NamedTuple):
    bandwidth: float = 1.25e9  # 10 Gb/s
    latency: float = 2e-4  # of one hop


class Balance(NamedTuple):
    """The share of the drives' summed speed that the model's placement lets a run use."""

    decode: float = 1.0
    prefill: float = 1.0

    @property
    def poor(self) -> bool:
        return self.decode < 0.95


@dataclass(frozen=True, kw_only=True)
class Target:
    """The machine to project for. With several `machines`, they are all alike."""

    hardware: Hardware
    budget: int
    budget_option: str = "--memory"  # the option that set the budget
    rates: Sequence[float] = ()  # of its drives, in bytes a second
    balance: Balance = Balance()  # noqa: RUF009
    compute: Compute = Compute()  # noqa: RUF009
    machines: int = 1
    link: Link = Link()  # noqa: RUF009


class Cost(NamedTuple):
    """The cost of a decode step or a prefill. The times overlap; `seconds` is the elapsed time."""

    experts: float  # the distinct experts that one layer uses in one pass
    expert_bytes: float  # read by all machines together
    trunk_bytes: float
    read_s: float | None  # None if something is read, and the drives are unknown
    copy_s: float  # to a CUDA card, while the CPU may compute other experts where they lie
    memory_s: float  # of the products that memory bandwidth bounds
    arithmetic_s: float  # of attention, and of the products that arithmetic bounds
    host_s: float
    unpack_s: float
    link_s: float
    seconds: float | None

    @property
    def nbytes(self) -> float:
        return self.expert_bytes + self.trunk_bytes

    @property
    def compute_s(self) -> float:
        return self.memory_s + self.arithmetic_s + self.host_s + self.unpack_s

    @property
    def beside_reads_s(self) -> float:
        """What a prefill's reads overlap. Copies to a card hide only the host's time."""
        return self.compute_s + max(0, self.copy_s - self.host_s)


class Costs:
    """The passes of one model, with the memory that they have."""

    def __init__(self, family: Family, target: Target, memory: Loan) -> None:
        self._family, self._target, self._memory = family, target, memory
        self._layers = len(family.layout.experts.layers)
        self._experts = family.layout.experts.per_layer
        forms = [w.form for w in family.layout.trunk.values() if w.role == "matrix"]
        self._usual_form = max(Counter(forms).items(), key=lambda n: n[0].nbytes * n[1])[0]
        self._trunk_bytes = sum(form.nbytes for form in forms)
        self._trunk_weights = sum(form.rows * form.cols for form in forms)
        parts = [part for own in trunk_products(family).values() for part in own]
        early = sum(p.form.nbytes for p in parts if p.layer is not None and not p.after_gate)
        experts = self._layers * family.top_k * family.layout.expert_bytes
        self._before_gates = early / (sum(part.form.nbytes for part in parts) + experts)

    def decode(self, rows: int, hits: float, card_hits: float, position: int) -> Cost:
        """A layer's experts are known only when its gate has run, so most reading is waited for."""
        state = rows * self._family.state_bytes(position, self._target.hardware.item)
        attention = rows * self._attention_flops(position, 1)
        cost = self._parts(rows, hits, card_hits, self._target.balance.decode, state, attention)
        if cost.read_s is None:
            return cost
        following_s = self._following_seconds(rows, cost)
        busy_s = cost.compute_s + cost.copy_s - following_s
        # While compute works, the drives first read the streamed trunk, and then what is predicted.
        trunk_s = cost.read_s * cost.trunk_bytes / cost.nbytes if cost.nbytes else 0
        early_s = min(trunk_s, busy_s)
        if self._memory.predict:
            recall = _RECALL * (1 - hits)  # of the misses: cached experts are easier to predict
            early_s += min(_PRECISION * (busy_s - early_s), recall * (cost.read_s - trunk_s))
        seconds = busy_s + max(cost.read_s - early_s, following_s)
        if self._memory.predict and not (self._memory.trunk_copied or self._memory.trunk_hosted):
            seconds = min(seconds, self._with_previews(cost, cost.read_s))
        return cost._replace(seconds=seconds + cost.link_s)

    def _following_seconds(self, rows: int, cost: Cost) -> float:
        """The work that follows a layer's reads as they land: copies, or the CPU's experts."""
        if self._target.hardware.profile.in_place:
            nbytes = self._busiest(cost.experts) * self._family.layout.expert_bytes
            return nbytes / self._target.compute.bandwidth
        return cost.copy_s - self._hosted_seconds(rows)[0]  # a gate waits for the hosted trunk

    def _with_previews(self, cost: Cost, read_s: float) -> float:
        """Reads run beside compute, which goes up to each gate twice."""
        again = self._before_gates * (cost.memory_s + cost.arithmetic_s)
        again += self._family.layers * self._target.compute.layer_s
        mispredicted = (1 - _PREVIEW_RECALL) * max(read_s, cost.copy_s)
        reading = max(read_s / _PREVIEW_PRECISION, cost.copy_s)
        shorter, longer = sorted([reading, cost.compute_s + again + mispredicted])
        return longer + (1 - _PREVIEW_OVERLAP) * shorter

    def prefill(self, rows: int, hits: float, card_hits: float, position: int) -> Cost:
        """Reads run ahead of compute, so only about one layer's worth fails to overlap."""
        attention = self._attention_flops(position, rows)
        cost = self._parts(rows, hits, card_hits, self._target.balance.prefill, 0, attention)
        if cost.read_s is None:
            return cost
        shorter, longer = sorted([cost.read_s, cost.beside_reads_s])
        return cost._replace(seconds=longer + shorter / self._family.layers + cost.link_s)

    def _attention_flops(self, position: int, rows: int) -> int:
        family = self._family
        flops = family.attention_flops(position + rows) - family.attention_flops(position)
        if not self._target.hardware.profile.expands_latents:
            return flops
        return flops - sum(
            layers * shape.flops_saved(stop - start, position + stop)
            for shape, layers in family.latents.items()
            for start, stop in block_spans(rows)
        )

    def _parts(
        self, rows: int, hits: float, card_hits: float, balance: float, state: int, attention: int
    ) -> Cost:
        target, memory, size = self._target, self._memory, self._family.layout.expert_bytes
        distinct = routing.distinct_experts(self._experts, self._family.top_k, rows)
        used, missed, copied = (self._busiest(distinct * (1 - h)) for h in (0, hits, card_hits))
        read, rate = missed * size + memory.trunk_read, sum(target.rates) * balance
        hosted_copy_s, hosted_cpu_s = self._hosted_seconds(rows)
        memory_s, arithmetic_s = self._products(rows, used, distinct, on_cpu=hosted_cpu_s > 0)
        unpacked = memory.trunk_packed * -(-rows // BLOCK_ROWS) * (not self._reads_packed(rows))
        compute = target.compute
        return Cost(
            experts=distinct,
            expert_bytes=distinct * (1 - hits) * self._layers * size,
            trunk_bytes=memory.trunk_read * target.machines,
            read_s=read / rate if rate else None if read else 0.0,
            copy_s=copied * size / self._expert_rate(rows, distinct)
            + memory.trunk_copied / compute.copy_rate
            + hosted_copy_s,
            memory_s=memory_s + hosted_cpu_s + state / compute.bandwidth,
            arithmetic_s=arithmetic_s + attention / compute.flops,
            host_s=self._family.layers * compute.layer_s + missed * compute.expert_s,
            unpack_s=_UNPACKING * unpacked / compute.bandwidth,
            link_s=self._layers * self._exchange_seconds(rows),
            seconds=None,
        )

    def _cpu(self, rows: int, form: Form) -> Compute | None:
        """The speed of the CPU beside a card, if it can compute such products for the card."""
        can = self._target.hardware.has_relay and rows <= FEW_ROWS and relay_reads(form)
        return self._target.compute.cpu if can else None

    def _hosted_seconds(self, rows: int) -> tuple[float, float]:
        """To copy the hosted trunk to the card, and for the CPU to multiply it: one is 0."""
        plain, packed = self._memory.trunk_hosted, self._memory.hosted_packed
        copy_s = (plain - packed * (1 - _PACKED)) / self._target.compute.copy_rate
        if not (cpu := self._cpu(rows, self._usual_form)):
            return copy_s, 0
        reading = (plain - packed * (1 - 1 / cpu.packed_gain)) / cpu.bandwidth
        cpu_s = max(reading, 2 * rows * self._trunk_weights * plain / self._trunk_bytes / cpu.flops)
        return (0, cpu_s) if cpu_s < copy_s else (copy_s, 0)

    def _expert_rate(self, rows: int, distinct: float) -> float:
        """Of experts in host memory, whose bandwidth the bus and the CPU must share."""
        cpu = self._cpu(rows, self._family.expert_form.gate)
        rows_each = rows * self._family.top_k / distinct
        return max(self._target.compute.copy_rate, cpu.bandwidth / rows_each if cpu else 0)

    def _reads_packed(self, rows: int) -> bool:
        hardware = self._target.hardware
        return hardware.profile.in_place or (hardware.multiplies_packed and rows <= FEW_ROWS)

    def _busiest(self, experts: float) -> float:
        """The busiest machine's share of a layer's `experts`, summed over the layers."""
        return self._layers * routing.busiest_share(self._experts, experts, self._target.machines)

    def _products(
        self, rows: int, used: float, distinct: float, on_cpu: bool
    ) -> tuple[float, float]:
        """The trunk's products, and the experts', are each bound by memory or by arithmetic.

        With `on_cpu`, the hosted trunk is left out.
        """
        family, compute, form = self._family, self._target.compute, self._family.expert_form
        trunk_bytes: float = self._trunk_bytes
        if self._reads_packed(rows):
            trunk_bytes -= self._memory.trunk_packed * (1 - 1 / compute.packed_gain)
        share = 1 - on_cpu * self._memory.trunk_hosted / self._trunk_bytes
        expert = sum(part.rows * part.cols for part in (form.gate, form.up, form.down))
        memory_s = arithmetic_s = 0.0
        for nbytes, weights in (
            (share * trunk_bytes, share * self._trunk_weights),
            (used * family.layout.expert_bytes, family.top_k * expert * used / distinct),
        ):
            reading, multiplying = nbytes / compute.bandwidth, 2 * rows * weights / compute.flops
            if reading >= multiplying:
                memory_s += reading
            else:
                arithmetic_s += multiplying
        return memory_s, arithmetic_s

    def _exchange_seconds(self, rows: int) -> float:
        """Two gathers of N - 1 hops: the routing, which is small, and an Nth of the outputs."""
        family, target = self._family, self._target
        outputs = rows * family.top_k * family.expert_form.down.rows * target.hardware.item
        transfer = outputs / target.machines / target.link.bandwidth
        return (target.machines - 1) * (2 * target.link.latency + transfer)


def total(passes: Sequence[tuple[int, Cost]]) -> Cost:
    """Sums (count, cost) pairs. `experts` is not summed, but taken from the first pair."""
    counts, costs = zip(*passes, strict=True)
    _, *columns = zip(*costs, strict=True)
    sums = (None if None in column else sum(map(mul, counts, column)) for column in columns)
    return Cost._make([costs[0].experts, *sums])
