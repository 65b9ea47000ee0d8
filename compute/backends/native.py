"""The CPU backend: float32 NumPy arrays, and compiled kernels that read the ring in place.

A row's result must not depend on the other rows of its pass. So nothing here calls BLAS, and sums
run along one row or in a fixed order.
"""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from deltafin_pipe.compute import kernels
from deltafin_pipe.compute.backends.base import (
    LEAST_MATCH,
    Activation,
    Backend,
    Expert,
    ExpertForm,
    Ids,
    Rotation,
    Situ,
    Tile,
)
from deltafin_pipe.compute.kernels.matrix import (
    Description,
    EncodedMatrix,
    copy_tiles,
    decode_rows,
    describe,
    landed_tiles,
    pack_tiles,
)
from deltafin_pipe.readers.ipc.ring import Ring
from deltafin_pipe.readers.tensors import Encoding, Floats, Form, to_floats

Positions = NDArray[np.int32]

_FLOAT32 = np.dtype(np.float32)  # NumPy takes longer to read the class
_TWICE_TANH_SCALE = 2 * math.sqrt(2 / math.pi)
# NumPy has no erf. Abramowitz and Stegun's formula 26.2.17 gives 1 − Φ(x) to within 7.5e-8.
_TAIL_SCALE = 0.2316419
_TAIL_SERIES = np.array([1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.31938153], "f4")

_SWIGLU, _SITU, _CLAMPED, _SIGMOID, _SUM = range(5)  # the kinds of `Activation` in kernels.h
_Function = tuple[int, float, float, float]
_ExpertDescription = tuple[Description, Description, Description, _Function]


def _describe_activation(activation: Activation) -> _Function:
    if isinstance(activation, Situ):
        return (_SITU, *activation, 0)
    return (_SWIGLU, 0, 0, 0) if activation is None else (_CLAMPED, *activation)


@functools.cache
def _describe_experts(form: ExpertForm) -> _ExpertDescription | None:
    """The form as the `experts` kernel takes it, or None if that kernel cannot run it."""
    encodings = form.gate.encoding, form.up.encoding, form.down.encoding
    if form.interleaved or any(e.bias or e.kind == "transposed" for e in encodings):
        return None
    activation = _describe_activation(form.activation)
    return describe(form.gate), describe(form.up), describe(form.down), activation


def _dense(x: Floats) -> Floats:
    return np.ascontiguousarray(x, _FLOAT32)


def _dense_rows(x: Floats) -> Floats:
    """Heads with a contiguous last axis. A slice of a KV cache or of a product needs no copy."""
    return x if x.strides[-1] == x.itemsize and min(x.strides) >= 0 else _dense(x)


