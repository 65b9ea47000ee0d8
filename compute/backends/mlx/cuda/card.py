"""Arrays in a card's own memory, and small ones on their way there and back.

MLX would put an array that comes from the host, or goes to it, in managed memory. That moves by
page faults, and MLX reuses such buffers for other arrays. So these pass through pinned memory.
"""

import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from deltafin_pipe.compute.backends.base import Download
from deltafin_pipe.compute.backends.mlx.cuda import transfers
from deltafin_pipe.compute.backends.mlx.cuda.driver import UNDER_WSL, Driver
from deltafin_pipe.readers.tensors import Floats
from deltafin_pipe.util.stopwatch import seconds_each

_WORDS = 1 << 22  # of pinned memory for small arrays
_STORED = (mx.bfloat16, mx.float32)
_PLANES = 8
_MARKS = 1 << 16
_TABLE_WORDS = 1024
_WATCH_S = 0.005  # for so long the host watches for a result, as sleeping would make it late


class Card:
    watches = True  # the host spins while it waits for a small result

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
        memory, self._table_at = self.driver.pinned(4 * _TABLE_WORDS)
        self._table = np.frombuffer(memory, np.int32)
        memory, self._result_at = self.driver.pinned(4 * (1 + _WORDS))
        self._stored, self._result = (
            memory.cast("B").cast("i"),
            np.frombuffer(memory, np.float32)[1:],
        )
        self._stored[0] = self._stores = self._used = 0
        self._watch_until = 0.0
        self._pending: list[mx.array] = []  # they read the words in use

    def allocate(self, shapes: Sequence[tuple[int, int]]) -> list[tuple[mx.array, int]]:
        """Arrays of bytes for the driver's copies to fill, each with its address."""
        arrays = [
            transfers.allocate(shape, self._addresses_at + 8 * number, self._allocating)
            for number, shape in enumerate(shapes)
        ]
        mx.eval(*arrays)
        return list(zip(arrays, self._addresses[: len(arrays)].tolist(), strict=True))

    @cached_property
    def copy_rate(self) -> float:
        """Bytes a second from pinned memory. A slot may have any generation of PCIe."""
        ((_buffer, address),) = self.allocate([(1, self._words.nbytes)])

        def copy(count: int) -> None:
            for _ in range(count):
                self.driver.copy(address, self._words_at, self._words.nbytes)
            self.driver.wait(self.driver.mark())

        return self._words.nbytes / seconds_each(copy, 0.002)

    def signal_copies(self) -> None:
        """The next `write_table` has its readers wait for the copies started so far."""
        if UNDER_WSL:  # Windows may not start the copies until a kernel that waits for them ends
            self.driver.wait(self.driver.mark())
            return
        self._signal = (self._signal + 1) % _MARKS
        self.driver.copy(self._reached_at, self._marks_at + 4 * self._signal, 4)

    def after_copies(self) -> None:
        """Kernels launched from now on wait for the copies started so far. The host need not."""
        self.signal_copies()
        mx.async_eval(transfers.wait(self._reached_at, self._signal))

    def write_table(self, words: NDArray[np.int32], floats: Floats) -> None:
        end = words.size + floats.size
        self._table[: words.size], self._table[words.size : end] = words, floats.view(np.int32)
        self._table[end] = self._signal

    def read_table(self, words: int, after: mx.array) -> mx.array:
        """The table that will have been written when the result is evaluated."""
        return transfers.load(self._table_at, words, after, self._reached_at)

    def upload(self, values: NDArray[Any]) -> mx.array:
        if values.nbytes <= 8:
            return mx.array(values)
        words, parts = np.ascontiguousarray(values).reshape(-1).view(np.uint32), []
        for start in range(0, len(words), _WORDS):
            part = words[start : start + _WORDS]
            if self._used + len(part) > _WORDS:
                mx.eval(self._pending)
                self._used, self._pending = 0, []
            self._words[self._used : self._used + len(part)] = part
            parts.append(transfers.load(self._words_at + 4 * self._used, len(part), self._reached))
            self._pending.append(parts[-1])
            self._used += len(part)
        dtype = mx.float32 if values.dtype == np.float32 else mx.int32
        return mx.concatenate(parts).view(dtype).reshape(values.shape)

    def download(self, arrays: Sequence[mx.array]) -> Download:
        """When the result returns, every kernel that was launched before this call has ended."""
        arrays = [a if a.dtype in _STORED else a.astype(mx.float32) for a in arrays]
        pending, used, first = self._pending, self._used, arrays[0]
        if pending:
            mx.async_eval(pending)
        # Launched in `finish`, the copy would wait for all the kernels that were started meanwhile.
        count = sum(array.size for array in arrays)
        done = self._store(arrays) if len(arrays) <= 2 and count <= _WORDS else None
        self._watch_until = 0.0 if done is None else self._watch_end(count)

        def finish() -> list[Floats]:
            if done is None:
                results = [self._fetch_in_parts(array.reshape(-1)) for array in arrays]
            else:
                both = self._await(done, count)
                results = [both[: first.size], both[first.size :]]
            if self._pending is pending and self._used == used:  # nothing was uploaded since
                self._used, self._pending = 0, []
            return [values.reshape(a.shape) for values, a in zip(results, arrays, strict=False)]

        return finish

    def is_downloading(self) -> bool:
        return self._stored[0] != self._stores and time.monotonic() < self._watch_until

    def _watch_end(self, count: int) -> float:
        return time.monotonic() + _WATCH_S if self.watches and count <= transfers.ONE_BLOCK else 0.0

    def _fetch_in_parts(self, flat: mx.array) -> Floats:
        parts = (flat[start : start + _WORDS] for start in range(0, flat.size, _WORDS))
        return np.concatenate([self._await(self._store([part]), part.size) for part in parts])

    def _store(self, arrays: Sequence[mx.array]) -> mx.array:
        """Start writing their values, end to end, to pinned memory."""
        self._stores = self._stores % _MARKS + 1
        done = transfers.store(self._result_at, arrays, self._stores)
        mx.async_eval(done)
        return done

    def _await(self, done: mx.array, count: int) -> Floats:
        stored, patience = self._stored, self._watch_end(count)
        while stored[0] != self._stores:
            if time.monotonic() > patience:
                mx.eval(done)
                break
        return self._result[:count].copy()
