"""Hidden states on their way from compute to the predictor, through the ring's mailbox."""

import numpy as np

from deltafin_pipe.compute.backends.base import Ids
from deltafin_pipe.readers.ipc.ring import Ring
from deltafin_pipe.readers.tensors import Floats

SAMPLE_ROWS = 64


def mailbox_bytes(hidden_size: int) -> int:
    return 2 * SAMPLE_ROWS * hidden_size * 4


def sample_rows(rows: int) -> Ids:
    """Which rows of a long pass stand for all of them."""
    return np.arange(SAMPLE_ROWS) * rows // SAMPLE_ROWS


class Mailbox:
    """Two boxes, which layers take in turn, so that one can be read while the next is written."""

    def __init__(self, ring: Ring, hidden_size: int) -> None:
        floats = np.frombuffer(ring.mailbox[: mailbox_bytes(hidden_size)], np.float32)
        self._boxes = floats.reshape(2, SAMPLE_ROWS, hidden_size)

    def write(self, layer: int, sample: Floats) -> None:
        self._boxes[layer % 2, : len(sample)] = sample

    def read(self, layer: int, rows: int) -> Floats:
        sample: Floats = self._boxes[layer % 2, :rows].copy()
        return sample
