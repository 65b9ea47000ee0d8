"""Multi-head latent attention, in the absorbed form: queries move into the latent space, and only
latents are cached.
"""

from collections.abc import Sequence

import msgspec

from deltafin_pipe.compute.backends.base import Array
from deltafin_pipe.compute.layers.base import Pass, Trunk, split
from deltafin_pipe.compute.layers.config import Size
from deltafin_pipe.compute.layers.decoder import Attention
from deltafin_pipe.compute.layers.residuals import RmsNorm
from deltafin_pipe.compute.layers.state import State
from deltafin_pipe.compute.layers.weights import Declarations

_EPS = 1e-6  # of the two inner norms; it is not in the config
_BLOCK = 128  # rows of absorbed queries at a time: each of K3's is 55,000 values


class MlaArgs(msgspec.Struct):
    hidden_size: Size
    num_attention_heads: Size
    q_lora_rank: Size
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size


class LatentAttention(Attention):
    """The channels that the config calls `rope` count in the score but are never rotated."""

    def __init__(self, w: Declarations, at: str, a: MlaArgs) -> None:
        self._at, self._args, self.heads = at, a, a.num_attention_heads
        size, group, width = a.hidden_size, f"{at}.inputs", self.heads * a.v_head_dim
        head_dim, cached = (a.qk_rope_head_dim + n for n in (a.qk_nope_head_dim, a.kv_lora_rank))
        self._scale = head_dim**-0.5
        self._widths = (a.q_lora_rank, a.kv_lora_rank, a.qk_rope_head_dim, width)
        w.matrix(f"{at}.q_a_proj", a.q_lora_rank, size, group=group)
        self._q_norm = RmsNorm(w, f"{at}.q_a_layernorm", a.q_lora_rank, _EPS)
        w.matrix(f"{at}.q_b_proj", self.heads * head_dim, a.q_lora_rank)
        w.matrix(f"{at}.kv_a_proj_with_mqa", cached, size, group=group)
        self._kv_norm = RmsNorm(w, f"{at}.kv_a_layernorm", a.kv_lora_rank, _EPS)
        rows = self.heads * (a.qk_nope_head_dim + a.v_head_dim)
        w.matrix(f"{at}.kv_b_proj", rows, a.kv_lora_rank, sensitive=True)
        w.matrix(f"{at}.g_proj", width, size, group=group)
        w.matrix(f"{at}.o_proj", size, width)
        w.cached_values += cached

    def project(self, trunk: Trunk, x: Array) -> tuple[Sequence[Array], Array]:
        rows = x.shape[0]
        q, latent, shared_key, gate = split(trunk.linear(x, f"{self._at}.inputs"), self._widths)
        q = trunk.linear(self._q_norm(trunk, q), f"{self._at}.q_b_proj")
        kv = trunk.ops.concat([self._kv_norm(trunk, latent), shared_key], 1)
        return (q.reshape(rows, self.heads, -1), kv.reshape(rows, 1, -1)), gate

    def attend(self, p: Pass, inputs: Sequence[Array]) -> Array:
        ops, a = p.ops, self._args
        rank, nope = a.kv_lora_rank, a.qk_nope_head_dim
        expand = p.trunk.matrix(f"{self._at}.kv_b_proj")

        def attend_one(state: State, q: Array, kv: Array) -> Array:
            cache, outputs = state.kv_cache(self._at).extend(ops, kv), []
            for start in range(0, q.shape[0], _BLOCK):
                block, seen = q[start : start + _BLOCK], cache[: state.length + start + _BLOCK]
                absorbed = ops.head_linear(block[..., :nope], expand, 0, nope, transpose=True)
                absorbed = ops.concat([absorbed, block[..., nope:]], 2)
                o = ops.attention(absorbed, seen, seen[..., :rank], self._scale)
                outputs.append(ops.head_linear(o, expand, nope, a.v_head_dim, transpose=False))
            return outputs[0] if len(outputs) == 1 else ops.concat(outputs)

        return p.by_sequence(attend_one, inputs)

    def output(self, trunk: Trunk, attended: Array, gate: Array) -> Array:
        gated = trunk.ops.sigmoid_gate(attended.reshape(gate.shape), gate)
        return trunk.linear(gated, f"{self._at}.o_proj")
