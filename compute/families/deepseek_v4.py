"""DeepSeek-V4: compressed attention between hyper-connections, and experts in every layer.

The first layers take their experts from a table, by token.
"""

from typing import Any, Literal

import msgspec

from deltafin_pipe.compute.backends.base import Clamped
from deltafin_pipe.compute.families.base import DecoderArgs, Dtypes, Family
from deltafin_pipe.compute.layers.compressed import CompressedArgs, CompressedAttention
from deltafin_pipe.compute.layers.config import (
    Config,
    Count,
    Positive,
    Size,
    SizeOrZero,
    parse_args,
    per_layer,
    require,
    text_config,
)
from deltafin_pipe.compute.layers.decoder import Attention, DecoderLayer
from deltafin_pipe.compute.layers.experts import ExpertShape
from deltafin_pipe.compute.layers.feed_forward import Mixture, Mlp, declare_gate, declare_hash_table
from deltafin_pipe.compute.layers.hyper_connections import (
    SPELLINGS,
    HyperArgs,
    HyperConnection,
    StreamCollapse,
)
from deltafin_pipe.compute.layers.residuals import Readout
from deltafin_pipe.compute.layers.rope import Rope, read_rope
from deltafin_pipe.compute.layers.routing import RootSoftplusRouting
from deltafin_pipe.compute.layers.storage import Naming, Storage
from deltafin_pipe.compute.layers.weights import Declarations

_Kind = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
_KINDS: dict[int, _Kind] = {
    0: "sliding_attention",
    4: "compressed_sparse_attention",
    128: "heavily_compressed_attention",
}
_TRANSFORMERS_NAMES = {
    ".attn.": ".self_attn.",
    ".ffn.": ".mlp.",
    "indexer.compressor.": "compressor.indexer.",
    "indexer.weights_proj": "compressor.indexer.scorer.weights_proj",
    "indexer.wq_b": "compressor.indexer.q_b_proj",
    "attn.wq_b": "attn.q_b_proj",
    "attn.kv_norm": "attn.norm",  # when it saves in the original format
    "wq_a": "q_a_proj",
    "wkv": "kv_proj",
    "wgate": "gate_proj",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
    "q_norm": "q_a_norm",
    ".norm": ".kv_norm",
    ".ape": ".position_bias",
    "attn_sink": "sinks",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "hc_head_": "hc_head.hc_",
}
_NAMING = Naming(
    prefixes={"model.embed_tokens": "embed", "lm_head": "head", "model.": ""},
    renames=[
        *[("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")],
        ("e_score_correction_bias", "bias"),
    ],
    spellings=[*_TRANSFORMERS_NAMES.items(), *SPELLINGS, ("hc_head_", "hc_head.")],
    short_scales=True,
)


class Args(DecoderArgs, kw_only=True):
    """The published configs have the first key of each pair, and transformers saves the second."""

    n_routed_experts: Count
    num_experts_per_tok: Count
    moe_intermediate_size: Size
    routed_scaling_factor: Positive
    swiglu_limit: Positive = 10.0
    dspark_target_layer_ids: list[int] = msgspec.field(default_factory=list)
    compress_ratios: list[Literal[0, 4, 128]] = msgspec.field(default_factory=list)
    layer_types: list[_Kind] | None = None
    compress_rates: dict[_Kind, Count] = msgspec.field(default_factory=dict)
    num_hash_layers: SizeOrZero = 3
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    qk_rope_head_dim: Size = 64
    partial_rotary_factor: Positive | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] = msgspec.field(default_factory=dict)
    rope_theta: Positive = 1e4
    compress_rope_theta: Positive = 1.6e5


class DeepSeekV4(Family):
    name = "DeepSeek-V4"

    def __init__(self, config: Config, dtypes: Dtypes) -> None:
        text = text_config(config)
        a = self._args = parse_args(text, Args, num_local_experts="n_routed_experts")
        require(text, hidden_act="silu", scoring_func="sqrtsoftplus", norm_topk_prob=True)
        require(text, num_key_value_heads=1, n_shared_experts=1)
        require(text, attention_bias=False, mlp_bias=False)
        a.num_nextn_predict_layers = max(a.num_nextn_predict_layers, len(a.dspark_target_layer_ids))
        self._sizes, self._hyper = parse_args(text, CompressedArgs), parse_args(text, HyperArgs)
        layers = range(a.num_hidden_layers)
        kinds = a.layer_types or [_KINDS[ratio] for ratio in a.compress_ratios]
        self._kinds = per_layer("compress_ratios", kinds, len(layers))
        self._hash_routed = [index < a.num_hash_layers for index in layers]
        if a.mlp_layer_types:
            routers = per_layer("mlp_layer_types", a.mlp_layer_types, len(layers))
            self._hash_routed = [kind == "hash_moe" for kind in routers]
        scaling = a.rope_scaling or a.rope_parameters
        stretched = {"attention_factor": 1.0, **scaling, "rope_theta": a.compress_rope_theta}
        self._window_rope = self._read_rope(scaling.get("main", {"rope_theta": a.rope_theta}))
        self._pool_rope = self._read_rope(scaling.get("compress", stretched))
        self._activation, storage = Clamped(a.swiglu_limit), Storage(text, dtypes(), _NAMING)
        experts = ExpertShape(
            storage,
            "model.layers.{layer}.ffn",
            layers,
            a.n_routed_experts,
            a.hidden_size,
            a.moe_intermediate_size,
            self._activation,
        ).find(ExpertShape.separate)
        routing = RootSoftplusRouting(a.num_experts_per_tok, a.routed_scaling_factor)
        super().__init__(a, storage, routing, experts, self._pool_rope.context)

    def _read_rope(self, parameters: Any) -> Rope:
        a, dim = self._args, self._sizes.head_dim
        share = a.partial_rotary_factor or a.qk_rope_head_dim / dim
        rope = read_rope({"rope_parameters": parameters}, dim, a.max_position_embeddings, share)
        return rope.paired(interleaved=True)._replace(trailing=True)

    def _layer(self, w: Declarations, index: int, at: str) -> DecoderLayer:
        return DecoderLayer(
            HyperConnection(w, f"{at}.hc_attn", self._hyper, self._norm(w, f"{at}.attn_norm")),
            self._attention(w, index, f"{at}.attn"),
            HyperConnection(w, f"{at}.hc_ffn", self._hyper, self._norm(w, f"{at}.ffn_norm")),
            self._feed_forward(w, index, f"{at}.ffn"),
        )

    def _readout(self, w: Declarations) -> Readout:
        return StreamCollapse(w, "model.hc_head", self._hyper, self._norm(w, "model.norm"))

    def _attention(self, w: Declarations, index: int, at: str) -> Attention:
        kind, usual = self._kinds[index], {kind: ratio for ratio, kind in _KINDS.items()}
        pool = (usual | self._args.compress_rates)[kind]
        rope = self._pool_rope if pool else self._window_rope
        return CompressedAttention(w, at, self._sizes, rope, pool, indexed=kind == _KINDS[4])

    def _feed_forward(self, w: Declarations, index: int, at: str) -> Mixture:
        a, name, hashed = self._args, f"{at}.gate", self._hash_routed[index]
        gate = declare_gate(w, name, a.n_routed_experts, a.hidden_size, corrected=not hashed)
        if hashed:
            shape = a.vocab_size, a.num_experts_per_tok
            gate = gate._replace(table=declare_hash_table(w, name, shape, a.n_routed_experts))
        width = a.moe_intermediate_size
        shared = Mlp(w, f"{at}.shared_experts", a.hidden_size, width, self._activation)
        return Mixture(gate, shared)
