"""The stages of the rehearsal on a GPU, with a tiny shape and a card that only pretends."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from suite.config import load_config
from suite.experiments import gpu
from suite.experiments.gpu import small_card
from suite.rehearsal.scaling import card_of

from deltafin_pipe import Drive
from deltafin_pipe.compute import kernels
from deltafin_pipe.compute.families import load_family
from deltafin_pipe.compute.memory.needs import Demand
from deltafin_pipe.planning.memory.plan import Workload, plan_memory
from deltafin_pipe.planning.projection.presets import PRESETS
from deltafin_pipe.tools.bench.log import Log, read_log
from deltafin_pipe.tools.bench.results import Results
from deltafin_pipe.tools.synth.presets import k3_config
from deltafin_pipe.util.units import parse_size
from support import emulation

HERE = Path(__file__).parent
EMULATED = [e.name for e in gpu.EXPERIMENTS if e.name.startswith(("gpu-mac", "gpu-products"))]

pytestmark = pytest.mark.skipif(not emulation.WORKS, reason="needs Linux, g++ and no GPU")


def rehearse(folder, *arguments):
    """Returns the page. On two cores, no thread is pinned."""
    card, cores = str(HERE / "pretend_card"), sorted(os.sched_getaffinity(0))[:2]
    variables = {"PYTHONPATH": card, "PATH": f"{card}:{os.environ['PATH']}"}
    variables["PRETEND_WAITS"] = str(folder / "waits")
    (folder / "memory").mkdir()
    command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable]
    command += [HERE.parents[2] / "k3-public-bench/run.py", *arguments]
    command += ["--config", HERE / "toy.toml", "--logs", folder / "out"]
    command += ["--work", folder / "work", "--memory-folder", folder / "memory"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not list((folder / "memory").iterdir())
    return (folder / "out/GPU.md").read_text()


def logged(folder, name):
    return Results(read_log(folder / f"out/{name}.jsonl"))


def test_the_stages_at_the_cards_pace_run_and_are_reported(tmp_path):
    names = [e.name for e in gpu.EXPERIMENTS if e.name not in EMULATED]
    copy = "fast" if "avx2" in kernels.instruction_sets() else "kernel"
    release = f"--set=gpu-pc.release={sys.executable} -m deltafin_pipe"
    page = rehearse(tmp_path, *names, f"--set=rehearsal.copy={copy}", release)
    assert "24GB, last release" in page and "96GB alone" in page
    for said in (*(f"`run.py {name}`" for name in names), "Pretend card", "**reduced widths**"):
        assert said in page

    cached, uncached, fixed = (
        logged(tmp_path, f"gpu-{n}") for n in ("cached", "no-cache", "on-card")
    )
    assert cached["decode"].series("logits_sha256") == uncached["decode"].series("logits_sha256")
    assert len(cached["4 rows"].runs) == 3
    assert fixed["decode"].median("stats", "decode", "expert_reads") == 0
    assert uncached["decode"].median("stats", "decode", "cache_hits") == 0


@pytest.mark.parametrize(
    "names", [["gpu-mac", "gpu-products"], pytest.param(EMULATED, marks=pytest.mark.slow)]
)
def test_each_kind_of_step_in_decode_waits_at_a_macs_pace(tmp_path, names):
    page = rehearse(tmp_path, *names, "--set=rehearsal.backend=mlx")
    assert all(f"`run.py {name}`" in page for name in names)
    steps = {line.split()[0] for line in (tmp_path / "waits").read_text().splitlines()}
    assert steps == {"product", "head_product", "add_experts", "delta_rule", "attention"}
    stats = logged(tmp_path, names[0])["decode"].runs[0]["stats"]
    assert (stats["memory"]["budget"], stats["gpu_memory"]) == (109_630_000_000, None)


@pytest.mark.parametrize(
    ("name", "held"), [("gpu-pc", [0.14, 0.25]), ("gpu-pc-drives", [0.11, 1.0])]
)
def test_the_scaled_cards_of_record_can_be_planned_and_projected(tmp_path, name, held):
    """At K3's widths, which the toy stages do not have. An engine finds a card 30 MB smaller."""
    config = load_config([HERE.parents[2] / "k3-public-bench/record.toml"], [])
    settings, log = config["rehearsal"] | config[name], Log(tmp_path / "log.jsonl")
    family = load_family(k3_config(num_hidden_layers=settings["layers"]))
    drives = [Drive(tmp_path, limit=10**10)]
    stage = SimpleNamespace(family=family, settings=settings, log=log, drives=lambda: drives)
    prompt, work = settings["prompt"], Workload(**small_card._options(stage))
    for card in settings["cards"]:
        for demand in [Demand.prefill(prompt)] * bool(prompt) + [Demand([1])]:
            budget = small_card._scaling(stage).scaled(parse_size(card), demand)
            plan = plan_memory(family, card_of(budget - 10**8), 50 * 10**9, work)
            assert plan.lender.fits(demand) and not plan.streamed_bytes
            speed = PRESETS["h200"].compute
            small_card._log_projection(stage, card, card_of(budget), speed, demand.rows)
    projected = [Results(log.records)[f"{card}, projected"] for card in settings["cards"]]
    assert [round(arm.median("held"), 2) for arm in projected] == held
    assert all(arm.median("steady_tok_s") > 1 for arm in projected)
