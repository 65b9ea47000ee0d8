"""Kimi K3's text model: KDA, gated MLA, attention residuals and a latent mixture of experts.

Nothing encodes position.
"""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

from deltafin_pipe.compute.backends.base import ExpertForm, Situ
from deltafin_pipe.compute.families.base import DecoderArgs, Family
from deltafin_pipe.compute.layers.config import Count, Positive, Size, parse_args, require
from deltafin_pipe.compute.layers.decoder import Attention, DecoderLayer, Head
from deltafin_pipe.compute.layers.feed_forward import Gate, LatentMixture, Mlp
from deltafin_pipe.compute.layers.kda import DeltaAttention, KdaArgs
from deltafin_pipe.compute.layers.mla import LatentAttention, MlaArgs
from deltafin_pipe.compute.layers.residuals import AttentionResidual, Blend, RmsNorm
from deltafin_pipe.compute.layers.routing import SigmoidRouting
from deltafin_pipe.compute.layers.weights import Declarations, matrix_tensors
from deltafin_pipe.readers.layout import ExpertLayout, Run
from deltafin_pipe.readers.tensors import MXFP4, Form
from deltafin_pipe.readers.util.errors import ModelError

_PREFIX = "language_model."


class LinearAttentionArgs(KdaArgs):
    kda_layers: list[int]  # counting from 1


class Args(DecoderArgs, kw_only=True):
    attn_res_block_size: Size
    linear_attn_config: LinearAttentionArgs
    num_attention_heads: Size
    intermediate_size: Size
    first_k_dense_replace: int
    num_experts: Count
    num_experts_per_token: Count
    routed_expert_hidden_size: Size
    moe_intermediate_size: Size
    num_shared_experts: Size
    routed_scaling_factor: float
    activation_situ_beta: Positive
    activation_situ_linear_beta: Positive


class KimiK3(Family):
    name = "Kimi K3"

    def __init__(self, config: Mapping[str, Any]) -> None:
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
            num_key_value_heads=a.num_attention_heads,
            tie_word_embeddings=False,
        )
        require(text["linear_attn_config"], use_full_rank_gate=True)
        if a.routed_expert_hidden_size % MXFP4.group or a.moe_intermediate_size % MXFP4.group:
            raise ModelError("config.json's experts are not whole MXFP4 groups: download it again")
        self._situ = Situ(a.activation_situ_beta, a.activation_situ_linear_beta)
        self._arrays = -(-a.num_hidden_layers // a.attn_res_block_size) + 1

        w, size = Declarations("BF16", prefix=_PREFIX), a.hidden_size
        w.matrix("model.embed_tokens", a.vocab_size, size, "table")
        layers = [self._layer(w, index) for index in w.each_layer(a.num_hidden_layers)]
        blend, norm = Blend(w, "model.output_attn_res", size), self._norm(w, "model.norm")
        residual = AttentionResidual(blend, norm, self._arrays)
        head = Head(residual, w.matrix("lm_head", a.vocab_size, size))
        inward = Form(a.moe_intermediate_size, a.routed_expert_hidden_size, MXFP4)
        form = ExpertForm(inward, inward, Form(inward.cols, inward.rows, MXFP4), self._situ)
        routing = SigmoidRouting(a.num_experts_per_token, a.routed_scaling_factor)
        super().__init__(a, w, layers, head, routing, form, _experts(a, form))

    @staticmethod
    def observe(dtypes: Callable[[], Mapping[str, str]]) -> dict[str, Any]:
        return {}

    def _norm(self, w: Declarations, name: str) -> RmsNorm:
        return RmsNorm(w, name, self._args.hidden_size, self._args.rms_norm_eps)

    def _layer(self, w: Declarations, index: int) -> DecoderLayer:
        a, at = self._args, f"model.layers.{index}"
        blends = [Blend(w, f"{at}.{name}_res", a.hidden_size) for name in ("self_attention", "mlp")]
        norms = [self._norm(w, f"{at}.{name}_layernorm") for name in ("input", "post_attention")]
        opens_block = index % a.attn_res_block_size == 0
        return DecoderLayer(
            AttentionResidual(blends[0], norms[0], self._arrays, opens_block),
            self._attention(w, index, f"{at}.self_attn"),
            AttentionResidual(blends[1], norms[1], self._arrays),
            self._feed_forward(w, index, at),
        )

    def _attention(self, w: Declarations, index: int, at: str) -> Attention:
        a = self._args
        if index + 1 in a.linear_attn_config.kda_layers:
            return DeltaAttention(w, at, a.linear_attn_config, a.hidden_size, a.rms_norm_eps)
        return LatentAttention(w, at, self._mla)

    def _feed_forward(self, w: Declarations, index: int, at: str) -> Mlp | LatentMixture:
        a = self._args
        if index < a.first_k_dense_replace:
            return Mlp(w, f"{at}.mlp", a.hidden_size, a.intermediate_size, self._situ)
        at = f"{at}.block_sparse_moe"
        gate = Gate(
            w.matrix(f"{at}.gate", a.num_experts, a.hidden_size, sensitive=True),
            w.vector(f"{at}.gate.e_score_correction_bias", a.num_experts, dtype="F32", suffix=""),
        )
        return LatentMixture(
            w,
            at,
            index,
            gate,
            size=a.hidden_size,
            latent=a.routed_expert_hidden_size,
            shared_width=a.num_shared_experts * a.moe_intermediate_size,
            situ=self._situ,
            eps=a.rms_norm_eps,
        )


def _experts(a: Args, form: ExpertForm) -> ExpertLayout:
    name = _PREFIX + "model.layers.{layer}.block_sparse_moe.experts.{expert}"
    tensors = (
        *matrix_tensors(f"{name}.w1", form.gate),
        *matrix_tensors(f"{name}.w2", form.down),
        *matrix_tensors(f"{name}.w3", form.up),
    )
    at = [(0, offset) for offset in accumulate((t.nbytes for t in tensors), initial=0)]
    return ExpertLayout(
        tuple(range(max(0, a.first_k_dense_replace), a.num_hidden_layers)),
        a.num_experts,
        (Run(tensors),),
        {"gate": (at[0], at[1]), "down": (at[2], at[3]), "up": (at[4], at[5])},
    )
