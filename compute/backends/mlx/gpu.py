"""The MLX backend on a GPU: our own kernels, in place of the stock operations that they match.

In a pass of a few rows, each row gets the bits that it would get alone, so drafts and batches
change no token. Our kernels have that property. Stock operations choose their kernels by shape,
so those that add across channels are given one row at a time.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache

import mlx.core as mx

from deltafin_pipe.compute.backends.base import FEW_ROWS, Expert, ExpertForm, Rotation
from deltafin_pipe.compute.backends.mlx import band_size, fused
from deltafin_pipe.compute.backends.mlx.backend import MlxBackend
from deltafin_pipe.compute.backends.mlx.kernels import products, steps
from deltafin_pipe.compute.backends.mlx.matrix import MlxMatrix
from deltafin_pipe.readers.ipc.ring import Ring
from deltafin_pipe.readers.tensors import Encoding, Floats

# These two also run outside a layer's compiled steps. Compiled, a launch costs the host less.
_combine: Callable[..., mx.array] = fused.compiled(lambda *arrays: steps.combine(*arrays))


@cache
def _product(encoding: Encoding, precise: bool) -> Callable[..., mx.array]:
    def multiply(x: mx.array, planes: Sequence[mx.array]) -> mx.array:
        return products.multiply(x, MlxMatrix(encoding, planes), mx.float32 if precise else x.dtype)

    return fused.compiled(multiply)


class GpuBackend(MlxBackend):
    def __init__(self, ring: Ring, dtype: str, stock: Collection[str] = ()) -> None:
        super().__init__(ring, dtype)
        self.leave_to_stock(stock)

    def leave_to_stock(self, kernels: Collection[str]) -> None:
        """Do without these kernels, which are named as in `kernels.check`."""
        self._stock = kernels
        self._handover.runs_jobs = "experts" not in kernels and "combine" not in kernels
        self.wave = self._handover.wave

    def _by_row(self, x: mx.array, run: Callable[[slice, int], mx.array]) -> mx.array:
        """Run a short pass row by row. `run` gets a slice of x's rows, and how many follow it."""
        rows = x.shape[0]
        if self._stock or not 1 < rows <= FEW_ROWS:
            return run(slice(None), 0)
        return mx.concatenate([run(slice(t, t + 1), rows - 1 - t) for t in range(rows)])

    # Matrices

    def _multiplies(self, x: mx.array, matrix: MlxMatrix) -> bool:
        few = x.shape[0] <= FEW_ROWS
        return few and "product" not in self._stock and products.suits_matrix(matrix)

    def linear(self, x: mx.array, matrix: MlxMatrix, precise: bool = False) -> mx.array:
        if self._multiplies(x, matrix):
            return _product(matrix.encoding, precise)(x, matrix.planes)
        stock = super().linear
        return self._by_row(x, lambda rows, _: stock(x[rows], matrix, precise))

    def head_linear(
        self, x: mx.array, matrix: MlxMatrix, first: int, count: int, transpose: bool
    ) -> mx.array:
        if not transpose and self._multiplies(x, matrix):
            return products.multiply(x, matrix, x.dtype, first, count)
        stock, plain = super().head_linear, self._plain(matrix)
        return self._by_row(x, lambda rows, _: stock(x[rows], plain, first, count, transpose))

    def _unpack(self, matrix: MlxMatrix) -> mx.array:
        if "product" in self._stock:
            return super()._unpack(matrix)
        size = matrix.form.rows * matrix.form.cols
        return products.unpack(matrix, max(size, band_size(size)))

    # Experts

    def _mix_one_row(
        self, x: mx.array, weights: Floats, form: ExpertForm, waves: Iterable[Sequence[Expert]]
    ) -> mx.array:
        """The sum is always `combine`'s, which may round otherwise than the stock operations."""
        if mixed := self._handover.one_row(x, weights, form, waves, None):
            return mixed[1]
        return self.combine(self.experts(x, weights.shape[1], form, waves), weights)

    def add_experts(
        self,
        x: mx.array,
        weights: Floats,
        form: ExpertForm,
        waves: Iterable[Sequence[Expert]],
        before: mx.array | None = None,
    ) -> tuple[mx.array, mx.array]:
        if x.shape[0] == 1 and (mixed := self._handover.one_row(x, weights, form, waves, before)):
            self._handover.collect()
            return mixed
        return super().add_experts(x, weights, form, waves, before)

    # Small steps

    def combine(self, outputs: mx.array, weights: Floats) -> mx.array:
        if "combine" in self._stock:
            return super().combine(outputs, weights)
        return _combine(outputs, self.vector(weights[:, None]))

    def blend_streams(self, weights: mx.array, x: mx.array) -> mx.array:
        if "combine" in self._stock:
            return super().blend_streams(weights, x)
        return steps.combine(x.reshape(x.shape[0], weights.shape[2], -1), weights)

    def stream_weights(
        self, logits: mx.array, streams: int, iterations: int, eps: float
    ) -> tuple[mx.array, mx.array]:
        run = super().stream_weights if "sinkhorn" in self._stock else steps.stream_weights
        return run(logits, streams, iterations, eps)

    def _norms(self, x: mx.array, count: int = 1) -> bool:
        return "norm" not in self._stock and steps.can_norm(x, count)

    def rms_norm(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        if self._norms(x):
            return steps.norm([x], weight, weight, eps)
        return super().rms_norm(x, weight, eps)

    def norm_streams(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        if self._norms(streams := x.reshape(-1, *weight.shape)):
            return steps.norm([streams], weight, weight, eps).reshape(x.shape)
        return super().norm_streams(x, weight, eps)

    def match_streams(self, keys: mx.array, queries: mx.array) -> mx.array:
        stock = super().match_streams
        return self._by_row(keys, lambda rows, _: stock(keys[rows], queries[rows]))

    def gated_norm(self, x: mx.array, weight: mx.array, eps: float, gate: mx.array) -> mx.array:
        if self._norms(x):
            return steps.norm([x], weight, weight, eps, gate)
        return super().gated_norm(x, weight, eps, gate)

    def mix_norm(
        self, values: Sequence[mx.array], mix: mx.array, weight: mx.array, eps: float
    ) -> mx.array:
        if self._norms(values[0], len(values)):
            return steps.norm(values, mix, weight, eps)
        stock = super().mix_norm
        return self._by_row(
            values[0], lambda rows, _: stock([v[rows] for v in values], mix, weight, eps)
        )

    def _convolve(
        self, y: mx.array, history: mx.array, taps: mx.array
    ) -> tuple[mx.array, mx.array]:
        run = super()._convolve if "conv" in self._stock else steps.short_conv
        return run(y, history, taps)

    @property
    def _recur(self) -> Callable[..., tuple[mx.array, mx.array]]:
        return super()._recur if "delta" in self._stock else steps.delta_rule

    # Attention

    def rotate(self, x: mx.array, position: int, rotation: Rotation) -> mx.array:
        stock = super().rotate
        return self._by_row(
            x, lambda rows, _: stock(x[rows], position + (rows.start or 0), rotation)
        )

    def attention(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        scale: float,
        window: int = 0,
        sinks: mx.array | None = None,
    ) -> mx.array:
        stock, end = super().attention, k.shape[0]
        return self._by_row(
            q, lambda rows, n: stock(q[rows], k[: end - n], v[: end - n], scale, window, sinks)
        )

    def top_positions(
        self,
        q: mx.array,
        weights: mx.array | None,
        keys: mx.array,
        past: int,
        count: int,
        pool: int,
    ) -> mx.array:
        stock, end = super().top_positions, past + q.shape[0]

        def choose(rows: slice, later: int) -> mx.array:
            own, seen = weights if weights is None else weights[rows], keys[: (end - later) // pool]
            return stock(q[rows], own, seen, past + (rows.start or 0), count, pool)

        return self._by_row(q, choose)

    def sparse_attention(
        self, q: mx.array, keys: mx.array, positions: mx.array, values: mx.array | int, scale: float
    ) -> mx.array:
        stock = super().sparse_attention
        return self._by_row(q, lambda rows, _: stock(q[rows], keys, positions[rows], values, scale))

    def pool_keys(self, keys: mx.array, gates: mx.array, bias: mx.array) -> mx.array:
        stock = super().pool_keys
        return self._by_row(keys, lambda rows, _: stock(keys[rows], gates[rows], bias))
