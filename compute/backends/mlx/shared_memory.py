"""Handing slabs to Metal and to the CPU, which share the host's memory."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from deltafin_pipe.compute.backends.base import (
    BLOCK_ROWS,
    FEW_ROWS,
    Download,
    Expert,
    ExpertForm,
    Ids,
    Tile,
)
from deltafin_pipe.compute.backends.mlx import experts
from deltafin_pipe.compute.backends.mlx.experts import Output, Planes
from deltafin_pipe.compute.backends.mlx.kernels import jobs
from deltafin_pipe.compute.backends.mlx.kernels.products import BUFFERS
from deltafin_pipe.compute.backends.mlx.matrix import MlxMatrix, plane_dtypes
from deltafin_pipe.compute.kernels.matrix import landed_tiles, write_tiles
from deltafin_pipe.readers.ipc.ring import Ring
from deltafin_pipe.readers.tensors import Bytes, Floats, Form

# Metal chooses among kernels, which add in different orders, by whether the weights lie at a
# multiple of this. Those that do not are copied, so that shards and stores give the same logits.
_ALIGNMENT = 16
_BUFFER_PLACES = np.arange(BUFFERS, dtype=np.uint64)[:, None] << 32

Offsets = Sequence[int]


class CopiedSlots:
    """For the CPU, and for a Metal that cannot read the ring in place."""

    longest_wave: int | None = 32  # so that a prefill gives slots back as it goes
    lazy = copies_early = False
    runs_jobs = False

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self.started: list[list[mx.array]] = []  # the outputs of waves that may not have ended
        self._launch_waiting: Callable[[], None] | None = None

    @property
    def wave(self) -> int:
        """Stock operations are started wave by wave, which takes time. Jobs gather their own."""
        return 1 if self.runs_jobs else 4

    def upload(self, values: NDArray[Any]) -> mx.array:
        return mx.array(values)

    def download(self, arrays: Sequence[mx.array]) -> Download:
        arrays = [array.astype(mx.float32) for array in arrays]
        mx.async_eval(arrays)

        def finish() -> list[Floats]:
            mx.eval(arrays, self.started)
            self.started = []
            return list(map(np.array, arrays))

        return finish

    def settle(self, keep: int) -> None:
        if (count := len(self.started) - keep) > 0:
            self.collect()
            mx.eval(self.started[:count])
            del self.started[:count]

    def release(self, slots: int, frames: int) -> Collection[int]:
        self.started, self._launch_waiting = [], None
        return ()

    def gather(self, form: Form, waves: Iterable[Sequence[Tile]]) -> MlxMatrix:
        """The host writes into the planes. MLX might copy a whole one to update a slice of it."""
        planes = [mx.zeros(shape, mx.uint8) for shape in form.plane_shapes]
        mx.eval(planes)
        targets = [np.asarray(plane).reshape(-1) for plane in planes]
        write_tiles(form, landed_tiles(self._ring, waves), targets)
        typed = zip(planes, plane_dtypes(form.encoding), strict=True)
        return MlxMatrix(form.encoding, [plane.view(dtype) for plane, dtype in typed])

    def hold(self, planes: Sequence[Bytes]) -> list[mx.array]:
        return list(map(mx.array, planes))

    def experts(
        self, x: mx.array, top_k: int, form: ExpertForm, waves: Iterable[Sequence[Expert]]
    ) -> Iterator[list[Output]]:
        if self._suits_jobs(x, form):
            yield self._run_together(x, top_k, form, waves)
            return
        for wave in waves:
            work, done = [(e.picks, self._weights(e, form)) for e in wave], []
            for done in experts.run_each(x, top_k, form, work, self.upload):
                yield done
            self.started.append([values for _, values in done])
            if not self.lazy or x.shape[0] > BLOCK_ROWS:  # or it would hold a whole layer's arrays
                self.settle(1)

    def one_row(
        self,
        x: mx.array,
        weights: Floats,
        form: ExpertForm,
        waves: Iterable[Sequence[Expert]],
        before: mx.array | None,
    ) -> tuple[mx.array, mx.array] | None:
        return None

    def is_downloading(self) -> bool:
        return False

    def copy_early(self, form: ExpertForm, experts: Sequence[Expert]) -> None:
        pass

    def collect(self) -> None:
        if self._launch_waiting:
            self._launch_waiting()

    def _suits_jobs(self, x: mx.array, form: ExpertForm) -> bool:
        return self.runs_jobs and x.shape[0] <= FEW_ROWS and jobs.suits(form)

    def _run_together(
        self, x: mx.array, top_k: int, form: ExpertForm, waves: Iterable[Sequence[Expert]]
    ) -> list[Output]:
        """Experts start once they are half of the work that is left. So there are few launches,
        and little remains to be done when the last expert has been read.
        """
        left, outputs = x.shape[0] * top_k, jobs.PickOutputs(x, top_k, form, self.upload)
        waiting: list[tuple[Ids, tuple[mx.array, Offsets], list[mx.array]]] = []
        ready = 0  # picks of the experts that are waiting

        def launch() -> None:
            nonlocal left, ready
            while waiting:
                owns, located, readers = zip(*waiting[:BUFFERS], strict=True)
                del waiting[:BUFFERS]
                buffers, offsets = zip(*located, strict=True)
                places = np.array(offsets, np.uint64) + _BUFFER_PLACES[: len(offsets)]
                outputs.add(owns, places, buffers)
                mx.async_eval(outputs.values)
                for own in readers:
                    own += (outputs.values,)
            left, ready = left - ready, 0

        self._launch_waiting = launch
        for wave in waves:
            self.started.append([])
            for expert in wave:
                waiting += [(expert.picks, self.buffer(expert, form), self.started[-1])]
                ready += expert.picks.size
            if 2 * ready >= left:
                launch()
        launch()
        self._launch_waiting = None
        return [(outputs.picks, outputs.values)]

    def buffer(self, expert: Expert, form: ExpertForm) -> tuple[mx.array, Offsets]:
        """An array that holds the expert, and the aligned offset of each plane in it."""
        sizes = [size for part in form[:3] for size in part.plane_bytes]
        starts = list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))
        slot = np.frombuffer(self._ring.slot(expert.slot), np.uint8)
        copy, offsets = np.empty(starts.pop(), np.uint8), expert.gate + expert.up + expert.down
        for start, at, size in zip(starts, offsets, sizes, strict=True):
            copy[start : start + size] = slot[at : at + size]
        return mx.array(copy), starts

    def _weights(self, expert: Expert, form: ExpertForm) -> Planes:
        gate = self._planes(expert.slot, expert.gate, form.gate)
        down = self._planes(expert.slot, expert.down, form.down)
        if form.interleaved:
            return gate, down
        up = self._planes(expert.slot, expert.up, form.up)
        if experts.can_stack(form):
            return [mx.stack(pair) for pair in zip(gate, up, strict=True)], down
        return gate, up, down

    def _planes(self, slot: int, offsets: Sequence[int], form: Form) -> list[mx.array]:
        layout = zip(offsets, form.plane_shapes, plane_dtypes(form.encoding), strict=True)
        return [
            self._read(slot, offset, rows * size).view(dtype).reshape(rows, -1)
            for offset, (rows, size), dtype in layout
        ]

    def _read(self, slot: int, offset: int, size: int) -> mx.array:
        return mx.array(np.frombuffer(self._ring.slot(slot), np.uint8, size, offset))


class _Wraps(dict[int, mx.array]):
    """Each slot as an array that shares its memory."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring

    def __missing__(self, slot: int) -> mx.array:
        self[slot] = mx.asarray(np.frombuffer(self._ring.slot(slot), np.uint8), copy=False)
        return self[slot]


