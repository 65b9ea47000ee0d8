"""Small seeded checkpoints in the published formats.

Each `make_*` takes a new or empty folder, `seed=`, and any field of the config (for K3, of its
`text_config`), and returns the folder. All have 512 tokens and a tokenizer.
"""

import contextlib
import io
import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np

from deltafin_pipe.checkpoint.tensorfiles import encode_header, from_floats
from deltafin_pipe.readers.tensors import Tensor
from deltafin_pipe.tools.synth.presets import k3_config
from deltafin_pipe.tools.synth.writer import write_checkpoint
from support.vocabularies import (
    END_OF_MESSAGE,
    VOCABULARY_SIZE,
    write_k3_tokenizer,
    write_template_tokenizer,
)

_ROTARY = {
    "torch_dtype": "bfloat16",
    "vocab_size": VOCABULARY_SIZE,
    "eos_token_id": END_OF_MESSAGE,
    "max_position_embeddings": 8192,
    "hidden_act": "silu",
    "attention_bias": False,
    "rope_scaling": None,
    "rms_norm_eps": 1e-6,
}
GRANITE = _ROTARY | {
    "model_type": "granitemoe",
    "num_hidden_layers": 4,
    "hidden_size": 192,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 80,
    "num_local_experts": 12,
    "num_experts_per_tok": 3,
    "rope_theta": 1500.0,
    "tie_word_embeddings": True,
    "attention_multiplier": 0.3,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.5,
}
QWEN = _ROTARY | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 3,
    "hidden_size": 128,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 320,
    "moe_intermediate_size": 64,
    "num_experts": 12,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,
}


def make_k3(folder, seed=0, **overrides):
    """Five layers, the fourth with MLA, and 4 of 16 experts in all but the first."""
    folder, config = Path(folder), k3_config("small", **overrides)
    write_checkpoint(folder, config, seed=seed)
    if config["text_config"]["vocab_size"] == VOCABULARY_SIZE:
        write_k3_tokenizer(folder)
    return folder


def make_granite(folder, seed=0, **overrides):
    """Four layers with 3 of 12 experts, fused, in one file. The head is tied."""
    config = GRANITE | overrides
    size, width, count = (
        config[key] for key in ("hidden_size", "intermediate_size", "num_local_experts")
    )
    weights = _Weights(seed)
    # A large embedding, tied to the head, would only ever predict its own token.
    weights.decoder(config, size // config["num_attention_heads"], embedding=size**-0.5)
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}.block_sparse_moe"
        weights.matrix(f"{at}.router.layer", count, size)
        weights.matrix(f"{at}.input_linear", count, 2 * width, size)
        weights.matrix(f"{at}.output_linear", count, size, width, gain=3)
    return weights.save(Path(folder), config, "granite", shards=1)


def make_qwen(folder, bits=None, seed=0, **overrides):
    """Three layers with 4 of 12 experts: as published, or as mlx-lm converts that to `bits`."""
    folder = Path(folder)
    if bits:
        with tempfile.TemporaryDirectory() as source:
            return _convert(make_qwen(source, None, seed, **overrides), folder, bits)
    config = QWEN | overrides
    size, weights = config["hidden_size"], _Weights(seed)
    weights.decoder(config, config["head_dim"], embedding=1)
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        weights.norm(f"{at}.self_attn.q_norm", config["head_dim"], mean=1.5)
        weights.norm(f"{at}.self_attn.k_norm", config["head_dim"])
        if layer in config["mlp_only_layers"] or (layer + 1) % config["decoder_sparse_step"]:
            weights.mlp(f"{at}.mlp", size, config["intermediate_size"])
            continue
        weights.matrix(f"{at}.mlp.gate", config["num_experts"], size)
        for expert in range(config["num_experts"]):
            weights.mlp(f"{at}.mlp.experts.{expert}", size, config["moe_intermediate_size"])
    return weights.save(folder, config, "qwen", shards=4)


