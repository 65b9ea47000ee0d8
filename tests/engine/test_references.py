"""Against outputs recorded from the models' own reference code."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from deltafin_pipe import Engine


@pytest.mark.parametrize("backend", ["native", "mlx"])
def test_k3_logits_experts_and_tokens(shared, backend):
    folder = shared / "k3/tiny"
    prompts = json.loads((folder / "expected.json").read_text())["prompts"]
    arrays = load_file(folder / "expected.safetensors")
    with Engine(folder, backend=backend, dtype="float32", cache="1MB") as engine:
        for name, case in prompts.items():
            count = len(case["ids"])
            routes, logits = engine._record(case["ids"], max_new=24)
            prompt_logits = logits[case["logits_from"] : count]
            np.testing.assert_allclose(prompt_logits, arrays[f"{name}.logits"], atol=1e-3, rtol=0)
            greedy_logits = arrays[f"{name}.greedy_logits"]
            np.testing.assert_allclose(logits[count - 1 :], greedy_logits, atol=1e-3, rtol=0)
            np.testing.assert_array_equal(routes[:, :count], arrays[f"{name}.expert_ids"])
            np.testing.assert_array_equal(routes[:, count:], arrays[f"{name}.greedy_expert_ids"])
            assert engine.generate(case["ids"], max_new=24).ids == case["greedy"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("backend", "prompts"), [("native", 5), ("mlx", 1)])
def test_granite_ids_and_log_probabilities(shared, backend, prompts):
    cases = json.loads((shared / "granite/expected.json").read_text())
    with Engine(backend=backend, dtype="float32") as engine:
        for case in cases[:prompts]:
            result = engine.generate(case["prompt"], max_new=32, logprobs=10, ignore_eos=True)
            assert result.prompt_ids == case["prompt_ids"]
            assert (result.ids, result.text) == (case["greedy_ids"], case["text"])
            ids, logprobs = zip(*result.logprobs[0], strict=True)
            assert list(ids) == case["first_token_top10"]["ids"]
            assert logprobs == pytest.approx(case["first_token_top10"]["logprobs"], abs=1e-3)
