import json
import os

import pytest

from deltafin_pipe.planning import tuning_file
from deltafin_pipe.planning.projection.machine import drive_speeds
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.tools.synth.presets import k3_config
from support.checkpoints import make_k3
from support.cli import refusal, run_cli, run_json

MAC = ["--device", "metal", "--ram", "128GiB"]
DRIVES = ["--drive", "ssd1,limit=13.6GB/s", "--drive", "ssd2,limit=7.1GB/s"]


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(k3_config()))
    return path


def test_a_config_and_drives_that_do_not_exist_are_enough(config):
    options = "--trunk", "int8", "--cache", "0", "--memory", "120GB"
    done = run_cli("plan", config, *MAC, *DRIVES, *options)
    assert (done.returncode, done.stderr) == (0, "")
    for text in ("Projected, not measured", "25.8 GB", "0.80 tok/s", "Reads alone", "lossy"):
        assert text in done.stdout
    assert "more than Metal may use" in done.stdout


def test_json_has_a_budget_beyond_this_machine_and_a_cluster(config):
    more = ["--machines", 2, "--sequences", 8, "--link-latency", 1, "--tflops", 10]
    found = run_json("plan", config.parent, "--memory", "700GB", *DRIVES, *more)
    assert 699e9 < sum(found["memory"]["parts"].values()) <= found["memory"]["budget"] == 700e9
    step = found["decode"]["step"]
    assert step["link_s"] > 92 * 2e-3
    seconds = step["read_s"] + step["compute_s"] + step["link_s"]
    assert found["decode"]["tok_s"] == pytest.approx(8 / seconds)
    assert any("link" in line for line in found["assumptions"])


def test_a_cuda_card_is_a_second_pool(config):
    options = ["--device", "cuda", "--gpu-memory", "141GB", "--memory", "4GB", "--no-predict"]
    done = run_cli("plan", config, *options, "--drive", "ssd,limit=1GB/s")
    assert "GPU memory: a budget of 141.0 GB" in done.stdout
    assert "111 s  once" in done.stdout
    assert " 0% cache hits" not in done.stdout


def test_a_hub_id_needs_only_its_config(config, tmp_path):
    repo = tmp_path / "hub" / "models--someone--k3"
    (snapshot := repo / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("0" * 40)
    config.rename(snapshot / "config.json")
    env = os.environ | {"HF_HUB_CACHE": str(repo.parent), "HF_HUB_OFFLINE": "1"}
    found = run_json("plan", "someone/k3", *MAC, env=env)
    assert found["decode"]["bytes_per_token"] > 25.8e9
    assert found["drives"] == []
    assert found["decode"]["tok_s"] is found["prefill"]["ttft_s"] is None


def test_rates_are_given_or_tuned_or_measured(config, tmp_path, monkeypatch):
    monkeypatch.setattr("deltafin_pipe.planning.projection.machine._SCRATCH", 1)
    tuned, blank = Drive(tmp_path / "tuned"), Drive(tmp_path / "blank")
    tuned.path.mkdir()
    blank.path.mkdir()
    tuning_file.save({tuned.path: tuning_file.Tuned(rate=3e9, rate_together=2e9)})
    found = drive_speeds(str(config), [Drive(tmp_path / "none", limit=1e9), tuned, blank])
    assert [speed.source for speed in found] == ["given", "tuned", "measured"]
    assert [speed.rate for speed in found[:2]] == [1e9, 2e9]
    assert found[2].rate > 0
    assert not list(blank.path.iterdir())
    assert drive_speeds(str(config), [tuned])[0].rate == 3e9


def test_a_models_own_folder_is_measured_without_writing(tmp_path, monkeypatch):
    monkeypatch.setattr("deltafin_pipe.planning.projection.machine._SECONDS", 0.05)
    monkeypatch.delattr("deltafin_pipe.stores.speed.measure")
    (speed,) = drive_speeds(str(make_k3(tmp_path)), [])
    assert (speed.drive.path, speed.source) == (tmp_path, "measured")
    assert speed.rate > 0


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--drive", "nowhere"], "limit=7GB/s"),
        (["--memory", "1GB"], "needs at least"),
        (["--prompt-tokens", "2000000"], "1,048,576"),
        (["--backend", "native"], "--backend mlx"),
        (["--device", "cuda"], "--gpu-memory"),
        (["--drive", "ssd", "--drive", "./ssd"], "twice"),
        (["--gpu-memory", "0"], "is 0"),
        (["--tflops", "nan"], "above 0"),
    ],
)
def test_bad_input_gets_one_line(config, options, said):
    assert said in refusal("plan", config, *MAC, *options)
