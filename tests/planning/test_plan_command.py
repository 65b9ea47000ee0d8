import json
import os
import re
from pathlib import Path

import pytest

from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.planning import limits
from deltafin_pipe.planning.measuring import layer_time
from deltafin_pipe.planning.projection.compute_speed import own_compute
from deltafin_pipe.planning.projection.drives import Drives, Speed
from deltafin_pipe.planning.projection.presets import PRESETS
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.tools.synth.presets import k3_config
from support.cli import refusal, run_cli, run_json
from support.configs import PUBLISHED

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
    for text in ("Projected, not measured", "25.8 GB", "drives 1.25 s", "m5-max", "lossy"):
        assert text in done.stdout
    assert "more than Metal may use" in done.stdout


def test_json_has_a_budget_beyond_this_machine_and_a_cluster(config):
    more = ["--machines", 2, "--sequences", 8, "--link-latency", 1, "--tflops", 10]
    found = run_json("plan", config.parent, "--device=cpu", "--memory", "700GB", *DRIVES, *more)
    assert 699e9 < sum(found["memory"]["parts"].values()) <= found["memory"]["budget"] == 700e9
    step = found["decode"]["step"]
    assert step["link_s"] > 92 * 2e-3
    assert step["seconds"] <= step["read_s"] + step["compute_s"] + step["link_s"]
    assert found["decode"]["tok_s"] == pytest.approx(8 / step["seconds"])
    assert found["compute"]["flops"] == 10e12
    assert any("link" in line for line in found["assumptions"])


def test_each_command_is_planned_with_its_own_defaults_for_a_list_of_prompts(config):
    def sweep(command):
        options = "--for", command, "--prompt-tokens", "20,30000,200000"
        return run_json("plan", config, *MAC, *options)["sweep"]

    run, serve = sweep("run"), sweep("serve")
    assert [point["swept"]["prompt"] for point in serve] == [20, 30_000, 200_000]
    assert [point["prefill"]["passes"] for point in run + serve] == [1] * 6
    spills = [point["prefill"]["memory"]["trunk_streamed"] > 0 for point in serve]
    assert spills == [False, False, True]
    assert not any(point["decode"]["memory"]["trunk_streamed"] for point in serve)
    assert (run[1]["memory"]["sequences"], serve[1]["memory"]["sequences"]) == (1, 8)
    assert serve[1]["decode"]["memory"]["prefix_cache"] > 0
    assert run[1]["decode"]["memory"]["prefix_cache"] == 0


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
    found = run_json("plan", "someone/k3", *MAC, "--pack=off", env=env)
    assert found["decode"]["bytes_per_token"] > 25.8e9
    assert found["drives"] == []
    assert found["decode"]["tok_s"] is found["prefill"]["ttft_s"] is None


def test_compute_is_counted_and_a_preset_sets_the_whole_machine(config):
    named, described = (run_json("plan", config, *DRIVES, *m) for m in (["--machine=M5-Max"], MAC))
    assert named == described
    assert named["decode"]["tok_s"] < 1 / named["decode"]["step"]["read_s"]
    slower = run_json("plan", config, *DRIVES, "--machine", "m1-max", "--ram", "128GiB")
    assert slower["decode"]["tok_s"] < named["decode"]["tok_s"]


def test_this_machine_is_measured_and_an_old_measurement_is_not_used(private_home):
    hardware = Hardware("native", "float32", "cpu")
    first = own_compute(hardware)
    assert 1e8 < first.bandwidth < 1e13 and 1e8 < first.flops < 1e14
    assert own_compute(hardware) == first
    (kept,) = private_home.rglob("*.json")
    os.utime(kept, (0, 0))
    assert own_compute(hardware).bandwidth != first.bandwidth


def test_this_machine_computes_as_doctor_measured():
    hardware = Hardware("native", "float32", "cpu")
    layer_time.save(hardware, False, layer_time.LayerTime(0.05, 1.0, 128, 30e9, 2e11))
    compute = own_compute(hardware)
    assert compute.flops == 2e11
    assert compute.layer_s + 0.05 * 30e9 / compute.bandwidth == pytest.approx(0.05)


