"""Grouped-query attention with rotary positions."""

from collections.abc import Sequence

from deltafin_pipe.compute.backends.base import Array
from deltafin_pipe.compute.layers.base import Pass, Trunk, split
from deltafin_pipe.compute.layers.decoder import Attention
from deltafin_pipe.compute.layers.residuals import RmsNorm
from deltafin_pipe.compute.layers.state import State
from deltafin_pipe.compute.layers.weights import Declarations
from deltafin_pipe.readers.util.errors import ModelError


class GroupedQueryAttention(Attention):
    def __init__(
        self,
        w: Declarations,
        at: str,
        *,
        size: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        theta: float,
        scale: float | None = None,
        qk_norm_eps: float | None = None,
    ) -> None:
        if heads % kv_heads or head_dim % 2 or not head_dim:
            raise ModelError("config.json's attention heads do not divide: download it again")
        self._at, self.heads, self._head_dim = at, heads, head_dim
        self._theta, self._scale = theta, scale or head_dim**-0.5
        self._widths = (heads * head_dim, kv_heads * head_dim, kv_heads * head_dim)
        for name, width in zip("qkv", self._widths, strict=True):
            w.matrix(f"{at}.{name}_proj", width, size, group=f"{at}.inputs")
        w.matrix(f"{at}.o_proj", size, heads * head_dim)
        self._norms = qk_norm_eps and [
            RmsNorm(w, f"{at}.{name}_norm", head_dim, qk_norm_eps) for name in "qk"
        ]
        w.cached_values += 2 * kv_heads * head_dim

    def project(self, trunk: Trunk, x: Array) -> tuple[Sequence[Array], None]:
        parts = split(trunk.linear(x, f"{self._at}.inputs"), self._widths)
        q, k, v = (part.reshape(x.shape[0], -1, self._head_dim) for part in parts)
        if self._norms:
            q, k = self._norms[0](trunk, q), self._norms[1](trunk, k)
        return (q, k, v), None

    def attend(self, p: Pass, inputs: Sequence[Array]) -> Array:
        ops = p.ops

        def attend_one(state: State, q: Array, k: Array, v: Array) -> Array:
            q, k = ops.rope(q, state.length, self._theta), ops.rope(k, state.length, self._theta)
            keys = state.kv_cache(f"{self._at}.k").extend(ops, k)
            values = state.kv_cache(f"{self._at}.v").extend(ops, v)
            return ops.attention(q, keys, values, self._scale)

        return p.by_sequence(attend_one, inputs)

    def output(self, trunk: Trunk, attended: Array, gate: None) -> Array:
        return trunk.linear(attended.reshape(attended.shape[0], -1), f"{self._at}.o_proj")
