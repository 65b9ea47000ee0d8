"""The drives of a plan: their rates, the placement's real shares, and their room."""

import json

import pytest

from deltafin_pipe.checkpoint.model import open_model
from deltafin_pipe.planning import tuning_file
from deltafin_pipe.planning.measuring import scratch
from deltafin_pipe.planning.measuring.meter import DriveMeter
from deltafin_pipe.planning.measuring.readers_alone import ReadTiming
from deltafin_pipe.planning.projection.drives import find_drives, room_needed
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.stores.placing import place
from deltafin_pipe.stores.planning import PlaceOptions
from deltafin_pipe.tools.synth.presets import k3_config
from support.checkpoints import make_k3
from support.cli import run_cli, run_json


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_k3(tmp_path_factory.mktemp("k3"), moe_intermediate_size=2048)


def placed(model, folder, rates, **options):
    paths = [folder / str(number) for number in range(len(rates))]
    for path in paths:
        path.mkdir()
    place(model, limited(paths, rates), PlaceOptions(**options), remember=False)
    return paths


def limited(paths, rates):
    return [Drive(path, limit=rate) for path, rate in zip(paths, rates, strict=True)]


def test_rates_are_given_or_tuned_or_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "_SCRATCH", 1)
    (config := tmp_path / "config.json").write_text(json.dumps(k3_config()))
    tuned, blank = Drive(tmp_path / "tuned"), Drive(tmp_path / "blank")
    tuned.path.mkdir()
    blank.path.mkdir()
    tuning_file.save({tuned.path: tuning_file.DriveTuning(rate=3e9, rate_together=2e9)})
    found, _ = find_drives(str(config), [Drive(tmp_path / "none", limit=1e9), tuned, blank])
    assert [speed.source for speed in found] == ["given", "tuned", "measured"]
    assert [speed.rate for speed in found[:2]] == [1e9, 2e9]
    assert found[2].rate > 0
    assert not list(blank.path.iterdir())
    assert find_drives(str(config), [tuned]).speeds[0].rate == 3e9


def test_a_models_own_folder_is_measured_without_writing(model, monkeypatch):
    monkeypatch.setattr("deltafin_pipe.planning.projection.drives._SECONDS", 0.05)
    monkeypatch.delattr(scratch, "measure")
    (speed,), balance = find_drives(str(model), [])
    assert (speed.drive.path, speed.source) == (model, "measured")
    assert speed.rate > 0
    assert balance == pytest.approx((1, 1))


def test_stripes_for_other_speeds_count_as_they_lie(model, tmp_path):
    paths = placed(model, tmp_path, [9e9, 1e9])

    def options(*rates):
        drives = (f"--drive={path},limit={rate}" for path, rate in zip(paths, rates, strict=True))
        return "plan", model, "--machine=desktop", "--cache=0", *drives

    right, wrong = run_json(*options("9MB/s", "1MB/s")), run_json(*options("1MB/s", "9MB/s"))
    # The slow drive holds nine tenths, so the two deliver 1.11 MB/s.
    read_s = wrong["decode"]["bytes_per_token"] / (1e6 / 0.9)
    assert wrong["decode"]["step"]["read_s"] == pytest.approx(read_s, rel=0.03)
    assert "--replan" in wrong["changes"][0]["change"]
    assert wrong["changes"][0]["tok_s"] == pytest.approx(right["decode"]["tok_s"], rel=0.05)
    assert "decode can use 11% of that" in run_cli(*options("1MB/s", "9MB/s")).stdout

    # The saved `rate_together` values follow the wrong shares, and must not hide the imbalance.
    saved = [
        tuning_file.DriveTuning(rate=1e6, rate_together=1e6),
        tuning_file.DriveTuning(9, None, 9e6, 0.11e6),
    ]
    tuning_file.save(dict(zip(paths, saved, strict=True)))
    _, balance = find_drives(str(model), list(map(Drive, paths)))
    assert balance.prefill == pytest.approx(1 / 9, rel=0.03)


def test_stripes_are_measured_by_the_bytes_that_each_drive_gives(model, tmp_path, monkeypatch):
    """Two like drives hold nine tenths and one tenth, so the second finishes experts sooner."""

    def alone(meter, drive, setting):
        return ReadTiming(1.0, round(1e9 / (0.9, 0.1)[drive]), [10**9], [1])

    monkeypatch.setattr(DriveMeter, "alone", alone)
    monkeypatch.setattr(
        DriveMeter, "together", lambda *_: ReadTiming(0.9, 10**9, [9e8, 1e8], [1, 0])
    )
    drives = list(map(Drive, placed(model, tmp_path, [9e9, 1e9])))
    speeds, balance = find_drives(str(model), drives)
    assert [speed.rate for speed in speeds] == pytest.approx([1e9, 1e9], rel=0.03)
    assert balance.decode == pytest.approx(1 / 1.8, rel=0.03)


def test_mirrors_serve_at_any_speeds(model, tmp_path):
    paths = placed(model, tmp_path, [9e9, 1e9], copies=2)
    assert find_drives(str(model), limited(paths, [1e6, 9e6])).balance == pytest.approx((1, 1))


def test_whole_experts_cost_decode_more_than_prefill(model, tmp_path):
    paths = placed(model, tmp_path, [1e9, 1e9], whole_experts=True)
    balance = find_drives(str(model), limited(paths, [1e9, 1e9])).balance
    assert balance.decode < 0.9 < balance.prefill


def test_the_room_is_what_place_fills_and_a_layer_more(model, tmp_path):
    paths, layout = placed(model, tmp_path, [3e9, 1e9]), open_model(model).family.layout
    spare = 1 + 1 / len(layout.experts.layers)
    for path, room in zip(paths, room_needed(layout, [3, 1]), strict=True):
        filled = sum(file.stat().st_size for file in path.rglob("*.safetensors"))
        assert filled < room < 1.05 * spare * filled
