"""Qwen3-MoE: grouped-query attention with normed queries and keys."""

import msgspec

from deltafin_pipe.compute.families.base import DecoderArgs, Dtypes, Family
from deltafin_pipe.compute.layers.config import Config, Count, Size, parse_args, require
from deltafin_pipe.compute.layers.decoder import Attention
from deltafin_pipe.compute.layers.experts import ExpertShape
from deltafin_pipe.compute.layers.feed_forward import Mixture, Mlp, declare_gate
from deltafin_pipe.compute.layers.gqa import GqaArgs, GroupedQueryAttention
from deltafin_pipe.compute.layers.rope import read_rope
from deltafin_pipe.compute.layers.routing import SoftmaxRouting
from deltafin_pipe.compute.layers.storage import Storage
from deltafin_pipe.compute.layers.weights import Declarations


class Args(DecoderArgs, kw_only=True):
    num_experts: Count
    num_experts_per_tok: Count
    intermediate_size: Size
    moe_intermediate_size: Size
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] = msgspec.field(default_factory=list)


class Qwen3Moe(Family):
    name = "Qwen3-MoE"

    def __init__(self, config: Config, dtypes: Dtypes) -> None:
        a = self._args = parse_args(config, Args, num_local_experts="num_experts")
        require(config, hidden_act="silu", use_sliding_window=False)
        self._gqa = parse_args(config, GqaArgs)
        self._rope = read_rope(config, self._gqa.dim, a.max_position_embeddings)
        self._mixtures = [
            index
            for index in range(a.num_hidden_layers)
            if index not in a.mlp_only_layers and (index + 1) % a.decoder_sparse_step == 0
        ]
        storage = Storage(config, dtypes())
        experts = ExpertShape(
            storage,
            "model.layers.{layer}.mlp",
            self._mixtures,
            a.num_experts,
            a.hidden_size,
            a.moe_intermediate_size,
        ).find(ExpertShape.separate)
        routing = SoftmaxRouting(a.num_experts_per_tok, a.norm_topk_prob)
        super().__init__(a, storage, routing, experts, self._rope.context)

    def _attention(self, w: Declarations, index: int, at: str) -> Attention:
        return GroupedQueryAttention(w, at, self._gqa, self._rope, norm=self._norm)

    def _feed_forward(self, w: Declarations, index: int, at: str) -> Mlp | Mixture:
        a = self._args
        if index not in self._mixtures:
            return Mlp(w, f"{at}.mlp", a.hidden_size, a.intermediate_size)
        return Mixture(declare_gate(w, f"{at}.mlp.gate", a.num_experts, a.hidden_size))
