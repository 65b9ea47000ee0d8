"""The backend's operations in MLX.

MLX is lazy. A layer costs one evaluation for its gate and one for each wave of experts, which on a
CUDA card is not waited for.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import mlx.core as mx
import numpy as np

from deltafin_pipe.compute.backends.base import Backend, Expert, ExpertForm, Ids, Situ, Tile
from deltafin_pipe.compute.backends.mlx import delta, device, fused
from deltafin_pipe.compute.backends.mlx.attention import MlxAttention
from deltafin_pipe.compute.backends.mlx.fused import wide
from deltafin_pipe.compute.backends.mlx.handover import Run, open_handover
from deltafin_pipe.compute.backends.mlx.matrix import MlxMatrix, product
from deltafin_pipe.readers.ipc.ring import Ring
from deltafin_pipe.readers.tensors import Floats, Form

_GROWTH = 256  # rows that a growing buffer gains at a time


class MlxBackend(MlxAttention, Backend):
    name = "mlx"

    def __init__(self, ring: Ring, dtype: str) -> None:
        device.configure()
        self.dtype, self.device = dtype, device.kind()
        self._dtype = mx.bfloat16 if dtype == "bfloat16" else mx.float32
        self._handover = open_handover(ring)
        self.wave, self.longest_wave = self._handover.wave, self._handover.longest_wave
        self._state: list[mx.array] = []  # unevaluated, it would keep its inputs alive
        self._streaming: mx.array | None = None  # the last product with a streamed matrix

    def _indices(self, ids: Ids) -> mx.array:
        return self._handover.upload(ids.astype(np.int32))

    # Moving data

    def vector(self, values: Floats) -> mx.array:
        return self._handover.upload(np.asarray(values, np.float32))

    def activations(self, values: Floats) -> mx.array:
        return self.vector(values).astype(self._dtype)

    def to_host(self, *arrays: mx.array) -> list[Floats]:
        state, self._state, self._streaming = self._state, [], None
        return self._handover.download([wide(array) for array in arrays], state)

    def start(self, *arrays: mx.array) -> None:
        mx.async_eval(*arrays)

    def concat(self, arrays: Sequence[mx.array], axis: int = 0) -> mx.array:
        return mx.concatenate(list(arrays), axis)

    def take(self, x: mx.array, rows: Ids) -> mx.array:
        return x[self._indices(rows)]

    def append(self, buffer: mx.array | None, used: int, rows: mx.array) -> mx.array:
        end = used + rows.shape[0]
        if buffer is None or buffer.shape[0] < end:
            spare = mx.zeros((_GROWTH, *rows.shape[1:]), rows.dtype)
            return mx.concatenate([*([] if buffer is None else [buffer[:used]]), rows, spare])
        buffer[used:end] = rows
        return buffer

    # Matrices

    def gather(self, form: Form, waves: Iterable[Sequence[Tile]]) -> MlxMatrix:
        return self._handover.gather(form, waves)

    def lookup(self, matrix: MlxMatrix, rows: Ids) -> mx.array:
        return matrix.rows(self._indices(rows), self._dtype)

    def linear(self, x: mx.array, matrix: MlxMatrix, precise: bool = False) -> mx.array:
        if self.device == "cuda" and matrix.encoding.kind != "float" and x.shape[0] == 1:
            x = x * 1  # a copy, since that kernel faults on a slice that is not aligned
        return matrix.apply(wide(x) if precise else x)

    def linear_streamed(
        self, x: mx.array, form: Form, waves: Iterable[Sequence[Tile]], precise: bool = False
    ) -> mx.array:
        y = super().linear_streamed(x, form, waves, precise)
        # This product runs while the next matrix is copied, and the copy before it is freed.
        if self._streaming is not None:
            mx.eval(self._streaming)
        mx.async_eval(y)
        self._streaming = y
        return y

    def head_linear(
        self, x: mx.array, matrix: MlxMatrix, first: int, count: int, transpose: bool
    ) -> mx.array:
        whole = matrix.planes[0]
        w = whole.reshape(x.shape[1], -1, whole.shape[1])[:, first : first + count]
        return product(x.swapaxes(0, 1), w if transpose else w.swapaxes(1, 2)).swapaxes(0, 1)

    # Experts

    def experts(
        self, x: mx.array, top_k: int, form: ExpertForm, waves: Iterable[Sequence[Expert]]
    ) -> mx.array:
        # Each expert has kernels of its own, since MLX's rounding depends on a product's shape.
        rows = x.shape[0]
        outputs = [mx.zeros((1, form.down.rows), x.dtype)]
        source, count = np.zeros(rows * top_k, np.intp), 1
        for wave in waves:
            outputs += self._handover.experts(wave, form, self._runner(x, top_k, form.situ, wave))
            for expert in wave:
                source[expert.picks] = np.arange(count, count := count + len(expert.picks))
        if rows == 1:
            return mx.concatenate([outputs[index] for index in source.tolist()])[None]
        return self.take(mx.concatenate(outputs), source).reshape(rows, top_k, -1)

    def _runner(self, x: mx.array, top_k: int, situ: Situ | None, wave: Sequence[Expert]) -> Run:
        rows: dict[int, mx.array] = {}

        def run(expert: Expert, gate: MlxMatrix, up: MlxMatrix, down: MlxMatrix) -> mx.array:
            own = x
            if len(expert.picks) < x.shape[0]:
                if not rows:  # only now, when the wave's copies to a card have started
                    rows.update(self._rows_by_slab(wave, top_k))
                own = x[rows[expert.slab]]
            return down.apply(self.glu(gate.apply(own), up.apply(own), situ))

        return run

    def _rows_by_slab(self, wave: Sequence[Expert], top_k: int) -> dict[int, mx.array]:
        indices = self._indices(np.concatenate([expert.picks for expert in wave]) // top_k)
        edges = pairwise(accumulate((len(expert.picks) for expert in wave), initial=0))
        return {e.slab: indices[start:stop] for e, (start, stop) in zip(wave, edges, strict=True)}

    def combine(self, outputs: mx.array, weights: Floats) -> mx.array:
        return (self.vector(weights)[:, None, :] @ wide(outputs))[:, 0].astype(outputs.dtype)

    # Element-wise steps

    def rms_norm(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        return mx.fast.rms_norm(wide(x), weight, eps).astype(x.dtype)

    def glu(self, gate: mx.array, up: mx.array, situ: Situ | None) -> mx.array:
        return fused.swiglu(gate, up) if situ is None else fused.situ(gate, up, *situ)

    def sigmoid_gate(self, x: mx.array, gate: mx.array) -> mx.array:
        return fused.sigmoid_gate(x, gate)

    def gated_norm(self, x: mx.array, weight: mx.array, eps: float, gate: mx.array) -> mx.array:
        return fused.sigmoid_gate(mx.fast.rms_norm(wide(x), weight, eps), gate)

    def mix(self, values: Sequence[mx.array], weight: mx.array, eps: float) -> mx.array:
        stack = wide(mx.stack(list(values), 1))  # [T, n, D]
        shares = mx.softmax(mx.fast.rms_norm(stack, weight, eps).sum(-1), -1)
        return (shares[:, None, :] @ stack)[:, 0].astype(values[0].dtype)

    # Recurrent layers

    def short_conv(
        self, y: mx.array, history: mx.array | None, taps: mx.array
    ) -> tuple[mx.array, mx.array]:
        rows, width = y.shape[0], taps.shape[0]
        if history is None:
            history = mx.zeros((width - 1, y.shape[1]), y.dtype)
        padded = mx.concatenate([history.astype(y.dtype), y])
        shifted = [padded[tap : tap + rows] for tap in range(width)]
        # A slice keeps all of `padded` alive.
        history = padded[1:] if rows == 1 else padded[mx.arange(rows, rows + width - 1)]
        self._state.append(history)
        return fused.silu_of_taps(shifted, [taps[tap] for tap in range(width)]), history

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
        out, state = delta.delta_rule(q, k, v, f, beta, rate, bias, lower_bound, state)
        self._state.append(state)
        return out, state