class AliasedSlots(CopiedSlots):
    """Metal reads the ring in place.

    Each slot is wrapped once, since a wrap makes a Metal buffer and commits a residency set.
    Holding the wrap also keeps MLX from donating the slot as some operation's output. The views
    of an expert's planes are kept too, as they suit any expert that lands at the same offsets.
    """

    lazy = True

    def __init__(self, ring: Ring) -> None:
        super().__init__(ring)
        self._wraps = _Wraps(ring)
        self._views: dict[int, tuple[object, Planes]] = {}  # by slot, with what they are views of

    def release(self, slots: int, frames: int) -> Collection[int]:
        """Metal unwires a slot when the last array that views it is gone."""
        for slot in [slot for slot in self._wraps if slot >= slots]:
            del self._wraps[slot]
        self._views = {slot: views for slot, views in self._views.items() if slot < slots}
        return super().release(slots, frames)

    def _weights(self, expert: Expert, form: ExpertForm) -> Planes:
        slot, layout = expert.slot, (form, expert.gate, expert.up, expert.down)
        if slot in self._views and self._views[slot][0] == layout:
            return self._views[slot][1]
        if any(offset % _ALIGNMENT for offset in expert.gate + expert.up + expert.down):
            return super()._weights(expert, form)
        if not experts.can_stack(form):
            views = super()._weights(expert, form)
        elif all(gate < up for gate, up in zip(expert.gate, expert.up, strict=True)):
            views = self._stacked(expert, form.gate), self._planes(slot, expert.down, form.down)
        else:
            return super()._weights(expert, form)
        self._views[slot] = layout, views
        return views

    def buffer(self, expert: Expert, form: ExpertForm) -> tuple[mx.array, Offsets]:
        offsets = expert.gate + expert.up + expert.down
        phase = _shared_phase(offsets, form)
        if phase is None:
            return super().buffer(expert, form)
        if phase:
            return self._wraps[expert.slot][phase:] + 0, [offset - phase for offset in offsets]
        return self._wraps[expert.slot], offsets

    def _stacked(self, expert: Expert, form: Form) -> list[mx.array]:
        """Gate and up as a batch of two, without moving either."""
        planes = []
        layout = expert.gate, expert.up, form.row_bytes, plane_dtypes(form.encoding)
        for gate, up, row, dtype in zip(*layout, strict=True):
            span = self._read(expert.slot, gate, up - gate + form.rows * row).view(dtype)
            width = row // dtype.size
            strides = ((up - gate) // dtype.size, width, 1)
            planes.append(mx.as_strided(span, (2, form.rows, width), strides))
        return planes

    def _read(self, slot: int, offset: int, size: int) -> mx.array:
        part = self._wraps[slot][offset : offset + size]
        # A view does not move the bytes, but a sum lands in a new buffer.
        return part + 0 if offset % _ALIGNMENT else part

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


@lru_cache(4096)
def _shared_phase(offsets: tuple[int, ...], form: ExpertForm) -> int | None:
    """By how much all the codes miss the alignment that jobs need, or None if they differ.

    Scales and biases need only their own alignment. Small planes of them rarely have more.
    """
    needed = _alignments(form)
    phase = offsets[0] % needed[0]
    misses = [at < phase or (at - phase) % size for at, size in zip(offsets, needed, strict=True)]
    return None if any(misses) else phase


@lru_cache
def _alignments(form: ExpertForm) -> list[int]:
    others = ([dtype.size for dtype in plane_dtypes(part.encoding)[1:]] for part in form[:3])
    return [size for own in others for size in (jobs.alignment(form), *own)]
