"""The trunk: matrices that are kept, and matrices that stream through the ring on every pass."""

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from deltafin_pipe.compute.backends.base import Array, Backend, Ids, Matrix, Tile
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.slabs import SlabClient
from deltafin_pipe.readers.ipc.ring import Ring
from deltafin_pipe.readers.layout import Weight
from deltafin_pipe.readers.tensors import Floats, decode


class StreamingTrunk:
    def __init__(
        self, family: Family, ops: Backend, slabs: SlabClient, streamed: Collection[str]
    ) -> None:
        self._family, self._layout, self._ops, self._slabs = family, family.layout, ops, slabs
        weights = self._layout.trunk.values()
        self._streamed = [weight for weight in weights if weight.name in streamed]
        self.streaming_layers = {weight.layer for weight in self._streamed}
        self._kept: dict[str, Matrix] = {}
        self._vectors: dict[str, Array] = {}
        self.host_vectors: dict[str, Floats] = {}
        self._table = next(weight for weight in weights if weight.role == "table")
        self._tied_head: Matrix | None = None

    def load(self, ring: Ring, report: Callable[[int, int], None]) -> None:
        streamed = {weight.name for weight in self._streamed}
        weights = [
            weight
            for weight in self._layout.trunk.values()
            if weight.role != "table" and weight.name not in streamed
        ]
        self._expect(weights)
        done, total = 0, sum(weight.form.nbytes for weight in weights)
        for weight in weights:
            if weight.role == "vector":
                self.host_vectors[weight.name] = self._read_vector(weight, ring)
            else:
                self._kept[weight.name] = self.matrix(weight.name)
                if weight.tensors == self._table.tensors:
                    self._tied_head = self._kept[weight.name]
            done += weight.form.nbytes
            report(done, total)
        self.host_vectors = self._family.prepare(self.host_vectors)
        self._vectors = {name: self._ops.vector(v) for name, v in self.host_vectors.items()}

    def expect_pass(self, from_layer: int = 0) -> None:
        """Have the streamed matrices read ahead, in the order of their use."""
        if self._streamed:
            # Those that the router has parked in the ring need no more reading.
            pinned, tiles = self._slabs.all_pinned, self._layout.tiles
            self._streamed = [w for w in self._streamed if not pinned(tiles(w.name))]
            self.streaming_layers = {weight.layer for weight in self._streamed}
            self._expect([w for w in self._streamed if w.layer is None or w.layer >= from_layer])

    def vector(self, name: str) -> Array:
        return self._vectors[name]

    def matrix(self, name: str) -> Matrix:
        if name in self._kept:
            return self._kept[name]
        return self._ops.gather(self._layout.trunk[name].form, self._tiles(name))

    def linear(self, x: Array, name: str, precise: bool = False) -> Array:
        if name in self._kept:
            return self._ops.linear(x, self._kept[name], precise)
        form = self._layout.trunk[name].form
        return self._ops.linear_streamed(x, form, self._tiles(name), precise)

    def embed(self, ids: Ids) -> Array:
        if self._tied_head is not None:
            return self._ops.lookup(self._tied_head, ids)
        distinct, positions = np.unique(ids, return_inverse=True)
        slabs = (self._layout.tiles(self._table.name).start + distinct).tolist()
        row_of = {slab: row for row, slab in enumerate(slabs)}
        waves = (
            [Tile(lent.slot, lent.offsets, row_of[lent.slab], 1) for lent in wave]
            for wave in self._slabs.borrow(slabs)
        )
        rows = self._ops.gather(self._table.form._replace(rows=len(slabs)), waves)
        return self._ops.lookup(rows, positions)

    def _expect(self, weights: Sequence[Weight]) -> None:
        self._slabs.expect([slab for w in weights for slab in self._layout.tiles(w.name)])

    def _tiles(self, name: str) -> Iterator[list[Tile]]:
        for wave in self._slabs.borrow(self._layout.tiles(name)):
            yield [Tile(x.slot, x.offsets, *self._layout.tile(x.slab)[1:]) for x in wave]

    def _read_vector(self, weight: Weight, ring: Ring) -> Floats:
        values = np.empty(weight.form.rows, np.float32)
        for wave in self._tiles(weight.name):
            for slot, (offset,), first, rows in wave:
                size = rows * weight.form.row_bytes[0]
                plane = np.frombuffer(ring.slot(slot), np.uint8, size, offset)
                values[first : first + rows] = decode(weight.form.encoding, 1, [plane]).ravel()
        return values