def to_deltafin(source, folder):
    """Any K3 checkpoint in Deltafin's layout. It uses none of the product's code."""
    source, folder = Path(source), Path(folder)
    meta, tensors, experts = (folder / n for n in ("k3-meta", "k3-resident/tensors", "k3-experts"))
    for part in (meta, tensors, experts):
        part.mkdir(parents=True)
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, meta / name)
    shutil.copyfile(source / "tiktoken.model", meta / "tiktoken.model")
    for shard in source.glob("model-*.safetensors"):
        data = shard.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for name, entry in sorted(json.loads(data[8:start]).items()):
            match = re.search(r"layers\.(\d+)\.block_sparse_moe\.experts\.(\d+)\.", name)
            path = experts / f"L{match[1]}-E{match[2]}.bin" if match else tensors / name
            begin, end = entry["data_offsets"]
            with open(path, "ab") as file:
                file.write(data[start + begin : start + end])
    return folder


class _Weights:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.values = {}

    def matrix(self, name, *shape, gain=1):
        normal = self.rng.standard_normal(shape, np.float32)
        self.values[f"{name}.weight"] = normal * (gain * shape[-1] ** -0.5)

    def norm(self, name, size, mean=1):
        self.values[f"{name}.weight"] = mean + 0.2 * self.rng.standard_normal(size, np.float32)

    def mlp(self, name, size, width):
        self.matrix(f"{name}.gate_proj", width, size)
        self.matrix(f"{name}.up_proj", width, size)
        self.matrix(f"{name}.down_proj", size, width, gain=2)

    def decoder(self, config, head_dim, embedding):
        size, vocab = config["hidden_size"], config["vocab_size"]
        queries, keys = (config[f"num_{k}_heads"] * head_dim for k in ("attention", "key_value"))
        self.matrix("model.embed_tokens", vocab, size, gain=embedding * size**0.5)
        self.norm("model.norm", size)
        if not config["tie_word_embeddings"]:
            self.matrix("lm_head", vocab, size, gain=2)
        for layer in range(config["num_hidden_layers"]):
            at = f"model.layers.{layer}"
            self.norm(f"{at}.input_layernorm", size)
            self.norm(f"{at}.post_attention_layernorm", size)
            self.matrix(f"{at}.self_attn.q_proj", queries, size)
            self.matrix(f"{at}.self_attn.k_proj", keys, size)
            self.matrix(f"{at}.self_attn.v_proj", keys, size)
            self.matrix(f"{at}.self_attn.o_proj", size, queries, gain=0.7)

    def save(self, folder, config, style, shards):
        """Shards are cut by count, so a layer, and even an expert, can span two."""
        write_template_tokenizer(folder, style)
        (folder / "config.json").write_text(json.dumps(config))
        dtype = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}[config["torch_dtype"]]
        tensors = [Tensor(name, dtype, self.values[name].shape) for name in sorted(self.values)]
        step, files = -(-len(tensors) // shards), {}
        for n in range(shards):
            part = tensors[n * step : (n + 1) * step]
            name = f"model-{n + 1:05}-of-{shards:05}" if shards > 1 else "model"
            data = b"".join(from_floats(self.values[t.name], dtype).tobytes() for t in part)
            path = folder / f"{name}.safetensors"
            path.write_bytes(encode_header(part, {"format": "pt"}) + data)
            files |= {t.name: path.name for t in part}
        if shards > 1:
            index = {"metadata": {"total_size": sum(t.nbytes for t in tensors)}}
            index["weight_map"] = files
            (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return folder


def _convert(source, folder, bits):
    from mlx_lm import utils

    model, config = utils.load_model(source)
    with contextlib.redirect_stdout(io.StringIO()):
        model, config = utils.quantize_model(model, config, 64, bits)
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
    write_template_tokenizer(folder, "qwen")
    return folder