def test_a_cpus_layer_time_holds_only_for_as_many_cores():
    cpu, gpu = Hardware("native", "float32", "cpu"), Hardware("mlx", "bfloat16", "metal")
    measured = layer_time.LayerTime(0.05, 1.0, 128, 30e9, 2e11, limits.usable_cores() + 1)
    for hardware in (cpu, gpu):
        layer_time.save(hardware, False, measured)
    assert (layer_time.load(cpu), layer_time.load(gpu)) == (None, measured)


def test_the_bottleneck_and_the_best_change_follow_the_machine(config):
    def verdict(*options):
        found = run_json("plan", config, "--machine", "server", *options)
        return found["decode"]["step"]["bottleneck"], found["changes"][0]["change"]

    assert verdict("--drive=a,limit=1GB/s", "--cache=0") == ("drives", "another drive of 1.00 GB/s")
    slow_memory = verdict(*DRIVES, "--memory-bandwidth", "20GB/s")
    assert slow_memory == ("memory bandwidth", "a CPU and memory twice as fast")
    assert verdict(*DRIVES, "--ram", "96GiB")[1] == "twice the memory"


def test_a_lossless_option_is_among_the_changes(config):
    found = run_json("plan", config, "--machine=m5-max", *DRIVES, "--pack=off")
    (packing,) = (change for change in found["changes"] if change["change"] == "`--pack auto`")
    packed = run_json("plan", config, "--machine=m5-max", *DRIVES)
    assert packing["tok_s"] == packed["decode"]["tok_s"]


def test_a_drive_with_too_little_room_is_named(config, tmp_path):
    config.write_text(json.dumps(k3_config(num_experts=4096)))
    done = run_cli("plan", config, "--machine=server", "--drive", f"{tmp_path},limit=7GB/s")
    assert "TB, and only" in done.stdout


def test_lists_are_swept_and_each_row_is_that_plan(config):
    options = ["--machine=m5-max", *DRIVES, "--ram", "2GiB,128GiB", "--drive-count", "1,3"]
    small, _, one, three = run_json("plan", config, *options)["sweep"]
    assert "needs at least" in small["error"]
    assert [drive["rate"] for drive in three["drives"]] == [13.6e9, 7.1e9, 7.1e9]
    assert one["decode"] == run_json("plan", config, *MAC, *DRIVES[:2])["decode"]
    text = run_cli("plan", config, *options).stdout
    assert "needs at least" in text
    rows = [line for line in text.splitlines() if line.startswith("|") and "GiB" in line]
    assert ["does not fit" in row for row in rows] == [True, True, False, False]
    assert f"| {three['decode']['tok_s']:.2f} " in rows[-1]


def test_every_machine_is_a_row_of_one_table(config):
    points = run_json("plan", config, *DRIVES, "--machine", ",".join(PRESETS))["sweep"]
    rows = {point["swept"]["machine"]: point for point in points}
    assert list(rows) == list(PRESETS)
    alone = run_json("plan", config, *DRIVES, "--machine=strix-halo")
    assert (alone["device"], alone["decode"]) == ("cpu", rows["strix-halo"]["decode"])
    spark = rows["dgx-spark"]["memory"]
    assert (rows["dgx-spark"]["device"], spark["gpu_memory"]) == ("cuda", {})
    assert 80e9 < spark["parts"]["trunk"] < sum(spark["parts"].values()) < 128 * 2**30 * 7 / 8
    text = run_cli("plan", config, *DRIVES, "--machine=m3-ultra,desktop").stdout
    assert re.search(r"m3-ultra +\| metal .*\n\| desktop +\| cpu ", text)


def test_a_full_drive_leaves_the_rest_to_the_others(config):
    options = "--machine=m5-max", "--drive=a,capacity=500GB,limit=14GB/s", "--drive=b,limit=7GB/s"
    alone, both = run_json("plan", config, *options, "--drive-count=1,2")["sweep"]
    assert "the drives hold 500.0 GB" in alone["error"]
    small, large = (drive["room"] for drive in both["drives"])
    assert 499e9 < small <= 500e9 and small + large > both["weight_bytes"]
    nbytes = both["decode"]["bytes_per_token"] * large / (small + large)
    assert both["decode"]["step"]["read_s"] == pytest.approx(nbytes / 7e9)
    assert any("larger drives" in change["change"] for change in both["changes"])


