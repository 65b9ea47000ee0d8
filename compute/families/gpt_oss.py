"""gpt-oss: attention with sinks, a sliding window in every other layer, and biases throughout."""

from typing import Literal

from deltafin_pipe.compute.backends.base import Clamped
from deltafin_pipe.compute.families.base import DecoderArgs, Dtypes, Family
from deltafin_pipe.compute.layers.config import (
    Config,
    Count,
    Positive,
    Size,
    invalid,
    parse_args,
    per_layer,
)
from deltafin_pipe.compute.layers.decoder import Attention
from deltafin_pipe.compute.layers.experts import ExpertShape, StoredExpert
from deltafin_pipe.compute.layers.feed_forward import Mixture, declare_gate
from deltafin_pipe.compute.layers.gqa import GqaArgs, GroupedQueryAttention
from deltafin_pipe.compute.layers.rope import read_rope
from deltafin_pipe.compute.layers.routing import SoftmaxRouting
from deltafin_pipe.compute.layers.storage import Storage, Stored
from deltafin_pipe.compute.layers.weights import Declarations
from deltafin_pipe.readers.tensors import MXFP4, Encoding, Form, Tensor


class Args(DecoderArgs, kw_only=True):
    num_local_experts: Count
    num_experts_per_tok: Count
    intermediate_size: Size
    sliding_window: Size = 128
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None
    swiglu_limit: Positive = 7.0
    swiglu_alpha: Positive = 1.702


class GptOss(Family):
    name = "gpt-oss"

    def __init__(self, config: Config, dtypes: Dtypes) -> None:
        a = self._args = parse_args(config, Args, num_experts="num_local_experts")
        self._gqa = parse_args({"attention_bias": True, **config}, GqaArgs)
        self._rope = read_rope(config, self._gqa.dim, a.max_position_embeddings)
        kinds = a.layer_types or ["sliding_attention", "full_attention"] * a.num_hidden_layers
        self._kinds = per_layer("layer_types", kinds, a.num_hidden_layers)
        storage = Storage(config, dtypes(), methods=["mxfp4"])
        experts = ExpertShape(
            storage,
            "model.layers.{layer}.mlp",
            range(a.num_hidden_layers),
            a.num_local_experts,
            a.hidden_size,
            a.intermediate_size,
            Clamped(a.swiglu_limit, a.swiglu_alpha, shift=1.0),
        )
        routing = SoftmaxRouting(a.num_experts_per_tok)
        super().__init__(
            a, storage, routing, experts.in_each_layer(_find_experts), self._rope.context
        )

    def _attention(self, w: Declarations, index: int, at: str) -> Attention:
        window = self._args.sliding_window if self._kinds[index] == "sliding_attention" else 0
        return GroupedQueryAttention(w, at, self._gqa, self._rope, window=window, sinks=True)

    def _feed_forward(self, w: Declarations, index: int, at: str) -> Mixture:
        name, count = f"{at}.mlp.router", self._args.num_local_experts
        gate = declare_gate(w, name, count, self.hidden_size)
        return Mixture(gate._replace(bias=w.vector(f"{name}.bias", count, suffix="")))


def _find_experts(e: ExpertShape) -> StoredExpert:
    if e.has("experts.gate_proj") or e.storage.from_mlx:
        matrices = zip(("gate", "up", "down"), e.matrices("experts", (e.count,)), strict=True)
        biased = [_with_bias(e, matrix, f"{role}_proj.bias") for role, matrix in matrices]
        return e.by_role(biased, stacked=True)
    both = _with_bias(e, _matrix(e, "gate_up_proj", 2 * e.width, e.size), "gate_up_proj_bias")
    down = _with_bias(e, _matrix(e, "down_proj", e.size, e.width), "down_proj_bias")
    return e.interleaved(both, down)


def _matrix(e: ExpertShape, name: str, rows: int, cols: int) -> Stored:
    """An expert matrix: MXFP4 as published, or floats, which transformers stores transposed."""
    name = f"experts.{name}"
    if e.has(name) or not (e.has(f"{name}_blocks") or e.storage.method):
        tensor = e.floats(name, cols, rows)
        return Stored(Form(rows, cols, Encoding("transposed", tensor.dtype)), (tensor,))
    if cols % MXFP4.group:
        raise invalid("its experts are not whole MXFP4 groups")
    name, groups = f"{e.at}.{name}", (e.count, rows, cols // MXFP4.group)
    codes = Tensor(f"{name}_blocks", "U8", (*groups, MXFP4.group // 2))
    return Stored(Form(rows, cols, MXFP4), (codes, Tensor(f"{name}_scales", "U8", groups)))


def _with_bias(e: ExpertShape, matrix: Stored, name: str) -> Stored:
    bias = e.floats(f"experts.{name}", matrix.form.rows)
    encoding = matrix.form.encoding._replace(bias=bias.dtype)
    return Stored(matrix.form._replace(encoding=encoding), (*matrix.tensors, bias))
