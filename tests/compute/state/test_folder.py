"""State on disk."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from deltafin_pipe import Engine, InputError, Sampling
from deltafin_pipe.compute.messages import SavedState
from deltafin_pipe.compute.state import files
from deltafin_pipe.compute.state.folder import StateFolder
from deltafin_pipe.compute.state.snapshot import Snapshot, as_tokens
from support.checkpoints import make_granite, make_k3

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"
"""Written by the first release. Never write these again: add a folder for a new format."""
PROMPT = [11, 12, 13, 14]


def snapshot(token):
    return Snapshot(as_tokens([token] * 4), {}, {"s": np.full(2500, token, np.float32)}, None)


def found(folder, token):
    return folder.best(as_tokens([token] * 5), 0) is not None


def reused(model, folder, **options):
    with Engine(
        model, state_dir=folder, **{"backend": "native", "threads": 1, **options}
    ) as engine:
        return engine.generate(PROMPT, max_new=2).stats["prefill"]["cached_tokens"]


def test_state_is_private_and_tied_to_the_weights_and_settings(models, tmp_path):
    folder, model = tmp_path / "state", models["granite"]
    assert reused(model, folder) == 0
    modes = {(p.is_dir(), p.stat().st_mode & 0o777) for p in (folder, *folder.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}
    assert reused(shutil.copytree(model, tmp_path / "moved"), folder) == 3
    assert reused(make_granite(tmp_path / "tuned", seed=1), folder) == 0
    assert reused(model, folder, trunk="int8") == 0
    assert reused(model, folder, backend="mlx", dtype="float32") == 0
    assert reused(model, folder, backend="mlx", dtype="bfloat16") == 0


def test_an_answer_saved_in_format_1_resumes(models, tmp_path):
    request = {"max_new": 12, "ignore_eos": True, "logprobs": 1}
    request["sampling"] = Sampling(temperature=1.0, seed=1)
    folder = shutil.copytree(FORMAT_1 / "granite", tmp_path / "state")
    with Engine(models["granite"], backend="native", state_dir=folder) as engine:
        resumed = engine.generate(PROMPT, resume=True, **request)
    with Engine(models["granite"], backend="native") as engine:
        assert resumed.ids == engine.generate(PROMPT, **request).ids
    assert resumed.stats["replayed_tokens"] > 1
    assert resumed.stats["prefill"]["cached_tokens"] == 4


def test_a_k3_state_in_format_1_has_the_arrays_that_the_model_uses(tmp_path):
    def arrays(folder):
        (path,) = folder.glob("*/state-4-*")
        state = files.read_state(path, path.parent.name.removeprefix("model-"))
        kinds = state.growing, state.fixed, {"logits": state.logits}
        return [{name: (a.shape, a.dtype) for name, a in kind.items()} for kind in kinds]

    reused(make_k3(tmp_path / "model"), tmp_path / "state")
    assert arrays(FORMAT_1 / "k3") == arrays(tmp_path / "state")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-100],
        lambda data: data[:5000] + b"\x01" + data[5001:],
        lambda data: data.replace(b"fixed/s", b"fixed/t"),
        lambda data: data.replace(b'"tokens"', b'"tokenz"'),
        lambda data: data.replace(b'"one"', b'"two"'),
    ],
)
def test_a_damaged_file_is_passed_over_with_a_warning(tmp_path, capsys, damage):
    saved = SavedState(tmp_path, "one", 10**6)
    StateFolder(saved).put(snapshot(1))
    assert found(StateFolder(saved), 1)
    (path,) = saved.folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert not found(StateFolder(saved), 1)
    assert "is damaged" in capsys.readouterr().err


def test_a_newer_format_is_left_alone(tmp_path, capsys):
    saved = SavedState(tmp_path, "one", 10**6)
    saved.folder.mkdir()
    path = saved.folder / "state-4-0.safetensors"
    save_file({"tokens": as_tokens([1] * 4)}, path, {"format": "2", "identity": "one"})
    assert not found(StateFolder(saved), 1)
    assert "upgrade" in capsys.readouterr().err and path.exists()


def test_the_files_unused_for_longest_go_first_and_only_ours(tmp_path, capsys):
    saved = SavedState(tmp_path, "one", 25_000)
    folder = StateFolder(saved)
    for token in (1, 2):
        folder.put(snapshot(token))
    foreign, abandoned = saved.folder / "notes", saved.folder / "state-1-0.safetensors.7.partial"
    foreign.write_bytes(bytes(30_000))
    abandoned.touch()
    (saved.folder / ".tmpAb3dEf").touch()
    for path in saved.folder.iterdir():
        os.utime(path, (0, 0))
    assert found(folder, 1)
    folder.put(snapshot(3))
    folder.trim()
    assert [found(folder, token) for token in (1, 2, 3)] == [True, False, True]
    assert foreign.exists() and not abandoned.exists() and not list(saved.folder.glob(".*"))
    assert not StateFolder(saved._replace(limit=100)).put(snapshot(4))
    assert "--state-disk" in capsys.readouterr().err


def test_a_folder_that_fails_costs_one_warning_and_no_request(models, tmp_path, capfd):
    with Engine(models["granite"], backend="native", state_dir=tmp_path / "state") as engine:
        before = engine.generate(PROMPT, max_new=3)
        shutil.rmtree(tmp_path / "state")
        assert engine.generate(PROMPT, max_new=3).ids == before.ids
    assert capfd.readouterr().err.count("cannot save state") == 1
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="state folder"):
        Engine(models["granite"], state_dir=tmp_path / "file")
