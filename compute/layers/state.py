"""What one sequence carries from pass to pass: a KV cache or a recurrent state for each layer.

Layers see only `length`, `kv_cache` and `recurrent`. The rest is for whoever runs the passes.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import NamedTuple

from deltafin_pipe.compute.backends.base import Array, Backend

Key = str | tuple[str, ...]
"""The name under which an array is saved, or the names of its equal column slices."""
Arrays = dict[Key, Array]
Inputs = tuple[Array, ...]
"""Arrays with one row per token."""
Recurrence = Callable[[Inputs, Arrays], tuple[Array, Arrays]]
"""A recurrent layer's step: gives its output and the new arrays, and may overwrite the old ones.

A step reads the old arrays with `arrays.get(key)`, which is None before the first token. A rollback
calls the step again after its pass, so the step must use no trunk matrix: those may be streamed.
"""
Source = Callable[[Key], Array | None]
"""Gives a private copy of the array that a recurrence starts from, or None for zeros."""


class KVCache:
    """A row for each `pool` positions. The buffer has spare rows beyond the `used` ones."""

    def __init__(self, buffer: Array = None, used: int = 0) -> None:
        self.buffer, self.used, self.pool = buffer, used, 1

    @property
    def rows(self) -> Array | None:
        """Those in use, if there are any."""
        return self.first(self.used * self.pool)

    def first(self, positions: int) -> Array | None:
        """The rows that so many positions complete, if there are any."""
        return self.buffer[: positions // self.pool] if positions >= self.pool else None

    def extend(self, ops: Backend, rows: Array) -> Array:
        """Add this pass's rows, and return all rows in use."""
        self.buffer = ops.append(self.buffer, self.used, rows)
        self.used += rows.shape[0]
        return self.buffer[: self.used]


class _LazyArrays(Arrays):
    """Arrays that are fetched on demand, because only the step knows their keys."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def get(self, key: Key, default: Array = None, /) -> Array:
        return default if (array := self._source(key)) is None else array


class _Replay(NamedTuple):
    """What a rollback needs to run the first rows of a tentative pass again."""

    before: Source
    step: Recurrence
    inputs: Inputs


class Recurrent:
    """Arrays that summarise all positions, so that rows cannot simply be dropped from them."""

    def __init__(self, start: Source | None, tentative: bool) -> None:
        self.arrays: Arrays = {}
        self.tentative = tentative
        self._start = start
        self._replay: _Replay | None = None

    def copies(self) -> Source:
        """A source of copies of the arrays that the next `advance` will start from."""
        return self._start or partial(_copy_of, self.arrays)

    def advance(self, step: Recurrence, inputs: Inputs) -> Array:
        source = self._start
        if self.tentative:
            source = self.copies()
            self._replay = _Replay(source, step, inputs)
        self._start = None
        output, self.arrays = step(inputs, _LazyArrays(source) if source else self.arrays)
        return output

    def commit(self, rows: int | None) -> None:
        """Keep only that many rows of a tentative pass, or with None all of them."""
        replay, self._replay, self.tentative = self._replay, None, False
        if replay and rows is not None:
            self.arrays = {}  # freed before their replacements are made
            inputs = tuple(array[:rows] for array in replay.inputs)
            _, self.arrays = replay.step(inputs, _LazyArrays(replay.before))


class State:
    """`length` counts the positions before the current pass. Between passes, all layers agree."""

    def __init__(self, length: int = 0, restored: Source | None = None) -> None:
        self.length = length
        self.caches: dict[str, KVCache] = {}
        self.recurrences: dict[str, Recurrent] = {}
        self.restored = restored  # stands for the recurrent arrays until the first pass has ended
        self._tentative_from: int | None = None

    def kv_cache(self, name: str, pool: int = 1) -> KVCache:
        if name not in self.caches:
            self.caches[name] = KVCache()
        self.caches[name].pool = pool  # which a restored cache does not know
        return self.caches[name]

    def recurrent(self, name: str) -> Recurrent:
        if name not in self.recurrences:
            self.recurrences[name] = Recurrent(self._start(name), self._tentative_from is not None)
        return self.recurrences[name]

    def after(self, rows: int) -> "State":
        """The same caches and recurrences, for a block that follows so many rows of this pass."""
        later = copy(self)
        later.length += rows
        return later

    def _start(self, name: str) -> Source | None:
        return self.restored

    @property
    def rewindable(self) -> bool:
        """Whether the state can be cut back to any prefix: true if it has no recurrent part."""
        return not self.recurrences and self.restored is None

    @property
    def recurrent_arrays(self) -> Arrays:
        return {key: a for layer in self.recurrences.values() for key, a in layer.arrays.items()}

    @property
    def nbytes(self) -> int:
        buffers = [cache.buffer for cache in self.caches.values() if cache.buffer is not None]
        return sum(array.nbytes for array in (*buffers, *self.recurrent_arrays.values()))

    def end_pass(self, rows: int) -> None:
        self.length += rows
        self.restored = None

    def begin_tentative(self) -> None:
        """Make the next pass one that `commit` can roll back.

        That costs one copy of the recurrent arrays, however many rows the pass has.
        """
        self._tentative_from = self.length
        for layer in self.recurrences.values():
            layer.tentative = True

    def commit(self, rows: int) -> None:
        """After a tentative pass: keep its first `rows` rows, at least one, and drop the rest."""
        if self._tentative_from is None:
            return
        length, self._tentative_from = self._tentative_from + rows, None
        for layer in self.recurrences.values():
            layer.commit(rows if length < self.length else None)
        for cache in self.caches.values():
            cache.used = length // cache.pool
        self.length = length


class Fork(State):
    """The state for a sequence's rows after a checkpoint that lies in the middle of a pass.

    In each layer, the fork continues from a copy of `head`'s recurrent state. The state at the
    checkpoint can therefore be kept without a second pass.
    """

    def __init__(self, head: State, rows: int) -> None:
        super().__init__(head.length + rows)
        self._head, self.caches = head, head.caches

    def _start(self, name: str) -> Source:
        head = self._head.recurrent(name)
        return lambda key: _copy_of(head.arrays, key)

    def swap(self) -> None:
        """After the pass: give `head` the final recurrent state, and keep the checkpoint's here."""
        self._head.recurrences, self.recurrences = self.recurrences, self._head.recurrences


class Scratch(State):
    """Stands in for a state in a layer whose results are dropped. The state stays as it was.

    New keys and values go into its KV caches' spare rows, which the real pass overwrites.
    """

    def __init__(self, state: State) -> None:
        super().__init__(state.length)
        self._state = state

    def kv_cache(self, name: str, pool: int = 1) -> KVCache:
        return self.caches.setdefault(name, copy(self._state.kv_cache(name, pool)))

    def _start(self, name: str) -> Source:
        return self._state.recurrent(name).copies()


def _copy_of(arrays: Arrays, key: Key) -> Array | None:
    return copy(arrays.get(key))
