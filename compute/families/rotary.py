"""The decoder that Granite and Qwen3 share: grouped-query attention with rotary positions."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from deltafin_pipe.compute.families.base import DecoderArgs
from deltafin_pipe.compute.layers.config import Count, Positive, Size, require
from deltafin_pipe.compute.layers.decoder import DecoderLayer, Head
from deltafin_pipe.compute.layers.feed_forward import Mixture, Mlp
from deltafin_pipe.compute.layers.gqa import GroupedQueryAttention
from deltafin_pipe.compute.layers.residuals import PreNorm, RmsNorm
from deltafin_pipe.compute.layers.weights import Declarations, float_dtype


class RopeArgs(msgspec.Struct):
    rope_theta: Positive


class RotaryArgs(DecoderArgs, kw_only=True):
    num_attention_heads: Size
    num_key_value_heads: Size
    num_experts_per_tok: Count
    intermediate_size: Size
    head_dim: Size | None = None
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10000.0
    rope_parameters: RopeArgs | None = None  # where transformers 5 puts it


def rotary_decoder(
    config: Mapping[str, Any],
    a: RotaryArgs,
    feed_forward: Callable[[Declarations, int], Mlp | Mixture],
    *,
    qk_norm: bool = False,
    attention_scale: float | None = None,
    residual_scale: float = 1.0,
    logits_scale: float = 1.0,
) -> tuple[Declarations, list[DecoderLayer], Head]:
    require(config, hidden_act="silu", attention_bias=False, rope_scaling=None)
    require(config.get("rope_parameters") or {}, rope_type="default")
    if "quantization" not in config:
        require(config, quantization_config=None)
    w, size = Declarations(float_dtype(config), config.get("quantization")), a.hidden_size

    def residual(norm: str) -> PreNorm:
        return PreNorm(RmsNorm(w, norm, size, a.rms_norm_eps), residual_scale)

    table = w.matrix("model.embed_tokens", a.vocab_size, size, "table")
    layers = [
        DecoderLayer(
            residual(f"model.layers.{index}.input_layernorm"),
            GroupedQueryAttention(
                w,
                f"model.layers.{index}.self_attn",
                size=size,
                heads=a.num_attention_heads,
                kv_heads=a.num_key_value_heads,
                head_dim=a.head_dim or size // a.num_attention_heads,
                theta=(a.rope_parameters or a).rope_theta,
                scale=attention_scale,
                qk_norm_eps=a.rms_norm_eps if qk_norm else None,
            ),
            residual(f"model.layers.{index}.post_attention_layernorm"),
            feed_forward(w, index),
        )
        for index in w.each_layer(a.num_hidden_layers)
    ]
    last = residual("model.norm")
    matrix = w.matrix(
        "lm_head", a.vocab_size, size, tied_to=table if a.tie_word_embeddings else None
    )
    return w, layers, Head(last, matrix, logits_scale)
