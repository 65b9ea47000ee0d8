"""K3, Granite and Qwen in each of their formats, against stock mlx-lm in float32."""

import json
import shutil
from functools import partial

import numpy as np
import pytest

from deltafin_pipe.engine.engine import Engine
from deltafin_pipe.tools.synth.presets import k3_config
from deltafin_pipe.tools.synth.writer import write_checkpoint
from support.checkpoints import make_granite, make_k3, make_qwen
from support.oracle import reference_greedy, reference_logits

IDS = np.random.default_rng(0).integers(0, 496, 37).tolist()
CHECKPOINTS = {
    "k3": make_k3,
    "granite": make_granite,
    "qwen": make_qwen,
    "qwen-4bit": partial(make_qwen, bits=4),
    "qwen-8bit": partial(make_qwen, bits=8),
    "qwen-dense-layer": partial(
        make_qwen, mlp_only_layers=[1], norm_topk_prob=False, tie_word_embeddings=True
    ),
    # MLX leaves `down_proj` as floats here, since its rows are not whole groups.
    "qwen-4bit-float16": partial(
        make_qwen, bits=4, torch_dtype="float16", moe_intermediate_size=96, decoder_sparse_step=2
    ),
}


def relative_error(found, wanted):
    return np.abs(found - wanted).max() / np.abs(wanted).max()


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_of_a_prompt_and_of_each_later_token(in_process, tmp_path, name):
    folder = CHECKPOINTS[name](tmp_path / "model")
    wanted = reference_logits(folder, IDS)
    for backend in ("native", "mlx"):
        assert relative_error(in_process(folder, backend).logits(IDS, 1, 33), wanted) < 1e-4


@pytest.mark.parametrize(("name", "backend"), [("k3", "native"), ("qwen-4bit", "mlx")])
def test_logits_and_greedy_tokens_of_the_engine(tmp_path, name, backend):
    folder = CHECKPOINTS[name](tmp_path / "model")
    logits, greedy = reference_logits(folder, IDS), reference_greedy(folder, IDS, 6)
    with Engine(folder, backend=backend, dtype="float32") as engine:
        record = engine._record(IDS)
        ids = engine.generate(IDS, max_new=len(greedy), ignore_eos=True).ids
    assert relative_error(record.logits, logits) < 1e-4
    assert list(ids) == greedy
    assert all(len(np.unique(layer)) >= 10 for layer in record.routes)


@pytest.mark.parametrize(("make", "backend"), [(make_k3, "native"), (make_granite, "mlx")])
def test_the_int8_trunk_is_close_but_not_exact(tmp_path, make, backend):
    folder = make(tmp_path / "model")
    with Engine(folder, backend=backend, dtype="float32", trunk="int8") as engine:
        logits = engine._record(IDS).logits
    wanted = reference_logits(folder, IDS)
    errors = np.linalg.norm(logits - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    assert 1e-3 < np.median(errors) < 0.1  # the median, since a changed expert moves a row far


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (make_k3, {"activation_situ_beta": 99.0, "activation_situ_linear_beta": 99.0}),
        (make_k3, {"attn_res_block_size": 4, "num_experts_per_token": 5}),
        (make_granite, {"attention_multiplier": 32**-0.5, "rope_theta": 1e4}),
        (make_qwen, {"norm_topk_prob": False, "rope_theta": 1e4}),
    ],
)
def test_a_wrong_formula_would_show(tmp_path, make, changes):
    folder = make(tmp_path / "model")
    logits, text = reference_logits(folder, IDS), (folder / "config.json").read_text()
    for key, value in changes.items():
        config = json.loads(text)
        config.get("text_config", config)[key] = value
        (folder / "config.json").write_text(json.dumps(config))
        assert relative_error(reference_logits(folder, IDS), logits) > 1e-3, key


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_kda_and_an_mla_layer_at_true_widths(tmp_path):
    """It needs 4 GB of disk and 10 GB of memory."""
    config = k3_config(
        num_hidden_layers=2,
        num_experts=20,
        vocab_size=512,
        linear_attn_config={"kda_layers": [1], "full_attn_layers": [2]},
    )
    folder, ids, found = tmp_path / "k3", IDS[:6], {}
    try:
        write_checkpoint(folder, config)
        for backend in ("native", "mlx"):
            with Engine(folder, backend=backend, dtype="float32") as engine:
                found[backend] = engine._record(ids).logits
        wanted = reference_logits(folder, ids)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    errors = {backend: relative_error(logits, wanted) for backend, logits in found.items()}
    print(errors)
    assert max(errors.values()) < 1e-4