def test_rates_in_bits_are_an_eighth(config):
    options = ["--machines=2", "--drive=a,limit=40Gb/s", "--link-bandwidth=10Gb/s"]
    found = run_json("plan", config, *MAC, *options)
    assert found["drives"][0]["rate"] == 5e9
    assert any("at 1.25 GB/s" in line for line in found["assumptions"])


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
        (["--ram", "128"], "like 128GB"),
        (["--machine", "h200"], "runs on cuda"),
        (["--machine", "m4,m9"], "choose from m1-max"),
        (["--drive", "a,limit=1GB/s,capacity=2"], "like 2GB"),
        (["--drive-count", "1,2"], "needs a drive"),
        (["--memory", "1GB,2GB"], "needs at least"),
    ],
)
def test_bad_input_gets_one_line(config, options, said):
    assert said in refusal("plan", config, *MAC, *options)


@pytest.mark.parametrize(("tokens", "wanted"), [(512, "drives"), (8192, "copies to the GPU")])
def test_drives_bound_a_prefill_only_if_they_outlast_the_rest_together(config, tokens, wanted):
    options = "--machine=h200", "--drive=a,limit=33.5GB/s", f"--prompt-tokens={tokens}"
    found = run_json("plan", config, *options)["prefill"]
    assert found["busy_s"]["drives"] == max(found["busy_s"].values())
    assert found["bottleneck"] == wanted


def test_an_empty_drive_beside_the_model_is_counted_and_the_user_is_told(small_k3, tmp_path):
    drives = [f"--drive={path},limit=1GB/s" for path in (small_k3, tmp_path)]
    done = run_cli("plan", small_k3, "--machine=desktop", *drives)
    assert "2.00 GB/s together" in done.stdout
    assert "uses every drive given" in done.stderr
    assert not run_cli("plan", small_k3, "--machine=desktop", drives[0]).stderr


def test_very_slow_and_very_fast_figures_keep_their_digits(config):
    slow = run_cli("plan", config, "--machine=m4", "--drive=a,limit=100MB/s").stdout
    assert "0.00086 tok/s" in slow
    config.write_text(json.dumps(k3_config("small")))
    fast = run_cli("plan", config, "--machine=desktop", *DRIVES).stdout
    assert "memory bandwidth 0.0000" in fast


def test_a_sweep_says_when_its_best_change_leaves_decode_as_it_is(config):
    config.write_text(json.dumps(k3_config("small")))
    options = ["--machine=desktop", "--drive=a,limit=1MB/s", "--drive-count=1,2"]
    assert "of 1.00 MB/s (first token only)" in run_cli("plan", config, *options).stdout


def test_a_sweep_explains_both_ends_and_marks_a_budget_beyond_the_ram(config):
    text = run_cli("plan", config, *MAC, DRIVES[0], DRIVES[1], "--memory=1GB,70GB,300GB").stdout
    for said in ("needs at least", "more than the machine's", "140.0 GB, which needs more RAM"):
        assert said in text


def test_too_little_ram_is_mended_with_the_option_that_set_it(config):
    assert "raise --ram" in refusal("plan", config, "--machine=m4", "--ram=2GB")
    assert "raise --memory" in refusal("plan", config, "--machine=m4", "--memory=2GB")


def test_drive_counts_pass_over_a_drive_that_holds_no_experts():
    speeds = [Speed(Drive(Path("trunk")), 0.0, "unused"), Speed(Drive(Path("a")), 7e9, "tuned")]
    for order in (speeds, speeds[::-1]):
        for count in (1, 3):
            assert [speed.rate for speed in Drives(order).first(count).speeds] == [7e9] * count


def test_nothing_is_assumed_of_the_dtypes_of_weights_that_are_here(small_granite):
    for name, assumes in ((small_granite, False), (small_granite / "config.json", True)):
        found = run_json("plan", name, *MAC, *DRIVES, "--prompt-tokens", 8)
        assert any("Without the weights" in line for line in found["assumptions"]) == assumes


def test_a_quantisation_that_the_config_omits_is_named_or_the_assumption_is_stated(config):
    assert "NVFP4" not in run_cli("plan", config, *MAC).stdout
    config.write_text(json.dumps(PUBLISHED["deepseek-v3"] | {"quantization_config": None}))
    assert "unquantised, in BF16" in run_cli("plan", config, *MAC, "--prompt-tokens", 8).stdout
    beside = config.with_name("hf_quant_config.json")
    beside.write_text('{"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}')
    for name in (config, config.parent):
        assert "NVFP4, which is not supported" in refusal("plan", name, *MAC)
