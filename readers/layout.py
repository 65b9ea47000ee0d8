"""A model's weights as slabs and byte ranges. It follows from the config alone.

A *range* is bytes that lie together in a checkpoint: one trunk tensor, or one run of an expert's
tensors. Drives hold ranges. A *slab* is what fills one slot of the ring: an expert, a tile of
consecutive rows of a trunk matrix, or one row or a *bundle* of rows of a table. It is a list of
*windows* onto ranges.

A vision tower's weights are cut up like the trunk's, but a model runs text without them.

Ranges and slabs are numbered: experts, the trunk, the tower. The numbers are never stored.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

from deltafin_pipe.readers.tensors import Form, Tensor
from deltafin_pipe.util.units import PAGE, page_ceil

TOWER = -1
"""Stands in for the layer of a vision tower's weights."""


class Weight(NamedTuple):
    """One trunk parameter. Vectors stay in memory, matrices may stream, a table is read by row.

    Matrices that take the same input share a `group`, and are applied as one product whose outputs
    lie side by side. Their encodings may differ.
    """

    name: str
    role: Literal["vector", "matrix", "table"]
    form: Form
    tensors: tuple[Tensor, ...]  # one for each plane
    layer: int | None  # None outside the layers
    sensitive: bool = False  # stays exact in the int8 trunk
    group: str | None = None


class Run(NamedTuple):
    """Adjacent tensors of an expert, with `{layer}` and `{expert}` in their names.

    A `stacked` run is one tensor that has all of a layer's experts along its first axis.
    """

    tensors: tuple[Tensor, ...]
    stacked: bool = False

    @property
    def size(self) -> int:
        total = sum(tensor.nbytes for tensor in self.tensors)
        return total // self.tensors[0].shape[0] if self.stacked else total


class ExpertLayout(NamedTuple):
    layers: tuple[int, ...]  # those that have experts
    per_layer: int
    runs: Mapping[int, tuple[Run, ...]]  # of an expert, by layer


class Range(NamedTuple):
    """`size` bytes from `offset` in the first of some adjacent tensors."""

    tensors: tuple[Tensor, ...]
    offset: int
    size: int
    layer: int | None


class Window(NamedTuple):
    """Bytes [start, stop) of a range.

    In a slot they lie at `slot_offset` plus their phase, which is their offset within a page of the
    file that they are read from.
    """

    range: int
    start: int
    stop: int
    slot_offset: int


def _windows(parts: Sequence[tuple[int, int, int]]) -> tuple[Window, ...]:
    offsets = accumulate((_room(stop - start) for _, start, stop in parts), initial=0)
    return tuple(Window(*part, offset) for part, offset in zip(parts, offsets, strict=False))


def _room(size: int) -> int:
    """Slot space for a window: a direct read covers whole pages, from any phase."""
    return page_ceil(size) + PAGE


def _smallest_tile(form: Form) -> Form:
    return form._replace(rows=form.encoding.block_rows)


