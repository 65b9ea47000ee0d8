"""DeepSeek-V3 and its relatives: MLA with RoPE, and a sigmoid gate over groups of experts.

Kimi K2 is the same, as is the text model of K2.5. V3.2 adds an indexer to each layer, and GLM-5
lets several layers share one.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from deltafin_pipe.compute.backends.base import Activation
from deltafin_pipe.compute.families.base import DecoderArgs, Dtypes, Family
from deltafin_pipe.compute.layers.config import (
    Config,
    Count,
    Positive,
    Size,
    SizeOrZero,
    invalid,
    parse_args,
    per_layer,
    require,
    text_config,
)
from deltafin_pipe.compute.layers.decoder import Attention
from deltafin_pipe.compute.layers.experts import ExpertShape
from deltafin_pipe.compute.layers.feed_forward import Mixture, Mlp, declare_gate
from deltafin_pipe.compute.layers.indexer import Sparsity
from deltafin_pipe.compute.layers.mla import LatentAttention, MlaArgs, SharedIndexLayer
from deltafin_pipe.compute.layers.rope import read_rope
from deltafin_pipe.compute.layers.routing import SigmoidRouting
from deltafin_pipe.compute.layers.storage import Naming, Storage
from deltafin_pipe.compute.layers.weights import Declarations

_NAMES = {
    "deepseek_v3": "DeepSeek-V3",
    "kimi_k2": "Kimi K2",
    "kimi_k25": "Kimi K2.5",
    "deepseek_v32": "DeepSeek-V3.2",
    "glm_moe_dsa": "GLM-5",
}
_SPARSE_TYPES = ("deepseek_v32", "glm_moe_dsa")


class MixtureArgs(DecoderArgs, kw_only=True):
    intermediate_size: Size
    moe_intermediate_size: Size
    n_routed_experts: Count
    num_experts_per_tok: Count
    routed_scaling_factor: Positive
    n_shared_experts: SizeOrZero = 1
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    first_k_dense_replace: SizeOrZero = 3
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None


class IndexerArgs(msgspec.Struct):
    index_n_heads: Size
    index_head_dim: Size
    index_topk: Size
    # Three ways to say which layers have an indexer, and which reuse the previous indexer's choice.
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: Annotated[str, msgspec.Meta(pattern="^[FS]*$")] | list[str] | None = None
    index_topk_freq: Size = 1
    index_skip_topk_offset: SizeOrZero = 2

    def has_indexer(self, layers: int) -> list[bool]:
        if listed := self.indexer_types or self.index_topk_pattern:
            return [kind in ("full", "F") for kind in per_layer("indexer_types", listed, layers)]
        counts = (max(index + 1 - self.index_skip_topk_offset, 0) for index in range(layers))
        return [count % self.index_topk_freq == 0 for count in counts]


class DeepSeekMixture(Family):
    """DeepSeek's feed-forward half of a layer, which other families share."""

    def __init__(
        self,
        config: Config,
        storage: Storage,
        activation: Activation = None,
        context: int | None = None,
    ) -> None:
        spellings = dict.fromkeys(["num_experts", "num_local_experts"], "n_routed_experts")
        a = self._args = parse_args(config, MixtureArgs, **spellings)
        require(
            config,
            hidden_act="silu",
            scoring_func="sigmoid",
            topk_method="noaux_tc",
            moe_layer_freq=1,
            attention_bias=False,
            mlp_bias=False,
        )
        in_group, left_over = divmod(a.n_routed_experts, a.n_group)
        too_few = in_group < 2 or in_group * a.topk_group < a.num_experts_per_tok
        if left_over or (a.topk_group < a.n_group and too_few):
            raise invalid("its groups of experts do not fit their number")
        self._activation = activation
        self._mixtures: Sequence[int] = range(a.first_k_dense_replace, a.num_hidden_layers)
        if a.mlp_layer_types:
            kinds = per_layer("mlp_layer_types", a.mlp_layer_types, a.num_hidden_layers)
            self._mixtures = [index for index, kind in enumerate(kinds) if kind == "sparse"]
        experts = ExpertShape(
            storage,
            "model.layers.{layer}.mlp",
            self._mixtures,
            a.n_routed_experts,
            a.hidden_size,
            a.moe_intermediate_size,
            activation,
        ).find(ExpertShape.separate)
        routing = SigmoidRouting(
            a.num_experts_per_tok,
            a.routed_scaling_factor,
            a.norm_topk_prob,
            a.n_group,
            a.topk_group,
        )
        super().__init__(a, storage, routing, experts, context)

    def _feed_forward(self, w: Declarations, index: int, at: str) -> Mlp | Mixture:
        a, size, at = self._args, self.hidden_size, f"{at}.mlp"
        if index not in self._mixtures:
            return Mlp(w, at, size, a.intermediate_size, self._activation)
        gate = declare_gate(w, f"{at}.gate", a.n_routed_experts, size, corrected=True)
        if not a.n_shared_experts:
            return Mixture(gate)
        width = a.n_shared_experts * a.moe_intermediate_size
        return Mixture(gate, Mlp(w, f"{at}.shared_experts", size, width, self._activation))


class DeepSeek(DeepSeekMixture):
    def __init__(self, config: Config, dtypes: Dtypes) -> None:
        naming = Naming({"": "language_model."} if "text_config" in config else {})
        config = text_config(config)
        model_type, a = config["model_type"], parse_args(config, DecoderArgs)
        self.name = _NAMES[model_type]
        self._mla = parse_args(config, MlaArgs)
        rope = read_rope(config, self._mla.qk_rope_head_dim, a.max_position_embeddings)
        self._rope = rope.paired(interleaved=config.get("rope_interleave") is not False)
        self._sparsity, self._has_indexer = None, [False] * a.num_hidden_layers
        if model_type in _SPARSE_TYPES:
            dsa = parse_args(config, IndexerArgs)
            self._has_indexer = dsa.has_indexer(a.num_hidden_layers)
            if not self._has_indexer[0] or dsa.index_head_dim < self._mla.qk_rope_head_dim:
                raise invalid("its first layer has no indexer, or one too narrow to rotate")
            interleaved = config.get("indexer_rope_interleave", model_type == "glm_moe_dsa")
            shape = dsa.index_n_heads, dsa.index_head_dim, dsa.index_topk
            self._sparsity = Sparsity(*shape, rope=rope.paired(bool(interleaved)))
            self._layer_type = SharedIndexLayer
        super().__init__(config, Storage(config, dtypes(), naming), context=rope.context)

    def _attention(self, w: Declarations, index: int, at: str) -> Attention:
        sparsity, own = self._sparsity, self._has_indexer[index]
        return LatentAttention(
            w, at, self._mla, rope=self._rope, sparsity=sparsity, has_indexer=own
        )
