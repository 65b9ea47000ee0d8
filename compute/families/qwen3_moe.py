"""Qwen3-MoE, as published (a tensor for each expert) or as MLX converts it (stacked)."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from deltafin_pipe.compute.backends.base import ExpertForm
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.families.rotary import RotaryArgs, rotary_decoder
from deltafin_pipe.compute.layers.config import Count, Size, parse_args, require
from deltafin_pipe.compute.layers.feed_forward import Gate, Mixture, Mlp
from deltafin_pipe.compute.layers.routing import SoftmaxRouting
from deltafin_pipe.compute.layers.weights import Declarations, matrix_tensors
from deltafin_pipe.readers.layout import ExpertLayout, Run
from deltafin_pipe.readers.tensors import Form
from deltafin_pipe.readers.util.errors import ModelError


class Args(RotaryArgs, kw_only=True):
    num_experts: Count
    moe_intermediate_size: Size
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] = msgspec.field(default_factory=list)


class Qwen3Moe(Family):
    name = "Qwen3-MoE"

    def __init__(self, config: Mapping[str, Any]) -> None:
        a = self._args = parse_args(config, Args)
        require(config, use_sliding_window=False)
        self._stacked = config.get("stacked_experts", "quantization" in config)
        self._sparse = tuple(
            index
            for index in range(a.num_hidden_layers)
            if index not in a.mlp_only_layers and (index + 1) % a.decoder_sparse_step == 0
        )
        w, layers, head = rotary_decoder(config, a, self._feed_forward, qk_norm=True)
        routing = SoftmaxRouting(a.num_experts_per_tok, a.norm_topk_prob)
        super().__init__(a, w, layers, head, routing, *self._experts(w))

    @staticmethod
    def observe(dtypes: Callable[[], Mapping[str, str]]) -> dict[str, Any]:
        stacked = any(".switch_mlp." in name for name in dtypes())
        return Family.observe(dtypes) | ({"stacked_experts": True} if stacked else {})

    def _feed_forward(self, w: Declarations, index: int) -> Mlp | Mixture:
        a, at = self._args, f"model.layers.{index}.mlp"
        if index not in self._sparse:
            return Mlp(w, at, a.hidden_size, a.intermediate_size)
        return Mixture(
            index, Gate(w.matrix(f"{at}.gate", a.num_experts, a.hidden_size, sensitive=True))
        )

    def _experts(self, w: Declarations) -> tuple[ExpertForm, ExpertLayout]:
        a = self._args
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
        layout = ExpertLayout(self._sparse, a.num_experts, tuple(runs), planes)
        return ExpertForm(forms[0], forms[1], forms[2], None), layout
