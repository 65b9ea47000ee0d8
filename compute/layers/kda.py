"""Kimi Delta Attention: a short convolution, then a recurrence whose state has a fixed size."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated

import msgspec
import numpy as np

from deltafin_pipe.compute.backends.base import Array
from deltafin_pipe.compute.layers.base import Pass, Trunk, split
from deltafin_pipe.compute.layers.config import Size
from deltafin_pipe.compute.layers.decoder import Attention
from deltafin_pipe.compute.layers.state import Arrays, State
from deltafin_pipe.compute.layers.weights import Declarations
from deltafin_pipe.readers.tensors import Floats


class KdaArgs(msgspec.Struct):
    num_heads: Size
    head_dim: Size
    short_conv_kernel_size: Size
    gate_lower_bound: Annotated[float, msgspec.Meta(ge=-1e3, lt=0)]


class DeltaAttention(Attention):
    def __init__(
        self,
        w: Declarations,
        at: str,
        a: KdaArgs,
        size: int,
        eps: float,
        *,
        low_rank_gate: bool = False,
        padded_rates: bool = False,
    ) -> None:
        """With `padded_rates`, `A_log` (one value per head) is zero-padded to `head_dim`."""
        self._at, self._args, self._eps, self.heads = at, a, eps, a.num_heads
        width, self._low_rank_gate = a.num_heads * a.head_dim, low_rank_gate
        self._widths = (3 * width, a.head_dim, a.num_heads, a.head_dim if low_rank_gate else width)
        self._histories = tuple(f"{at}.{name}_conv1d" for name in "qkv")
        matrix = partial(w.matrix, fp8=False)
        projection = partial(matrix, cols=size, group=f"{at}.inputs")
        self._taps = self._declare_qkv(w, projection, width)
        projection(f"{at}.f_a_proj", a.head_dim)
        matrix(f"{at}.f_b_proj", width, a.head_dim)
        projection(f"{at}.b_proj", a.num_heads)
        projection(f"{at}.g_a_proj" if low_rank_gate else f"{at}.g_proj", self._widths[3])
        if low_rank_gate:
            matrix(f"{at}.g_b_proj", width, a.head_dim)
        matrix(f"{at}.o_proj", size, width)
        rates = max(a.head_dim, a.num_heads) if padded_rates else a.num_heads
        w.vector(f"{at}.A_log", rates, dtype="F32", suffix="")
        w.vector(f"{at}.dt_bias", width, dtype="F32", suffix="")
        w.vector(f"{at}.o_norm", a.head_dim, dtype="F32")
        w.preparers.append(self._prepare)
        w.recurrent_values += 3 * width * (a.short_conv_kernel_size - 1)
        w.recurrent_floats += width * a.head_dim

    def _declare_qkv(
        self, w: Declarations, projection: Callable[[str, int], str], width: int
    ) -> list[str]:
        """Declare the q, k and v projections and convolutions, and return the convolutions' names.

        transformers may save the convolutions as one tensor. mlx-lm joins the projections too.
        """
        at, taps = self._at, self._args.short_conv_kernel_size
        if w.storage.has(f"{at}.qkv_proj"):
            projection(f"{at}.qkv_proj", 3 * width)
            return [w.vector(f"{at}.qkv_conv.conv", 3 * width, taps, 1)]
        joined = w.storage.has(f"{at}.conv1d")
        convolutions = [w.vector(f"{at}.conv1d", 3 * width, 1, taps)] if joined else []
        for name in "qkv":
            projection(f"{at}.{name}_proj", width)
            if not joined:
                convolutions.append(w.vector(f"{at}.{name}_conv1d", width, 1, taps, dtype="F32"))
        return convolutions

    def _prepare(self, vectors: dict[str, Floats]) -> None:
        at, a = self._at, self._args
        taps = np.concatenate([vectors.pop(name) for name in self._taps])
        vectors[f"{at}.taps"] = taps.reshape(-1, a.short_conv_kernel_size).T.copy()
        vectors[f"{at}.rate"] = np.exp(vectors.pop(f"{at}.A_log")[: a.num_heads])
        vectors[f"{at}.dt_bias"] = vectors[f"{at}.dt_bias"].reshape(a.num_heads, a.head_dim)

    def project(self, trunk: Trunk, x: Array) -> tuple[Sequence[Array], Array]:
        qkv, f, beta, gate = split(trunk.linear(x, f"{self._at}.inputs"), self._widths)
        f = trunk.linear(f, f"{self._at}.f_b_proj")
        if self._low_rank_gate:
            gate = trunk.linear(gate, f"{self._at}.g_b_proj")
        return (qkv, f, beta), gate

    def attend(self, p: Pass, inputs: Sequence[Array]) -> Array:
        trunk = p.trunk

        def step(rows: Sequence[Array], arrays: Arrays) -> tuple[Array, Arrays]:
            before = arrays.get(self._histories), arrays.get(self._at)
            output, history, matrices = trunk.fused(self._recur, *rows, *before)
            return output, {self._histories: history, self._at: matrices}

        def attend_one(state: State, *rows: Array) -> Array:
            return state.recurrent(self._at).advance(step, rows)

        return p.by_sequence(attend_one, inputs)

    def _recur(
        self, trunk: Trunk, qkv: Array, f: Array, beta: Array, history: Array, matrices: Array
    ) -> tuple[Array, Array, Array]:
        ops, at, a = trunk.ops, self._at, self._args
        qkv, history = ops.short_conv(qkv, history, trunk.vector(f"{at}.taps"))
        qkv, f = qkv.reshape(-1, 3, a.num_heads, a.head_dim), f.reshape(-1, a.num_heads, a.head_dim)
        decay = trunk.vector(f"{at}.rate"), trunk.vector(f"{at}.dt_bias"), a.gate_lower_bound
        output, matrices = ops.delta_rule(
            qkv[:, 0], qkv[:, 1], qkv[:, 2], f, beta, *decay, matrices
        )
        return output, history, matrices

    def output(self, trunk: Trunk, attended: Array, gate: Array) -> Array:
        weight = trunk.vector(f"{self._at}.o_norm")
        gated = trunk.ops.gated_norm(attended, weight, self._eps, gate.reshape(attended.shape))
        return trunk.linear(gated.reshape(gate.shape), f"{self._at}.o_proj")
