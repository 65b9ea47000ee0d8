"""Handing slabs to a CUDA card: its copy engine moves them while kernels run on earlier ones.

An expert is copied from its slot into a *frame*, three matrices on the card that are allocated
once and overwritten behind MLX's back. Copies take turns in a few staging frames. When the router
gives an expert a place on the card, its frame changes places with the one that was there, and the
expert is later lent without a slot. A predicted expert is copied before its layer's gate is
known, and is found again if its staging frame has not had another turn.

Two rules keep this sound. A kernel waits on the card for the copies that it reads, so the host need
not. No copy starts before the last kernel that reads its frame has ended.

Experts with few rows each run together, in a kernel that is given their addresses. Any other
expert runs by itself, in stock operations. Where the bus would hold a pass of a few rows up, the
CPU takes some of its experts (`cpu_experts`).

For one row, those kernels read the addresses from pinned memory when they run. So the graph up to
the next gate is built first, while the drives read, and the experts are *collected* only when
something is about to be evaluated.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import accumulate, chain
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
    Tile,
)
from deltafin_pipe.compute.backends.mlx import STAGING_FRAMES, experts, fused
from deltafin_pipe.compute.backends.mlx.cuda.card import Card
from deltafin_pipe.compute.backends.mlx.cuda.cpu_experts import CpuExperts
from deltafin_pipe.compute.backends.mlx.cuda.driver import Driver
from deltafin_pipe.compute.backends.mlx.experts import Output, Planes
from deltafin_pipe.compute.backends.mlx.kernels import jobs, steps
from deltafin_pipe.compute.backends.mlx.kernels.products import JOB_WORDS
from deltafin_pipe.compute.backends.mlx.matrix import MlxMatrix, plane_dtypes
from deltafin_pipe.compute.kernels.matrix import OWN_PAGES
from deltafin_pipe.readers.ipc.ring import Ring
from deltafin_pipe.readers.tensors import Bytes, Floats, Form
from deltafin_pipe.util.logs import log

_AT_ONCE = STAGING_FRAMES // 2  # are copied, while the kernels of the other half run
_ALIGNMENT = 256
_PINNED_FOR_MLX = 1 << 29


class _CardFrame:
    """Its planes are in the order of a slot's, so that one copy can move those that adjoin."""

    def __init__(self, card: Card, form: ExpertForm, offsets: Sequence[int]) -> None:
        sizes = [size for part in form[:3] for size in part.plane_bytes]
        starts, end = {}, 0  # by offset, as interleaved gate and up are the same planes
        for offset, size in sorted(set(zip(offsets, sizes, strict=True))):
            starts[offset] = end
            end += size + -size % _ALIGNMENT
        ((self._memory, address),) = card.allocate([(1, end)])
        self.form = form
        self.copied_early: int | None = None  # the slab that was copied into it early
        self._spans = [(starts[at], starts[at] + n) for at, n in zip(offsets, sizes, strict=True)]
        self.addresses = [address + start for start, _ in self._spans]  # gate's, up's, then down's
        self._planes = [(n, self.addresses[n], sizes[n]) for n in map(offsets.index, starts)]

    @cached_property
    def planes(self) -> Planes:
        raw = (self._memory[0, start:stop] for start, stop in self._spans)
        planes = [_typed(part, [next(raw) for _ in part.plane_bytes]) for part in self.form[:3]]
        return planes[::2] if self.form.interleaved else planes

    def copies(self, source: int, offsets: Sequence[int]) -> list[list[int]]:
        """The target, source and size of each."""
        copies: list[list[int]] = []
        for plane, target, size in self._planes:
            origin = source + offsets[plane]
            if copies and target - copies[-1][0] == origin - copies[-1][1] == copies[-1][2]:
                copies[-1][2] += size
            else:
                copies.append([target, origin, size])
        return copies


_Placed = list[tuple[Expert, _CardFrame]]


