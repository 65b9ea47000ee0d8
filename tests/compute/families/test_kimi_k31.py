"""K3.1, which no library implements."""

import json
import subprocess
import sys

import numpy as np
import pytest

from deltafin_pipe import Engine
from support.checkpoints import LONG_PROMPT, make_k31


@pytest.mark.parametrize("backend", ["native", "mlx"])
def test_tokens_and_log_probabilities(shared, tmp_path, backend):
    folder = tmp_path / "k31"
    parts = shared / "k31/assemble.py", shared / "k3/tiny", shared / "k31/tiny", folder
    subprocess.run([sys.executable, *parts], check=True)
    expected = json.loads((folder / "expected.json").read_text())
    with Engine(folder, backend=backend, dtype="float32") as engine:
        result = engine.generate(expected["prompt_ids"], max_new=8, logprobs=5, ignore_eos=True)
    assert result.ids == expected["ids"]
    np.testing.assert_allclose(result.logprobs, expected["logprobs"], rtol=0, atol=1e-3)


def test_it_is_k3_until_a_row_has_a_choice(tmp_path, in_process):
    folder = make_k31(tmp_path / "k31")
    sparse = in_process(folder).logits(LONG_PROMPT)
    config = json.loads((folder / "config.json").read_text())
    top_k = config["text_config"]["dsa_config"]["index_topk"]
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "kimi_k3"}))
    dense = in_process(folder).logits(LONG_PROMPT)
    np.testing.assert_array_equal(sparse[:top_k], dense[:top_k])
    assert np.abs(sparse - dense)[top_k:].max(1).min() > 0


def test_attention_reads_no_more_positions_than_were_chosen(tmp_path, in_process):
    folder, lengths = make_k31(tmp_path / "k31"), []
    model, config = in_process(folder), json.loads((folder / "config.json").read_text())
    attention = model.ops.attention
    model.ops.attention = lambda q, k, *rest: lengths.append(len(k)) or attention(q, k, *rest)
    model.logits(LONG_PROMPT * 3, pass_rows=50)
    assert max(lengths) == config["text_config"]["dsa_config"]["index_topk"]
