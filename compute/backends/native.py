"""The CPU backend: float32 NumPy arrays, and compiled kernels that read the ring in place."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from deltafin_pipe.compute import kernels
from deltafin_pipe.compute.backends.base import Backend, Expert, ExpertForm, Ids, Situ, Tile
from deltafin_pipe.compute.kernels.matrix import (
    EncodedMatrix,
    LandedTile,
    copy_tiles,
    decode_rows,
    describe,
    pack_tiles,
)
from deltafin_pipe.readers.ipc.ring import Ring
from deltafin_pipe.readers.tensors import Floats, Form

_SILU = (0.0, 0.0)


def _dense(x: Floats) -> Floats:
    return np.ascontiguousarray(x, np.float32)


def _empty(*shape: int) -> Floats:
    return np.empty(shape, np.float32)


def _dense_rows(x: Floats) -> Floats:
    """Keys or values as attention reads them, which for a slice of a cache takes no copy."""
    return x if x.strides[-1] == x.itemsize and min(x.strides) >= 0 else _dense(x)


class NativeBackend(Backend):
    name = "native"
    dtype = "float32"
    wave = 1

    def __init__(self, ring: Ring, threads: int, isa: str | None = None) -> None:
        self.device = kernels.choose_isa(isa)
        self._kernels = kernels.start(threads, self.device)
        self._ring = ring

    # Moving data

    def vector(self, values: Floats) -> Floats:
        return np.array(values, np.float32, order="C")

    def activations(self, values: Floats) -> Floats:
        return np.array(values, np.float32, order="C")

    def to_host(self, *arrays: Floats) -> list[Floats]:
        return list(arrays)

    def concat(self, arrays: Sequence[Floats], axis: int = 0) -> Floats:
        return np.concatenate(arrays, axis)

    def take(self, x: Floats, rows: Ids) -> Floats:
        return x[rows]

    def append(self, buffer: Floats | None, used: int, rows: Floats) -> Floats:
        end = used + len(rows)
        if buffer is None or end > len(buffer):
            # Spare rows cost no memory until they are written.
            larger = _empty(end + max(end // 4, 64), *rows.shape[1:])
            if buffer is not None:
                larger[:used] = buffer[:used]
            buffer = larger
        buffer[used:end] = rows
        return buffer

    # Matrices

    def _landed(self, waves: Iterable[Sequence[Tile]]) -> Iterator[list[LandedTile]]:
        for wave in waves:
            yield [(self._ring.slot(t.slot), t.offsets, t.first_row, t.rows) for t in wave]

    def gather(self, form: Form, waves: Iterable[Sequence[Tile]]) -> EncodedMatrix:
        return copy_tiles(form, self._landed(waves))

    def gather_packed(self, form: Form, waves: Iterable[Sequence[Tile]]) -> EncodedMatrix:
        return pack_tiles(self._kernels, form, self._landed(waves))

    def lookup(self, matrix: EncodedMatrix, rows: Ids) -> Floats:
        return decode_rows(self._kernels, matrix, rows)

    def linear(self, x: Floats, matrix: EncodedMatrix, precise: bool = False) -> Floats:
        out = _empty(len(x), matrix.form.rows)
        self._kernels.linear(_dense(x), matrix.description, matrix.planes, out)
        return out

    def linear_streamed(
        self, x: Floats, form: Form, waves: Iterable[Sequence[Tile]], precise: bool = False
    ) -> Floats:
        x, description, out = _dense(x), describe(form), _empty(len(x), form.rows)
        for tiles in self._landed(waves):
            self._kernels.linear_tiles(x, description, tiles, out)
        return out

    def head_linear(
        self, x: Floats, matrix: EncodedMatrix, first: int, count: int, transpose: bool
    ) -> Floats:
        out = _empty(*x.shape[:2], matrix.form.cols if transpose else count)
        self._kernels.head_linear(
            _dense(x), matrix.description, matrix.planes, first, count, transpose, out
        )
        return out

    # Experts

    def experts(
        self, x: Floats, top_k: int, form: ExpertForm, waves: Iterable[Sequence[Expert]]
    ) -> Floats:
        x, slot = _dense(x), self._ring.slot
        gate, up, down = map(describe, (form.gate, form.up, form.down))
        out = np.zeros((len(x), top_k, form.down.rows), np.float32)
        for wave in waves:
            experts = [
                (slot(e.slot), e.gate, e.up, e.down, np.ascontiguousarray(e.picks, np.intp))
                for e in wave
            ]
            self._kernels.experts(x, top_k, gate, up, down, form.situ or _SILU, experts, out)
        return out

    def combine(self, outputs: Floats, weights: Floats) -> Floats:
        out = _empty(len(outputs), outputs.shape[2])
        self._kernels.combine(_dense(outputs), _dense(weights), out)
        return out

    # Element-wise steps

    def rms_norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        return self._norm(x, weight, eps, None)

    def gated_norm(self, x: Floats, weight: Floats, eps: float, gate: Floats) -> Floats:
        return self._norm(x, weight, eps, _dense(gate))

    def _norm(self, x: Floats, weight: Floats, eps: float, gate: Floats | None) -> Floats:
        out = _empty(*x.shape)
        self._kernels.norm(_dense(x).reshape(-1, x.shape[-1]), _dense(weight), eps, gate, out)
        return out

    def glu(self, gate: Floats, up: Floats, situ: Situ | None) -> Floats:
        out = _empty(*gate.shape)
        self._kernels.glu(_dense(gate).reshape(-1), _dense(up), situ or _SILU, False, out)
        return out

    def sigmoid_gate(self, x: Floats, gate: Floats) -> Floats:
        out = _empty(*x.shape)
        self._kernels.glu(_dense(gate).reshape(-1), _dense(x), _SILU, True, out)
        return out

    def mix(self, values: Sequence[Floats], weight: Floats, eps: float) -> Floats:
        out = _empty(*values[0].shape)
        self._kernels.mix([_dense(value) for value in values], _dense(weight), eps, out)
        return out

    # Attention

    def rope(self, x: Floats, position: int, theta: float) -> Floats:
        out = _empty(*x.shape)
        self._kernels.rope(_dense(x), position, theta, out)
        return out

    def attention(self, q: Floats, k: Floats, v: Floats, scale: float) -> Floats:
        out = _empty(*q.shape[:2], v.shape[2])
        self._kernels.attention(_dense(q), _dense_rows(k), _dense_rows(v), scale, out)
        return out

    def short_conv(self, y: Floats, history: Floats | None, taps: Floats) -> tuple[Floats, Floats]:
        kept = len(taps) - 1
        if history is None:
            history = np.zeros((kept, y.shape[1]), np.float32)
        out = _empty(*y.shape)
        self._kernels.conv(_dense(y), _dense(history), _dense(taps), out)
        return out, np.concatenate([history[len(y) :], y[max(len(y) - kept, 0) :]])

    def delta_rule(
        self,
        q: Floats,
        k: Floats,
        v: Floats,
        f: Floats,
        beta: Floats,
        rate: Floats,
        bias: Floats,
        lower_bound: float,
        state: Floats | None,
    ) -> tuple[Floats, Floats]:
        _, heads, width = q.shape
        state = np.zeros((heads, width, width), np.float32) if state is None else _dense(state)
        out = _empty(*q.shape)
        q, k, v, f, beta, rate, bias = map(_dense, (q, k, v, f, beta, rate, bias))
        self._kernels.delta(q, k, v, f, beta, rate, bias, lower_bound, state, out)
        return out, state
