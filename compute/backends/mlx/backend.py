"""The backend's operations in MLX.

MLX is lazy, and a slot may go back only once everything that reads it has been evaluated. So a
layer costs one evaluation for its gate and one for each wave of experts, and no others.
"""

from collections.abc import Iterable, Sequence

import mlx.core as mx
import numpy as np

from deltafin_pipe.compute.backends.base import Backend, Expert, ExpertForm, Ids, Situ, Tile
from deltafin_pipe.compute.backends.mlx import delta, device
from deltafin_pipe.compute.backends.mlx.matrix import MlxMatrix, plane_dtypes
from deltafin_pipe.compute.backends.mlx.slots import open_slots
from deltafin_pipe.readers.ring import Ring
from deltafin_pipe.readers.tensors import Floats, Form

_QUERY_BLOCK = 128
_GROWTH = 256  # rows that a growing buffer gains at a time


def _wide(x: mx.array) -> mx.array:
    return x.astype(mx.float32)


def _indices(ids: Ids) -> mx.array:
    return mx.array(ids.astype(np.int32))


class MlxBackend(Backend):
    name = "mlx"
    wave = 4

    def __init__(self, ring: Ring, dtype: str) -> None:
        device.configure()
        self.dtype, self.device = dtype, device.kind()
        self._dtype = mx.bfloat16 if dtype == "bfloat16" else mx.float32
        self._slots = open_slots(ring)
        self._state: list[mx.array] = []  # unevaluated, it would keep its inputs alive

    def _evaluate(self, arrays: Sequence[mx.array]) -> None:
        mx.eval(*arrays, *self._state)
        self._state.clear()

    # Moving data

    def vector(self, values: Floats) -> mx.array:
        return mx.array(values)

    def activations(self, values: Floats) -> mx.array:
        return mx.array(values).astype(self._dtype)

    def to_host(self, *arrays: mx.array) -> list[Floats]:
        wide = [_wide(array) for array in arrays]
        self._evaluate(wide)
        return [np.array(array) for array in wide]

    def start(self, *arrays: mx.array) -> None:
        mx.async_eval(*arrays)

    def concat(self, arrays: Sequence[mx.array], axis: int = 0) -> mx.array:
        return mx.concatenate(list(arrays), axis)

    def take(self, x: mx.array, rows: Ids) -> mx.array:
        return x[_indices(rows)]

    def append(self, buffer: mx.array | None, used: int, rows: mx.array) -> mx.array:
        end = used + rows.shape[0]
        if buffer is None or buffer.shape[0] < end:
            spare = mx.zeros((_GROWTH, *rows.shape[1:]), rows.dtype)
            return mx.concatenate([*([] if buffer is None else [buffer[:used]]), rows, spare])
        buffer[used:end] = rows
        return buffer

    # Matrices

    def gather(self, form: Form, waves: Iterable[Sequence[Tile]]) -> MlxMatrix:
        # With a spare row no tile replaces a whole plane, which MLX would alias and not copy.
        shapes = zip(form.row_bytes, plane_dtypes(form.encoding), strict=True)
        planes = [mx.zeros((form.rows + 1, row // dtype.size), dtype) for row, dtype in shapes]
        for wave in waves:
            for slot, offsets, first, rows in wave:
                tile = MlxMatrix.in_slot(self._slots, slot, offsets, form._replace(rows=rows))
                for plane, part in zip(planes, tile.planes, strict=True):
                    plane[first : first + rows] = part
            self._evaluate(planes)
        return MlxMatrix(form.encoding, [plane[: form.rows] for plane in planes])

    def lookup(self, matrix: MlxMatrix, rows: Ids) -> mx.array:
        return matrix.rows(_indices(rows)).astype(self._dtype)

    def linear(self, x: mx.array, matrix: MlxMatrix, precise: bool = False) -> mx.array:
        return matrix.apply(_wide(x) if precise else x)

    def linear_streamed(
        self, x: mx.array, form: Form, waves: Iterable[Sequence[Tile]], precise: bool = False
    ) -> mx.array:
        y = super().linear_streamed(x, form, waves, precise)
        self._state.append(y)  # so that the copy of the matrix is freed before the next is made
        return y

    def head_linear(
        self, x: mx.array, matrix: MlxMatrix, first: int, count: int, transpose: bool
    ) -> mx.array:
        whole = matrix.planes[0]
        w = whole.reshape(x.shape[1], -1, whole.shape[1])[:, first : first + count]
        y = x.swapaxes(0, 1) @ (w if transpose else w.swapaxes(1, 2))
        return y.swapaxes(0, 1).astype(x.dtype)

    # Experts

    def experts(
        self, x: mx.array, top_k: int, form: ExpertForm, waves: Iterable[Sequence[Expert]]
    ) -> mx.array:
        # Each expert has kernels of its own, since MLX's rounding depends on a product's shape.
        rows = x.shape[0]
        outputs = [mx.zeros((1, form.down.rows), x.dtype)]
        source, count = np.zeros(rows * top_k, np.intp), 1
        for wave in waves:
            for expert in wave:
                inputs = x if len(expert.picks) == rows else self.take(x, expert.picks // top_k)
                outputs.append(self._expert(inputs, expert, form))
                source[expert.picks] = np.arange(count, count := count + len(expert.picks))
            self._evaluate(outputs[len(outputs) - len(wave) :])
        return self.take(mx.concatenate(outputs), source).reshape(rows, top_k, -1)

    def _expert(self, x: mx.array, expert: Expert, form: ExpertForm) -> mx.array:
        gate = MlxMatrix.in_slot(self._slots, expert.slot, expert.gate, form.gate)
        up = MlxMatrix.in_slot(self._slots, expert.slot, expert.up, form.up)
        down = MlxMatrix.in_slot(self._slots, expert.slot, expert.down, form.down)
        return down.apply(self.glu(gate.apply(x), up.apply(x), form.situ))

    def combine(self, outputs: mx.array, weights: Floats) -> mx.array:
        return (mx.array(weights)[:, None, :] @ _wide(outputs))[:, 0].astype(outputs.dtype)

    # Element-wise steps

    def rms_norm(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        return mx.fast.rms_norm(_wide(x), weight, eps).astype(x.dtype)

    def glu(self, gate: mx.array, up: mx.array, situ: Situ | None) -> mx.array:
        g, u = _wide(gate), _wide(up)
        if situ is None:
            return (g * mx.sigmoid(g) * u).astype(gate.dtype)
        a, b = situ
        return (a * mx.tanh(g / a) * mx.sigmoid(g) * (b * mx.tanh(u / b))).astype(gate.dtype)

    def sigmoid_gate(self, x: mx.array, gate: mx.array) -> mx.array:
        return (_wide(x) * mx.sigmoid(_wide(gate))).astype(x.dtype)

    def gated_norm(self, x: mx.array, weight: mx.array, eps: float, gate: mx.array) -> mx.array:
        return self.sigmoid_gate(mx.fast.rms_norm(_wide(x), weight, eps), gate).astype(x.dtype)

    def mix(self, values: Sequence[mx.array], weight: mx.array, eps: float) -> mx.array:
        stack = _wide(mx.stack(list(values), 1))  # [T, n, D]
        shares = mx.softmax(mx.fast.rms_norm(stack, weight, eps).sum(-1), -1)
        return (shares[:, None, :] @ stack)[:, 0].astype(values[0].dtype)

    # Attention

    def rope(self, x: mx.array, position: int, theta: float) -> mx.array:
        heads_first = x.swapaxes(0, 1)[None]
        rotated = mx.fast.rope(
            heads_first, x.shape[-1], traditional=False, base=theta, scale=1.0, offset=position
        )
        return rotated[0].swapaxes(0, 1)

    def attention(self, q: mx.array, k: mx.array, v: mx.array, scale: float) -> mx.array:
        rows, past = q.shape[0], k.shape[0] - q.shape[0]
        q, k, v = (x.swapaxes(0, 1)[None] for x in (q, k, v))
        blocks = []
        for start in range(0, rows, _QUERY_BLOCK):
            stop = min(start + _QUERY_BLOCK, rows)
            seen = k[:, :, : past + stop], v[:, :, : past + stop]
            mask = "causal" if stop - start > 1 else None
            block = q[:, :, start:stop]
            blocks.append(
                mx.fast.scaled_dot_product_attention(block, *seen, scale=scale, mask=mask)
            )
            if stop - start == _QUERY_BLOCK:  # or all blocks' scores could be alive at once
                self._evaluate(blocks[-1:])
        return mx.concatenate(blocks, 2)[0].swapaxes(0, 1)

    def short_conv(
        self, y: mx.array, history: mx.array | None, taps: mx.array
    ) -> tuple[mx.array, mx.array]:
        rows, width = y.shape[0], taps.shape[0]
        if history is None:
            history = mx.zeros((width - 1, y.shape[1]), y.dtype)
        padded = mx.concatenate([history.astype(y.dtype), y])
        z = padded[:rows] * taps[0]
        for tap in range(1, width):
            z = z + padded[tap : tap + rows] * taps[tap]
        history = padded[mx.arange(rows, rows + width - 1)]  # a slice would keep all of `padded`
        self._state.append(history)
        return (z * mx.sigmoid(z)).astype(y.dtype), history

    def delta_rule(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        f: mx.array,
        beta: mx.array,
        rate: mx.array,
        bias: mx.array,
        lower_bound: float,
        state: mx.array | None,
    ) -> tuple[mx.array, mx.array]:
        _, heads, dim = q.shape
        if state is None:
            state = mx.zeros((heads, dim, dim), mx.float32)
        # rms_norm divides by the root of a mean where the rule has a sum.
        query = mx.fast.rms_norm(_wide(q), None, 1e-6 / dim) / dim
        key = mx.fast.rms_norm(_wide(k), None, 1e-6 / dim) * dim**-0.5
        decay = mx.exp(lower_bound * mx.sigmoid(rate[:, None] * (_wide(f) + bias)))
        out, state = delta.recur(query, key, _wide(v), decay, mx.sigmoid(_wide(beta)), state)
        self._state.append(state)
        return out.astype(q.dtype), state
