"""The families that transformers implements, against the outputs of `record_transformers.py`."""

import copy
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from deltafin_pipe import Engine, ModelError
from deltafin_pipe.compute.layers.routing import Routing
from support.checkpoints import FAMILIES
from support.configs import LONG_PROMPT, PUBLISHED
from support.marks import quick_for

RECORDED = dict(np.load(Path(__file__).with_name("transformers.npz")))
NAMES = [*PUBLISHED, "granite"]


def error(name, logits):
    wanted = RECORDED[f"{name}.logits"]
    return np.abs(logits[:, : wanted.shape[1]] - wanted).max()


@pytest.mark.parametrize("backend", ["native", "mlx"])
@pytest.mark.parametrize("name", NAMES)
def test_logits_of_a_prompt_and_of_each_later_token(checkpoint, in_process, name, backend):
    model = in_process(checkpoint(name), backend)
    assert error(name, model.logits(RECORDED[f"{name}.ids"], 1, len(LONG_PROMPT))) < 1e-3


@pytest.mark.parametrize("backend", ["native", "mlx"])
@pytest.mark.parametrize("name", quick_for(NAMES, "deepseek-v32"))
def test_the_same_through_the_engine(checkpoint, name, backend):
    ids = RECORDED[f"{name}.ids"]
    with Engine(checkpoint(name), backend=backend, dtype="float32") as engine:
        logits = engine._record(LONG_PROMPT, max_new=len(ids) - len(LONG_PROMPT) + 1).logits
    assert error(name, logits) < 1e-3


@pytest.mark.parametrize("name", NAMES)
def test_a_rows_bits_do_not_depend_on_its_pass(checkpoint, in_process, name):
    model, ids = in_process(checkpoint(name)), RECORDED[f"{name}.ids"]
    whole = model.logits(ids)
    for rows in (1, 7):
        np.testing.assert_array_equal(model.logits(ids, rows), whole)


@pytest.mark.parametrize(("backend", "share"), [("mlx", 1.5), ("native", 1)])
@pytest.mark.parametrize("name", [name for name in NAMES if name in FAMILIES])
def test_every_row_in_bfloat16_is_about_as_close_as_the_references_own(
    checkpoint, in_process, monkeypatch, name, backend, share
):
    """Another expert or position moves a row far, so it takes the choices of a run in float32."""
    ids, wanted, choices = RECORDED[f"{name}.ids"], RECORDED[f"{name}.logits"], []

    def run(dtype, choose):
        def weights(self, logits, bias, chosen, listed, real=Routing._weights):
            real(self, logits, bias, chosen, listed)
            chosen[:] = choose(chosen.copy)
            return real(self, logits, bias, chosen, listed=True)

        model = in_process(checkpoint(name), backend, dtype)
        model.ops.top_positions = partial(choose, model.ops.top_positions)
        with monkeypatch.context() as patch:
            patch.setattr(Routing, "_weights", weights)
            return model.logits(ids, 1, len(ids) - 3)

    def note(chooser, *args):
        choices.append(chooser(*args))
        return choices[-1]

    run("float32", note)
    found, own = (
        np.linalg.norm(logits[:, : wanted.shape[1]] - wanted, axis=1)
        for logits in (run("bfloat16", lambda *_: choices.pop(0)), RECORDED[f"{name}.bfloat16"])
    )
    usual = np.median(own)  # the reference made its own choices, so some of its rows are far
    assert usual / 10 < np.median(found) < share * usual and found.max() < 3 * usual


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek-v3", "topk_group", 4),
        ("deepseek-v3", "routed_scaling_factor", 2.4),
        ("deepseek-v3", "rope_interleave", False),
        ("deepseek-v3", "rope_scaling.mscale_all_dim", 0),
        ("deepseek-v3", "rope_scaling.original_max_position_embeddings", 64),
        ("deepseek-v3-plain", "norm_topk_prob", True),
        ("deepseek-v3-plain", "rope_scaling.mscale", 0.5),
        ("deepseek-v32", "index_topk", 13),
        ("deepseek-v32", "indexer_rope_interleave", True),
        ("glm-5", "indexer_types", ["full", "shared", "shared", "shared"]),
        ("glm-5", "indexer_rope_interleave", False),
        ("glm-5.3-flash", "text_config.index_topk", 16),
        ("glm-5.3-flash", "text_config.swiglu_limit", 10),
        ("glm-5.3-flash", "text_config.hc_sinkhorn_iters", 2),
        ("glm-5.3-flash", "text_config.linear_attn_config.gate_lower_bound", -4),
        ("gpt-oss", "sliding_window", 10),
        ("gpt-oss", "swiglu_limit", 7),
        ("gpt-oss", "swiglu_alpha", 1),
        ("gpt-oss", "attention_bias", False),
        ("gpt-oss", "rope_scaling.truncate", True),
        ("qwen-fp8-yarn", "rope_scaling.attention_factor", 1),
        ("qwen3.5", "text_config.rope_parameters.partial_rotary_factor", 0.5),
        ("qwen3.5", "text_config.output_gate_type", "sigmoid"),
        ("qwen3.5-fp8-yarn", "rope_parameters.attention_factor", 1),
        ("flash-next", "text_config.output_gate_type", "silu"),
        ("flash-next", "text_config.indexer_budget", 16),
        ("flash-next", "text_config.indexer_compress_ratio", 3),
        ("flash-next", "text_config.eos_token_id", 0),
        ("flash-next", "text_config.seed", 1),
        ("flash-next", "text_config.ple_layer_ids", []),
        ("deepseek-v4", "sliding_window", 10),
        ("deepseek-v4", "index_topk", 4),
        ("deepseek-v4", "compress_rope_theta", 100.0),
        ("deepseek-v4", "rope_theta", 900.0),
        ("deepseek-v4", "rope_scaling.attention_factor", 1.28),
        ("deepseek-v4", "swiglu_limit", 10),
        ("deepseek-v4", "routed_scaling_factor", 1.4),
    ],
)
def test_a_wrong_setting_shows(checkpoint, in_process, tmp_path, name, key, value):
    folder = shutil.copytree(checkpoint(name), tmp_path / "model")
    config = part = copy.deepcopy(PUBLISHED[name])
    *parents, last = key.split(".")
    for parent in parents:
        part = part[parent]
    part[last] = value
    (folder / "config.json").write_text(json.dumps(config))
    assert error(name, in_process(folder).logits(RECORDED[f"{name}.ids"])) > 1e-2


