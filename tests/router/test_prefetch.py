from types import SimpleNamespace

import numpy as np
import pytest

from deltafin_pipe.readers.ipc.messages import Need, Scores
from deltafin_pipe.router.chances import Calibration, rank
from deltafin_pipe.router.lookahead import Lookahead
from deltafin_pipe.router.prefetch import PrefetchPolicy, backlogs
from deltafin_pipe.router.scheduler import Scheduler
from support.simulation import make_drives, make_layout, mirror


def taught(gap):
    policy = PrefetchPolicy()
    policy.saw_gap("decode", gap)
    return policy


def choose(policy, cached=(), read_seconds=1.0):
    likely = policy.likely([5, 2, 7, 1], [0.99, 0.75, 0.5, 0.1], 1, "decode")
    slabs = {100 + expert: chance for expert, chance in likely.items()}
    return policy.choose(slabs, "decode", cached.__contains__, read_seconds)


def guess(ranked):
    """With equal steps between the scores."""
    return Scores((-np.argsort(ranked)).astype(np.float32).tobytes(), previewed=False)


def test_a_wide_margin_counts_for_more_than_a_high_rank():
    rng, chances = np.random.default_rng(0), Calibration(0.5, 0.5)
    for _ in range(300):
        true = rng.normal(size=(1, 64)).astype(np.float32)
        _, chosen, margins = rank(true + 0.2 * rng.normal(size=64), 4)
        right = np.isin(chosen, np.argsort(-true[0])[:4])
        chances.learn(7, list(zip(chances.bands(7, margins), right, strict=True)))
    close, clear = (np.array([[*best, *[1] * 60]]) for best in ([1.02] * 4, [2.0] * 4))
    close, clear = (chances.of(7, chances.bands(7, rank(s, 4).margins)) for s in (close, clear))
    assert close[0] < 0.7 and clear[-1] > 0.95


def test_idle_drives_fetch_every_likely_expert_but_no_hopeless_one():
    assert choose(taught(gap=10)) == [105, 102, 107]


def test_busy_drives_fetch_only_what_is_nearly_certain():
    assert choose(taught(gap=0.1)) == [105]
    assert choose(taught(gap=0.1), cached={105}) == []


def test_fast_drives_also_fill_the_latency_that_hides_in_their_rates():
    assert choose(taught(gap=0), read_seconds=1e-4) == [105, 102]


def test_better_odds_and_a_preview_allow_a_longer_backlog():
    guessed, previewed = (backlogs({1: 0.5, 2: 0.9, 3: 1.0}, kind) for kind in (False, True))
    assert guessed[1] < guessed[2] == pytest.approx(9 * guessed[1]) and guessed[2] < guessed[3]
    assert all(guessed[slab] < previewed[slab] for slab in guessed)


def test_with_previews_the_least_chance_settles_where_few_reads_are_wasted():
    policy, rng, counts = PrefetchPolicy(), np.random.default_rng(0), []
    chances = [0.99] * 6 + [0.9, 0.8, 0.7, 0.6, 0.5, 0.45]
    for _ in range(2000):
        likely = policy.likely(range(12), chances, 1, "decode")
        counts.append((len(likely), sum(rng.random() > chance for chance in likely.values())))
        policy.saw_layer(True, *counts[-1])
    read, wasted = np.sum(counts[200:], 0)
    assert 0.04 < wasted / read < 0.05 and len(likely) < 12
    policy.saw_layer(False, 12, 6)
    assert len(policy.likely(range(12), chances, 1, "decode")) == 12


def test_it_backs_off_when_nothing_is_worth_fetching_and_comes_back():
    policy = taught(gap=10)
    wanted = [policy.wants_prediction("decode") for _ in range(200)]
    assert all(wanted[:30]) and 0 < sum(wanted[40:]) <= 20
    choose(policy)
    assert policy.wants_prediction("decode")


def test_a_prefill_reads_ahead_what_many_rows_agree_on():
    chosen = [3, 4, 5, 6] * 63 + [3, 4, 5, 0]
    likely = PrefetchPolicy().likely(chosen, [0.5] * len(chosen), 1, "prefill")
    assert sorted(likely) == [3, 4, 5, 6]


@pytest.mark.parametrize(("late", "prefetches"), [(0, 2), (1, 3)])
def test_the_gap_runs_from_when_the_drives_could_have_finished(late, prefetches):
    """Time is in reads. Four are needed, and the next layer comes two after they land."""
    layout = make_layout()
    drives = make_drives(layout, [mirror(layout)], [layout.expert_bytes])
    scheduler = Scheduler(*drives, slots=16, cache_slots=0, deadline=30)
    family = SimpleNamespace(layout=layout, top_k=4)
    lookahead, chosen = Lookahead(family, scheduler), []
    scheduler.prefetch = lambda slabs, *how: chosen.extend(slabs)
    first = Need(range(4), "decode", 1, 0, 1)
    scheduler.need(first)
    lookahead.on_need(first, now=0)
    scheduler.advance(0)
    lookahead.on_satisfied(now=4 + late)
    lookahead.on_need(Need(range(8, 12), "decode", 1, 1, 1), now=6 + late)
    lookahead.on_scores(guess([[5, 2, 7, 1, 0, 3, 4, 6]]))
    assert len(chosen) == prefetches


def looking_ahead(owned=None):
    """For layers of eight experts, of which a row picks two. Also returns what it prefetches."""
    layout, chosen = make_layout(), []
    scheduler = Scheduler(*make_drives(layout, [mirror(layout)]), 16, 0, deadline=30)
    scheduler.prefetch = lambda slabs, *how: chosen.extend(slabs)
    return Lookahead(SimpleNamespace(layout=layout, top_k=2), scheduler, owned), chosen


@pytest.mark.parametrize(
    ("used", "wanted"), [(4, [3, 4]), (5, [3, 4, 7, 6, 0]), (8, [3, 4, 7, 6, 0, 5, 1, 2])]
)
def test_a_prefill_that_uses_most_experts_prefetches_as_many_with_the_likeliest_first(used, wanted):
    lookahead, chosen = looking_ahead()
    ranked = np.array([[3, 4, 7, 0, 5, 1, 2, 6]] * 63 + [[3, 4, 6, 7, 0, 5, 1, 2]])
    lookahead.on_need(Need(range(used), "prefill", 1, 0, 512), now=0)
    lookahead.on_scores(guess(ranked))
    assert chosen == [8 + expert for expert in wanted]


def test_a_preview_replaces_the_gates_guesses_and_is_scored_on_the_needed_experts():
    lookahead, chosen = looking_ahead()
    lookahead._policy.saw_gap("decode", 100)
    lookahead.on_need(Need([0, 1], "decode", 1, 0, 2), now=0)
    lookahead.on_scores(guess([[3, 4, 7, 0, 5, 1, 2, 6]] * 2))
    lookahead.on_scores(Scores(np.array([range(8)] * 2, np.float32).tobytes(), previewed=True))
    assert chosen == [11, 12, 15, 14]
    lookahead.on_need(Need([8, 9, 14, 15], "decode", 1, 1, 2), now=1)
    totals = lookahead._scheduler.totals
    assert (totals["prediction.found"], totals["prediction.sought"]) == (2, 4)


@pytest.mark.parametrize(
    ("rows", "owned", "wanted"), [(31, None, []), (32, None, [*range(8)]), (32, [1, 5], [1, 5])]
)
def test_a_long_prefill_prefetches_its_first_layer_before_any_gate(rows, owned, wanted):
    lookahead, chosen = looking_ahead(owned)
    lookahead.on_prefill(rows, 0, alone=True)
    assert chosen == wanted
