"""The decoder that Granite and Qwen3 share: grouped-query attention with rotary positions."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from deltafin_pipe.compute.backends.base import Array, Ids
from deltafin_pipe.compute.families.base import Count, Family, Pass, Positive, Size, State, require
from deltafin_pipe.compute.families.weights import FLOATS, Declarations, float_dtype
from deltafin_pipe.readers.layout import ExpertLayout, Layout
from deltafin_pipe.readers.tensors import Floats
from deltafin_pipe.readers.util.errors import ModelError


class RopeArgs(msgspec.Struct):
    rope_theta: Positive


class RotaryArgs(msgspec.Struct, kw_only=True):
    num_hidden_layers: Count
    hidden_size: Size
    vocab_size: Size
    rms_norm_eps: Positive
    max_position_embeddings: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    num_experts_per_tok: Count
    intermediate_size: Size
    head_dim: Size | None = None
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10000.0
    rope_parameters: RopeArgs | None = None  # where transformers 5 puts it


def softmax(x: Floats) -> Floats:
    e = np.exp(x - x.max(1, keepdims=True))
    result: Floats = e / e.sum(1, keepdims=True)
    return result


class RotaryDecoder(Family):
    """A subclass supplies the feed-forward half of a layer, and any of these."""

    qk_norm = False
    attention_scale: float | None = None
    residual_scale = 1.0

    def __init__(self, config: Mapping[str, Any], args: RotaryArgs) -> None:
        require(config, hidden_act="silu", attention_bias=False, rope_scaling=None)
        require(config.get("rope_parameters") or {}, rope_type="default")
        if "quantization" not in config:
            require(config, quantization_config=None)
        self.layers, self.hidden_size = args.num_hidden_layers, args.hidden_size
        self.vocab_size, self.context = args.vocab_size, args.max_position_embeddings
        self.top_k = args.num_experts_per_tok
        self._heads, self._kv_heads = args.num_attention_heads, args.num_key_value_heads
        self._head_dim = args.head_dim or args.hidden_size // self._heads
        if self._heads % self._kv_heads or self._head_dim % 2 or not self._head_dim:
            raise ModelError("config.json's attention heads do not divide: download it again")
        self._eps, self._dense_width = args.rms_norm_eps, args.intermediate_size
        self._theta = (args.rope_parameters or args).rope_theta
        w = Declarations(float_dtype(config), config.get("quantization"))
        self._declare_trunk(w, args.tie_word_embeddings)
        self.layout = Layout(w.weights, self._declare_experts(w))

    @staticmethod
    def observe(dtypes: Callable[[], Mapping[str, str]]) -> dict[str, Any]:
        # Converters change the weights' dtype and leave the config's as it was.
        found = dtypes().get("model.norm.weight")
        return next(({"dtype": name} for name, dtype in FLOATS.items() if dtype == found), {})

    @abstractmethod
    def _declare_feed_forward(self, w: Declarations, index: int) -> None: ...

    @abstractmethod
    def _declare_experts(self, w: Declarations) -> ExpertLayout:
        """Also sets `expert_form`."""

    def _feed_forward(self, p: Pass, index: int, x: Array) -> Array:
        return p.experts.route(index, x)(x)

    def _declare_trunk(self, w: Declarations, tied: bool) -> None:
        size, dim = self.hidden_size, self._head_dim
        w.matrix("model.embed_tokens", self.vocab_size, size, "table")
        for w.layer in range(self.layers):
            at = f"model.layers.{w.layer}"
            w.vector(f"{at}.input_layernorm", size)
            w.matrix(f"{at}.self_attn.q_proj", self._heads * dim, size)
            w.matrix(f"{at}.self_attn.k_proj", self._kv_heads * dim, size)
            w.matrix(f"{at}.self_attn.v_proj", self._kv_heads * dim, size)
            w.matrix(f"{at}.self_attn.o_proj", size, self._heads * dim)
            if self.qk_norm:
                w.vector(f"{at}.self_attn.q_norm", dim)
                w.vector(f"{at}.self_attn.k_norm", dim)
            w.vector(f"{at}.post_attention_layernorm", size)
            self._declare_feed_forward(w, w.layer)
        w.layer = None
        w.vector("model.norm", size)
        w.matrix("lm_head", self.vocab_size, size, tied_to="model.embed_tokens" if tied else None)

    def embed(self, p: Pass, ids: Ids) -> list[Array]:
        return [p.trunk.embed(ids)]

    def layer(self, p: Pass, index: int, hidden: list[Array]) -> list[Array]:
        at, h = f"model.layers.{index}", hidden[0]
        y = self._attention(p, f"{at}.self_attn", p.norm(h, f"{at}.input_layernorm", self._eps))
        h = h + y * self.residual_scale
        y = self._feed_forward(p, index, p.norm(h, f"{at}.post_attention_layernorm", self._eps))
        return [h + y * self.residual_scale]

    def head(self, p: Pass, hidden: list[Array]) -> Array:
        return p.trunk.linear(p.norm(hidden[0], "model.norm", self._eps), "lm_head")

    def _attention(self, p: Pass, at: str, x: Array) -> Array:
        ops, shape = p.ops, (x.shape[0], -1, self._head_dim)
        q = p.trunk.linear(x, f"{at}.q_proj").reshape(shape)
        k = p.trunk.linear(x, f"{at}.k_proj").reshape(shape)
        v = p.trunk.linear(x, f"{at}.v_proj").reshape(shape)
        if self.qk_norm:
            q, k = p.norm(q, f"{at}.q_norm", self._eps), p.norm(k, f"{at}.k_norm", self._eps)
        scale = self.attention_scale or self._head_dim**-0.5

        def attend(state: State, rows: slice) -> Array:
            keys = state.extend(ops, f"{at}.k", ops.rope(k[rows], state.length, self._theta))
            values = state.extend(ops, f"{at}.v", v[rows])
            return ops.attention(ops.rope(q[rows], state.length, self._theta), keys, values, scale)

        return p.trunk.linear(p.by_sequence(attend).reshape(x.shape[0], -1), f"{at}.o_proj")

    def mixing_weights(self, logits: Floats, chosen: Ids) -> Floats:
        return softmax(logits[np.arange(len(chosen))[:, None], chosen])

    def state_bytes(self, tokens: int, item: int) -> int:
        return tokens * self.layers * 2 * self._kv_heads * self._head_dim * item

    def row_bytes(self, item: int) -> int:
        widest = max(
            4 * (self._heads + self._kv_heads) * self._head_dim,
            3 * self._dense_width,
            (self.top_k + 2) * self.hidden_size + 3 * self.expert_form.gate.rows,
        )
        return (4 * self.hidden_size + widest) * item + 6 * 4 * self.layout.experts.per_layer

    def attention_heads(self) -> int:
        return self._heads
