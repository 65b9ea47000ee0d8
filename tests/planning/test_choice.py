"""`--backend auto` beside a card that cannot hold the trunk."""

import json
import os

import mlx.core as mx
import msgspec
import pytest

from deltafin_pipe.checkpoint.model import open_model
from deltafin_pipe.compute.backends.hardware import NATIVE, Hardware
from deltafin_pipe.planning import limits
from deltafin_pipe.planning.measuring import layer_time
from deltafin_pipe.planning.measuring.product_rates import ProductRates
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.tools.doctor.card import check_card_is_faster, check_for_a_card
from deltafin_pipe.tools.synth.presets import k3_config
from deltafin_pipe.util.durable import write_atomically
from support.cli import run_cli, run_json
from support.gpus import generate, least, stand_in
from support.ranks import Group

CUDA = Hardware("mlx", "bfloat16", "cuda")
on_the_stand_in = pytest.mark.skipif(mx.default_device() != mx.cpu, reason="MLX has a real GPU")


def as_measured(bus):
    """This machine's speeds, as if `plan` had just measured them."""
    card = ProductRates(1e12, 5e13, bus)
    float32 = CUDA._replace(dtype="float32")
    for hardware, rates in (CUDA, card), (float32, card), (NATIVE, ProductRates(1e8, 1e9, 1e10)):
        file = layer_time.file_for(hardware, f"-products-{limits.usable_cores()}")
        write_atomically(file, msgspec.json.encode(rates))


@pytest.fixture(scope="module")
def small_card(small_k3):
    return least(small_k3, CUDA._replace(dtype="float32"), card=True)


@pytest.fixture
def drives(small_k3):
    return [Drive(small_k3, limit=10**9)]


@pytest.fixture
def plan(tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(k3_config()))
    return "plan", config, "--drive=a,limit=16.9GB/s", "--ram=192GiB"


def test_a_gaming_card_beside_the_cpu_beats_the_cpu_alone(plan):
    plans = run_json(*plan, "--machine=desktop,rtx-4090,rtx-5090")["sweep"]
    assert [found["device"] for found in plans] == ["cpu", "cuda", "cuda"]
    without, small, large = (found["decode"]["tok_s"] for found in plans)
    assert 1.1 * without < small < large
    assert plans[1]["prefill"]["ttft_s"] < plans[0]["prefill"]["ttft_s"]
    assert plans[1]["memory"]["gpu_memory"]["trunk"] > 14e9


def test_a_pc_can_be_planned_without_its_card(plan):
    native = run_json(*plan, "--machine=rtx-4090", "--backend=native")
    assert native["decode"] == run_json(*plan, "--machine=desktop")["decode"]


def test_plan_leaves_a_slow_card_unless_it_is_asked_for(plan):
    slow = "--machine=rtx-4090", "--memory-bandwidth=10GB/s"
    pc, card = run_json(*plan, *slow), run_json(*plan, *slow, "--dtype=bfloat16")
    without = run_json(*plan, "--machine=desktop")
    assert (pc["backend"], pc["decode"]) == ("native", without["decode"])
    assert card["device"] == "cuda" and card["decode"]["tok_s"] < pc["decode"]["tok_s"]
    said = f"decode {card['decode']['tok_s']:.3g} tok/s against {pc['decode']['tok_s']:.3g}; for lo"
    assert said in pc["why_native"] and without["why_native"] is card["why_native"] is None
    text = run_cli(*plan, *slow, "--gpu-memory=24GB,100GB").stdout
    assert f"With 24.0 GB, a run would be {pc['why_native']}." in text
    assert "| cpu " in text and "| cuda " in text


@on_the_stand_in
@pytest.mark.parametrize(
    ("bus", "settings", "backend"),
    [(1e6, {}, "native"), (1e11, {"dtype": "float32"}, "mlx"), (1e6, {"dtype": "bfloat16"}, "mlx")],
)
def test_the_engine_takes_the_faster(
    small_k3, small_card, drives, tmp_path, monkeypatch, capfd, bus, settings, backend
):
    as_measured(bus)
    stand_in(monkeypatch, tmp_path, "cuda", card=small_card)
    result = generate(small_k3, drives, max_new=1, backend="auto", **settings)
    assert result.stats["backend"] == backend
    assert capfd.readouterr().err.count("using the CPU, because the GPU") == (backend == "native")


@on_the_stand_in
@pytest.mark.parametrize(("other", "backend"), [("native", "native"), ("auto", "mlx")])
def test_a_rank_leaves_its_card_only_if_all_then_share_a_dtype(
    small_k3, small_card, tmp_path, monkeypatch, other, backend
):
    as_measured(1e6)
    command = "run", small_k3, f"--drive={small_k3},limit=1GB/s", "--context=128", "--json"
    command += "--prefill-rows=20", "--prompt-ids=7,8", "--max-new=1", "--threads=1"
    with Group(tmp_path, 2) as group:
        stand_in(monkeypatch, tmp_path, "cuda", card=small_card)
        first = group.start(0, *command)
        stand_in(monkeypatch, tmp_path, "cuda", card=10**10)
        group.start(1, *command, "--backend", other)
        printed, errors = first.communicate(timeout=90)
    assert first.returncode == 0, errors
    assert json.loads(printed)["stats"]["backend"] == backend


def test_doctor_says_why_the_card_is_slower(small_k3, small_card, drives):
    as_measured(1e6)
    model = open_model(small_k3, drives)
    small, large = (
        check_card_is_faster(model, CUDA._replace(device_bytes=size), None, "exact")
        for size in (small_card, 10**10)
    )
    assert "using the CPU" in small.detail and large is None


@on_the_stand_in
def test_doctor_names_a_card_that_mlx_does_not_have(tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GeForce RTX 4090, 575.57'")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    said = run_cli("doctor", "--quick").stdout
    assert "warn  unused card    the GeForce RTX 4090 (driver 575.57) needs MLX's CUDA" in said

    tool.write_text("#!/bin/sh\necho NVIDIA-SMI has failed; exit 9")
    (device := tmp_path / "bus/0000:01:00.0").mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text("0x020000\n")
    assert check_for_a_card(device.parent) is None
    (device / "class").write_text("0x030000\n")
    assert "no driver answers" in check_for_a_card(device.parent).detail
