"""The trunk: matrices that are kept, plain or packed, and those that stream on every pass.

Beside a card, a matrix may also be *hosted*: kept in the host's memory.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from deltafin_pipe.compute.backends.base import FEW_ROWS, Array, Backend, Ids, Matrix, Tile
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.fusing import FusedStep, Step
from deltafin_pipe.compute.products import Part, side_by_side, trunk_products
from deltafin_pipe.compute.residency import Residency, band_bytes, packed_bytes
from deltafin_pipe.compute.slabs import SlabClient
from deltafin_pipe.compute.tiles import Tiles
from deltafin_pipe.readers.ipc.messages import Account
from deltafin_pipe.readers.ipc.ring import Ring
from deltafin_pipe.readers.tensors import Floats, Form
from deltafin_pipe.util.logs import log
from deltafin_pipe.util.progress import OnProgress
from deltafin_pipe.util.units import format_size


class StreamingTrunk:
    def __init__(
        self, family: Family, ops: Backend, slabs: SlabClient, residency: Residency
    ) -> None:
        self._family, self._layout, self.ops, self._slabs = family, family.layout, ops, slabs
        self._residency, self._tiles = residency, Tiles(family.layout, slabs)
        self._products = trunk_products(family)
        self._parts = [part for parts in self._products.values() for part in parts]
        self._ready: dict[Part, Matrix] = {}  # on the device: kept, or hosted and cached
        self._hosted: dict[Part, Matrix] = {}
        self._streamed: dict[Part, None] = {}  # a set, in order of use
        self._held: list[Part] | None = None  # hosted or streamed, and in `_ready` for one layer
        self.borrows_after_gate: set[int | None] = set()  # layers
        self._steps: dict[Step, FusedStep] = {}
        self._vectors: dict[str, Array] = {}
        self.vector: Callable[[str], Array] = self._vectors.__getitem__
        self.host_vectors: dict[str, Floats] = {}
        self._table = next(w for w in self._layout.trunk.values() if w.role == "table")
        self._tied_head: Matrix | None = None
        self._kept_buffers, self._band_buffers = 0, 2 * band_bytes(family) * bool(residency.packed)

    # Loading

    def load(self, ring: Ring, report: OnProgress) -> None:
        self._ring = ring
        vectors = [weight for weight in self._layout.trunk.values() if weight.role == "vector"]
        kept = [part for part in self._parts if part.names[0] not in self._residency.streamed]
        kept.sort(key=_largest_first)
        self._tiles.expect([*vectors, *(weight for part in kept for weight in part.weights)])
        flat = {weight.name: self._tiles.read_vector(weight, ring) for weight in vectors}
        self.host_vectors = self._family.prepare(flat)
        self._vectors.update({name: self.ops.vector(v) for name, v in self.host_vectors.items()})
        done, total = 0, sum(part.form.nbytes for part in kept)
        slack = [self._residency.slack, self._residency.host_slack]
        for part in kept:
            hosted = part.names[0] in self._residency.hosted
            slack[hosted] = self._keep(part, slack[hosted], hosted)
            done += part.form.nbytes
            report(done, total)
        self._sort_out()
        if dropped := sum(part.form.nbytes for part in set(kept) & set(self._streamed)):
            log.warning(
                f"{format_size(dropped)} of the trunk packs too poorly to fit, so it is read for "
                "every token: lower --cache to make room for it"
            )

    def residence(self) -> tuple[dict[Part, int], list[Part], dict[Part, int]]:
        """As loaded: the device's matrices with their sizes, the others, and the hosted ones."""
        kept, hosted = (
            {part: int(held[part].nbytes) for part in self._parts if part in held}
            for held in (self._ready, self._hosted)
        )
        return kept, [part for part in self._parts if part not in kept], hosted

    def cache(self, parts: Collection[Part]) -> None:
        """Of the hosted matrices, have just these on the device too. Not within a layer."""
        for part in self._hosted.keys() - parts:
            self._ready.pop(part, None)
        try:
            for part in parts:
                self._ready[part] = self._whole(part)
        finally:
            self._sort_out()

    def spill(self, parts: Collection[Part]) -> None:
        """Free these matrices, which stream until they are regained. Not within a layer."""
        for part in parts:
            self._ready.pop(part, None)
        self._sort_out()

    def regain(self, parts: Collection[Part]) -> None:
        ordered = sorted((part for part in self._parts if part in parts), key=_largest_first)
        self._slabs.begin("load")
        self._tiles.expect([weight for part in ordered for weight in part.weights])
        try:
            for part in ordered:
                self._keep(part, sys.maxsize)  # it packs as it did before
        finally:
            self._sort_out()

    def _sort_out(self) -> None:
        kept = self._ready.keys() | self._hosted.keys()
        self._streamed = dict.fromkeys(part for part in self._parts if part not in kept)
        self.borrows_after_gate = {part.layer for part in self._streamed if part.after_gate}
        tied = (m for p, m in self._ready.items() if p.weights[0].tensors == self._table.tensors)
        self._tied_head = next(tied, None)

    def _keep(self, part: Part, slack: int, hosted: bool = False) -> int:
        """Returns the slack that is left. A matrix that would overdraw it is left to stream."""
        ops, form, waves = self.ops, part.form, self._tiles.waves(part.weights)
        packed = part.names[0] in self._residency.packed
        if hosted:
            matrix = ops.gather_on_host(form, waves, packed)
        else:
            matrix = (ops.gather_packed if packed else ops.gather)(form, waves)
        excess = int(matrix.nbytes) - packed_bytes(form) if packed else 0
        if excess > slack:
            return slack + packed_bytes(form)
        (self._hosted if hosted else self._ready)[part] = matrix
        return slack - excess

    # A pass

    def for_pass(self, account: Account, from_layer: int = 0) -> "StreamingTrunk":
        """Have the streamed matrices read ahead, in the order of their use."""
        self._slabs.begin(account)
        # In a prefill, freed activations would fill the room that the plan gave decode's buffers.
        buffers = self._residency.buffers if account == "decode" else self._band_buffers
        if buffers != self._kept_buffers:
            self.ops.keep_buffers(buffers)
            self._kept_buffers = buffers
        if self._streamed:
            due = [p for p in self._streamed if p.layer is None or p.layer >= from_layer]
            self._tiles.expect([weight for part in due for weight in part.weights])
        return self

    @property
    def streams(self) -> bool:
        """Whether the device lacks any matrix, which each pass then reads from elsewhere."""
        return len(self._ready) < len(self._parts)

    def keeps(self, name: str) -> bool:
        """Whether that product needs nothing from the drives."""
        return self._streamed.keys().isdisjoint(self._products[name])

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Keep the matrices that reach the device meanwhile, so that each comes only once."""
        self._held = held = list[Part]()
        try:
            yield
        finally:
            self._held = None
            for part in held:
                del self._ready[part]

    def matrix(self, name: str) -> Matrix:
        return self._whole(self._products[name][0])

    def linear(self, x: Array, name: str, precise: bool = False) -> Array:
        parts, outputs = self._products[name], []
        if len(parts) == 1 and (matrix := self._ready.get(parts[0])) is not None:
            return self.ops.linear(x, matrix, precise)
        for part in parts:
            if part in self._ready or self._held is not None:
                outputs.append(self.ops.linear(x, self._whole(part), precise))
            elif (matrix := self._for_cpu(part, x.shape[0])) is not None:
                outputs.append(self.ops.linear(x, matrix, precise))
            elif part in self._hosted:
                outputs.append(self.ops.linear(x, self._whole(part), precise))
                self.ops.pace(outputs[-1])  # this product runs while the next matrix is copied
            else:
                tiles = self._tiles.waves(part.weights)
                outputs.append(self.ops.linear_streamed(x, part.form, tiles, precise))
        return side_by_side(self.ops, outputs)

    def fused(self, step: Step, *args: Any) -> Any:
        """`step(trunk, *args)`, compiled where that pays: on a GPU, for a few rows."""
        if not self.ops.compiles:
            return step(self, *args)
        first = args[0]
        while type(first) in (list, tuple):
            first = first[0]
        if first.shape[0] > FEW_ROWS:
            return step(self, *args)
        if step not in self._steps:
            self._steps[step] = FusedStep(self.ops, self._products, self._vectors, step, args)
        fused, ready = self._steps[step], self._ready
        matrices = [
            ready[part] if part in ready else self._operand(part, first.shape[0], fused)
            for part in fused.parts
        ]
        return fused.run(matrices, fused.vectors, *args)

    def table_rows(self, name: str, rows: Ids) -> Floats:
        return self._tiles.read_rows(name, rows, self._ring)

    def embed(self, ids: Ids) -> Array:
        if self._tied_head is not None:
            return self.ops.lookup(self._tied_head, ids)
        distinct, positions = np.unique(ids, return_inverse=True)
        slabs = (self._layout.tiles(self._table.name).start + distinct).tolist()
        row_of = {slab: row for row, slab in enumerate(slabs)}
        waves = (
            [Tile(place.slot, place.offsets, row_of[place.slab], 1) for place in wave]
            for wave in self._slabs.borrow(slabs)
        )
        rows = self.ops.gather(self._table.form._replace(rows=len(slabs)), waves)
        return self.ops.lookup(rows, positions)

    def _operand(self, part: Part, rows: int, step: FusedStep) -> Matrix:
        matrix = None if part in step.whole else self._for_cpu(part, rows)
        return self._whole(part) if matrix is None else matrix

    def _for_cpu(self, part: Part, rows: int) -> Matrix | None:
        return self.ops.for_cpu(self._hosted[part], rows) if part in self._hosted else None

    def _whole(self, part: Part) -> Matrix:
        if part in self._ready:
            return self._ready[part]
        if part in self._hosted:
            matrix = self.ops.to_device(self._hosted[part])
        else:
            matrix = self.ops.gather(part.form, self._tiles.waves(part.weights))
        if self._held is not None:
            self._ready[part] = matrix
            self._held.append(part)
        return matrix


def _largest_first(part: Part) -> tuple[int, Form]:
    """The order of loading. A matrix is packed in a copy, for which there is most room early."""
    return -part.form.nbytes, part.form