class Layout:
    def __init__(
        self, trunk: Sequence[Weight], experts: ExpertLayout, tower: Sequence[Weight] = ()
    ) -> None:
        """`trunk` is in the order in which a pass uses it. A group runs at its first member.

        Int8 files and the identity of saved state depend on that order, so the order of a released
        family must not change.
        """
        self.trunk = {weight.name: weight for weight in trunk}
        self.tower, self._weights = list(tower), [*trunk, *tower]
        self.products: dict[str, list[Weight]] = {}  # each group or lone matrix, in order of use
        for weight in trunk:
            if weight.role == "matrix":
                self.products.setdefault(weight.group or weight.name, []).append(weight)
        self.experts = experts
        self.expert_slabs = len(experts.layers) * experts.per_layer
        self._run_sizes = [[run.size for run in experts.runs[layer]] for layer in experts.layers]
        self._runs = [  # by layer: an expert's windows, with ranges counted from its first
            _windows([(run, 0, size) for run, size in enumerate(sizes)])
            for sizes in self._run_sizes
        ]
        self.expert_bytes = sum(map(sum, self._run_sizes)) // len(experts.layers)  # the mean
        layer_ranges = (experts.per_layer * len(sizes) for sizes in self._run_sizes)
        self._first_ranges = list(accumulate(layer_ranges, initial=0))
        self._layer_index = {layer: index for index, layer in enumerate(experts.layers)}

        # A tied head shares its tensors, and so its ranges, with the embedding table.
        layers = {tensor: weight.layer for weight in self._weights for tensor in weight.tensors}
        self._tensor_ranges = [Range((t,), 0, t.nbytes, layer) for t, layer in layers.items()]
        self.expert_ranges = self._first_ranges[-1]
        self._range_ids = {t.name: self.expert_ranges + i for i, t in enumerate(layers)}
        self.ranges = self.expert_ranges + len(layers)
        self.text_ranges = self.ranges - sum(len(weight.tensors) for weight in tower)
        self.trunk_bytes = sum(span.size for _, span in self.trunk_ranges())
        self.tower_bytes = sum(weight.form.nbytes for weight in tower)

        smallest_tiles = (_smallest_tile(weight.form).plane_bytes for weight in self._weights)
        self.slot_bytes = max(sum(map(_room, s)) for s in (*self._run_sizes, *smallest_tiles))
        self._tile_rows = [self._rows_per_tile(weight) for weight in self._weights]
        tiled = zip(self._weights, self._tile_rows, strict=True)
        counts = (-(-weight.form.rows // rows) for weight, rows in tiled)
        self._first_slabs = list(accumulate(counts, initial=self.expert_slabs))
        self._weight_index = {weight.name: index for index, weight in enumerate(self._weights)}

    def _rows_per_tile(self, weight: Weight) -> int:
        if weight.role == "table":
            return 1
        block = _smallest_tile(weight.form)
        room = self.slot_bytes - (2 * len(block.row_bytes) - 1) * PAGE
        rows = max(1, room // block.nbytes) * block.rows
        return rows - rows % 16 or rows

    # Slabs

    def first_expert(self, layer: int) -> int:
        """The slab of that layer's expert 0; the others follow it."""
        return self._layer_index[layer] * self.experts.per_layer

    def tiles(self, name: str) -> range:
        """The slabs of a trunk weight, in the order of its rows."""
        index = self._weight_index[name]
        return range(self._first_slabs[index], self._first_slabs[index + 1])

    def tile(self, slab: int) -> tuple[Weight, int, int]:
        """The weight, first row and number of rows of a trunk slab."""
        index = bisect_right(self._first_slabs, slab) - 1
        weight, rows = self._weights[index], self._tile_rows[index]
        first = (slab - self._first_slabs[index]) * rows
        return weight, first, min(rows, weight.form.rows - first)

    def windows(self, slab: int) -> tuple[Window, ...]:
        if slab < self.expert_slabs:
            first, runs = self.first_range(slab), self._runs[slab // self.experts.per_layer]
            return tuple([Window(first + run, 0, stop, at) for run, _, stop, at in runs])
        parts: list[tuple[int, int, int]] = []
        while slab:  # once, unless it is a bundle
            slab, own = divmod(slab, self._first_slabs[-1])
            weight, first, rows = self.tile(own)
            spans = zip(weight.tensors, weight.form.spans(first, rows), strict=True)
            parts += [(self._range_ids[tensor.name], *span) for tensor, span in spans]
        return _windows(parts)

    def bundle(self, rows: Sequence[int]) -> int:
        """One slab that has the windows of several tables' rows, in order.

        Its number has the rows' own slabs as digits, so any process can tell what it holds.
        """
        number = 0
        for slab in reversed(rows):
            number = number * self._first_slabs[-1] + slab
        return number

    def bundle_rows(self, table: str) -> int:
        """How many of that table's rows fit in a slot."""
        return self.slot_bytes // sum(map(_room, self.trunk[table].form.row_bytes))

    # Ranges

    def range_of(self, tensor: Tensor) -> int:
        """The range of a trunk tensor."""
        return self._range_ids[tensor.name]

    def first_range(self, expert_slab: int) -> int:
        """The range of an expert's first run; those of its other runs follow it."""
        position, expert = divmod(expert_slab, self.experts.per_layer)
        return self._first_ranges[position] + expert * len(self._run_sizes[position])

    def expert_of(self, index: int) -> tuple[int, int, int]:
        """The layer, expert and run of an expert's range."""
        position = bisect_right(self._first_ranges, index) - 1
        expert, run = divmod(index - self._first_ranges[position], len(self._run_sizes[position]))
        return self.experts.layers[position], expert, run

    def describe(self, index: int) -> Range:
        if index >= self.expert_ranges:
            return self._tensor_ranges[index - self.expert_ranges]
        layer, expert, number = self.expert_of(index)
        run = self.experts.runs[layer][number]
        size = self._run_sizes[self._layer_index[layer]][number]
        tensors = tuple(
            [Tensor(n.format(layer=layer, expert=expert), d, s) for n, d, s in run.tensors]
        )
        return Range(tensors, expert * size if run.stacked else 0, size, layer)

    def tensor_ranges(self) -> Iterator[tuple[int, Range]]:
        """The ranges of the trunk and the tower, each of which is one tensor."""
        return enumerate(self._tensor_ranges, self.expert_ranges)

    def trunk_ranges(self) -> Iterator[tuple[int, Range]]:
        return ((index, span) for index, span in self.tensor_ranges() if span.layer != TOWER)

    def layer_ranges(self, layer: int) -> Iterator[tuple[int, Range]]:
        """The ranges of that layer's experts, if it has any."""
        if layer in self._layer_index:
            position = self._layer_index[layer]
            for index in range(*self._first_ranges[position : position + 2]):
                yield index, self.describe(index)

    def range_sizes(self) -> list[int]:
        experts = [size for sizes in self._run_sizes for size in sizes * self.experts.per_layer]
        return experts + [r.size for r in self._tensor_ranges]
