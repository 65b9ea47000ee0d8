"""Handing slabs to a CUDA card: its copy engine moves them while kernels run on earlier ones.

An expert is copied from its slot into a *frame*, three matrices on the card that are allocated
once and overwritten behind MLX's back. Copies take turns in a few staging frames. When the router
gives an expert a place on the card, its frame changes places with the one that was there, and the
expert is later lent without a slot.

Two rules keep this sound: no kernel is launched before the copy that it reads has ended, and no
copy starts before the last kernel that reads its frame has ended.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from deltafin_pipe.compute.backends.base import Expert, ExpertForm, Tile
from deltafin_pipe.compute.backends.mlx import STAGING_FRAMES
from deltafin_pipe.compute.backends.mlx.cuda.card import Card
from deltafin_pipe.compute.backends.mlx.cuda.driver import Driver
from deltafin_pipe.compute.backends.mlx.handover import Run
from deltafin_pipe.compute.backends.mlx.matrix import MlxMatrix, plane_dtypes
from deltafin_pipe.readers.ipc.ring import Ring
from deltafin_pipe.readers.tensors import Floats, Form
from deltafin_pipe.readers.util.logs import log

_AT_ONCE = STAGING_FRAMES // 2  # are copied, while the kernels of the other half run
_ALIGNMENT = 256


class _Frame:
    """Its planes are in the order of a slot's, so that one copy can move those that adjoin."""

    def __init__(self, card: Card, form: ExpertForm, offsets: Sequence[int]) -> None:
        sizes = [part.rows * row for part in form[:3] for row in part.row_bytes]
        starts, end = {}, 0
        for plane in sorted(range(len(sizes)), key=offsets.__getitem__):
            starts[plane] = end
            end += sizes[plane] + -sizes[plane] % _ALIGNMENT
        ((self._memory, address),) = card.allocate([(1, end)])
        self._planes = [(plane, address + start, sizes[plane]) for plane, start in starts.items()]
        raw = (self._memory[0, starts[n] : starts[n] + size] for n, size in enumerate(sizes))
        self.matrices = [_matrix(part, [next(raw) for _ in part.row_bytes]) for part in form[:3]]
        self.copy = 0  # the driver's mark of the last copy into it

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


class Frames:
    wave = 1  # the last copy of a layer is waited for, so it should be short
    longest_wave: int | None = _AT_ONCE

    def __init__(self, ring: Ring, card: Card) -> None:
        self._card, self._driver = card, card.driver
        self._ring, self._ring_at = ring, np.frombuffer(ring.memory, np.uint8).ctypes.data
        self._pinned: set[int] = set()  # addresses
        weakref.finalize(self, _unpin, card.driver, self._pinned, ring)
        self._can_pin = True
        self._kept: dict[tuple[int, ExpertForm], _Frame] = {}
        self._staging: dict[ExpertForm, deque[_Frame]] = defaultdict(deque)  # longest unused first
        self._readers: dict[_Frame, mx.array] = {}  # each frame's last output, perhaps unfinished
        self._unlaunched: list[mx.array] = []

    def upload(self, values: NDArray[Any]) -> mx.array:
        return self._card.upload(values)

    def download(self, arrays: Sequence[mx.array], others: Sequence[mx.array]) -> list[Floats]:
        results = self._card.download(arrays, [*others, *self._readers.values()])
        self._readers, self._unlaunched = {}, []
        return results

    def gather(self, form: Form, waves: Iterable[Sequence[Tile]]) -> MlxMatrix:
        planes = self._card.allocate([(form.rows, row) for row in form.row_bytes])
        for wave in waves:
            for slot, offsets, first, rows in wave:
                source = self._slot_address(slot)
                for (_, address), offset, row in zip(planes, offsets, form.row_bytes, strict=True):
                    self._driver.copy(address + first * row, source + offset, rows * row)
            self._driver.wait(self._driver.mark())
        return _matrix(form, [plane for plane, _ in planes])

    def experts(self, wave: Sequence[Expert], form: ExpertForm, run: Run) -> list[mx.array]:
        """Launching takes time too, so it is done while a copy would be waited for."""
        outputs, copying = [], False
        for start in range(0, len(wave), _AT_ONCE):
            group = wave[start : start + _AT_ONCE]
            for expert, frame in [(expert, self._frame(expert, form)) for expert in group]:
                output = self._readers[frame] = run(expert, *frame.matrices)
                if not self._driver.ended(frame.copy):
                    copying = True
                    self._launch()
                    self._driver.wait(frame.copy)
                self._unlaunched.append(output)
                outputs.append(output)
        if not copying:
            self._launch()
        return outputs

    def _launch(self) -> None:
        if self._unlaunched:
            mx.async_eval(*self._unlaunched)
            self._unlaunched = []

    def _frame(self, expert: Expert, form: ExpertForm) -> _Frame:
        """One that holds the expert, or will when its copy ends."""
        if expert.slot < 0:
            return self._kept[expert.frame, form]
        staging, frame = self._staging[form], self._fill(expert, form)
        if expert.frame < 0:
            staging.append(frame)
        else:
            if evicted := self._kept.get((expert.frame, form)):
                staging.append(evicted)
            self._kept[expert.frame, form] = frame
        return frame

    def _fill(self, expert: Expert, form: ExpertForm) -> _Frame:
        """Take a frame out of staging, and start a copy into it."""
        staging, offsets = self._staging[form], expert.gate + expert.up + expert.down
        full = len(staging) == STAGING_FRAMES
        frame = staging.popleft() if full else _Frame(self._card, form, offsets)
        if (reader := self._readers.pop(frame, None)) is not None:
            mx.eval(reader)
        for copy in frame.copies(self._slot_address(expert.slot), offsets):
            self._driver.copy(*copy)
        frame.copy = self._driver.mark()
        return frame

    def _slot_address(self, slot: int) -> int:
        """A slot is pinned at its first use, so that a large cache costs nothing until it fills."""
        address = self._ring_at + slot * self._ring.slot_bytes
        if address not in self._pinned and self._can_pin:
            self._pinned.add(address)
            self._can_pin = self._driver.pin(address, self._ring.slot_bytes)
            if not self._can_pin:
                log.warning(
                    "cannot pin more memory, so copies to the GPU are slower: lower --cache"
                )
        return address


def _matrix(form: Form, planes: Sequence[mx.array]) -> MlxMatrix:
    typed = zip(planes, plane_dtypes(form.encoding), strict=True)
    return MlxMatrix(form.encoding, [p.view(dtype).reshape(form.rows, -1) for p, dtype in typed])


def _unpin(driver: Driver, addresses: set[int], ring: Ring) -> None:
    """While `ring` is still mapped, or the driver would take a later mapping for this one."""
    for address in addresses:
        driver.unpin(address)
