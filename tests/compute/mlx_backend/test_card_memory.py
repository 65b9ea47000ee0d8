"""A CUDA card as a second pool of memory, and as a second kind of place in the cache."""

import random
from dataclasses import replace

import pytest

from deltafin_pipe import InputError
from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.compute.families import load_family
from deltafin_pipe.compute.memory.needs import Demand
from deltafin_pipe.compute.residency import packed_bytes, streaming_bytes
from deltafin_pipe.planning.memory.plan import Workload, plan_memory
from deltafin_pipe.router.cache import ExpertCache
from deltafin_pipe.tools.synth.presets import k3_config

GB = 10**9
SHORT = Workload(context=1024, pack="off")


@pytest.fixture(scope="module")
def k3():
    return load_family(k3_config("k3"))


def card(size):
    return Hardware("mlx", "bfloat16", "cuda", size)


def test_neither_pool_is_exceeded_and_every_matrix_has_one_home(k3):
    rng, layout, planned = random.Random(0), k3.layout, 0
    matrices = [weight for weight in layout.trunk.values() if weight.role == "matrix"]
    for _ in range(60):
        size, budget = rng.randrange(4 * GB, 190 * GB), rng.randrange(2 * GB, 250 * GB)
        context, cache = rng.choice([300, 9000]), rng.choice([None, 0, 30 * GB])
        work = Workload(context=context, cache=cache, pack=rng.choice(["auto", "off"]))
        try:
            plan = plan_memory(k3, card(size), budget, work)
        except InputError:
            continue
        planned += 1
        assert sum(plan.parts.values()) <= budget
        assert sum(plan.card.values()) - plan.card["budget"] <= size
        homes = plan.card["trunk"] + plan.parts["trunk"] + plan.streamed_bytes
        packed = sum(w.form.nbytes for w in matrices if w.name in plan.residency.packed)
        whole = sum(weight.form.nbytes for weight in matrices)
        assert whole - packed / 4 <= homes <= whole - packed / 4.2
        assert not ((plan.streamed or plan.residency.hosted) and plan.frames)
        assert not (plan.streamed_bytes and plan.cache_slots)
        if work.cache is not None:
            assert (plan.frames + plan.cache_slots) * layout.slot_bytes <= work.cache
    assert planned > 40


def test_a_large_card_holds_the_trunk_and_the_first_of_the_cache(k3):
    plan = plan_memory(k3, card(142 * GB), 100 * GB, replace(SHORT, cache=40 * GB))
    assert not plan.streamed
    assert 20 * GB < plan.card["cache"] < 30 * GB
    assert plan.card["cache"] + plan.parts["cache"] == pytest.approx(40 * GB, rel=1e-3)


def test_a_small_card_leaves_the_trunk_to_the_host_and_then_to_the_drives(k3):
    roomy, tight = (plan_memory(k3, card(23 * GB), size * GB, SHORT) for size in (180, 60))
    assert roomy.residency.hosted == tight.residency.hosted | tight.streamed
    assert roomy.streamed_bytes == 0 < roomy.cache_slots
    assert 40 * GB < tight.streamed_bytes < 55 * GB


def test_the_host_keeps_its_share_packed_and_first_takes_what_hides_the_reads(k3):
    plan = plan_memory(k3, card(70 * GB), 180 * GB, replace(SHORT, pack="auto"))
    hosted = plan.residency.hosted
    assert hosted <= plan.residency.packed and not plan.streamed
    assert 15 * GB < plan.parts["trunk"] < 25 * GB
    assert all("shared_experts" in name or "routed_expert_down" in name for name in hosted)


@pytest.mark.parametrize("size", [23 * GB, 30 * GB])
def test_what_a_small_card_lends_needs_no_larger_copies(k3, size):
    """The dense layer's would take another 2 GB, for which more would have to be spilled."""
    lender = plan_memory(k3, card(size), 180 * GB, Workload(drafts=True)).lender
    for demand in (Demand([4096] * 4), Demand.prefill(2000)):
        spilled = lender.allot(demand).spilled
        before, after = (
            streaming_bytes([*lender.streamed, *more], card(size)) for more in ((), spilled)
        )
        assert spilled and after < 1.1 * before


@pytest.mark.parametrize("size", [23 * GB, 30 * GB])
def test_hosted_matrices_fill_only_the_room_that_requests_leave_on_a_card(k3, size):
    plan = plan_memory(k3, card(size), 180 * GB, Workload(drafts=True))
    lender, held = plan.lender, []
    fixed = plan.card["processes"] + plan.card["ring"] + plan.card["trunk"]
    fixed += streaming_bytes(lender.streamed, card(size))
    for demand in (Demand(), Demand([300]), Demand.prefill(100), Demand([4096] * 4)):
        _, frames, spilled, cached = lender.allot(demand)
        assert not frames and not (spilled and cached)
        assert {name for part in cached for name in part.names} <= plan.residency.hosted
        held.append(sum(packed_bytes(part.form) for part in cached))
        assert spilled or 0 <= size - fixed - lender.needs.total(demand) - held[-1] < GB / 10
    assert held[0] > held[1] > held[2] > held[3] == 0


def test_a_refusal_names_the_pool(k3):
    with pytest.raises(InputError, match=r"the GPU has room for .* --backend native"):
        plan_memory(k3, card(3 * GB), 100 * GB, SHORT)
    with pytest.raises(InputError, match=r"beside the GPU's, .* raise --memory"):
        plan_memory(k3, card(100 * GB), 2 * GB, SHORT)


def hits(slots, frames):
    """On one layer whose tokens favour some experts. Each frame's contents are checked."""
    rng, cache, contents, count = random.Random(1), ExpertCache(slots, 1, 64, frames), {}, 0
    for _ in range(600):
        chosen = list({int(64 * rng.random() ** 3) for _ in range(6)})
        cache.count_uses(chosen)
        missed = []
        for slab in chosen:
            if slab not in cache:
                missed.append(slab)
            elif cache.take(slab):
                cache.offer(slab, "slot")
            else:
                assert slab in contents.values()
        count += len(chosen) - len(missed)
        for slab in missed:
            if (frame := cache.give_frame(slab)) is not None:
                contents[frame] = slab
            else:
                cache.offer(slab, "slot")
        assert sum(slab in cache for slab in range(64)) == len(cache) + len(contents)
    assert sorted(contents) == list(range(frames))
    return count


def test_frames_and_slots_hit_as_one_cache_of_their_summed_size():
    assert hits(12, 8) == pytest.approx(hits(20, 0), rel=0.01)
    assert hits(0, 20) == pytest.approx(hits(20, 0), rel=0.01)
    assert hits(12, 8) > 1.1 * hits(12, 0)
