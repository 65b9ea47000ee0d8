import csv
import json
import shutil
import sys
from pathlib import Path

import pytest

from deltafin_pipe.checkpoint.model import read_family
from deltafin_pipe.compute.backends.hardware import NATIVE
from deltafin_pipe.planning.measuring import layer_time
from deltafin_pipe.tools.bench import ladder
from deltafin_pipe.tools.bench.log import Log, read_log
from deltafin_pipe.tools.bench.outputs import Outputs
from deltafin_pipe.tools.bench.results import Results
from deltafin_pipe.tools.bench.sweep import RequestShape
from support.cli import refusal, run_cli

PUBLIC_LOGS = Path(__file__).parents[3] / "k3-public-bench/logs"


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
    assert floors.reads[1] > 0
    assert floors.compute[0] == warm["ttft_s"]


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


def test_the_ladder_projects_with_the_runs_settings(granite):
    stats = {"backend": "native", "dtype": "float32", "trunk": "exact", "memory": {"budget": 2**31}}
    facts = {"placement": "striped", "limits": [50e6]}
    layer_time.save(NATIVE, False, layer_time.LayerTime(0.05, 1.0, 64, 30e9, 2e11))

    def projected(**options):
        log = Log()
        log.write("arm", name="a", job={}, facts=facts, readers=None, in_memory=None)
        log.write("run", arm="a", logits=None, stats=stats)
        request = RequestShape("", [1] * 40, 2)
        ladder._log_projections(read_family(granite), request, options, log)
        return log.records[-1]

    assert projected(prefill_rows=8)["ttft_s"] > 2 * projected()["ttft_s"]
    assert projected(predict=False)["tok_s"] < projected()["tok_s"]


def test_numpy_gets_its_own_choice_of_kernel(granite, monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Prescott")
    results = bench("kernels", granite, "--weights", "100kB", "--rows", 9, "--repeats", 1)
    arm = results["kernels"]
    assert arm.job["shape"] == [80, 192]
    assert arm.median("mxfp4", "pool_bytes") >= 100_000
    assert min(arm.median("mxfp4", "mlx_rate"), arm.median("numpy", "9")) > 0
    assert "OPENBLAS_CORETYPE" in results.of_type("arm")[0]["cleared"]
    if sys.platform == "linux":
        (blas,) = (lib for lib in arm.runs[0]["libraries"] if lib["internal_api"] == "openblas")
        assert blas["architecture"] not in (None, "Prescott", "Katmai")
        assert blas["num_threads"] == 1


def test_a_saved_log_renders_as_the_run_did_with_a_csv_and_a_chart(granite, tmp_path):
    pytest.importorskip("matplotlib")
    model = shutil.copytree(granite, tmp_path / "=1+$a$|b")
    asked = ("decode", model.name, "--new-tokens", 3, "--repeats", 1, "--threads", 1)
    fresh = run_cli("bench", *asked, "--out", "log", cwd=tmp_path)
    again = run_cli("bench", "report", "log", "--csv", "c.csv", "--chart", "c.svg", cwd=tmp_path)
    assert (fresh.returncode, again.returncode, again.stdout) == (0, 0, fresh.stdout)
    for said in ("Machine: ", " cores, ", "Drives: ", model.name, "A ratio needs 5 rounds"):
        assert said in fresh.stdout
    assert "×" not in fresh.stdout
    with (tmp_path / "c.csv").open() as file:
        rows = {(row["arm"], row["figure"]): row for row in csv.DictReader(file)}
    row, arm = rows["3 new", "steady_tok_s"], Results(read_log(tmp_path / "log"))["3 new"]
    assert float(row["median"]) == arm.median("steady_tok_s")
    assert not any(cell.startswith("=") for cell in row.values())
    assert "3 new, in memory" in (tmp_path / "c.svg").read_text()
    assert "name a new file" in refusal("bench", *asked, "--csv", "c.csv", cwd=tmp_path)
    assert "not a benchmark's log" in refusal("bench", "report", tmp_path / "c.csv")


@pytest.mark.parametrize("log", sorted(PUBLIC_LOGS.glob("*.jsonl")), ids=lambda log: log.stem)
def test_each_published_log_renders(log, tmp_path):
    outputs, results = Outputs(csv=tmp_path / "c.csv"), Results(read_log(log))
    outputs.write(results)
    text = outputs.text(results)
    assert text.count("\n|") > 2
    rows = {arm.name for arm in results if "new" in arm.job}
    if log.stem == "ladder":  # its run in memory is a column
        rows.remove("in memory")
        assert "| Compute floor, s " in text
    assert all(f"| {name} " in text for name in rows)
    assert len(outputs.csv.read_text().splitlines()) > 2


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (("prefill", "--prompt-tokens", "8,0"), "'0' is not a count"),
        (("prefill", "--prompt-tokens", "9000"), "does not fit the model's context"),
        (("prefill", "--chart", "chart.txt"), ".svg or .png"),
        (("decode", "--backend", "native,gpu"), "one of auto, mlx, native"),
        (("decode", "--each-drive"), "needs counts"),
        (("decode", "--new-tokens", "1"), "must be 2 or more"),
        (("drives", "--drive", "/no/such/drive"), "is not a folder"),
    ],
)
def test_bad_input_gets_one_line(granite, args, said):
    assert said in refusal("bench", *args, granite)