class Frames:
    wave = 1  # the last copy of a layer delays its kernels, so it should be short
    longest_wave: int | None = _AT_ONCE
    lazy = copies_early = True
    runs_jobs = False
    cpu: CpuExperts | None = None

    def __init__(self, ring: Ring, card: Card) -> None:
        self.card, self._driver = card, card.driver
        self._ring, self._ring_at = ring, np.frombuffer(ring.memory, np.uint8).ctypes.data
        self._ring_end = self._ring_at + len(ring.memory)
        self._pinned: dict[int, int] = {}  # sizes, by address
        weakref.finalize(self, _unpin, card.driver, self._pinned, ring)
        self._can_pin = True
        self._kept: dict[int, _CardFrame] = {}
        self._staging: dict[ExpertForm, deque[_CardFrame]] = defaultdict(deque)  # oldest first
        self._readers: dict[_CardFrame, Any] = {}  # the last arrays to read each, maybe unfinished
        self._marks: list[int] = []  # the driver's, after each wave whose copies may not have ended
        self._uncollected: Callable[[], None] | None = None
        self._table_in_use = False

    def upload(self, values: NDArray[Any]) -> mx.array:
        return self.card.upload(values)

    def download(self, arrays: Sequence[mx.array]) -> Download:
        self.collect()
        download = self.card.download(arrays)

        def finish() -> list[Floats]:
            results = download()
            self._all_have_ended()
            return results

        return finish

    def _all_have_ended(self) -> None:
        self._readers, self._marks, self._table_in_use = {}, [], False
        if self.cpu:
            self.cpu.have_ended()

    def collect(self) -> None:
        if collect := self._uncollected:
            self._uncollected = None
            collect()

    def settle(self, keep: int) -> None:
        self.collect()
        if (count := len(self._marks) - keep) > 0:
            self._driver.wait(max(self._marks[:count]))
            del self._marks[:count]
            if self.cpu:
                self.cpu.settle()

    def release(self, slots: int, frames: int) -> Collection[int]:
        """The frames at the highest addresses go, so that large arrays fit where they were."""
        self._driver.wait(self._driver.mark())
        self._uncollected = None
        self._all_have_ended()
        gone = range(self._ring_at + slots * self._ring.slot_bytes, self._ring_end)
        self._unpin([address for address in self._pinned if address in gone])
        kept = self._kept
        if going := sorted(kept, key=lambda number: kept[number].addresses[0])[frames:]:
            lowest = min(kept.pop(number).addresses[0] for number in going)
            for form, staging in self._staging.items():
                self._staging[form] = deque(f for f in staging if f.addresses[0] < lowest)
        return set(kept)

    def gather(self, form: Form, waves: Iterable[Sequence[Tile]]) -> MlxMatrix:
        self.collect()
        planes = self.card.allocate(form.plane_shapes)
        for wave in waves:
            for slot, offsets, first, rows in wave:
                source, spans = self._slot_address(slot), form.spans(first, rows)
                for (_, address), offset, (start, stop) in zip(planes, offsets, spans, strict=True):
                    self._driver.copy(address + start, source + offset, stop - start)
            self._driver.wait(self._driver.mark())
        return MlxMatrix(form.encoding, _typed(form, [plane for plane, _ in planes]))

    def hold(self, planes: Sequence[Bytes]) -> list[mx.array]:
        held = self.card.allocate([(plane.shape[0], plane.shape[1]) for plane in planes])
        for (_, address), plane in zip(held, planes, strict=True):
            self._driver.copy(address, plane.ctypes.data, plane.nbytes)
        self._driver.wait(self._driver.mark())
        return [array for array, _ in held]

    def experts(
        self, x: mx.array, top_k: int, form: ExpertForm, waves: Iterable[Sequence[Expert]]
    ) -> Iterator[list[Output]]:
        self.collect()
        x = mx.contiguous(x)
        most = FEW_ROWS if self.runs_jobs and jobs.suits(form) else 0
        if x.shape[0] <= most:
            outputs = jobs.PickOutputs(x, top_k, form, self.upload)
            waves = self.cpu.share(form, waves, outputs) if self.cpu else waves
            for placed in self._place(form, waves, False, self._start_cpu_and_wait):
                outputs.add([expert.picks for expert, _ in placed], _places(placed))
                mx.async_eval(outputs.values)
                self._readers.update({frame: outputs.values for _, frame in placed})
            yield [(outputs.picks, outputs.values)]
            return
        for placed in self._place(form, waves, True, self.card.after_copies):
            if light := [pair for pair in placed if len(pair[0].picks) <= most]:
                yield self._run_together(x, top_k, form, light)
            if heavy := [pair for pair in placed if len(pair[0].picks) > most]:
                yield from self._run_each(x, top_k, form, heavy)

    def _start_cpu_and_wait(self) -> None:
        if self.cpu:
            self.cpu.start()
        self.card.after_copies()

    def one_row(
        self,
        x: mx.array,
        weights: Floats,
        form: ExpertForm,
        waves: Iterable[Sequence[Expert]],
        before: mx.array | None,
    ) -> tuple[mx.array, mx.array] | None:
        top_k = weights.shape[1]
        if top_k > _AT_ONCE or not (self.runs_jobs and jobs.suits(form)):
            return None
        if self.cpu and self.cpu.would_help(form, top_k):
            return None
        waves = self.cpu.share(form, waves, None) if self.cpu else waves
        if self._table_in_use:
            self.download([x])()
        before = jobs.zeros((1, top_k, form.down.rows), x.dtype) if before is None else before
        outputs, total = _one_row_function(self.card.read_table, form)(x, before)

        def collect() -> None:
            placed = list(chain(*self._place(form, waves, False, self.card.signal_copies)))
            picks = np.array([expert.picks.item() for expert, _ in placed], np.intp)
            table = jobs.job_table(form, _places(placed), 0, top_k, picks)
            self.card.write_table(table.reshape(-1), weights[0])
            mx.async_eval(total)
            self._readers.update({frame: total for _, frame in placed})

        self._uncollected, self._table_in_use = collect, True
        return outputs, total

    def is_downloading(self) -> bool:
        return self.card.is_downloading()

    def copy_early(self, form: ExpertForm, experts: Sequence[Expert]) -> None:
        self.collect()
        staging = self._staging[form]
        for expert in experts:
            frame = self._fill(expert, form, staging)
            frame.copied_early = expert.slab
            staging.append(frame)

    def _place(
        self,
        form: ExpertForm,
        waves: Iterable[Sequence[Expert]],
        wave_by_wave: bool,
        fence: Callable[[], None],
    ) -> Iterator[_Placed]:
        """Groups of experts with their frames. `fence` has the next kernels wait for copies."""
        kept, staging = self._kept, self._staging[form]
        placed: _Placed = []
        copied = 0  # of those placed

        def group() -> _Placed:
            nonlocal placed, copied
            if copied:
                fence()
            ready, placed, copied = placed, [], 0
            return ready

        for wave in waves:
            arrived = False
            for expert in wave:
                if expert.frame and expert.frame.filled:
                    placed.append((expert, kept[expert.frame.number]))
                    continue
                if copied == _AT_ONCE:
                    yield group()
                frame = _take_copied_early(expert, staging) or self._fill(expert, form, staging)
                frame.copied_early = None
                placed.append((expert, frame))
                copied, arrived = copied + 1, True
                if not expert.frame:
                    staging.append(frame)
                    continue
                # After a resize, a frame may pass to a layer whose experts have another form.
                if (old := kept.get(expert.frame.number)) and old.form == form:
                    staging.append(old)
                kept[expert.frame.number] = frame
            self._marks.append(self._driver.mark() if arrived else 0)
            if placed and wave_by_wave:
                yield group()
        if placed:
            yield group()

    def _run_each(
        self, x: mx.array, top_k: int, form: ExpertForm, placed: _Placed
    ) -> Iterator[list[Output]]:
        work, done = [(expert.picks, frame.planes) for expert, frame in placed], []
        for done in experts.run_each(x, top_k, form, work, self.upload):
            yield done
        if x.shape[0] > BLOCK_ROWS:  # the readers of kept frames would hold a whole layer's outputs
            mx.eval(*self._readers.values())
            self._readers = {}
        last = [values for _, values in done]
        self._readers.update({frame: last for _, frame in placed})

    def _run_together(
        self, x: mx.array, top_k: int, form: ExpertForm, placed: _Placed
    ) -> list[Output]:
        picks, places = jobs.by_pick([expert.picks for expert, _ in placed], _places(placed))
        table = jobs.job_table(form, places, picks // top_k, len(picks))
        values = jobs.run_jobs(form, self.upload(table), x)
        mx.async_eval(values)
        self._readers.update({frame: values for _, frame in placed})
        return [(picks, values)]

    def _fill(self, expert: Expert, form: ExpertForm, staging: deque[_CardFrame]) -> _CardFrame:
        """Take a frame out of staging, and start a copy into it."""
        offsets, full = expert.gate + expert.up + expert.down, len(staging) == STAGING_FRAMES
        frame = staging.popleft() if full else _CardFrame(self.card, form, offsets)
        if (reader := self._readers.pop(frame, None)) is not None:
            mx.eval(reader)
        for copy in frame.copies(self._slot_address(expert.slot), offsets):
            self._driver.copy(*copy)
        return frame

    def _slot_address(self, slot: int) -> int:
        """A slot is pinned at its first use, so that a large cache costs nothing until it fills."""
        address = self._ring_at + slot * self._ring.slot_bytes
        if address not in self._pinned:
            self._pin(address, self._ring.slot_bytes)
        return address

    def pin_planes(self, planes: Sequence[Bytes], owner: object) -> None:
        """While `owner` lives, pin those that have their pages to themselves: see `new_plane`."""
        if large := [plane for plane in planes if plane.nbytes >= OWN_PAGES]:
            for plane in large:
                self._pin(plane.ctypes.data, plane.nbytes)
            weakref.finalize(owner, self._unpin_planes, large).atexit = False

    def _unpin_planes(self, planes: Sequence[Bytes]) -> None:
        self._unpin([plane.ctypes.data for plane in planes if plane.ctypes.data in self._pinned])

    def _pin(self, address: int, size: int) -> None:
        if self._can_pin and self._driver.pin(address, size):
            self._pinned[address] = size
        elif self._can_pin:
            self._stop_pinning()

    def _stop_pinning(self) -> None:
        """WSL2 limits pinned memory, and MLX pins its own host arrays there, so leave it some."""
        log.warning("cannot pin more memory, so copies to the GPU are slower: lower --cache")
        self._can_pin = False
        self._driver.wait(self._driver.mark())
        most = sum(self._pinned.values()) - _PINNED_FOR_MLX
        totals = zip(self._pinned, accumulate(self._pinned.values()), strict=True)
        self._unpin([address for address, total in totals if total > most])

    def _unpin(self, addresses: Sequence[int]) -> None:
        """No copy from them may be under way."""
        for address in addresses:
            self._driver.unpin(address)
            del self._pinned[address]


def _places(placed: _Placed) -> jobs.Places:
    return np.array([frame.addresses for _, frame in placed], np.uint64)


def _take_copied_early(expert: Expert, staging: deque[_CardFrame]) -> _CardFrame | None:
    """The latest early copy. One from an earlier pass may have read a slot that was reused."""
    for frame in reversed(staging) if expert.copied else ():
        if frame.copied_early == expert.slab:
            staging.remove(frame)
            return frame
    return None


@cache
def _one_row_function(
    read_table: Callable[[int, mx.array], mx.array], form: ExpertForm
) -> Callable[[mx.array, mx.array], tuple[mx.array, mx.array]]:
    def run(x: mx.array, before: mx.array) -> tuple[mx.array, mx.array]:
        words = 3 * (top_k := before.shape[1]) * JOB_WORDS
        table = read_table(words + top_k, x)
        by_part, weights = table[:words].reshape(3, -1, JOB_WORDS), table[words:].view(mx.float32)
        outputs = jobs.run_jobs(form, by_part, x, (), before.squeeze(0))[None]
        return outputs, steps.combine(outputs, weights[None, None])

    return fused.compiled(run)


def _typed(form: Form, planes: Sequence[mx.array]) -> list[mx.array]:
    typed = zip(planes, form.plane_shapes, plane_dtypes(form.encoding), strict=True)
    return [plane.view(dtype).reshape(rows, -1) for plane, (rows, _), dtype in typed]


def _unpin(driver: Driver, addresses: Iterable[int], ring: Ring) -> None:
    """While `ring` still maps them, or the driver would take a later mapping for this one."""
    for address in addresses:
        driver.unpin(address)
