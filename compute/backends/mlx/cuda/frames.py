"""Handing slabs to a CUDA card: its copy engine moves them while kernels run on earlier ones.

An expert is copied from its slot into a *frame*, three matrices on the card that are allocated
once and overwritten behind MLX's back. The router names the frame of an expert that is to be kept
there, and later lends it without a slot. The others take turns in a few staging frames.

Two rules keep this sound: no kernel is launched before the copy that it reads has ended, and no
copy starts before the last kernel that reads its frame has ended.
"""

import weakref
from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from deltafin_pipe.compute.backends.base import Expert, ExpertForm, Tile
from deltafin_pipe.compute.backends.mlx import STAGING_FRAMES
from deltafin_pipe.compute.backends.mlx.cuda.card import Card
from deltafin_pipe.compute.backends.mlx.cuda.driver import Driver
from deltafin_pipe.compute.backends.mlx.handover import Run
from deltafin_pipe.compute.backends.mlx.matrix import MlxMatrix
from deltafin_pipe.readers.logs import log
from deltafin_pipe.readers.ring import Ring
from deltafin_pipe.readers.tensors import Floats, Form


class _Frame:
    def __init__(self, card: Card, form: ExpertForm) -> None:
        forms = form[:3]
        made = card.allocate(forms)
        self.matrices = [matrix for matrix, _ in made]
        self.addresses = [address for _, addresses in made for address in addresses]
        self.sizes = [part.rows * row for part in forms for row in part.row_bytes]


class Frames:
    wave = 1  # the last copy of a layer is waited for, so it should be short

    def __init__(self, ring: Ring, card: Card) -> None:
        self._card, self._driver = card, card.driver
        self._ring, self._ring_at = ring, np.frombuffer(ring.memory, np.uint8).ctypes.data
        self._pinned: set[int] = set()  # addresses
        weakref.finalize(self, _unpin, card.driver, self._pinned, ring)
        self._can_pin = True
        self._frames: dict[tuple[int, ExpertForm], _Frame] = {}
        self._staging = cycle(range(-STAGING_FRAMES, 0))
        self._filling: set[_Frame] = set()
        self._readers: dict[_Frame, mx.array] = {}  # each frame's last output, perhaps unfinished
        self._unlaunched: Sequence[mx.array] = ()

    def upload(self, values: NDArray[Any]) -> mx.array:
        return self._card.upload(values)

    def download(self, arrays: Sequence[mx.array], others: Sequence[mx.array]) -> list[Floats]:
        results = self._card.download(arrays, [*others, *self._readers.values()])
        self._readers, self._unlaunched = {}, ()
        return results

    def gather(self, form: Form, waves: Iterable[Sequence[Tile]]) -> MlxMatrix:
        ((matrix, addresses),) = self._card.allocate([form])
        for wave in waves:
            for slot, offsets, first, rows in wave:
                source = self._slot_address(slot)
                for address, offset, row in zip(addresses, offsets, form.row_bytes, strict=True):
                    self._driver.copy(address + first * row, source + offset, rows * row)
            self._wait()
        return matrix

    def expert(self, expert: Expert, form: ExpertForm, run: Run) -> mx.array:
        key = expert.frame if expert.frame >= 0 else next(self._staging), form
        if (frame := self._frames.get(key)) is None:
            frame = self._frames[key] = _Frame(self._card, form)
        if expert.slot >= 0:
            self._fill(frame, expert)
        output = self._readers[frame] = run(*frame.matrices)
        return output

    def settle(self, outputs: Sequence[mx.array]) -> None:
        """Launching takes time too, so a wave's kernels start while the next wave is copied."""
        launch, self._unlaunched = self._unlaunched, outputs
        if not self._filling:
            launch, self._unlaunched = [*launch, *outputs], ()
        if launch:
            mx.async_eval(*launch)
        self._wait()

    def _fill(self, frame: _Frame, expert: Expert) -> None:
        if (reader := self._readers.get(frame)) is not None:
            if frame in self._filling:
                self._wait()
            mx.eval(reader)
        source, offsets = self._slot_address(expert.slot), expert.gate + expert.up + expert.down
        for address, offset, size in zip(frame.addresses, offsets, frame.sizes, strict=True):
            self._driver.copy(address, source + offset, size)
        self._filling.add(frame)

    def _wait(self) -> None:
        self._driver.wait()
        self._filling.clear()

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


def _unpin(driver: Driver, addresses: set[int], ring: Ring) -> None:
    """While `ring` is still mapped, or the driver would take a later mapping for this one."""
    for address in addresses:
        driver.unpin(address)
