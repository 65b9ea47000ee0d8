"""The configs of synthetic checkpoints."""

from functools import partial
from typing import Any

from deltafin_pipe.tools.synth.tokenizer import control_ids

LAYERS = 93

_SWITCHES = {
    "model_type": "kimi_linear",
    "dtype": "bfloat16",
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_router_activation_func": "sigmoid",
    "moe_renormalize": True,
    "latent_moe_use_norm": True,
    "num_expert_group": 1,
    "topk_group": 1,
    "num_shared_experts": 2,
    "routed_scaling_factor": 1.0,
}
_INDEXER_SWITCHES = {
    "index_rope_dim": 0,
    "index_k_norm_type": "layernorm",
    "index_topk_freq": 1,
    "index_skip_topk_offset": 1,
}
_FLASH_SWITCHES = {
    "model_type": "qwen4_exp_text",
    "dtype": "bfloat16",
    "rms_norm_eps": 1e-6,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "output_gate_type": "sigmoid",
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "split_ngram_parts": 128,
}

# In K3 several widths are equal. In `small` they all differ, so that a mix-up shows.
# fmt: off
PRESETS =                             ("k3",      "medium", "small")
_WIDTHS = {
    "num_hidden_layers":              (LAYERS,    13,       5),
    "hidden_size":                    (7168,      1024,     128),
    "vocab_size":                     (163840,    8192,     512),
    "max_position_embeddings":        (1048576,   131072,   8192),
    "attn_res_block_size":            (12,        12,       3),
    "num_attention_heads":            (96,        12,       6),
    "q_lora_rank":                    (1536,      256,      192),
    "kv_lora_rank":                   (512,       128,      48),
    "qk_nope_head_dim":               (128,       128,      40),
    "qk_rope_head_dim":               (64,        64,       8),
    "v_head_dim":                     (128,       128,      24),
    "intermediate_size":              (33792,     4096,     448),
    "num_experts":                    (896,       128,      16),
    "num_experts_per_token":          (16,        8,        4),
    "routed_expert_hidden_size":      (3584,      512,      64),
    "moe_intermediate_size":          (3072,      768,      160),
}
_KDA_WIDTHS = {
    "num_heads":                      (96,        12,       3),
    "head_dim":                       (128,       128,      32),
}
_INDEXER_WIDTHS = {
    "index_topk":                     (2048,      2048,     16),
    "index_num_heads":                (32,        8,        5),
    "index_head_dim":                 (128,       128,      56),
}
_VISION_WIDTHS = {
    "vt_num_hidden_layers":           (27,        2,        2),
    "vt_num_attention_heads":         (12,        2,        2),
    "vt_hidden_size":                 (1024,      64,       16),
    "vt_intermediate_size":           (4096,      256,      40),
    "qkv_hidden_size":                (1536,      96,       24),
    "init_pos_emb_height":            (64,        64,       5),
    "init_pos_emb_width":             (64,        64,       7),
}
_FLASH_WIDTHS = {
    "num_hidden_layers":              (48,        12,       4),
    "hidden_size":                    (2560,      1024,     128),
    "vocab_size":                     (248320,    8192,     512),
    "max_position_embeddings":        (262144,    131072,   8192),
    "hc_lowrank":                     (320,       128,      32),
    "num_attention_heads":            (24,        8,        6),
    "head_dim":                       (256,       256,      64),
    "indexer_head_dim":               (128,       128,      32),
    "indexer_budget":                 (2048,      2048,     16),
    "linear_num_key_heads":           (16,        4,        2),
    "linear_num_value_heads":         (48,        12,       6),
    "linear_key_head_dim":            (128,       128,      32),
    "linear_value_head_dim":          (128,       128,      32),
    "num_experts":                    (512,       128,      16),
    "num_experts_per_tok":            (10,        8,        4),
    "moe_intermediate_size":          (640,       256,      128),
    "shared_expert_intermediate_size": (640,      256,      96),
    "ngram_vocab_size_base":          (20000000,  100000,   2000),
}
# fmt: on


def _column(preset: str, table: dict[str, tuple[int, int, int]]) -> dict[str, Any]:
    return {key: values[PRESETS.index(preset)] for key, values in table.items()}


def flash_next_config(preset: str = "k3", **changes: Any) -> dict[str, Any]:
    """Qwen3.8-Flash-Next's, in FP8. `changes` replace entries of `text_config`."""
    text: dict[str, Any] = _FLASH_SWITCHES | _column(preset, _FLASH_WIDTHS) | changes
    ids = control_ids(text["vocab_size"])
    return {
        "model_type": "qwen4_exp",
        "synthetic": True,
        "bos_token_id": ids["[BOS]"],
        "eos_token_id": ids["<|end_of_msg|>"],
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        "text_config": text | {"eos_token_id": ids["[EOS]"]},
    }


def k3_config(preset: str = "k3", indexer: bool = False, **changes: Any) -> dict[str, Any]:
    """A preset's config, which is K3.1's if `indexer` is set.

    `changes` replace entries of `text_config`; `linear_attn_config` is merged.
    """
    column = partial(_column, preset)
    text: dict[str, Any] = _SWITCHES | column(_WIDTHS) | changes
    numbers = range(1, text["num_hidden_layers"] + 1)  # these lists count from 1
    mla = [n for n in numbers if n % 4 == 0 or n == LAYERS]
    text["linear_attn_config"] = {
        **column(_KDA_WIDTHS),
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
        "kda_layers": [n for n in numbers if n not in mla],
        "full_attn_layers": mla,
        **changes.get("linear_attn_config", {}),
    }
    if indexer:
        text["dsa_config"] = {"dsa_layers": mla, **column(_INDEXER_WIDTHS), **_INDEXER_SWITCHES}
    text.setdefault("num_key_value_heads", text["num_attention_heads"])
    text["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "mxfp4-pack-quantized",
    }
    ids = control_ids(text["vocab_size"])
    return {
        "model_type": "kimi_k31" if indexer else "kimi_k3",
        "synthetic": True,
        "dtype": "bfloat16",
        "bos_token_id": ids["[BOS]"],
        "eos_token_id": ids["<|end_of_msg|>"],
        "text_config": text,
        "vision_config": column(_VISION_WIDTHS) | {"patch_size": 14, "projector_ln_eps": 1e-5},
    }