def _second_half(x):
    """Of two overlapping pools of four."""
    return x[..., 4:, :] if x.shape[-2] == 8 else x


FAULTS = {
    "no sinks": ("gpt-oss", "attention", lambda op, *args: op(*args[:5])),
    "no bias in the indexer's norm": (
        "deepseek-v32",
        "layer_norm",
        lambda op, x, weight, bias, eps: op(x, weight, 0 * bias, eps),
    ),
    "no bias in a pool": ("glm-5.3-flash", "pool_keys", lambda op, *a: op(*a[:2], 0 * a[2])),
    "no unfinished pool": ("glm-5.3-flash", "top_positions", lambda op, *a: op(*a)[:, :-3]),
    "streams mixed backwards": (
        "glm-5.3-flash",
        "blend_streams",
        lambda op, weights, x: op(weights[:, ::-1], x),
    ),
    "gate and up swapped": ("gpt-oss", "glu", lambda op, gate, up, form: op(up, gate, form)),
    "key heads shared the other way": (
        "qwen3.5",
        "delta_rule",
        lambda op, q, k, *rest: op(np.tile(q, (1, 3, 1)), np.tile(k, (1, 3, 1)), *rest),
    ),
    "no output gates": ("qwen3.5", "sigmoid_gate", lambda op, x, gate: op(x, 0 * gate)),
    "norms without their 1": ("qwen3.5", "rms_norm", lambda op, x, w, eps: op(x, w - 1, eps)),
    "streams normed together": (
        "flash-next",
        "norm_streams",
        lambda op, x, weight, eps: op(x, weight.reshape(1, -1), eps),
    ),
    "no root in a match": ("flash-next", "match_streams", lambda op, *a: op(*a) * abs(op(*a))),
    "no dilation": (
        "flash-next",
        "short_conv",
        lambda op, y, history, taps: op(y, history, taps[::3] if len(taps) > 4 else taps),
    ),
    "no overlap": ("deepseek-v4", "pool_keys", lambda op, *a: op(*map(_second_half, a))),
    "no pools": ("deepseek-v4", "pooled_attention", lambda op, q, r, _, *a: op(q, r, None, *a)),
    "no sinks beside pools": ("deepseek-v4", "pooled_attention", lambda op, *a: op(*a[:-1], None)),
    "values left rotated": (
        "deepseek-v4",
        "rotate",
        lambda op, x, at, rotation: op(x, at, rotation) if rotation.frequencies[0] > 0 else x,
    ),
}


@pytest.mark.parametrize(("name", "operation", "fault"), FAULTS.values(), ids=FAULTS)
def test_a_wrong_operation_shows(checkpoint, in_process, name, operation, fault):
    model = in_process(checkpoint(name))
    sound = getattr(model.ops, operation)
    setattr(model.ops, operation, lambda *args: fault(sound, *args))
    assert error(name, model.logits(RECORDED[f"{name}.ids"])) > 1e-2


def test_a_wrong_table_of_experts_shows_or_is_refused(checkpoint, in_process):
    model, name = in_process(checkpoint("deepseek-v4")), "model.layers.1.ffn.gate.tid2eid"
    model.host_vectors[name] = np.roll(model.host_vectors[name], 1, 0)
    assert error("deepseek-v4", model.logits(RECORDED["deepseek-v4.ids"])) > 1e-2
    model.stored_vectors[name][7] = 12
    with pytest.raises(ModelError, match="tid2eid lists experts that the model does not have"):
        model.family.prepare(model.stored_vectors)
