"""Kimi K3: KDA, gated MLA, attention residuals and a latent mixture of experts.

The text model has no positional encoding.
"""

from contextlib import suppress
from typing import Any

from deltafin_pipe.compute.backends.base import Situ
from deltafin_pipe.compute.families.base import DecoderArgs, Dtypes, Family
from deltafin_pipe.compute.layers.config import Config, Count, Positive, Size, parse_args, require
from deltafin_pipe.compute.layers.decoder import Attention, DecoderLayer
from deltafin_pipe.compute.layers.experts import ExpertShape
from deltafin_pipe.compute.layers.feed_forward import LatentMixture, Mixture, Mlp, declare_gate
from deltafin_pipe.compute.layers.indexer import Sparsity
from deltafin_pipe.compute.layers.kda import DeltaAttention, KdaArgs
from deltafin_pipe.compute.layers.mla import LatentAttention, MlaArgs
from deltafin_pipe.compute.layers.residuals import AttentionResidual, Blend, Readout
from deltafin_pipe.compute.layers.routing import SigmoidRouting
from deltafin_pipe.compute.layers.storage import Naming, Storage
from deltafin_pipe.compute.layers.tower import Tower
from deltafin_pipe.compute.layers.weights import Declarations
from deltafin_pipe.util.errors import ModelError

_PUBLISHED_EXPERT = "language_model.model.layers.{}.block_sparse_moe.experts.0.w1.weight_packed"
_NAMING = Naming(
    prefixes={"": "language_model."},
    spellings=[("block_sparse_moe", "mlp"), ("gate.e_score", "e_score")],  # MLX's
)


class LinearAttentionArgs(KdaArgs):
    kda_layers: list[int]  # counting from 1


class Args(DecoderArgs, kw_only=True):
    attn_res_block_size: Size
    linear_attn_config: LinearAttentionArgs
    intermediate_size: Size
    first_k_dense_replace: int
    num_experts: Count
    num_experts_per_token: Count
    routed_expert_hidden_size: Size
    moe_intermediate_size: Size
    num_shared_experts: Size
    routed_scaling_factor: Positive
    activation_situ_beta: Positive
    activation_situ_linear_beta: Positive


class KimiK3(Family):
    name = "Kimi K3"

    def __init__(self, config: Config, dtypes: Dtypes) -> None:
        text: Any = config.get("text_config")
        a = self._args = parse_args(text, Args)
        self._mla = parse_args(text, MlaArgs)
        require(
            text,
            hidden_act="situ",
            moe_router_activation_func="sigmoid",
            moe_renormalize=True,
            moe_layer_freq=1,
            latent_moe_use_norm=True,
            mla_use_nope=True,
            mla_use_output_gate=True,
            num_expert_group=1,
            topk_group=1,
            num_key_value_heads=self._mla.num_attention_heads,
            tie_word_embeddings=False,
        )
        require(text["linear_attn_config"], use_full_rank_gate=True)
        self._situ = Situ(a.activation_situ_beta, a.activation_situ_linear_beta)
        self._arrays = -(-a.num_hidden_layers // a.attn_res_block_size) + 1
        # The published layout is known, so skip its headers: 500,000 tensors are slow to look up.
        found, first_mixture = dtypes(), max(0, a.first_k_dense_replace)
        storage = Storage(
            {"quantization": config.get("quantization")},
            {} if _PUBLISHED_EXPERT.format(first_mixture) in found else found,
            _NAMING,
        )
        experts = ExpertShape(
            storage,
            "model.layers.{layer}.block_sparse_moe",
            range(first_mixture, a.num_hidden_layers),
            a.num_experts,
            a.routed_expert_hidden_size,
            a.moe_intermediate_size,
            self._situ,
        )
        routing = SigmoidRouting(a.num_experts_per_token, a.routed_scaling_factor)
        with suppress(ModelError):  # without a tower that it can run, the model still takes text
            self.tower = Tower(config.get("vision_config"), a.hidden_size)
        super().__init__(a, storage, routing, experts.find(ExpertShape.adjacent_mxfp4))

    def _layer(self, w: Declarations, index: int, at: str) -> DecoderLayer:
        blends = [Blend(w, f"{at}.{n}_res", self.hidden_size) for n in ("self_attention", "mlp")]
        norms = [self._norm(w, f"{at}.{name}_layernorm") for name in ("input", "post_attention")]
        opens_block = index % self._args.attn_res_block_size == 0
        return DecoderLayer(
            AttentionResidual(blends[0], norms[0], self._arrays, opens_block),
            self._attention(w, index, f"{at}.self_attn"),
            AttentionResidual(blends[1], norms[1], self._arrays),
            self._feed_forward(w, index, at),
        )

    def _readout(self, w: Declarations) -> Readout:
        blend = Blend(w, "model.output_attn_res", self.hidden_size)
        return AttentionResidual(blend, self._norm(w, "model.norm"), self._arrays)

    def _attention(self, w: Declarations, index: int, at: str) -> Attention:
        kda = self._args.linear_attn_config
        if index + 1 in kda.kda_layers:
            padded = not w.storage.has(f"{at}.qkv_proj")  # mlx-lm joins q, k, v and trims `A_log`
            return DeltaAttention(w, at, kda, self.hidden_size, self._eps, padded_rates=padded)
        return LatentAttention(w, at, self._mla, gated=True, sparsity=self._sparsity(index))

    def _sparsity(self, index: int) -> Sparsity | None:
        return None

    def _feed_forward(self, w: Declarations, index: int, at: str) -> Mlp | Mixture:
        a = self._args
        if index < a.first_k_dense_replace:
            return Mlp(w, f"{at}.mlp", a.hidden_size, a.intermediate_size, self._situ)
        at = f"{at}.block_sparse_moe"
        return LatentMixture(
            w,
            at,
            declare_gate(w, f"{at}.gate", a.num_experts, a.hidden_size, corrected=True),
            size=a.hidden_size,
            latent=a.routed_expert_hidden_size,
            shared_width=a.num_shared_experts * a.moe_intermediate_size,
            activation=self._situ,
            eps=a.rms_norm_eps,
        )
