"""The arithmetic and the words of the live status."""

from dataclasses import replace

import pytest

from deltafin_pipe.compute.messages import Progress, Token
from deltafin_pipe.engine.monitor import RequestProgress, Series
from deltafin_pipe.engine.status import DriveStatus, TimeShares, bottleneck, drive_names


def test_rates_cover_the_window_and_fall_to_nothing_when_reports_stop():
    series = Series()
    began = series._times[0] + 100
    for step in range(1, 11):
        series.add(began + 0.4 * step, {"bytes": 40 * step})
    assert series.rates(began + 4.3, 3)["bytes"] == pytest.approx(100)
    assert series.rates(began + 4.3, 10)["bytes"] == pytest.approx(40)  # it was idle before
    assert series.rates(began + 6, 3)["bytes"] == pytest.approx(100 / 3)
    assert series.rates(began + 8, 3)["bytes"] == 0


def test_the_time_left_follows_the_pace_even_when_drafts_bring_tokens_in_bursts():
    request = RequestProgress(prompt_tokens=500, max_new=108, submitted=0)
    for layer in (1, 2, 3):
        request.saw_progress(Progress(0, layer, 10), now=100 + 6 * layer)
    assert request.seconds_left(120) == pytest.approx(7 * 6 - 2)
    for at in (160, 160.01, 170, 170.01, 180, 180.01, 190, 190.01):
        request.saw_token(Token(0, 1, None, (), "", at))
    assert request.tokens_per_second(191) == pytest.approx(0.2)
    assert request.seconds_left(191) == pytest.approx(500)
    assert request.tokens_per_second(240) < 0.06  # a stall shows


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["/Volumes/A/models/k3", "/Volumes/B/models/k3"], ["A", "B"]),
        (["/a/k3", "/a/b/k3"], ["k3", "b/k3"]),
        (["/mnt/k3"], ["k3"]),
        (["/home/hub/models--ibm--granite/snapshots/0da7a48b"], ["Hugging Face cache"]),
    ],
)
def test_drives_are_named_by_what_tells_them_apart(paths, names):
    assert drive_names(paths) == names


@pytest.mark.parametrize(
    ("experts", "trunk", "odd_one", "words"),
    [
        (0.1, 0, {"health": "slow"}, "Compute, which"),
        (0.4, 0, {}, "Compute, though"),
        (0.2, 0.6, {}, "Memory: 60%"),
        (0.8, 0, {}, "The drives: 80% of the time goes to waiting for them"),
        (0.8, 0, {"health": "slow", "speed": 1e9}, "Drive b, which has slowed from 5.00 GB/s to 1"),
        (0.8, 0, {"health": "failing"}, "Drive b, which is failing"),
        (0.8, 0, {"busy": 1, "finished_last": 0.9}, "Drive b, which finishes last in 90%"),
        (0.8, 0, {"speed": 1e9}, "of which b is the slowest"),
    ],
)
def test_the_bottleneck_in_words(experts, trunk, odd_one, words):
    figures = {
        "readers": 4,
        "rate": 3e9,
        "busy": 0.6,
        "speed": 5e9,
        "best_speed": 5e9,
        "finished_last": 0.3,
    }
    usual = DriveStatus(name="a", path="", health="ok", problem=None, latency_s=0.01, **figures)
    shares = TimeShares(compute=1 - experts - trunk, experts=experts, trunk=trunk)
    assert words in bottleneck(shares, [usual, replace(usual, name="b", **odd_one), usual])
