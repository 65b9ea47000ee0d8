"""How the bytes in a slot reach MLX."""

from typing import Protocol

import mlx.core as mx
import numpy as np

from deltafin_pipe.compute.backends.mlx import device
from deltafin_pipe.readers.logs import log
from deltafin_pipe.readers.ring import Ring


class Slots(Protocol):
    def read(self, slot: int, offset: int, size: int) -> mx.array:
        """A uint8 array, valid only for work that is evaluated while the slot is lent."""


class CopiedSlots:
    def __init__(self, ring: Ring) -> None:
        self._ring = ring

    def read(self, slot: int, offset: int, size: int) -> mx.array:
        return mx.array(np.frombuffer(self._ring.slot(slot), np.uint8, size, offset))


class AliasedSlots:
    """Metal reads the ring in place.

    Each slot is wrapped once, since a wrap makes a Metal buffer and commits a residency set.
    Holding the wrap also keeps MLX from donating the slot as some operation's output.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._wraps: dict[int, mx.array] = {}

    def read(self, slot: int, offset: int, size: int) -> mx.array:
        if slot not in self._wraps:
            memory = np.frombuffer(self._ring.slot(slot), np.uint8)
            self._wraps[slot] = mx.asarray(memory, copy=False)
        return self._wraps[slot][offset : offset + size]

    def works(self) -> bool:
        """Whether an operation sees a byte that changed after the wrap. No slot may be in use."""
        seen = []
        for value in (1, 2):
            self._ring.slot(0)[0] = value
            try:
                byte = self.read(0, 0, 1) + 1
            except (ValueError, RuntimeError):
                return False
            mx.eval(byte)
            seen.append(byte.item())
        return seen == [2, 3]


def open_slots(ring: Ring) -> Slots:
    aliased = AliasedSlots(ring)
    if aliased.works():
        return aliased
    if device.kind() == "metal":
        log.warning("Metal cannot read the ring in place, so every slab is copied, which is slower")
    return CopiedSlots(ring)
