"""`plan` on the shapes of the real models, against the sizes of their repositories."""

import json

import pytest
from click.testing import CliRunner

from deltafin_pipe.cli import plan
from deltafin_pipe.compute.families import load_family
from deltafin_pipe.tools.synth.presets import k3_config

FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
DEEPSEEK = FP8 | {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "hidden_size": 7168,
    "vocab_size": 129280,
    "max_position_embeddings": 163840,
    "rms_norm_eps": 1e-6,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
INDEXER = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
K2 = DEEPSEEK | {
    "model_type": "kimi_k2",
    "num_nextn_predict_layers": 0,
    "first_k_dense_replace": 1,
    "vocab_size": 163840,
    "n_routed_experts": 384,
    "num_attention_heads": 64,
}
GLM = (DEEPSEEK | INDEXER) | {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 78,
    "hidden_size": 6144,
    "vocab_size": 154880,
    "intermediate_size": 12288,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
}
FLASH_TEXT = GLM | {
    "num_hidden_layers": 45,
    "hidden_size": 4096,
    "n_routed_experts": 288,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "index_topk_freq": 1,
    "index_kpool": 4,
    "linear_attn_config": {
        "num_heads": 64,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
    },
}
GPT_OSS = {
    "model_type": "gpt_oss",
    "quantization_config": {"quant_method": "mxfp4"},
    "num_hidden_layers": 24,
    "hidden_size": 2880,
    "vocab_size": 201088,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
}
QWEN = FP8 | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 94,
    "hidden_size": 4096,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
MODELS = {  # and their safetensors files' bytes
    "gpt-oss-20b": (GPT_OSS, 13_761_264_768),
    "gpt-oss-120b": (GPT_OSS | {"num_hidden_layers": 36, "num_local_experts": 128}, 65_248_815_744),
    "Qwen3-235B-A22B-Instruct-2507-FP8": (QWEN, 236.4e9),
    "GLM-5.3-Flash": ({"model_type": "glm5_next", "text_config": FLASH_TEXT}, 328_326_771_576),
    "DeepSeek-V3": (DEEPSEEK, 688.6e9),
    "DeepSeek-V3.2": (DEEPSEEK | INDEXER | {"model_type": "deepseek_v32"}, 689.5e9),
    "GLM-5.3": (GLM, 755_617_140_416),
    "Kimi-K2-Instruct": (K2, 1029.2e9),
    "Kimi-K3.1-Pro": (k3_config(indexer=True), 1561e9),
}


@pytest.mark.parametrize(("config", "size"), MODELS.values(), ids=MODELS)
def test_plan_gives_the_published_size(tmp_path, config, size):
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--machine", "m4-max", "--drive", "ssd,limit=7GB/s", "--json"]
    done = CliRunner().invoke(plan.command, [str(path), *flags], catch_exceptions=False)
    found = json.loads(done.stdout)
    assert found["weight_bytes"] == pytest.approx(size, rel=0.01)
    assert found["decode"]["tok_s"] > 0


@pytest.mark.parametrize("name", ["gpt-oss-20b", "gpt-oss-120b"])
def test_gpt_oss_has_every_byte_that_its_index_counts(name):
    config, size = MODELS[name]
    assert load_family(config).published_bytes == size
