import json

import pytest

from deltafin_pipe.compute import kernels
from deltafin_pipe.tools.bench.results import Results
from support.cli import refusal, run_cli


def bench(*args):
    done = run_cli("bench", *args, "--threads", 1, "--json")
    assert done.returncode == 0, done.stderr
    return Results([json.loads(line) for line in done.stdout.splitlines()])


def test_a_sweep_interleaves_its_arms_and_holds_them_to_the_run_in_memory(granite):
    sweep = ("--prompt-tokens", 40, "--prefill-rows", 8, "--cache", 0, "--repeats", 2)
    results = bench("prefill", granite, *sweep)
    names = ["readers alone", "40 tokens, 8 rows, in memory", "40 tokens, 8 rows, cache 0 B"]
    runs = results.of_type("run")
    assert [run["arm"] for run in runs] == names * 2
    assert [run["logits"] for run in runs] == [None, "reference", "same", None, "same", "same"]
    warm, cold = runs[1:3]
    assert warm["prefill_useful_bytes"] == 0
    assert cold["prefill_bytes"] >= cold["routed_bytes"] > 3 * cold["distinct_bytes"]
    floors = results.floors(results[names[2]], "prefill")
    assert floors.reads > 0
    assert floors.in_memory


def test_the_ladder_uses_each_rungs_drives_and_leaves_them_empty(granite, tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder in folders:
        folder.mkdir()
    drives = [word for folder in folders for word in ("--drive", f"{folder},limit=50MB/s")]
    results = bench("drives", granite, *drives, "--prompt-tokens", 8, "--repeats", 1)
    one, two = (results[name].runs[0] for name in ("1 drive, striped", "2 drives, striped"))
    assert [drive["bytes_read"] > 0 for drive in two["stats"]["drives"]] == [True, True]
    assert len(one["stats"]["drives"]) == 1
    assert two["logits"] == "same"
    slower, faster = (plan["tok_s"] for plan in results.of_type("projection"))
    assert slower < faster
    assert [len(p["manifests"]) for p in results.of_type("placement")] == [1, 2]
    assert not any(path for folder in folders for path in folder.iterdir())


@pytest.mark.skipif(not kernels.available(), reason="the native kernels are not built")
def test_kernels_are_timed_at_the_models_shape(granite):
    arm = bench("kernels", granite, "--weights", "100kB", "--rows", 9, "--repeats", 1)["kernels"]
    assert arm.job["shape"] == [80, 192]
    assert arm.median("mxfp4", "pool_bytes") >= 100_000
    assert min(arm.median("mxfp4", "mlx_rate"), arm.median("numpy", "9")) > 0


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (("prefill", "--prompt-tokens", "8,0"), "'0' is not a count"),
        (("prefill", "--prompt-tokens", "9000"), "does not fit the model's context"),
        (("decode", "--new-tokens", "1"), "must be 2 or more"),
        (("drives", "--drive", "/no/such/drive"), "is not a folder"),
    ],
)
def test_bad_input_gets_one_line(granite, args, said):
    assert said in refusal("bench", *args, granite)
