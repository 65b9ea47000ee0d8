"""GraniteMoE. A layer's experts are fused into two tensors, with gate and up in the first."""

from collections.abc import Mapping
from typing import Any

from deltafin_pipe.compute.backends.base import Array, ExpertForm, Ids
from deltafin_pipe.compute.families.base import Count, Gate, Pass, Positive, parse_args, require
from deltafin_pipe.compute.families.rotary import RotaryArgs, RotaryDecoder
from deltafin_pipe.compute.families.weights import Declarations, matrix_tensors
from deltafin_pipe.readers.layout import ExpertLayout, Run


class Args(RotaryArgs, kw_only=True):
    num_local_experts: Count
    attention_multiplier: float = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0


class Granite(RotaryDecoder):
    name = "GraniteMoE"

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.args = parse_args(config, Args)
        require(config, quantization=None)
        self.attention_scale = self.args.attention_multiplier
        self.residual_scale = self.args.residual_multiplier
        super().__init__(config, self.args)

    def gate(self, layer: int) -> Gate:
        return Gate(f"model.layers.{layer}.block_sparse_moe.router.layer")

    def _declare_feed_forward(self, w: Declarations, index: int) -> None:
        count = self.args.num_local_experts
        w.matrix(self.gate(index).matrix, count, self.hidden_size, sensitive=True)

    def _declare_experts(self, w: Declarations) -> ExpertLayout:
        at, count = "model.layers.{layer}.block_sparse_moe", self.args.num_local_experts
        inward = w.form(at, self.args.intermediate_size, self.hidden_size)
        outward = w.form(at, inward.cols, inward.rows)
        self.expert_form = ExpertForm(inward, inward, outward, None)
        fused = inward._replace(rows=2 * inward.rows)
        runs = (
            Run(matrix_tensors(f"{at}.input_linear", fused, (count,)), stacked=True),
            Run(matrix_tensors(f"{at}.output_linear", outward, (count,)), stacked=True),
        )
        planes = {"gate": ((0, 0),), "up": ((0, inward.nbytes),), "down": ((1, 0),)}
        return ExpertLayout(tuple(range(self.layers)), count, runs, planes)

    def embed(self, p: Pass, ids: Ids) -> list[Array]:
        return [p.trunk.embed(ids) * self.args.embedding_multiplier]

    def head(self, p: Pass, hidden: list[Array]) -> Array:
        return super().head(p, hidden) * (1 / self.args.logits_scaling)
