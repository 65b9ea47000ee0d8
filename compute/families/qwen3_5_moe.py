"""Qwen3.5-MoE's and 3.6's text model: gated DeltaNet, with gated attention in each fourth layer."""

from collections.abc import Callable
from typing import Literal

from deltafin_pipe.compute.families.base import DecoderArgs, Dtypes, Family
from deltafin_pipe.compute.layers.config import (
    Config,
    Count,
    Size,
    parse_args,
    per_layer,
    require,
    text_config,
)
from deltafin_pipe.compute.layers.decoder import Attention
from deltafin_pipe.compute.layers.delta import DeltaNetArgs, GatedDeltaNet
from deltafin_pipe.compute.layers.experts import ExpertShape
from deltafin_pipe.compute.layers.feed_forward import GatedMlp, Mixture, declare_gate
from deltafin_pipe.compute.layers.gqa import GqaArgs, GroupedQueryAttention
from deltafin_pipe.compute.layers.indexer import PoolIndexer
from deltafin_pipe.compute.layers.residuals import RmsNorm
from deltafin_pipe.compute.layers.rope import read_rope
from deltafin_pipe.compute.layers.routing import SoftmaxRouting
from deltafin_pipe.compute.layers.storage import WRAPPED, Naming, Storage
from deltafin_pipe.compute.layers.weights import Declarations

_Kind = Literal["linear_attention", "full_attention", "indexed_attention"]


class Args(DecoderArgs, kw_only=True):
    num_experts: Count
    num_experts_per_tok: Count
    moe_intermediate_size: Size
    shared_expert_intermediate_size: Size
    norm_topk_prob: bool = True
    full_attention_interval: Count = 4
    layer_types: list[_Kind] | None = None


class Qwen35Moe(Family):
    name = "Qwen3.5-MoE"
    _rotated = 0.25  # of each head, unless the config says otherwise
    _fp8_trunk = True
    _indexer: Callable[[Declarations, str], PoolIndexer] | None = None

    def __init__(self, config: Config, dtypes: Dtypes) -> None:
        text = text_config(config)
        a = self._args = parse_args(text, Args, mtp_num_hidden_layers="num_nextn_predict_layers")
        require(text, hidden_act="silu", attn_output_gate=True, mlp_only_layers=[])
        self._gqa, self._delta = parse_args(text, GqaArgs), parse_args(text, DeltaNetArgs)
        self._rope = read_rope(text, self._gqa.dim, a.max_position_embeddings, self._rotated)
        layers = range(a.num_hidden_layers)
        self._linear = [(index + 1) % a.full_attention_interval > 0 for index in layers]
        if a.layer_types:
            kinds = per_layer("layer_types", a.layer_types, len(layers))
            self._linear = [kind == "linear_attention" for kind in kinds]
        prefixes = WRAPPED if "text_config" in config else {}
        naming = Naming(prefixes, spellings=[(".shard_", ".shards.")])
        storage = Storage(text, dtypes(), naming, fp8_trunk=self._fp8_trunk)
        experts = ExpertShape(
            storage,
            "model.layers.{layer}.mlp",
            layers,
            a.num_experts,
            a.hidden_size,
            a.moe_intermediate_size,
        ).find(ExpertShape.separate if storage.method else ExpertShape.fused)
        routing = SoftmaxRouting(a.num_experts_per_tok, a.norm_topk_prob)
        super().__init__(a, storage, routing, experts, self._rope.context)

    def _norm(self, w: Declarations, name: str, size: int = 0) -> RmsNorm:
        """MLX's converters have already added the 1."""
        return RmsNorm(w, name, size or self.hidden_size, self._eps, plus_one=not w.saved_by_mlx)

    def _attention(self, w: Declarations, index: int, at: str) -> Attention:
        if self._linear[index]:
            return GatedDeltaNet(w, at.replace("self_attn", "linear_attn"), self._delta, self._eps)
        return GroupedQueryAttention(
            w, at, self._gqa, self._rope, norm=self._norm, gated=True, indexer=self._indexer
        )

    def _feed_forward(self, w: Declarations, index: int, at: str) -> Mixture:
        a, at = self._args, f"{at}.mlp"
        gate = declare_gate(w, f"{at}.gate", a.num_experts, a.hidden_size)
        width = a.shared_expert_intermediate_size
        return Mixture(gate, GatedMlp(w, f"{at}.shared_expert", a.hidden_size, width))
