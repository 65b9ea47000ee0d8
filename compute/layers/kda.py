"""Kimi Delta Attention: a short convolution, then a recurrence whose state has a fixed size."""

from collections.abc import Sequence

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
    gate_lower_bound: float


class DeltaAttention(Attention):
    def __init__(self, w: Declarations, at: str, a: KdaArgs, size: int, eps: float) -> None:
        self._at, self._args, self._eps, self.heads = at, a, eps, a.num_heads
        width, group = a.num_heads * a.head_dim, f"{at}.inputs"
        self._widths = (3 * width, a.head_dim, a.num_heads, width)
        self._convolutions = tuple(f"{at}.{name}_conv1d" for name in "qkv")
        for name, convolution in zip("qkv", self._convolutions, strict=True):
            w.matrix(f"{at}.{name}_proj", width, size, group=group)
            w.vector(convolution, width, 1, a.short_conv_kernel_size, dtype="F32")
        w.matrix(f"{at}.f_a_proj", a.head_dim, size, group=group)
        w.matrix(f"{at}.f_b_proj", width, a.head_dim)
        w.matrix(f"{at}.b_proj", a.num_heads, size, group=group)
        w.matrix(f"{at}.g_proj", width, size, group=group)
        w.matrix(f"{at}.o_proj", size, width)
        # One value for each head, padded with zeros.
        w.vector(f"{at}.A_log", max(a.head_dim, a.num_heads), dtype="F32", suffix="")
        w.vector(f"{at}.dt_bias", width, dtype="F32", suffix="")
        w.vector(f"{at}.o_norm", a.head_dim, dtype="F32")
        w.preparers.append(self._prepare)
        w.recurrent_values += 3 * width * (a.short_conv_kernel_size - 1)
        w.recurrent_floats += width * a.head_dim

    def _prepare(self, vectors: dict[str, Floats]) -> None:
        at, a = self._at, self._args
        taps = np.concatenate([vectors.pop(name) for name in self._convolutions])
        vectors[f"{at}.taps"] = taps.reshape(-1, a.short_conv_kernel_size).T.copy()
        vectors[f"{at}.rate"] = np.exp(vectors.pop(f"{at}.A_log")[: a.num_heads])
        vectors[f"{at}.dt_bias"] = vectors[f"{at}.dt_bias"].reshape(a.num_heads, a.head_dim)

    def project(self, trunk: Trunk, x: Array) -> tuple[Sequence[Array], Array]:
        qkv, f, beta, gate = split(trunk.linear(x, f"{self._at}.inputs"), self._widths)
        return (qkv, trunk.linear(f, f"{self._at}.f_b_proj"), beta), gate

    def attend(self, p: Pass, inputs: Sequence[Array]) -> Array:
        trunk = p.trunk

        def step(rows: Sequence[Array], arrays: Arrays) -> tuple[Array, Arrays]:
            before = arrays.get(self._convolutions), arrays.get(self._at)
            output, history, matrices = trunk.fused(self._recur, *rows, *before)
            return output, {self._convolutions: history, self._at: matrices}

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
