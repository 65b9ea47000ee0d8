"""Bytes and seconds for a decode step and a prefill, given the memory plan and drives' rates."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from deltafin_pipe.checkpoint.int8.quantize import int8_layout
from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.planning.memory import MemoryPlan, Workload, plan_memory
from deltafin_pipe.planning.projection import routing
from deltafin_pipe.readers.util.errors import InputError


class Compute(NamedTuple):
    """What is None takes no time."""

    bandwidth: float | None = None  # bytes a second at which kernels read weights
    flops: float | None = None


class Link(NamedTuple):
    bandwidth: float = 1.25e9  # 10 Gb/s
    latency: float = 2e-4  # of one hop


@dataclass(frozen=True, kw_only=True)
class Target:
    """One machine, or each of several like ones."""

    hardware: Hardware
    budget: int
    rates: Sequence[float] = ()  # of its drives, in bytes a second; with none, nothing is timed
    compute: Compute = Compute()  # noqa: RUF009
    machines: int = 1
    link: Link = Link()  # noqa: RUF009


class Cost(NamedTuple):
    """Of one decode step, or of a whole prefill."""

    experts: float  # distinct, a layer and pass
    expert_bytes: float  # read by all machines together
    trunk_bytes: float
    read_s: float | None
    compute_s: float
    link_s: float

    @property
    def nbytes(self) -> float:
        return self.expert_bytes + self.trunk_bytes


@dataclass(frozen=True, kw_only=True)
class Projection:
    """Times are None without rates. `tok_s` is None too if nothing that was given bounds it."""

    memory: MemoryPlan
    hit_rate: float
    step: Cost
    bytes_per_token: float
    tok_s: float | None  # of all sequences together
    passes: int
    prefill: Cost  # of one prompt
    ttft_s: float | None
    load_s: float | None


def project(
    family: Family,
    target: Target,
    *,
    prompt: int = 512,
    max_new: int = 256,
    sequences: int = 1,
    context: int | None = None,
    trunk: str = "exact",
    cache: int | None = None,
    prefill_rows: int | None = None,
    predict: bool = True,
) -> Projection:
    """The options are the engine's, and `family` has the exact trunk."""
    context = _checked_context(family, prompt, max_new, context)
    experts, machines = family.layout.experts, target.machines
    if machines > experts.per_layer:
        raise InputError(
            f"{machines} machines cannot share a layer's {experts.per_layer} experts: give fewer"
        )
    if trunk == "int8":
        family = copy.copy(family)
        family.layout = int8_layout(family.layout)
    work = Workload(
        context=context,
        prompt=prompt,
        sequences=sequences,
        prefill_rows=prefill_rows,
        cache=cache,
        predict=predict,
        drives=max(1, len(target.rates)),
        owned=-(-experts.per_layer // machines) if machines > 1 else None,
    )
    memory = plan_memory(family, target.hardware, target.budget, work)
    slots = (memory.cache_slots + memory.frames) * machines / len(experts.layers)

    hits = routing.hit_rate(experts.per_layer, family.top_k, slots, sequences)
    step = _pass(family, target, memory, sequences, hits)
    # A layer's reads start only when its gate has run, so in decode the times add up.
    step_s = None if step.read_s is None else step.read_s + step.compute_s + step.link_s

    rows = min(prompt, memory.rows_per_pass)
    later, rest = divmod(prompt - rows, rows)
    kept = min(1.0, slots / experts.per_layer)
    passes = [_pass(family, target, memory, rows, 0)]
    passes += [_pass(family, target, memory, rows, kept)] * later
    passes += [_pass(family, target, memory, rest, kept)] if rest else []
    prefill = _total(passes)

    ttft_s = load_s = None
    if prefill.read_s is not None:
        ttft_s = max(prefill.read_s, prefill.compute_s) + prefill.link_s  # it reads ahead
        load_s = (memory.parts["trunk"] + memory.card.get("trunk", 0)) / sum(target.rates)
    return Projection(
        memory=memory,
        hit_rate=hits,
        step=step,
        bytes_per_token=step.nbytes / sequences,
        tok_s=sequences / step_s if step_s else None,
        passes=len(passes),
        prefill=prefill,
        ttft_s=ttft_s,
        load_s=load_s,
    )


def _checked_context(family: Family, prompt: int, max_new: int, context: int | None) -> int:
    if context is not None and context > family.context:
        raise InputError(
            f"a context of {context:,} tokens is more than the model's {family.context:,}: lower it"
        )
    if prompt >= (room := context or family.context):
        raise InputError(
            f"a prompt of {prompt:,} tokens leaves no room for a reply in a context of {room:,}: "
            "lower --prompt-tokens"
        )
    return context or min(prompt + max_new, family.context)


def _pass(family: Family, target: Target, memory: MemoryPlan, rows: int, hits: float) -> Cost:
    layout, machines = family.layout, target.machines
    count, layers = layout.experts.per_layer, len(layout.experts.layers)
    distinct = routing.distinct_experts(count, family.top_k, rows)
    missed = distinct * (1 - hits)
    slowest = routing.busiest_share(count, missed, machines) * layers * layout.expert_bytes
    return Cost(
        experts=distinct,
        expert_bytes=missed * layers * layout.expert_bytes,
        trunk_bytes=memory.streamed_bytes * machines,
        read_s=(slowest + memory.streamed_bytes) / sum(target.rates) if target.rates else None,
        compute_s=_compute_seconds(family, target, rows, distinct),
        link_s=layers * _exchange_seconds(family, target, rows),
    )


def _compute_seconds(family: Family, target: Target, rows: int, distinct: float) -> float:
    """The matrix products alone, bound by memory or by arithmetic."""
    layout, (bandwidth, flops) = family.layout, target.compute
    layers, form = len(layout.experts.layers), family.expert_form
    own = routing.busiest_share(layout.experts.per_layer, distinct, target.machines)
    matrices = [weight for weight in layout.trunk.values() if weight.role == "matrix"]
    nbytes = sum(weight.form.nbytes for weight in matrices) + own * layers * layout.expert_bytes
    expert = sum(part.rows * part.cols for part in (form.gate, form.up, form.down))
    per_row = sum(weight.form.rows * weight.form.cols for weight in matrices)
    products = rows * (per_row + layers * family.top_k * expert * own / distinct)
    return max(nbytes / bandwidth if bandwidth else 0, 2 * products / flops if flops else 0)


def _exchange_seconds(family: Family, target: Target, rows: int) -> float:
    """Two gathers of N - 1 hops: the routing, which is small, and each rank's Nth of [T, K, Z]."""
    outputs = rows * family.top_k * family.expert_form.down.rows * target.hardware.item
    transfer = outputs / target.machines / target.link.bandwidth
    return (target.machines - 1) * (2 * target.link.latency + transfer)


def _total(passes: Sequence[Cost]) -> Cost:
    return Cost(
        experts=passes[0].experts,
        expert_bytes=sum(p.expert_bytes for p in passes),
        trunk_bytes=sum(p.trunk_bytes for p in passes),
        read_s=None if passes[0].read_s is None else sum(p.read_s or 0 for p in passes),
        compute_s=sum(p.compute_s for p in passes),
        link_s=sum(p.link_s for p in passes),
    )
