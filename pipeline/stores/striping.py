"""Which bytes go to which drive.

Think of a slab's pages as a circle. The drives take arcs of it, one after another, going round
once for each copy. No arc is longer than the circle, so no drive holds a page twice. The ends of
the arcs round up or down by an offset that differs from slab to slab, so that the rounding
cancels within a layer.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from deltafin_pipe.readers.layout import Layout
from deltafin_pipe.readers.store.layer_file import TRUNK, LayerFile, StoredRun, expert_runs
from deltafin_pipe.readers.store.manifest import WHOLE, Plan
from deltafin_pipe.util.units import PAGE, page_ceil

_GOLDEN = 0.6180339887498949
_MIN_STRIPE = 2**20
"""Trunk tensors are striped in expert-sized lengths, as they stream, but at least this long."""


class _Part(NamedTuple):
    """Bytes of a run that are striped together with the other parts of their slab."""

    expert: int
    run: int
    start: int
    stop: int


def layers_of(layout: Layout) -> list[int | None]:
    layers = {span.layer for _, span in layout.tensor_ranges()} | set(layout.experts.layers)
    return [None, *sorted(layer for layer in layers if layer is not None)]


def placed_experts(layout: Layout, plan: Plan) -> Sequence[int]:
    return range(layout.experts.per_layer) if plan.experts is None else plan.experts


def stripe_layer(layout: Layout, plan: Plan, model: str, layer: int | None) -> list[LayerFile]:
    """One file for each of the plan's drives."""
    runs = expert_runs(layout, layer)
    sizes = [run.size for run in layout.experts.runs[layer]] if runs and layer is not None else []
    experts = [
        [_Part(expert, run, 0, size) for run, size in enumerate(sizes)]
        for expert in (placed_experts(layout, plan) if runs else ())
    ]
    trunk, length = [], max(_MIN_STRIPE, page_ceil(layout.expert_bytes))
    spans = (span for _, span in layout.tensor_ranges() if span.layer == layer)
    for span in sorted(spans, key=lambda span: span.tensors[0].name):
        for start in range(0, span.size, length):
            trunk.append([_Part(TRUNK, len(runs), start, min(span.size, start + length))])
        runs.append(StoredRun(span.tensors))

    heat = {expert: rank for rank, (at, expert) in enumerate(plan.hottest) if at == layer}
    ends = list(accumulate((member.share for member in plan.members), initial=0))
    pieces: list[list[_Part]] = [[] for _ in plan.members]
    for slabs, whole in ((trunk, False), (experts, plan.whole_experts)):
        for slab, rounding in zip(slabs, _roundings(len(slabs), layer or 0), strict=True):
            rank = heat.get(slab[0].expert)
            for member, held, arc in zip(
                plan.members, pieces, _arcs(slab, ends, rounding, whole), strict=True
            ):
                held += slab if rank is not None and rank < member.spare else arc
    return [
        LayerFile(model, layer, tuple(runs), np.array(held, np.int64).reshape(-1, 4))
        for held in pieces
    ]


def _roundings(count: int, layer: int) -> list[int]:
    """Each slab's rounding offset: evenly spaced in [0, WHOLE), with neighbours far apart."""
    order = np.argsort(np.argsort((np.arange(count) + layer) * _GOLDEN % 1))
    spaced = (order + (layer + 1) * _GOLDEN % 1) / max(count, 1)
    return [int(fraction * WHOLE) for fraction in spaced.tolist()]


def _arcs(slab: list[_Part], ends: list[int], rounding: int, whole: bool) -> Iterator[list[_Part]]:
    """Each drive's parts of one slab."""
    pages = 1 if whole else sum(-(-(part.stop - part.start) // PAGE) for part in slab)
    for first, last in pairwise((pages * end + rounding) // WHOLE for end in ends):
        start, stop = first % pages, first % pages + last - first
        if last - first == pages:
            yield slab
        elif stop <= pages:
            yield _pages(slab, start, stop)
        else:
            yield _pages(slab, 0, stop - pages) + _pages(slab, start, pages)


def _pages(slab: list[_Part], first: int, last: int) -> list[_Part]:
    parts, position = [], 0
    for expert, run, start, stop in slab:
        low = start + max(0, first * PAGE - position)
        high = min(stop, start + last * PAGE - position)
        if low < high:
            parts.append(_Part(expert, run, low, high))
        position += page_ceil(stop - start)
    return parts
