"""Kimi K3's text model: KDA, gated MLA, attention residuals and a latent mixture of experts.

There is no residual stream. The hidden state is a list of snapshots followed by a running prefix,
and each sublayer reads a learned blend of them. Nothing encodes position.
"""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np

from deltafin_pipe.compute.backends.base import Array, ExpertForm, Ids, Situ
from deltafin_pipe.compute.families.base import (
    Count,
    Family,
    Gate,
    Pass,
    Positive,
    Size,
    State,
    parse_args,
    require,
)
from deltafin_pipe.compute.families.weights import Declarations, matrix_tensors
from deltafin_pipe.readers.layout import ExpertLayout, Layout, Run
from deltafin_pipe.readers.tensors import MXFP4, Floats, Form
from deltafin_pipe.readers.util.errors import ModelError

_PREFIX = "language_model."
_MLA_EPS = 1e-6  # of MLA's two inner norms; it is not in the config
_MLA_BLOCK = 128  # rows of absorbed queries at a time: each is 55,000 values


class KdaArgs(msgspec.Struct):
    num_heads: Size
    head_dim: Size
    short_conv_kernel_size: Size
    gate_lower_bound: float
    kda_layers: list[int]  # counting from 1


class Args(msgspec.Struct):
    num_hidden_layers: Count
    hidden_size: Size
    vocab_size: Size
    rms_norm_eps: Positive
    max_position_embeddings: Size
    attn_res_block_size: Size
    linear_attn_config: KdaArgs
    num_attention_heads: Size
    q_lora_rank: Size
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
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
        a = self.args = parse_args(text, Args)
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
        self.layers, self.hidden_size = a.num_hidden_layers, a.hidden_size
        self.vocab_size, self.context = a.vocab_size, a.max_position_embeddings
        self.top_k = a.num_experts_per_token
        self._kda = {n - 1 for n in a.linear_attn_config.kda_layers if 0 < n <= self.layers}
        self._situ = Situ(a.activation_situ_beta, a.activation_situ_linear_beta)
        inward = Form(a.moe_intermediate_size, a.routed_expert_hidden_size, MXFP4)
        self.expert_form = ExpertForm(
            inward, inward, Form(inward.cols, inward.rows, MXFP4), self._situ
        )
        self.layout = Layout(self._declare_trunk().weights, self._declare_experts())

    # Weights

    def _declare_experts(self) -> ExpertLayout:
        name = _PREFIX + "model.layers.{layer}.block_sparse_moe.experts.{expert}"
        form = self.expert_form
        tensors = (
            *matrix_tensors(f"{name}.w1", form.gate),
            *matrix_tensors(f"{name}.w2", form.down),
            *matrix_tensors(f"{name}.w3", form.up),
        )
        at = [(0, offset) for offset in accumulate((t.nbytes for t in tensors), initial=0)]
        return ExpertLayout(
            tuple(range(max(0, self.args.first_k_dense_replace), self.layers)),
            self.args.num_experts,
            (Run(tensors),),
            {"gate": (at[0], at[1]), "down": (at[2], at[3]), "up": (at[4], at[5])},
        )

    def _declare_trunk(self) -> Declarations:
        a, size = self.args, self.hidden_size
        w = Declarations("BF16", prefix=_PREFIX)

        def mix(name: str) -> None:
            w.vector(f"{name}_norm", size)
            w.vector(f"{name}_proj", 1, size)

        w.matrix("model.embed_tokens", self.vocab_size, size, "table")
        for w.layer in range(self.layers):
            at = f"model.layers.{w.layer}"
            mix(f"{at}.self_attention_res")
            mix(f"{at}.mlp_res")
            w.vector(f"{at}.input_layernorm", size)
            w.vector(f"{at}.post_attention_layernorm", size)
            declare = self._declare_kda if w.layer in self._kda else self._declare_mla
            declare(w, f"{at}.self_attn")
            if w.layer < a.first_k_dense_replace:
                w.mlp(f"{at}.mlp", size, a.intermediate_size)
                continue
            at, latent = f"{at}.block_sparse_moe", a.routed_expert_hidden_size
            w.matrix(f"{at}.gate", a.num_experts, size, sensitive=True)
            w.vector(f"{at}.gate.e_score_correction_bias", a.num_experts, dtype="F32", suffix="")
            w.matrix(f"{at}.routed_expert_down_proj", latent, size)
            w.mlp(f"{at}.shared_experts", size, a.num_shared_experts * a.moe_intermediate_size)
            w.vector(f"{at}.routed_expert_norm", latent)
            w.matrix(f"{at}.routed_expert_up_proj", size, latent)
        w.layer = None
        mix("model.output_attn_res")
        w.vector("model.norm", size)
        w.matrix("lm_head", self.vocab_size, size)
        return w

    def _declare_kda(self, w: Declarations, at: str) -> None:
        kda, size = self.args.linear_attn_config, self.hidden_size
        width = kda.num_heads * kda.head_dim
        for name in "qkv":
            w.matrix(f"{at}.{name}_proj", width, size)
            w.vector(f"{at}.{name}_conv1d", width, 1, kda.short_conv_kernel_size, dtype="F32")
        w.matrix(f"{at}.f_a_proj", kda.head_dim, size)
        w.matrix(f"{at}.f_b_proj", width, kda.head_dim)
        w.matrix(f"{at}.b_proj", kda.num_heads, size)
        w.matrix(f"{at}.g_proj", width, size)
        w.matrix(f"{at}.o_proj", size, width)
        # One value for each head, padded with zeros.
        w.vector(f"{at}.A_log", max(kda.head_dim, kda.num_heads), dtype="F32", suffix="")
        w.vector(f"{at}.dt_bias", width, dtype="F32", suffix="")
        w.vector(f"{at}.o_norm", kda.head_dim, dtype="F32")

    def _declare_mla(self, w: Declarations, at: str) -> None:
        a, size, heads = self.args, self.hidden_size, self.args.num_attention_heads
        w.matrix(f"{at}.q_a_proj", a.q_lora_rank, size)
        w.vector(f"{at}.q_a_layernorm", a.q_lora_rank)
        w.matrix(f"{at}.q_b_proj", heads * (a.qk_nope_head_dim + a.qk_rope_head_dim), a.q_lora_rank)
        w.matrix(f"{at}.kv_a_proj_with_mqa", a.kv_lora_rank + a.qk_rope_head_dim, size)
        w.vector(f"{at}.kv_a_layernorm", a.kv_lora_rank)
        rows = heads * (a.qk_nope_head_dim + a.v_head_dim)
        w.matrix(f"{at}.kv_b_proj", rows, a.kv_lora_rank, sensitive=True)
        w.matrix(f"{at}.g_proj", heads * a.v_head_dim, size)
        w.matrix(f"{at}.o_proj", size, heads * a.v_head_dim)

    def prepare(self, vectors: dict[str, Floats]) -> dict[str, Floats]:
        kda = self.args.linear_attn_config
        prepared = {}
        for name, values in vectors.items():
            if name.endswith("_res_proj"):
                mix = name.removesuffix("_proj")
                prepared[mix] = values * vectors[f"{mix}_norm"]
            elif name.endswith("_conv1d"):
                prepared[name] = values.reshape(-1, kda.short_conv_kernel_size).T.copy()
            elif name.endswith(".A_log"):
                prepared[name.replace("A_log", "rate")] = np.exp(values[: kda.num_heads])
            elif name.endswith(".dt_bias"):
                prepared[name] = values.reshape(kda.num_heads, kda.head_dim)
            elif not name.endswith("_res_norm"):
                prepared[name] = values
        return prepared

    # The forward pass

    def embed(self, p: Pass, ids: Ids) -> list[Array]:
        return [p.trunk.embed(ids)]

    def layer(self, p: Pass, index: int, hidden: list[Array]) -> list[Array]:
        at = f"model.layers.{index}"
        x = self._read(p, hidden, f"{at}.self_attention_res", f"{at}.input_layernorm")
        attend = self._delta_attention if index in self._kda else self._latent_attention
        y = attend(p, f"{at}.self_attn", x)
        if index % self.args.attn_res_block_size == 0:
            hidden = [*hidden, y]  # the prefix becomes a snapshot, after it was read
        else:
            hidden = [*hidden[:-1], hidden[-1] + y]
        x = self._read(p, hidden, f"{at}.mlp_res", f"{at}.post_attention_layernorm")
        if index < self.args.first_k_dense_replace:
            y = p.mlp(x, f"{at}.mlp", self._situ)
        else:
            y = self._mixture(p, index, x)
        return [*hidden[:-1], hidden[-1] + y]

    def head(self, p: Pass, hidden: list[Array]) -> Array:
        x = self._read(p, hidden, "model.output_attn_res", "model.norm")
        return p.trunk.linear(x, "lm_head")

    def _read(self, p: Pass, hidden: list[Array], mix: str, norm: str) -> Array:
        eps = self.args.rms_norm_eps
        x = p.ops.mix(hidden, p.trunk.vector(mix), eps) if len(hidden) > 1 else hidden[0]
        return p.norm(x, norm, eps)

    def _mixture(self, p: Pass, index: int, x: Array) -> Array:
        at = f"model.layers.{index}.block_sparse_moe"
        run_experts = p.experts.route(index, x)
        latent = p.trunk.linear(x, f"{at}.routed_expert_down_proj")
        shared = p.mlp(x, f"{at}.shared_experts", self._situ)
        p.ops.start(latent, shared)  # while the experts are being read
        y = p.norm(run_experts(latent), f"{at}.routed_expert_norm", self.args.rms_norm_eps)
        return p.trunk.linear(y, f"{at}.routed_expert_up_proj") + shared

    def _delta_attention(self, p: Pass, at: str, x: Array) -> Array:
        ops, trunk, kda = p.ops, p.trunk, self.args.linear_attn_config
        heads = (-1, kda.num_heads, kda.head_dim)

        def convolved(name: str) -> Array:
            y, conv = trunk.linear(x, f"{at}.{name}_proj"), f"{at}.{name}_conv1d"

            def step(state: State, rows: slice) -> Array:
                history = state.fixed.get(conv)
                z, state.fixed[conv] = ops.short_conv(y[rows], history, trunk.vector(conv))
                return z

            return p.by_sequence(step).reshape(heads)

        q, k, v = convolved("q"), convolved("k"), convolved("v")
        f = trunk.linear(trunk.linear(x, f"{at}.f_a_proj"), f"{at}.f_b_proj").reshape(heads)
        beta = trunk.linear(x, f"{at}.b_proj")
        rate, bias = trunk.vector(f"{at}.rate"), trunk.vector(f"{at}.dt_bias")

        def recur(state: State, rows: slice) -> Array:
            inputs = q[rows], k[rows], v[rows], f[rows], beta[rows]
            o, state.fixed[at] = ops.delta_rule(
                *inputs, rate, bias, kda.gate_lower_bound, state.fixed.get(at)
            )
            return o

        o = p.by_sequence(recur)
        gate = trunk.linear(x, f"{at}.g_proj").reshape(heads)
        o = ops.gated_norm(o, trunk.vector(f"{at}.o_norm"), self.args.rms_norm_eps, gate)
        return trunk.linear(o.reshape(x.shape[0], -1), f"{at}.o_proj")

    def _latent_attention(self, p: Pass, at: str, x: Array) -> Array:
        """In the absorbed form: queries move into the latent space, and only latents are cached.

        The channels that the config calls `rope` count in the score but are never rotated.
        """
        ops, trunk, a = p.ops, p.trunk, self.args
        rank, nope = a.kv_lora_rank, a.qk_nope_head_dim
        scale = (nope + a.qk_rope_head_dim) ** -0.5
        q = p.norm(trunk.linear(x, f"{at}.q_a_proj"), f"{at}.q_a_layernorm", _MLA_EPS)
        q = trunk.linear(q, f"{at}.q_b_proj").reshape(x.shape[0], a.num_attention_heads, -1)
        kv = trunk.linear(x, f"{at}.kv_a_proj_with_mqa")
        kv = ops.concat([p.norm(kv[:, :rank], f"{at}.kv_a_layernorm", _MLA_EPS), kv[:, rank:]], 1)
        expand = trunk.matrix(f"{at}.kv_b_proj")

        def attend(state: State, rows: slice) -> Array:
            cache = state.extend(ops, at, kv[rows].reshape(-1, 1, kv.shape[1]))
            outputs = []
            for start in range(rows.start, rows.stop, _MLA_BLOCK):
                stop = min(start + _MLA_BLOCK, rows.stop)
                block, seen = q[start:stop], cache[: state.length + stop - rows.start]
                absorbed = ops.head_linear(block[..., :nope], expand, 0, nope, transpose=True)
                absorbed = ops.concat([absorbed, block[..., nope:]], 2)
                o = ops.attention(absorbed, seen, seen[..., :rank], scale)
                outputs.append(ops.head_linear(o, expand, nope, a.v_head_dim, transpose=False))
            return ops.concat(outputs)

        o = p.by_sequence(attend).reshape(x.shape[0], -1)
        return trunk.linear(ops.sigmoid_gate(o, trunk.linear(x, f"{at}.g_proj")), f"{at}.o_proj")

    # Routing: the bias chooses experts but does not weight them.

    def gate(self, layer: int) -> Gate:
        name = f"model.layers.{layer}.block_sparse_moe.gate"
        return Gate(name, f"{name}.e_score_correction_bias")

    def scores(self, logits: Floats, bias: Floats | None) -> Floats:
        return _sigmoid(logits) if bias is None else _sigmoid(logits) + bias

    def mixing_weights(self, logits: Floats, chosen: Ids) -> Floats:
        s = _sigmoid(np.take_along_axis(logits, chosen, 1))
        weights: Floats = self.args.routed_scaling_factor * s / (s.sum(1, keepdims=True) + 1e-20)
        return weights

    # Sizes

    def state_bytes(self, tokens: int, item: int) -> int:
        a, kda = self.args, self.args.linear_attn_config
        width = kda.num_heads * kda.head_dim
        fixed = width * (kda.head_dim * 4 + 3 * (kda.short_conv_kernel_size - 1) * item)
        latent = tokens * (a.kv_lora_rank + a.qk_rope_head_dim) * item
        return len(self._kda) * fixed + (self.layers - len(self._kda)) * latent

    def row_bytes(self, item: int) -> int:
        a, kda = self.args, self.args.linear_attn_config
        hidden = (-(-self.layers // a.attn_res_block_size) + 5) * self.hidden_size
        widest = max(
            8 * kda.num_heads * kda.head_dim,
            3 * a.intermediate_size,
            (self.top_k + 2) * a.routed_expert_hidden_size + 3 * a.moe_intermediate_size,
        )
        return (hidden + widest) * item + 6 * 4 * a.num_experts

    def attention_heads(self) -> int:
        return self.args.num_attention_heads


def _sigmoid(x: Floats) -> Floats:
    result: Floats = 1 / (1 + np.exp(-np.maximum(x, -80)))
    return result
