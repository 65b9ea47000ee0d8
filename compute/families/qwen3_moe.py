"""Qwen3-MoE, as published (a tensor for each expert) or as MLX converts it (stacked)."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from deltafin_pipe.compute.backends.base import Array, ExpertForm, Ids
from deltafin_pipe.compute.families.base import Count, Gate, Pass, Size, parse_args, require
from deltafin_pipe.compute.families.rotary import RotaryArgs, RotaryDecoder, softmax
from deltafin_pipe.compute.families.weights import Declarations, matrix_tensors
from deltafin_pipe.readers.layout import ExpertLayout, Run
from deltafin_pipe.readers.tensors import Floats, Form
from deltafin_pipe.readers.util.errors import ModelError


class Args(RotaryArgs, kw_only=True):
    num_experts: Count
    moe_intermediate_size: Size
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] = msgspec.field(default_factory=list)


class Qwen3Moe(RotaryDecoder):
    name = "Qwen3-MoE"
    qk_norm = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        a = self.args = parse_args(config, Args)
        require(config, use_sliding_window=False)
        self._stacked = config.get("stacked_experts", "quantization" in config)
        self._sparse = tuple(
            index
            for index in range(a.num_hidden_layers)
            if index not in a.mlp_only_layers and (index + 1) % a.decoder_sparse_step == 0
        )
        super().__init__(config, a)

    @staticmethod
    def observe(dtypes: Callable[[], Mapping[str, str]]) -> dict[str, Any]:
        stacked = any(".switch_mlp." in name for name in dtypes())
        return RotaryDecoder.observe(dtypes) | ({"stacked_experts": True} if stacked else {})

    def gate(self, layer: int) -> Gate:
        return Gate(f"model.layers.{layer}.mlp.gate")

    def _declare_feed_forward(self, w: Declarations, index: int) -> None:
        a = self.args
        if index in self._sparse:
            w.matrix(self.gate(index).matrix, a.num_experts, a.hidden_size, sensitive=True)
        else:
            w.mlp(f"model.layers.{index}.mlp", a.hidden_size, a.intermediate_size)

    def _declare_experts(self, w: Declarations) -> ExpertLayout:
        a = self.args
        at = "model.layers.{layer}.mlp." + ("switch_mlp" if self._stacked else "experts.{expert}")
        inward = (a.moe_intermediate_size, a.hidden_size)
        forms: list[Form] = []
        runs: list[Run] = []
        planes = {}
        for role, shape in (("gate", inward), ("up", inward), ("down", inward[::-1])):
            name = f"{at}.{role}_proj"
            found = {w.form(name.format(layer=n, expert=0), *shape) for n in self._sparse or (0,)}
            if len(found) > 1:
                raise ModelError(
                    "this checkpoint quantises its experts differently from layer to layer, which "
                    "is not supported: use a plain 4-bit or 8-bit one"
                )
            forms.append(found.pop())
            tensors = matrix_tensors(name, forms[-1], (a.num_experts,) if self._stacked else ())
            planes[role] = tuple((len(runs) + i, 0) for i in range(len(tensors)))
            runs += [Run((tensor,), self._stacked) for tensor in tensors]
        self.expert_form = ExpertForm(forms[0], forms[1], forms[2], None)
        return ExpertLayout(self._sparse, a.num_experts, tuple(runs), planes)

    def _feed_forward(self, p: Pass, index: int, x: Array) -> Array:
        if index in self._sparse:
            return super()._feed_forward(p, index, x)
        return p.mlp(x, f"model.layers.{index}.mlp")

    def mixing_weights(self, logits: Floats, chosen: Ids) -> Floats:
        if self.args.norm_topk_prob:
            return super().mixing_weights(logits, chosen)
        return np.take_along_axis(softmax(logits), chosen, 1)
