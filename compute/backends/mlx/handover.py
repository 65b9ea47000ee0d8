"""How bytes reach MLX: slabs from the ring, and small arrays from NumPy and back.

This file has the interface, and its form for Metal and the CPU, which share the host's memory.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from deltafin_pipe.compute.backends.base import Expert, ExpertForm, Tile
from deltafin_pipe.compute.backends.mlx import device
from deltafin_pipe.compute.backends.mlx.matrix import MlxMatrix, plane_dtypes
from deltafin_pipe.readers.ipc.ring import Ring
from deltafin_pipe.readers.tensors import Floats, Form
from deltafin_pipe.readers.util.logs import log

Run = Callable[[Expert, MlxMatrix, MlxMatrix, MlxMatrix], mx.array]
"""Builds an expert's output from its gate, up and down."""
_WORD = 4  # bytes in the widest element of a plane


class Handover(Protocol):
    wave: int
    longest_wave: int | None

    def upload(self, values: NDArray[Any]) -> mx.array:
        """Of float32 or int32 values."""

    def download(self, arrays: Sequence[mx.array], others: Sequence[mx.array]) -> list[Floats]:
        """The values of float32 arrays. `others` are evaluated with them."""

    def gather(self, form: Form, waves: Iterable[Sequence[Tile]]) -> MlxMatrix: ...

    def experts(self, wave: Sequence[Expert], form: ExpertForm, run: Run) -> list[mx.array]:
        """What `run` gives for each. It returns when their slots may go back."""


class CopiedSlots:
    """A slot may go back only once everything that reads it has been evaluated."""

    wave = 4  # each costs an evaluation
    longest_wave: int | None = None

    def __init__(self, ring: Ring) -> None:
        self._ring = ring

    def upload(self, values: NDArray[Any]) -> mx.array:
        return mx.array(values)

    def download(self, arrays: Sequence[mx.array], others: Sequence[mx.array]) -> list[Floats]:
        mx.eval(*arrays, *others)
        return [np.array(array) for array in arrays]

    def gather(self, form: Form, waves: Iterable[Sequence[Tile]]) -> MlxMatrix:
        # With a spare row no tile replaces a whole plane, which MLX would alias and not copy.
        shapes = zip(form.row_bytes, plane_dtypes(form.encoding), strict=True)
        planes = [mx.zeros((form.rows + 1, row // dtype.size), dtype) for row, dtype in shapes]
        for wave in waves:
            for slot, offsets, first, rows in wave:
                tile = self._matrix(slot, offsets, form._replace(rows=rows))
                for plane, part in zip(planes, tile.planes, strict=True):
                    plane[first : first + rows] = part
            self.settle(planes)
        return MlxMatrix(form.encoding, [plane[: form.rows] for plane in planes])

    def experts(self, wave: Sequence[Expert], form: ExpertForm, run: Run) -> list[mx.array]:
        outputs = [
            run(
                expert,
                self._matrix(expert.slot, expert.gate, form.gate),
                self._matrix(expert.slot, expert.up, form.up),
                self._matrix(expert.slot, expert.down, form.down),
            )
            for expert in wave
        ]
        self.settle(outputs)
        return outputs

    def settle(self, outputs: Sequence[mx.array]) -> None:
        mx.eval(*outputs)

    def _matrix(self, slot: int, offsets: Sequence[int], form: Form) -> MlxMatrix:
        layout = zip(offsets, form.row_bytes, plane_dtypes(form.encoding), strict=True)
        planes = [
            self._read(slot, offset, form.rows * row).view(dtype).reshape(form.rows, -1)
            for offset, row, dtype in layout
        ]
        return MlxMatrix(form.encoding, planes)

    def _read(self, slot: int, offset: int, size: int) -> mx.array:
        return mx.array(np.frombuffer(self._ring.slot(slot), np.uint8, size, offset))


class AliasedSlots(CopiedSlots):
    """Metal reads the ring in place.

    Each slot is wrapped once, since a wrap makes a Metal buffer and commits a residency set.
    Holding the wrap also keeps MLX from donating the slot as some operation's output.
    """

    def __init__(self, ring: Ring) -> None:
        super().__init__(ring)
        self._wraps: dict[int, mx.array] = {}

    def _read(self, slot: int, offset: int, size: int) -> mx.array:
        if slot not in self._wraps:
            memory = np.frombuffer(self._ring.slot(slot), np.uint8)
            self._wraps[slot] = mx.asarray(memory, copy=False)
        part = self._wraps[slot][offset : offset + size]
        # Metal cannot load a word from an odd address, and MLX's own checkpoints are not padded.
        # A view does not move the bytes, but a sum lands in a new buffer.
        return part + 0 if offset % _WORD else part

    def works(self) -> bool:
        """Whether an operation sees a byte that changed after the wrap. No slot may be in use."""
        seen = []
        for value in (1, 2):
            self._ring.slot(0)[0] = value
            try:
                byte = self._read(0, 0, 1) + 1
            except (ValueError, RuntimeError):
                return False
            mx.eval(byte)
            seen.append(byte.item())
        return seen == [2, 3]


def open_handover(ring: Ring) -> Handover:
    if device.kind() == "cuda":
        from deltafin_pipe.compute.backends.mlx.cuda.card import Card
        from deltafin_pipe.compute.backends.mlx.cuda.frames import Frames

        return Frames(ring, Card())
    aliased = AliasedSlots(ring)
    if aliased.works():
        return aliased
    if device.kind() == "metal":
        log.warning("Metal cannot read the ring in place, so every slab is copied, which is slower")
    return CopiedSlots(ring)
