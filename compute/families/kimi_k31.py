"""Kimi K3.1: K3 with an indexer in its MLA layers."""

import msgspec

from deltafin_pipe.compute.families.base import Dtypes
from deltafin_pipe.compute.families.kimi_k3 import KimiK3
from deltafin_pipe.compute.layers.config import Config, Size, parse_args, require
from deltafin_pipe.compute.layers.indexer import Sparsity


class DsaArgs(msgspec.Struct):
    dsa_layers: list[int]  # counting from 1
    index_topk: Size
    index_num_heads: Size
    index_head_dim: Size


class Args(msgspec.Struct):
    dsa_config: DsaArgs


class KimiK31(KimiK3):
    name = "Kimi K3.1"

    def __init__(self, config: Config, dtypes: Dtypes) -> None:
        self._dsa = parse_args(config.get("text_config"), Args).dsa_config
        require(
            config["text_config"]["dsa_config"],
            index_rope_dim=0,
            index_k_norm_type="layernorm",
            index_topk_freq=1,
            index_skip_topk_offset=1,
        )
        super().__init__(config, dtypes)

    def _sparsity(self, index: int) -> Sparsity | None:
        a = self._dsa
        if index + 1 not in a.dsa_layers:
            return None
        return Sparsity(a.index_num_heads, a.index_head_dim, a.index_topk, self._eps)