class NativeBackend(Backend):
    name = "native"
    wave = 1

    def __init__(
        self, ring: Ring, threads: int, isa: str | None = None, dtype: str = "float32"
    ) -> None:
        """In bfloat16 the arrays stay float32, and products round their input as they read it."""
        self.dtype, self._rounds = dtype, dtype == "bfloat16"
        self.device = kernels.choose_isa(isa)
        self._kernels = kernels.start(threads, self.device)
        if self._rounds and self.device == kernels.choose_isa():
            self.device = kernels.bfloat16_instructions() or self.device
        self._ring, self._slot = ring, functools.cache(ring.slot)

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
            # Attention reads one head at a time, in half the time if that head's rows lie together.
            *heads, width = rows.shape[1:]
            larger = np.empty((*heads, end + max(end // 4, 64), width), _FLOAT32)
            larger = np.moveaxis(larger, -2, 0)
            if buffer is not None:
                larger[:used] = buffer[:used]
            buffer = larger
        buffer[used:end] = rows
        return buffer

    # Matrices

    def gather(self, form: Form, waves: Iterable[Sequence[Tile]]) -> EncodedMatrix:
        return copy_tiles(form, landed_tiles(self._ring, waves))

    def gather_packed(self, form: Form, waves: Iterable[Sequence[Tile]]) -> EncodedMatrix:
        return pack_tiles(self._kernels, form, landed_tiles(self._ring, waves))

    def float_matrix(self, values: Floats) -> EncodedMatrix:
        """[rows, cols] activations as a matrix, without a copy if they are dense."""
        form = Form(len(values), values.shape[1], Encoding("float", "F32"))
        return EncodedMatrix(form, describe(form), (_dense(values).view(np.uint8),))

    def lookup(self, matrix: EncodedMatrix, rows: Ids) -> Floats:
        return decode_rows(self._kernels, matrix, rows)

    def linear(self, x: Floats, matrix: EncodedMatrix, precise: bool = False) -> Floats:
        out, rounded = np.empty((len(x), matrix.form.rows), _FLOAT32), self._rounds and not precise
        self._kernels.linear(_dense(x), matrix.description, matrix.planes, rounded, out)
        return out

    def linear_streamed(
        self, x: Floats, form: Form, waves: Iterable[Sequence[Tile]], precise: bool = False
    ) -> Floats:
        x, description, out = _dense(x), describe(form), np.empty((len(x), form.rows), _FLOAT32)
        for tiles in landed_tiles(self._ring, waves):
            self._kernels.linear_tiles(x, description, tiles, self._rounds and not precise, out)
        return out

    def head_linear(
        self, x: Floats, matrix: EncodedMatrix, first: int, count: int, transpose: bool
    ) -> Floats:
        out = np.empty((*x.shape[:2], matrix.form.cols if transpose else count), _FLOAT32)
        self._kernels.head_linear(
            _dense(x), matrix.description, matrix.planes, first, count, transpose, out
        )
        return out

    # Experts

    def experts(
        self, x: Floats, top_k: int, form: ExpertForm, waves: Iterable[Sequence[Expert]]
    ) -> Floats:
        x, out = _dense(x), np.empty((len(x), top_k, form.down.rows), _FLOAT32)
        description, slot = _describe_experts(form), self._slot
        claimed: list[Expert] = []
        for wave in waves:
            if description:
                experts = [(slot(e.slot), e.gate, e.up, e.down, e.picks) for e in wave]
                self._kernels.experts(x, top_k, *description, experts, self._rounds, out)
            else:
                self._experts_one_by_one(x, form, wave, out)
            claimed += wave
        count = len(x) * top_k
        if len(claimed) < count and sum(len(e.picks) for e in claimed) < count:
            unclaimed = np.ones(count, bool)
            for e in claimed:
                unclaimed[e.picks] = False
            out[unclaimed.reshape(-1, top_k)] = 0
        return out

    def _experts_one_by_one(
        self, x: Floats, form: ExpertForm, wave: Sequence[Expert], out: Floats
    ) -> None:
        for e in wave:
            rows, choices = np.divmod(e.picks, out.shape[1])
            own = x[rows]
            gate = self._linear_in_slot(own, form.gate, e.slot, e.gate)
            if form.interleaved:
                gate, up = gate[:, 0::2], gate[:, 1::2]
            else:
                up = self._linear_in_slot(own, form.up, e.slot, e.up)
            inner = self.glu(gate, up, form.activation)
            out[rows, choices] = self._linear_in_slot(inner, form.down, e.slot, e.down)

    def _linear_in_slot(self, x: Floats, form: Form, slot: int, offsets: Sequence[int]) -> Floats:
        """The product with a matrix that may be transposed, plus its bias if it has one."""
        places = zip(form.plane_bytes, offsets, strict=True)
        planes = [np.frombuffer(self._slot(slot), np.uint8, *place) for place in places]
        encoding, bias = form.encoding, None
        if encoding.bias:
            encoding, bias = encoding._replace(bias=""), to_floats(planes.pop(), encoding.bias)
        if encoding.kind == "transposed":
            stored = Form(form.cols, form.rows, encoding._replace(kind="float"))
            matrix = EncodedMatrix(stored, describe(stored), tuple(planes))
            y = self.head_linear(x[:, None], matrix, 0, form.cols, transpose=True)[:, 0]
        else:
            stored = form._replace(encoding=encoding)
            y = self.linear(x, EncodedMatrix(stored, describe(stored), tuple(planes)))
        return y if bias is None else y + bias

    def combine(self, outputs: Floats, weights: Floats) -> Floats:
        return self._combine(outputs, weights, self._rounds)

    def _combine(self, outputs: Floats, weights: Floats, rounded: bool) -> Floats:
        out = np.empty((len(outputs), outputs.shape[2]), _FLOAT32)
        self._kernels.combine(_dense(outputs), _dense(weights), rounded, out)
        return out

    # Element-wise steps

    def rms_norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        return self._norm(x, weight, eps, None)

    def gated_norm(self, x: Floats, weight: Floats, eps: float, gate: Floats) -> Floats:
        return self._norm(x, weight, eps, _dense(gate))

    def _norm(self, x: Floats, weight: Floats, eps: float, gate: Floats | None) -> Floats:
        out = np.empty(x.shape, _FLOAT32)
        rows = _dense(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]))
        self._kernels.norm(rows, _dense(weight), eps, gate, out)
        return out

    def glu(self, gate: Floats, up: Floats, activation: Activation) -> Floats:
        return self._pairwise(gate, up, _describe_activation(activation))

    def add(self, x: Floats, y: Floats, scale: float = 1.0) -> Floats:
        return self._pairwise(y, x, (_SUM, scale, 0, 0))

    def sigmoid_gate(self, x: Floats, gate: Floats) -> Floats:
        if x.shape != gate.shape:
            x, gate = np.broadcast_arrays(x, gate)
        return self._pairwise(gate, x, (_SIGMOID, 0, 0, 0))

    def _pairwise(self, gate: Floats, up: Floats, function: _Function) -> Floats:
        out = np.empty(gate.shape, _FLOAT32)
        self._kernels.glu(_dense(gate).ravel(), _dense(up), function, out)
        return out

    def mix(self, values: Sequence[Floats], weight: Floats, eps: float) -> Floats:
        out = np.empty(values[0].shape, _FLOAT32)
        self._kernels.mix([_dense(value) for value in values], _dense(weight), eps, out)
        return out

    # Attention

    def rotate(self, x: Floats, position: int, rotation: Rotation) -> Floats:
        out = np.empty(x.shape, _FLOAT32)
        self._kernels.rotate(_dense_rows(x), position, *rotation, out)
        return out

    def attention(
        self,
        q: Floats,
        k: Floats,
        v: Floats,
        scale: float,
        window: int = 0,
        sinks: Floats | None = None,
    ) -> Floats:
        out = np.empty((*q.shape[:2], v.shape[2]), _FLOAT32)
        q, k, v = _dense(q), _dense_rows(k), _dense_rows(v)
        self._kernels.attention(q, k, v, scale, window, sinks, out)
        return out

    def short_conv(self, y: Floats, history: Floats | None, taps: Floats) -> tuple[Floats, Floats]:
        kept = len(taps) - 1
        if history is None:
            history = np.zeros((kept, y.shape[1]), np.float32)
        out, new_history = np.empty(y.shape, _FLOAT32), np.empty((kept, y.shape[1]), _FLOAT32)
        self._kernels.conv(_dense(y), _dense(history), _dense(taps), new_history, out)
        return out, new_history

    def delta_rule(
        self,
        q: Floats,
        k: Floats,
        v: Floats,
        f: Floats,
        beta: Floats,
        rate: Floats,
        bias: Floats,
        lower_bound: float | None,
        state: Floats | None,
    ) -> tuple[Floats, Floats]:
        _, heads, width = v.shape
        state = np.zeros((heads, width, width), np.float32) if state is None else _dense(state)
        out = np.empty(v.shape, _FLOAT32)
        q, k, v, f, beta, rate, bias = map(_dense, (q, k, v, f, beta, rate, bias))
        self._kernels.delta(q, k, v, f, beta, rate, bias, lower_bound, state, out)
        return out, state

    # The rest have no kernel of their own, but use the others and NumPy.

    def add_bias(self, x: Floats, bias: Floats) -> Floats:
        return x + bias

    def layer_norm(self, x: Floats, weight: Floats, bias: Floats, eps: float) -> Floats:
        normed: Floats = self.rms_norm(x - x.mean(-1, keepdims=True), weight, eps)
        return normed + bias

    # The vision tower

    def gelu(self, x: Floats, exact: bool) -> Floats:
        if not exact:  # 1 + tanh(z) is 2·σ(2z)
            gate = x * x
            gate *= 0.044715 * _TWICE_TANH_SCALE
            gate += _TWICE_TANH_SCALE
            gate *= x
            gated: Floats = self.sigmoid_gate(x, gate)
            return gated
        size = np.abs(x)
        t = 1 / (1 + _TAIL_SCALE * size)
        tail = np.polyval(_TAIL_SERIES, t) * t * np.exp(x * x / -2) / math.sqrt(2 * math.pi)
        return np.asarray(np.maximum(x, 0) - size * tail, np.float32)

    def rotate_by(self, x: Floats, turns: Floats) -> Floats:
        return (x.view(np.complex64) * turns.view(np.complex64)[:, None, :, 0]).view(np.float32)

    def full_attention(self, q: Floats, k: Floats, v: Floats, scale: float) -> Floats:
        rows, heads, width = q.shape
        # The kernel is much quicker if each head's keys and values lie together.
        k, v = (np.ascontiguousarray(x.swapaxes(0, 1)).swapaxes(0, 1) for x in (k, v))
        # The last row of causal attention sees every position, so all queries go in as its heads.
        out: Floats = self.attention(q.swapaxes(0, 1).reshape(1, -1, width), k, v, scale)
        return out.reshape(heads, rows, -1).swapaxes(0, 1)

    # Sparse attention

    def pool_keys(self, keys: Floats, gates: Floats, bias: Floats) -> Floats:
        return _sum(_softmax(gates + bias, 1) * keys, 1)[:, 0]

    def top_positions(
        self, q: Floats, weights: Floats | None, keys: Floats, past: int, count: int, pool: int
    ) -> Positions:
        chosen = np.full((len(q), count + pool - 1), -1, np.int32)
        keys, best = np.ascontiguousarray(keys), count // pool
        for row in range(max(0, chosen.shape[1] - past), len(q)):
            pools, rest = divmod(past + row + 1, pool)
            heads = self.linear(q[row], self.float_matrix(keys[:pools]), precise=True)
            np.maximum(heads, 0, out=heads)
            if weights is not None:
                heads *= weights[row, :, None]
            scores = heads.sum(0)
            above = np.flatnonzero(~(scores < np.partition(scores, -best)[-best]))
            firsts = np.sort(above[np.argsort(-scores[above], kind="stable")[:best]]) * pool
            chosen[row, :count] = (firsts[:, None] + np.arange(pool)).reshape(-1)
            chosen[row, count : count + rest] = pools * pool + np.arange(rest)
        return chosen

    def sparse_attention(
        self, q: Floats, keys: Floats, positions: Positions, values: Floats | int, scale: float
    ) -> Floats:
        out = []
        for row, chosen in enumerate(positions):
            chosen = chosen[chosen >= 0]
            k = keys[chosen]
            v = k[..., :values] if isinstance(values, int) else values[chosen]
            out.append(self.attention(q[row : row + 1], k, v, scale))
        return np.concatenate(out)

    def pooled_attention(
        self,
        q: Floats,
        recent: Floats,
        pools: Floats | None,
        chosen: Positions | None,
        past: int,
        pool: int,
        window: int,
        scale: float,
        sinks: Floats,
    ) -> Floats:
        out = np.empty(q.shape, np.float32)
        for row, end in enumerate(range(len(recent) - len(q) + 1, len(recent) + 1)):
            seen = recent[max(0, end - window) : end]
            if pools is not None:
                whole = pools[: (past + row + 1) // pool]
                if chosen is not None and len(whole) > chosen.shape[1]:
                    whole = pools[chosen[row]]
                seen = np.concatenate([whole, seen])
            out[row] = self.attention(q[row : row + 1], seen, seen, scale, 0, sinks)[0]
        return out

    # Residual streams

    def norm_streams(self, x: Floats, weight: Floats, eps: float) -> Floats:
        ones = np.ones(weight.shape[1], np.float32)
        normed: Floats = self.rms_norm(x.reshape(-1, *weight.shape), ones, eps)
        normed *= weight
        return normed.reshape(x.shape)

    def match_streams(self, keys: Floats, queries: Floats) -> Floats:
        dots = (keys * queries).sum(2, keepdims=True) / math.sqrt(keys.shape[2])
        roots: Floats = np.sign(dots) * np.sqrt(np.maximum(np.abs(dots), LEAST_MATCH))
        return roots

    def stream_weights(
        self, logits: Floats, streams: int, iterations: int, eps: float
    ) -> tuple[Floats, Floats]:
        gates = logits[:, : 2 * streams]
        gates = self.sigmoid_gate(np.ones_like(gates), gates)
        mixing = _softmax(logits[:, 2 * streams :].reshape(-1, streams, streams), 2) + eps
        for axis in [1, *[2, 1] * (iterations - 1)]:
            mixing /= _sum(mixing, axis) + eps
        outward = np.concatenate([mixing.swapaxes(1, 2), 2 * gates[:, streams:, None]], 2)
        return gates[:, None, :streams] + eps, outward

    def blend_streams(self, weights: Floats, x: Floats) -> Floats:
        values = x.reshape(len(x), weights.shape[2], -1)
        blends = [self._combine(values, own, False) for own in weights.swapaxes(0, 1)]
        return np.concatenate(blends, 1)


def _sum(x: Floats, axis: int) -> Floats:
    """Along axis 1 or 2, which is kept. NumPy's own `sum` chooses its order by the shape."""
    running: Floats = np.add.accumulate(x, axis)
    return running[:, -1:] if axis == 1 else running[:, :, -1:]


def _softmax(x: Floats, axis: int) -> Floats:
    shares: Floats = np.exp(x - x.max(axis, keepdims=True))
    return shares / _sum(shares, axis)
