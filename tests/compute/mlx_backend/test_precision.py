"""Both dtypes against K3's reference code, on whichever device MLX has."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from deltafin_pipe import Engine
from support.gpus import change_compute


@pytest.mark.parametrize(
    ("dtype", "mean", "largest"), [("float32", 1e-4, 1e-3), ("bfloat16", 0.05, 0.63)]
)
def test_logits_with_the_references_experts(shared, tmp_path, monkeypatch, dtype, mean, largest):
    """In bfloat16 the limits are the errors of the reference itself.

    Any change of rounding moves the largest error by a third or so, so a few logits may pass it.
    """
    folder = shared / "k3/tiny"
    prompts = json.loads((folder / "expected.json").read_text())["prompts"]
    arrays = load_file(folder / "expected.safetensors")
    np.savez(tmp_path / "routes.npz", *(arrays[f"{name}.expert_ids"] for name in prompts))
    change_compute(monkeypatch, "ROUTES", tmp_path / "routes.npz")
    errors = []
    with Engine(folder, backend="mlx", dtype=dtype) as engine:
        for name, case in prompts.items():
            logits = engine._record(case["ids"]).logits[case["logits_from"] :]
            errors.append(np.abs(logits - arrays[f"{name}.logits"]))
    error = np.concatenate(errors)
    print(f"{dtype}: mean error {error.mean():.2g}, largest {error.max():.2g}")
    assert error.mean() <= mean
    assert np.quantile(error, 0.9999) <= largest
    assert error.max() <= (1.5 if dtype == "bfloat16" else 1) * largest
