"""GraniteMoE: grouped-query attention, with a constant factor on most steps."""

from deltafin_pipe.compute.backends.base import Array, Ids
from deltafin_pipe.compute.families.base import DecoderArgs, Dtypes, Family
from deltafin_pipe.compute.layers.base import Pass
from deltafin_pipe.compute.layers.config import Config, Count, Positive, Size, parse_args, require
from deltafin_pipe.compute.layers.decoder import Attention
from deltafin_pipe.compute.layers.experts import ExpertShape
from deltafin_pipe.compute.layers.feed_forward import Mixture, declare_gate
from deltafin_pipe.compute.layers.gqa import GqaArgs, GroupedQueryAttention
from deltafin_pipe.compute.layers.rope import read_rope
from deltafin_pipe.compute.layers.routing import SoftmaxRouting
from deltafin_pipe.compute.layers.storage import Naming, Storage
from deltafin_pipe.compute.layers.weights import Declarations


class Args(DecoderArgs, kw_only=True):
    num_local_experts: Count
    num_experts_per_tok: Count
    intermediate_size: Size
    attention_multiplier: Positive = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


class Granite(Family):
    name = "GraniteMoE"

    def __init__(self, config: Config, dtypes: Dtypes) -> None:
        a = self._args = parse_args(config, Args)
        require(config, hidden_act="silu")
        self._gqa = parse_args(config, GqaArgs)
        self._rope = read_rope(config, self._gqa.dim, a.max_position_embeddings)
        self._residual_scale, self._logits_scale = a.residual_multiplier, 1 / a.logits_scaling
        storage = Storage(config, dtypes(), Naming(spellings=[("router.layer", "router")]))
        experts = ExpertShape(
            storage,
            "model.layers.{layer}.block_sparse_moe",
            range(a.num_hidden_layers),
            a.num_local_experts,
            a.hidden_size,
            a.intermediate_size,
        ).find(lambda experts: experts.fused("input_linear", "output_linear", ".weight"))
        routing = SoftmaxRouting(a.num_experts_per_tok)
        super().__init__(a, storage, routing, experts, self._rope.context)

    def _attention(self, w: Declarations, index: int, at: str) -> Attention:
        scale = self._args.attention_multiplier
        return GroupedQueryAttention(w, at, self._gqa, self._rope, scale=scale)

    def _feed_forward(self, w: Declarations, index: int, at: str) -> Mixture:
        name = f"{at}.block_sparse_moe.router.layer"
        return Mixture(declare_gate(w, name, self._args.num_local_experts, self.hidden_size))

    def embed(self, p: Pass, ids: Ids) -> list[Array]:
        return [p.trunk.embed(ids) * self._args.embedding_multiplier]
