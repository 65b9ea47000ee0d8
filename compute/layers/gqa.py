"""Grouped-query attention with rotary positions."""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from deltafin_pipe.compute.backends.base import Array
from deltafin_pipe.compute.layers.base import Pass, Trunk, split
from deltafin_pipe.compute.layers.config import Size, invalid
from deltafin_pipe.compute.layers.decoder import Attention
from deltafin_pipe.compute.layers.indexer import PoolIndexer
from deltafin_pipe.compute.layers.residuals import RmsNorm
from deltafin_pipe.compute.layers.rope import Rope
from deltafin_pipe.compute.layers.state import State
from deltafin_pipe.compute.layers.storage import unsupported
from deltafin_pipe.compute.layers.weights import Declarations
from deltafin_pipe.readers.tensors import Floats


class GqaArgs(msgspec.Struct):
    hidden_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    attention_bias: bool = False

    @property
    def dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class GroupedQueryAttention(Attention):
    def __init__(
        self,
        w: Declarations,
        at: str,
        a: GqaArgs,
        rope: Rope,
        *,
        scale: float | None = None,
        norm: Callable[[Declarations, str, int], RmsNorm] | None = None,
        gated: bool = False,
        indexer: Callable[[Declarations, str], PoolIndexer] | None = None,
        window: int = 0,
        sinks: bool = False,
    ) -> None:
        """`norm` declares the norms of queries and keys, and `indexer` makes attention sparse.

        If `gated`, each head's query is followed by a sigmoid gate for its output.
        `Backend.attention` explains `window` and `sinks`.
        """
        self.heads, kv_heads = a.num_attention_heads, a.num_key_value_heads or a.num_attention_heads
        if self.heads % kv_heads:
            raise invalid("its attention heads do not divide into groups")
        self._at, self._dim, self._rope, self._window = at, a.dim, rope, window
        self._scale, self._biased = scale or a.dim**-0.5, a.attention_bias
        self._gated = gated
        self._widths = ((1 + gated) * self.heads * a.dim, kv_heads * a.dim, kv_heads * a.dim)
        for name, width in zip("qkv", self._widths, strict=True):
            w.matrix(f"{at}.{name}_proj", width, a.hidden_size, group=f"{at}.inputs")
        w.matrix(f"{at}.o_proj", a.hidden_size, self.heads * a.dim)
        self._norms = norm and [norm(w, f"{at}.{name}_norm", a.dim) for name in "qk"]
        self._indexer = indexer(w, at) if indexer else None
        self._sinks = w.vector(f"{at}.sinks", self.heads, suffix="") if sinks else None
        if self._biased and indexer:
            raise unsupported("this model's sparse attention has biases")
        if self._biased:
            for name, width in zip("qkvo", (*self._widths, a.hidden_size), strict=True):
                w.vector(f"{at}.{name}_proj.bias", width, suffix="")
            w.preparers.append(self._join_biases)
        w.cached_values += 2 * kv_heads * a.dim
        most = self._indexer.sparsity.top_k if self._indexer else window
        w.attended[most or None] += 2 * self.heads * a.dim

    def _join_biases(self, vectors: dict[str, Floats]) -> None:
        biases = [vectors.pop(f"{self._at}.{name}_proj.bias") for name in "qkv"]
        vectors[f"{self._at}.inputs.bias"] = np.concatenate(biases)

    def _linear(self, trunk: Trunk, x: Array, name: str) -> Array:
        y = trunk.linear(x, name)
        return trunk.ops.add_bias(y, trunk.vector(f"{name}.bias")) if self._biased else y

    def project(self, trunk: Trunk, x: Array) -> tuple[Sequence[Array], Array | None]:
        rows, dim, gate = x.shape[0], self._dim, None
        widths = (*self._widths, self._indexer.input_width) if self._indexer else self._widths
        q, k, v, *for_indexer = split(self._linear(trunk, x, f"{self._at}.inputs"), widths)
        q = q.reshape(rows, self.heads, -1)
        k, v = k.reshape(rows, -1, dim), v.reshape(rows, -1, dim)
        if self._gated:
            q, gate = q[..., :dim], q[..., dim:]
        if self._norms:
            q, k = self._norms[0](trunk, q), self._norms[1](trunk, k)
        return (q, k, v, *for_indexer), gate

    def attend(self, p: Pass, inputs: Sequence[Array]) -> Array:
        ops, sinks, indexer = p.ops, self._sinks and p.trunk.vector(self._sinks), self._indexer

        def attend_one(state: State, q: Array, k: Array, v: Array, *for_indexer: Array) -> Array:
            past, scale = state.length, self._scale
            q, k = self._rope(ops, q, past), self._rope(ops, k, past)
            keys = state.kv_cache(f"{self._at}.k").extend(ops, k)
            values = state.kv_cache(f"{self._at}.v").extend(ops, v)
            if not indexer or (chosen := indexer.choose(p, state, *for_indexer)) is None:
                return ops.attention(q, keys, values, scale, self._window, sinks)
            end = max(past, indexer.sparsity.dense_positions)
            dense = end - past
            sparse = ops.sparse_attention(q[dense:], keys, chosen[dense:], values, scale)
            if not dense:
                return sparse
            return ops.concat([ops.attention(q[:dense], keys[:end], values[:end], scale), sparse])

        return p.by_sequence(attend_one, inputs)

    def output(self, trunk: Trunk, attended: Array, gate: Array | None) -> Array:
        y = attended if gate is None else trunk.ops.sigmoid_gate(attended, gate)
        return self._linear(trunk, y.reshape(y.shape[0], -1), f"{self._at}.o_proj")
