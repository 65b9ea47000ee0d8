from collections import Counter

import pytest

from deltafin_pipe.readers.ipc.messages import Done, Need, Ready
from deltafin_pipe.router.scheduler import Scheduler
from deltafin_pipe.router.split import SMALLEST_SHARE, split_slab
from deltafin_pipe.util.errors import EngineError
from support.simulation import EXPERTS, LAYERS, STRIDE, make_drives, make_layout, mirror, stripe

LAYOUT = make_layout(pages=400)


def make(rates=(1e9,), slots=16, cache=0):
    placement, health = make_drives(LAYOUT, [mirror(LAYOUT)] * len(rates), rates)
    return Scheduler(placement, health, slots + cache, cache, deadline=30)


def started(scheduler, now=0.0):
    scheduler.advance(now)
    return scheduler.take_reads()


def slabs_of(reads):
    return [read.pieces[0][1] // STRIDE // 2 for _, read in reads]


def finish(scheduler, reads, now=0.0, error=None):
    for _, read in reads:
        size = sum(piece[3] for piece in read.pieces)
        scheduler.done(Done(read.ticket, error, size, now, now, 0, True), now)


def run_layer(scheduler, slabs, rates, now, account="decode", last_rows=()):
    """Drives serve their queues at `rates`. Returns the time at which the layer has landed."""
    scheduler.need(Need(slabs, account, 1, 0, 1, last_rows=last_rows))
    free_at, flying = [now] * len(rates), []
    while True:
        for drive, read in started(scheduler, now):
            size = sum(piece[3] for piece in read.pieces)
            free_at[drive] = max(free_at[drive], now) + size / rates[drive]
            flying.append((free_at[drive], drive, read))
        scheduler.release([lent.slab for lent in scheduler.ready if not lent.pinned])
        scheduler.ready.clear()
        if not flying:
            return now
        flying.sort()
        now, *flight = flying.pop(0)
        finish(scheduler, [flight], now)
        scheduler.check(now)


def test_demands_go_before_prefetches_and_wrong_prefetches_are_cancelled():
    s = make()
    s.need(Need([0, 1, 2], "decode", 1, 0, 1))
    s.prefetch([8, 9, 10, 11], "decode", backlogs=dict.fromkeys(range(8, 12), 3e-3))
    demands = started(s)
    assert slabs_of(demands) == [0, 1, 2]
    finish(s, demands, now=0.02)
    assert slabs_of(started(s)) == [8, 9]
    s.need(Need([9, 12], "decode", 1, 1, 1))
    assert slabs_of(started(s)) == [12]
    assert s.totals["prediction.cancelled"] == 2
    assert s.totals["decode.wasted_bytes"] == LAYOUT.expert_bytes
    assert s.totals["decode.cache_hits"] == 0


@pytest.mark.parametrize(("rate", "in_flight"), [(1e9, 2), (9e9, 4), (1e12, 8)])
def test_faster_drives_have_more_prefetches_in_flight(rate, in_flight):
    s = make([rate], slots=32)
    s.prefetch(range(8, 24), "decode", backlogs=dict.fromkeys(range(8, 24), 3e-3))
    assert len(started(s)) == in_flight


def test_a_doubtful_prefetch_waits_until_the_drives_are_about_to_run_dry():
    s = make([9e9])
    s.need(Need([0, 1], "decode", 1, 0, 1))
    s.prefetch([8, 9, 10], "decode", backlogs={9: 1e-3, 10: 1e-3})
    reads = started(s)
    assert slabs_of(reads) == [0, 1, 8]
    for read, follows in zip(reads, ([], [9], [10]), strict=True):
        finish(s, [read], now := 1e-3 * (1 + read[1].ticket))
        assert slabs_of(started(s, now)) == follows


def test_a_right_prefetch_is_lent_before_any_demand_is_planned():
    s = make()
    s.prefetch([8, 9], "decode")
    finish(s, started(s))
    s.need(Need([8, 10], "decode", 1, 1, 1))
    assert ([lent.slab for lent in s.ready], s.take_reads()) == ([8], [])


def test_a_warmed_expert_moves_to_a_free_frame_when_it_is_used():
    s = Scheduler(*make_drives(LAYOUT, [mirror(LAYOUT)]), 16, 2 * LAYERS, 30, frames=LAYERS)
    s.cache.count_uses([0, 1])
    s.warm([0, 1])
    finish(s, started(s))
    s.warm([])
    s.need(Need([0, 1], "decode", 1, 0, 1))
    assert s.satisfied and [lent.frame is not None for lent in s.ready] == [True, False]
    s.release([0, 1])
    assert 0 in s.cache and not s.cache.place(0) and s.cache.place(1)


def test_a_prefetch_does_not_turn_an_expert_on_the_card_into_a_miss():
    s = Scheduler(*make_drives(LAYOUT, [mirror(LAYOUT)]), 16, 0, deadline=30, frames=LAYERS)
    run_layer(s, [1], [1e9], 0.0)
    for _ in range(3):  # expert 0 becomes the favourite, without landing
        s.cache.count_uses([0])
    s.prefetch([0], "decode")
    finish(s, started(s))
    s.need(Need([0, 1], "decode", 1, 0, 1))
    assert [lent.slab for lent in s.ready] == [0]
    assert 1 not in s.cache  # its frame is taken, but only after compute has used it
    assert s.satisfied and not started(s)


def test_mirrors_share_only_the_last_slabs_of_a_long_queue_and_end_together():
    rates, layout = [136e6, 71e6, 57e6], make_layout(pages=400, experts=40)
    s = Scheduler(*make_drives(layout, [mirror(layout)] * 3, rates), 120, 0, deadline=30)
    s.need(Need(range(60), "prefill", 1, 0, 99))
    pieces = Counter(piece[1] // STRIDE for _, read in started(s) for piece in read.pieces)
    assert [pieces[2 * slab] for slab in (0, 20, 59)] == [1, 1, 3]  # of its first range
    ends = [drive.backlog / drive.rate for drive in s.drives]
    assert max(ends) == pytest.approx(min(ends), rel=0.01)


def test_a_fast_drive_that_lacks_the_experts_does_not_shorten_their_reading():
    drives = make_drives(LAYOUT, [mirror(LAYOUT), stripe(LAYOUT, [])], [LAYOUT.expert_bytes, 1e12])
    s = Scheduler(*drives, 16, 0, deadline=30)
    s.need(Need([0, 1, 2], "decode", 1, 0, 1))
    started(s)
    assert (s.read_seconds, s.reading_seconds) == pytest.approx((1, 3))


def test_a_read_is_split_by_rate():
    rates = [136e6, 71e6, 71e6, 57e6]
    placement, health = make_drives(LAYOUT, [mirror(LAYOUT, 976)] * 4, rates)
    split = split_slab(placement, 0, health, range(4), range(4))
    for drive, rate in enumerate(rates):
        share = sum(piece[3] for piece in split.pieces[drive]) / LAYOUT.expert_bytes
        assert share == pytest.approx(rate / sum(rates), abs=0.01)
        assert split.pieces[drive][0][3] >= SMALLEST_SHARE


def test_holders_of_different_phases_do_not_share_a_range():
    placement, health = make_drives(LAYOUT, [mirror(LAYOUT, 976), mirror(LAYOUT, 4400)])
    split = split_slab(placement, 0, health, [0, 1], [0, 1])
    assert sorted(len(pieces) for pieces in split.pieces.values()) == [1, 1]


def test_rates_follow_a_drive_that_slows_and_recovers():
    rates = [136e6, 71e6, 71e6, 57e6]
    s, now, slabs = make(rates), 0.0, list(range(EXPERTS))
    for actual, layers in (([136e6 / 20, *rates[1:]], 10), (rates, 60)):
        for _ in range(layers):
            now = run_layer(s, slabs, actual, now)
        ideal = EXPERTS * LAYOUT.expert_bytes / sum(actual)
        began, now = now, run_layer(s, slabs, actual, now)
        assert now - began < 1.1 * ideal


def test_a_drive_that_failed_is_taken_back():
    s = make([1e9, 1e9])
    s.need(Need([0], "decode", 1, 0, 1))
    reads = started(s)
    finish(s, [read for read in reads if read[0] == 1], error="EIO")
    assert {drive for drive, _ in started(s, 0.1)} == {0}
    assert not s.drives[1].trusted(0.5) and s.drives[1].trusted(1.5)


def test_the_only_holder_is_tried_twice_and_then_named():
    s = make()
    s.need(Need([0], "decode", 1, 0, 1))
    for _ in range(2):
        finish(s, started(s), error="file: Input/output error")
    with pytest.raises(EngineError, match=r"Input/output error.*check drive0"):
        s.advance(0)


def test_a_silent_only_holder_is_named_at_the_deadline():
    s = make()
    s.need(Need([0], "decode", 1, 0, 1))
    started(s)
    assert s.check(29) == []
    with pytest.raises(EngineError, match="drive0 has not answered for 30 s"):
        s.check(31)


def test_the_cache_hits_on_a_cyclic_scan_and_a_prefill_does_not_flush_it():
    s = make(cache=6)  # two a layer
    for _ in range(3):
        run_layer(s, [0, 1], [1e9], 0)
    run_layer(s, list(range(EXPERTS)), [1e9], 0, "prefill")
    run_layer(s, [8, 9, 10], [1e9], 0)
    before = s.totals["decode.cache_hits"]
    run_layer(s, [0, 1], [1e9], 0)
    assert s.totals["decode.cache_hits"] - before == 2


def test_the_last_rows_of_a_prompt_choose_what_its_prefill_leaves_in_the_cache():
    s = make(cache=6)
    run_layer(s, list(range(EXPERTS)), [1e9], 0, "prefill", last_rows=[[4, 5], [5, 6], [5, 6]])
    assert [slab for slab in range(EXPERTS) if slab in s.cache] == [5, 6]


def test_warming_loads_the_most_used_experts_and_gives_way_at_once():
    s = make(cache=6)
    s.cache.remember({1: 5, 2: 1, 3: 9, 8: 1, 17: 2}, top_k=2)
    assert s.cache.missing() == [3, 8, 17, 1]
    s.warm(s.cache.missing())
    finish(s, (reads := started(s))[:1])
    s.warm(())
    finish(s, reads[1:])
    assert not started(s) and s.cache.missing() == [1, 8, 17]


def test_compute_hears_of_prefetched_experts_once_and_only_when_no_demand_is_left():
    s = make(cache=6)
    s.cache.remember({8: 1}, top_k=1)
    s.warm([8])
    finish(s, started(s))
    s.need(Need([0], "decode", 1, 0, 1))
    s.prefetch([9], "decode")
    s.report_when_landed([8, 9, 10])
    demand, prefetch = started(s)
    assert not s.take_prefetched()
    for read, slab in ((demand, 8), (prefetch, 9)):
        finish(s, [read])
        assert [lent.slab for lent in s.take_prefetched().slabs] == [slab]
    assert not s.take_prefetched()


def test_the_cache_follows_a_change_of_subject():
    s = make(cache=6)
    for slabs in [[0, 1]] * 100 + [[2, 3]] * 40:
        run_layer(s, slabs, [1e9], 0)
    assert [slab for slab in range(EXPERTS) if slab in s.cache] == [2, 3]


@pytest.mark.parametrize(("rows", "read_ahead"), [(8, 3), (512, EXPERTS)])
def test_only_a_long_prefill_borrows_the_caches_slots_and_decode_gets_them_back(rows, read_ahead):
    s = make(slots=4, cache=6)
    run_layer(s, [0, 1], [1e9], 0)
    s.need(Need([0], "prefill", 1, 0, rows))
    s.release([s.ready.pop().slab])
    s.prefetch(range(8, 16), "prefill", rows)
    while reads := started(s):
        finish(s, reads)
    assert s.totals["prefill.expert_reads"] == read_ahead
    assert (1 in s.cache) == (rows == 8)
    run_layer(s, [2, 3], [1e9], 0)
    run_layer(s, [2, 3], [1e9], 0)
    assert 2 in s.cache and 3 in s.cache


@pytest.mark.parametrize(("slabs", "crowded"), [(4, False), (5, True)])
def test_compute_is_told_once_when_it_must_give_slots_back(slabs, crowded):
    s = make(slots=4)
    s.need(Need(range(slabs), "decode", 1, 0, 1))
    assert s.take_ready() == (Ready([], True, s.read_seconds) if crowded else None)
    assert s.take_ready() is None
