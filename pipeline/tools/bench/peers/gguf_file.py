"""A GraniteMoE checkpoint as llama.cpp's GGUF, with every matrix still in bfloat16.

It has no vocabulary, because the benchmark gives both engines token ids.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltafin_pipe.readers.formats.headers import read_header
from deltafin_pipe.tools.bench.peers import require
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.textfiles import read_json_object

Bits = NDArray[np.uint16]


def map_tensors(folder: Path) -> dict[str, Bits]:
    """The tensors of a bfloat16 checkpoint, as bit patterns mapped from its files."""
    tensors: dict[str, Bits] = {}
    for shard in sorted(folder.glob("model*.safetensors")):
        header, data = read_header(shard), np.memmap(shard, np.uint8, "r")
        for name, entry in header.tensors.items():
            if entry.dtype != "BF16":
                raise InputError(f"{name} is {entry.dtype}: give a bfloat16 checkpoint")
            begin, end = (header.data_start + offset for offset in entry.data_offsets)
            tensors[name] = data[begin:end].view(np.uint16).reshape(entry.shape)
    if not tensors:
        raise InputError(f"{folder} has no model*.safetensors: give the published checkpoint")
    return tensors


def write_gguf(folder: Path, path: Path) -> None:
    """The file at `path` appears only when it is complete."""
    require("gguf")
    import gguf

    config = read_json_object(folder / "config.json")
    if config.get("model_type") != "granitemoe":
        raise InputError("only GraniteMoE can be converted here: give a GGUF of your own instead")
    partial_path = path.with_name(f"{path.name}.partial")
    writer = gguf.GGUFWriter(partial_path, "granitemoe")
    _describe(writer, config)
    plan = list(_plan(config, map_tensors(folder)))
    try:
        for name, source, make in plan:
            wide = make is _widen
            kind = gguf.GGMLQuantizationType.F32 if wide else gguf.GGMLQuantizationType.BF16
            dtype = np.dtype(np.float32 if wide else np.uint16)
            writer.add_tensor_info(name, source.shape, dtype, source.size * dtype.itemsize, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for _, source, make in plan:
            writer.write_tensor_data(make(source))
        writer.close()
        partial_path.rename(path)
    finally:
        partial_path.unlink(missing_ok=True)


def _describe(writer: Any, config: dict[str, Any]) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def _plan(
    config: dict[str, Any], tensors: dict[str, Bits]
) -> Iterator[tuple[str, Bits, Callable[[Bits], NDArray[Any]]]]:
    """Each GGUF tensor's name, source and conversion. Norms and gates must be F32."""
    same = np.ascontiguousarray
    queries, keys = (
        partial(_pair_rotary, heads=config[f"num_{kind}_heads"])
        for kind in ("attention", "key_value")
    )
    yield "token_embd.weight", tensors["model.embed_tokens.weight"], same
    yield "output_norm.weight", tensors["model.norm.weight"], _widen
    if "lm_head.weight" in tensors:
        yield "output.weight", tensors["lm_head.weight"], same
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        gate, up = np.split(tensors[f"{at}.block_sparse_moe.input_linear.weight"], 2, axis=1)
        for name, source, make in (
            ("attn_norm", "input_layernorm", _widen),
            ("attn_q", "self_attn.q_proj", queries),
            ("attn_k", "self_attn.k_proj", keys),
            ("attn_v", "self_attn.v_proj", same),
            ("attn_output", "self_attn.o_proj", same),
            ("ffn_norm", "post_attention_layernorm", _widen),
            ("ffn_gate_inp", "block_sparse_moe.router.layer", _widen),
            ("ffn_down_exps", "block_sparse_moe.output_linear", same),
        ):
            yield f"blk.{layer}.{name}.weight", tensors[f"{at}.{source}.weight"], make
        yield f"blk.{layer}.ffn_gate_exps.weight", gate, same
        yield f"blk.{layer}.ffn_up_exps.weight", up, same


def _widen(bits: Bits) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _pair_rotary(bits: Bits, heads: int) -> Bits:
    """The checkpoint rotates a head's two halves together, and llama.cpp adjacent pairs."""
    return bits.reshape(heads, 2, -1, bits.shape[1]).swapaxes(1, 2).reshape(bits.shape)
