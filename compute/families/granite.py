"""GraniteMoE. A layer's experts are fused into two tensors, with gate and up in the first."""

from collections.abc import Mapping
from typing import Any

from deltafin_pipe.compute.backends.base import Array, ExpertForm, Ids
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.families.rotary import RotaryArgs, rotary_decoder
from deltafin_pipe.compute.layers.base import Pass
from deltafin_pipe.compute.layers.config import Count, Positive, parse_args, require
from deltafin_pipe.compute.layers.feed_forward import Gate, Mixture
from deltafin_pipe.compute.layers.routing import SoftmaxRouting
from deltafin_pipe.compute.layers.weights import Declarations, matrix_tensors
from deltafin_pipe.readers.layout import ExpertLayout, Run


class Args(RotaryArgs, kw_only=True):
    num_local_experts: Count
    attention_multiplier: float = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0


class Granite(Family):
    name = "GraniteMoE"

    def __init__(self, config: Mapping[str, Any]) -> None:
        a = self._args = parse_args(config, Args)
        require(config, quantization=None)
        w, layers, head = rotary_decoder(
            config,
            a,
            self._mixture,
            attention_scale=a.attention_multiplier,
            residual_scale=a.residual_multiplier,
            logits_scale=1 / a.logits_scaling,
        )
        routing = SoftmaxRouting(a.num_experts_per_tok)
        super().__init__(a, w, layers, head, routing, *self._experts(w))

    def _mixture(self, w: Declarations, index: int) -> Mixture:
        a, name = self._args, f"model.layers.{index}.block_sparse_moe.router.layer"
        return Mixture(
            index, Gate(w.matrix(name, a.num_local_experts, a.hidden_size, sensitive=True))
        )

    def _experts(self, w: Declarations) -> tuple[ExpertForm, ExpertLayout]:
        a = self._args
        at, count = "model.layers.{layer}.block_sparse_moe", a.num_local_experts
        inward = w.form(at, a.intermediate_size, a.hidden_size)
        outward = w.form(at, inward.cols, inward.rows)
        fused = inward._replace(rows=2 * inward.rows)
        runs = (
            Run(matrix_tensors(f"{at}.input_linear", fused, (count,)), stacked=True),
            Run(matrix_tensors(f"{at}.output_linear", outward, (count,)), stacked=True),
        )
        planes = {"gate": ((0, 0),), "up": ((0, inward.nbytes),), "down": ((1, 0),)}
        layout = ExpertLayout(tuple(range(a.num_hidden_layers)), count, runs, planes)
        return ExpertForm(inward, inward, outward, None), layout

    def embed(self, p: Pass, ids: Ids) -> list[Array]:
        return [p.trunk.embed(ids) * self._args.embedding_multiplier]
