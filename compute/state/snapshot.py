"""A copy of a sequence's state in host memory, the same for every backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deltafin_pipe.compute.backends.base import Array, Backend
from deltafin_pipe.compute.layers.state import Key, KVCache, State
from deltafin_pipe.readers.tensors import Floats

Tokens = NDArray[np.int32]
HostArray = NDArray[Any]
"""float32, or the bits of bfloat16 as uint16."""


def as_tokens(ids: Sequence[int]) -> Tokens:
    return np.array(ids, np.int32)


def common_prefix(one: Tokens, other: Tokens) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length


class Label(NamedTuple):
    """What a search needs to know of a snapshot, without its arrays."""

    tokens: Tokens
    rewindable: bool
    has_logits: bool

    def cached_length(self, tokens: Tokens) -> int:
        """How many of `tokens` need no prefill. The last token counts only with its logits."""
        common = common_prefix(self.tokens, tokens)
        whole = common == len(self.tokens)
        if common == len(tokens) and not (whole and self.has_logits):
            return common - 1 if self.rewindable else 0
        return common if whole or self.rewindable else 0

    def covers(self, other: "Label") -> bool:
        """Whether this snapshot can replace `other`, by serving nearly all the same prompts."""
        if common_prefix(self.tokens, other.tokens) < len(other.tokens):
            return False
        if len(self.tokens) > len(other.tokens):
            return self.rewindable
        return self.has_logits or not other.has_logits


class Snapshot(NamedTuple):
    tokens: Tokens
    growing: dict[str, HostArray]  # the KV caches
    fixed: dict[str, HostArray]  # the recurrent arrays
    logits: Floats | None  # the logits after the last token

    @property
    def label(self) -> Label:
        return Label(self.tokens, not self.fixed, self.logits is not None)

    @property
    def nbytes(self) -> int:
        arrays = [self.tokens, self.logits, *self.growing.values(), *self.fixed.values()]
        return sum(array.nbytes for array in arrays if array is not None)

    def restore(self, ops: Backend, length: int) -> State:
        """A new state of the first `length` tokens, as `Label.cached_length` gave."""
        state = State(length, _Restored(ops, self.fixed) if self.fixed else None)
        for name, rows in self.growing.items():
            state.caches[name] = KVCache(_from_host(ops, rows[:length]), min(length, len(rows)))
        return state


@dataclass
class _Restored:
    """A snapshot's recurrent arrays, each copied to the backend when its layer first needs it."""

    ops: Backend
    fixed: dict[str, HostArray]

    def __call__(self, key: Key) -> Array:
        if isinstance(key, str):
            return _from_host(self.ops, self.fixed[key])
        return _from_host(self.ops, np.concatenate([self.fixed[name] for name in key], -1))


class _NotFiniteError(Exception):
    pass


def snapshot_bytes(state: State, logits: Floats | None) -> int:
    """The size of what `capture` would give."""
    fixed = (
        state.restored.fixed if isinstance(state.restored, _Restored) else state.recurrent_arrays
    )
    arrays = [*_cached_rows(state).values(), *fixed.values(), *([] if logits is None else [logits])]
    return int(4 * state.length + sum(array.nbytes for array in arrays))


def capture(ops: Backend, state: State, tokens: Tokens, logits: Floats | None) -> Snapshot | None:
    """Copy a state to the host, or return None if it is not finite, or memory runs out.

    A state that a bad read has spoiled must not reach later requests.
    """
    try:
        growing = {name: _to_host(ops, rows) for name, rows in _cached_rows(state).items()}
        fixed = _recurrent_to_host(ops, state)
    except Exception as error:
        if isinstance(error, _NotFiniteError) or ops.is_shortage(error):
            return None
        raise
    return Snapshot(tokens, growing, fixed, None if logits is None else logits.copy())


def _cached_rows(state: State) -> dict[str, Array]:
    """A cache with a row for each pool of positions may have none yet."""
    rows = {name: cache.first(state.length) for name, cache in state.caches.items()}
    return {name: own for name, own in rows.items() if own is not None}


def _recurrent_to_host(ops: Backend, state: State) -> dict[str, HostArray]:
    if isinstance(state.restored, _Restored):
        return state.restored.fixed
    fixed: dict[str, HostArray] = {}
    for key, array in state.recurrent_arrays.items():
        names = (key,) if isinstance(key, str) else key
        slices = np.split(_to_host(ops, array), len(names), -1)
        fixed |= dict(zip(names, map(np.ascontiguousarray, slices), strict=True))
    return fixed


def _to_host(ops: Backend, array: Array) -> HostArray:
    (values,) = ops.to_host(array)
    if not np.isfinite(values).all():
        raise _NotFiniteError
    if array.itemsize == 2:
        return (np.ascontiguousarray(values).view(np.uint32) >> 16).astype(np.uint16)
    return np.array(values, order="C")


def _from_host(ops: Backend, values: HostArray) -> Array:
    if values.dtype != np.uint16:
        return ops.vector(values)
    array = ops.activations((values.astype(np.uint32) << 16).view(np.float32))
    ops.start(array)  # so that the float32 copy is freed
    return array
