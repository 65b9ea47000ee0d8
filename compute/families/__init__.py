"""The model families, by the `model_type` of their config.json."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.families.granite import Granite
from deltafin_pipe.compute.families.kimi_k3 import KimiK3
from deltafin_pipe.compute.families.qwen3_moe import Qwen3Moe
from deltafin_pipe.readers.util.errors import ModelError

FAMILIES: dict[str, type[KimiK3 | Granite | Qwen3Moe]] = {
    "kimi_k3": KimiK3,
    "granitemoe": Granite,
    "qwen3_moe": Qwen3Moe,
}


def load_family(
    config: Mapping[str, Any], dtypes: Callable[[], Mapping[str, str]] = dict
) -> Family:
    """`dtypes()` gives the checkpoint's tensors, if they are at hand; see `Family.observe`."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ModelError(
            f"model type {model_type!r} is not supported: use one of {', '.join(FAMILIES)}"
        )
    kind = FAMILIES[model_type]
    family = kind({**config, **kind.observe(cache(dtypes))})
    experts = family.layout.experts
    if not experts.layers or family.top_k > experts.per_layer:
        raise ModelError("config.json leaves no experts to choose from: download it again")
    return family
