"""Arrays in a card's own memory, and small ones on their way there and back.

MLX would put an array that comes from the host, or goes to it, in managed memory. That moves by
page faults, and MLX reuses such buffers for other arrays. So these pass through pinned memory.
"""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from deltafin_pipe.compute.backends.mlx.cuda import kernels
from deltafin_pipe.compute.backends.mlx.cuda.driver import Driver
from deltafin_pipe.readers.tensors import Floats

_WORDS = 1 << 22  # of pinned memory for small arrays
_PLANES = 8
_MARKS = 1 << 16


class Card:
    def __init__(self) -> None:
        self.driver = Driver()
        # Allocating must not wait for the kernels that are running.
        self._allocating = mx.new_stream(mx.default_device())
        memory, self._addresses_at = self.driver.pinned(8 * _PLANES)
        self._addresses = np.frombuffer(memory, np.uint64)
        memory, self._words_at = self.driver.pinned(4 * _WORDS)
        self._words = np.frombuffer(memory, np.uint32)
        # The copy stream tells kernels how far it is by copying one of these numbers to the card.
        memory, self._marks_at = self.driver.pinned(4 * _MARKS)
        np.frombuffer(memory, np.uint32)[:] = np.arange(_MARKS)
        ((self._reached, self._reached_at),) = self.allocate([(1, 4)])
        self._signal = 0
        self.driver.copy(self._reached_at, self._marks_at, 4)
        self.driver.wait(self.driver.mark())
        self._used = 0
        self._pending: list[mx.array] = []  # they read or write the words in use
        self._arriving: list[tuple[NDArray[Any], int]] = []

    def allocate(self, shapes: Sequence[tuple[int, int]]) -> list[tuple[mx.array, int]]:
        """Arrays of bytes for the driver's copies to fill, each with its address."""
        arrays = [
            kernels.allocate(shape, self._addresses_at + 8 * number, self._allocating)
            for number, shape in enumerate(shapes)
        ]
        mx.eval(*arrays)
        return list(zip(arrays, self._addresses[: len(arrays)].tolist(), strict=True))

    def after_copies(self) -> None:
        """Kernels launched from now on wait for the copies started so far. The host does not."""
        self._signal = (self._signal + 1) % _MARKS
        self.driver.copy(self._reached_at, self._marks_at + 4 * self._signal, 4)
        mx.async_eval(kernels.wait(self._reached_at, self._signal))

    def upload(self, values: NDArray[Any]) -> mx.array:
        if values.nbytes <= 8:
            return mx.array(values)
        words, parts = np.ascontiguousarray(values).reshape(-1).view(np.uint32), []
        for start in range(0, len(words), _WORDS):
            part = words[start : start + _WORDS]
            at = self._reserve(len(part))
            self._words[at : at + len(part)] = part
            parts.append(kernels.load(self._words_at + 4 * at, len(part)))
            self._pending.append(parts[-1])
        dtype = mx.float32 if values.dtype == np.float32 else mx.int32
        return (
            (parts[0] if len(parts) == 1 else mx.concatenate(parts))
            .view(dtype)
            .reshape(values.shape)
        )

    def download(self, arrays: Sequence[mx.array], others: Sequence[mx.array]) -> list[Floats]:
        results = [np.empty(array.shape, np.float32) for array in arrays]
        for array, result in zip(arrays, results, strict=True):
            values, words = array.reshape(-1), result.reshape(-1).view(np.uint32)
            for start in range(0, len(words), _WORDS):
                part = slice(start, min(start + _WORDS, len(words)))
                at = self._reserve(part.stop - start)
                self._pending.append(kernels.store(self._words_at + 4 * at, values[part]))
                self._arriving.append((words[part], at))
        self._drain(others)
        return results

    def _reserve(self, words: int) -> int:
        if self._used + words > _WORDS:
            self._drain(())
        self._used += words
        return self._used - words

    def _drain(self, others: Sequence[mx.array]) -> None:
        mx.eval(*self._pending, *others)
        for target, at in self._arriving:
            target[:] = self._words[at : at + len(target)]
        self._used, self._pending, self._arriving = 0, [], []
