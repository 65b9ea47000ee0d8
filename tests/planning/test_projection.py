"""The arithmetic of projections, against closed forms and against what a run really reads."""

import math
from dataclasses import replace

import numpy as np
import pytest

from deltafin_pipe import Engine
from deltafin_pipe.checkpoint.model import read_config
from deltafin_pipe.compute.backends.hardware import NATIVE, Hardware
from deltafin_pipe.compute.families import load_family
from deltafin_pipe.planning.projection import Compute, Link, Target, project, routing
from deltafin_pipe.planning.projection.machine import choose_budget, with_memory
from deltafin_pipe.tools.synth.presets import k3_config
from support.checkpoints import make_granite

RATES = (13.6e9, 7.1e9, 7.1e9, 5.7e9)
EXPERT = 17_547_264


@pytest.fixture(scope="module")
def k3():
    return load_family(k3_config())


def mac(ram=128 * 2**30, **changes):
    hardware = with_memory(Hardware("mlx", "bfloat16", "metal"), ram, None)
    return Target(
        hardware=hardware, budget=choose_budget(hardware, None, ram), **{"rates": RATES} | changes
    )


def test_without_a_cache_a_token_reads_its_experts(k3):
    found = project(k3, mac(), trunk="int8", cache=0)
    assert found.bytes_per_token == pytest.approx(92 * 16 * EXPERT)
    assert found.tok_s == pytest.approx(33.5e9 / (92 * 16 * EXPERT))
    long = project(k3, mac(), trunk="int8", cache=0, prompt=4096)
    assert long.ttft_s == pytest.approx(92 * 896 * EXPERT / 33.5e9, rel=1e-3)


def test_trunk_that_does_not_fit_is_read_once_a_step(k3):
    one, eight = (project(k3, mac(), pack="off", sequences=count) for count in (1, 8))
    assert 5e9 < one.memory.streamed_bytes < 20e9
    assert one.hit_rate == 0
    assert one.bytes_per_token == pytest.approx(92 * 16 * EXPERT + one.memory.streamed_bytes)
    assert eight.step.trunk_bytes == eight.in_decode.trunk_read > one.step.trunk_bytes
    assert 1.2 < eight.tok_s / one.tok_s < 2


@pytest.mark.parametrize("trunk", ["exact", "int8"])
@pytest.mark.parametrize("ram", [128 * 2**30, 128 * 10**9])
def test_k3_prefills_8192_tokens_in_one_pass_on_128_gb(k3, trunk, ram):
    found = project(k3, mac(ram), prompt=8192, trunk=trunk)
    assert (found.passes, found.rows_per_pass) == (1, 8192)
    assert sum(found.memory.parts.values()) <= found.memory.budget < ram


def test_more_passes_read_the_experts_again(k3):
    whole, cut = (project(k3, mac(), trunk="int8", cache=0, prefill_rows=r) for r in (None, 64))
    assert cut.passes == 8
    assert 3 < cut.prefill.nbytes / whole.prefill.nbytes < 8
    assert project(k3, mac(), prompt=130, prefill_rows=64).passes == 3


def test_a_prompt_past_the_budget_takes_several_passes(k3):
    found = project(k3, mac(32 * 2**30), prompt=100_000)
    assert found.passes == math.ceil(100_000 / found.memory.rows_per_pass) > 1


def test_compute_adds_to_decode_and_overlaps_prefill(k3):
    compute = Compute(bandwidth=500e9, flops=1e12, layer_s=1e-3)
    free = project(k3, mac(), trunk="int8", predict=False)
    slow = project(k3, mac(compute=compute), trunk="int8", predict=False)
    assert 1 / slow.tok_s == pytest.approx(1 / free.tok_s + slow.step.compute_s)
    assert slow.step.host_s == pytest.approx(0.093)
    # About 104 billion weights take part in each token.
    assert slow.prefill.arithmetic_s == pytest.approx(512 * 2 * 104e9 / 1e12, rel=0.02)
    assert slow.prefill.compute_s < slow.ttft_s < 1.01 * slow.prefill.compute_s


@pytest.mark.parametrize(
    ("hardware", "products"),
    # A head reads 576 channels and sums 512. Expanded, its keys and values have 320, and are made
    # from the 576 for each block of 1,000 rows, which also scores its own masked half.
    [(NATIVE, 576 + 512), (mac().hardware, 320 * 1.576 * 33 / 32)],
)
def test_attention_is_counted_in_its_form_however_the_prompt_is_cut(k3, hardware, products):
    def seconds(rows):
        target = replace(mac(compute=Compute(flops=1e12)), hardware=hardware)
        return project(k3, target, prompt=32_000, prefill_rows=rows).prefill.arithmetic_s

    attention = 24 * 96 * products * 32_000**2  # layers and heads
    assert seconds(None) == pytest.approx((32_000 * 2 * 104e9 + attention) / 1e12, rel=0.02)
    assert seconds(7000) == pytest.approx(seconds(None), rel=1e-3)


def test_prediction_hides_only_part_of_the_shorter_of_reads_and_compute(k3):
    slow, fast = (project(k3, mac(compute=Compute(rate)), trunk="int8") for rate in (20e9, 500e9))
    predicted = 0.6 * (1 - slow.hit_rate) * slow.step.read_s
    assert slow.step.seconds == pytest.approx(slow.step.compute_s + slow.step.read_s - predicted)
    assert 0.25 < (fast.step.seconds - fast.step.read_s) / fast.step.compute_s < 0.5


def test_a_cpu_multiplies_experts_while_the_others_are_read(k3):
    target = Target(hardware=NATIVE, budget=200 * 10**9, rates=[7e9], compute=Compute(60e9))
    step = project(k3, target, cache=0, predict=False).step
    experts_s = 92 * 16 * EXPERT / 60e9
    assert step.seconds == pytest.approx(step.compute_s - experts_s + step.read_s)


def test_reads_wait_for_the_hosted_trunk_to_cross_the_bus(k3):
    card = Hardware("mlx", "bfloat16", "cuda", 24 * 10**9, stock=("relay",))
    target = Target(hardware=card, budget=200 * 10**9, rates=[7e9], compute=Compute(copy_rate=25e9))
    found = project(k3, target, cache=0, predict=False)
    trunk_s = 0.75 * found.in_decode.trunk_hosted / 25e9
    assert trunk_s > 2 and found.step.seconds == pytest.approx(trunk_s + found.step.read_s, 0.01)


@pytest.mark.parametrize("sequences", [1, 64])
def test_a_large_host_keeps_the_experts_that_requests_push_off_the_card(k3, sequences):
    card = Hardware("mlx", "bfloat16", "cuda", 148 * 10**9)
    target = Target(hardware=card, budget=2 * 10**12, rates=RATES)
    found = project(k3, target, sequences=sequences)
    assert found.step.nbytes == 0
    assert (found.in_decode.frames < found.memory.frames / 2) == (sequences > 1)
    places = found.in_decode.cache_slots + found.in_decode.frames
    assert places == pytest.approx(k3.layout.expert_slabs, rel=0.001)


def test_a_128_gb_mac_holds_the_packed_trunk_and_a_cache(k3):
    found = project(k3, mac()).memory
    assert (found.streamed_bytes, found.predict) == (0, True)
    assert found.parts["cache"] >= 14e9


def test_packing_speeds_our_kernels_and_slows_stock_operations(k3):
    def extra_seconds(stock):
        target = mac(2**38, compute=Compute(500e9, packed_gain=4 / 3), rates=[1e15])
        target = replace(target, hardware=target.hardware._replace(stock=stock))
        packed, plain = (project(k3, target, pack=pack, cache=0).step for pack in ("on", "off"))
        return packed.seconds - plain.seconds

    assert extra_seconds(()) == pytest.approx(-0.25 * 111e9 / 500e9, rel=0.03)
    assert extra_seconds(("product",)) == pytest.approx(1.75 * 111e9 / 500e9, rel=0.03)


def test_a_card_cannot_outrun_its_copies(k3):
    card = Hardware("mlx", "bfloat16", "cuda", 148 * 10**9)
    target = Target(hardware=card, budget=10**10, rates=RATES, compute=Compute(copy_rate=10e9))
    assert project(k3, target, cache=0).tok_s == pytest.approx(10e9 / (92 * 16 * EXPERT))


def test_a_macs_budget_leaves_out_what_macos_has_wired():
    ram = 128 * 2**30
    usual, raised = (with_memory(mac().hardware, ram, limit) for limit in (None, ram))
    assert usual.device_bytes == pytest.approx(115.4e9, rel=1e-3)
    assert choose_budget(raised, None, ram) == pytest.approx(0.95 * (120.3e9 - 4.3e9), rel=1e-3)


def test_two_machines_wait_for_the_busier_and_for_the_link(k3):
    options = {"trunk": "int8", "cache": 0}
    one = project(k3, mac(), **options)
    two = project(k3, mac(machines=2, link=Link(1e9, 1e-3)), **options)
    assert two.bytes_per_token == pytest.approx(one.bytes_per_token)
    assert one.step.read_s / two.step.read_s == pytest.approx(1.675, rel=0.01)
    assert two.step.link_s == pytest.approx(92 * (2e-3 + 8 * 3584 * 2 / 1e9))
    assert 1 / two.tok_s == pytest.approx(two.step.read_s + two.step.link_s)
    assert two.memory.parts["working"] > one.memory.parts["working"]  # the exchange's copies


def test_the_busiest_share_is_hypergeometric():
    ways = [math.comb(16, n) * math.comb(16, 8 - n) for n in range(9)]
    exact = np.average([max(n, 8 - n) for n in range(9)], weights=ways)
    assert routing.busiest_share(32, 8, 2) == pytest.approx(exact, rel=0.005)
    assert routing.busiest_share(32, 32, 3) == 11


@pytest.mark.parametrize(("slots", "published"), [(48, 0.54), (64, 0.58), (97, 0.65), (200, 0.77)])
def test_hit_rates_follow_the_published_ones(slots, published):
    assert published - 0.025 < routing.hit_rate(896, 16, slots) < published


@pytest.mark.parametrize(("rows", "seen"), [(2, 27), (4, 44), (8, 76), (12, 109), (270, 588)])
def test_distinct_experts_are_a_little_above_those_seen_on_k3(rows, seen):
    assert seen < routing.distinct_experts(896, 16, rows) < 1.25 * seen


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (2, 1), (3, 2), (8, 8), (16, 8), (128, 8)])
def test_one_row_uses_top_k_and_many_use_all(experts, top_k):
    assert routing.distinct_experts(experts, top_k, 1) == pytest.approx(top_k)
    assert routing.distinct_experts(experts, top_k, 10**6) == pytest.approx(experts)


def test_hit_rates_rise_with_room_and_fall_with_sequences():
    rates = [routing.hit_rate(32, 8, slots) for slots in range(34)]
    assert rates == sorted(rates)
    assert (rates[0], rates[32]) == (0, 1)
    assert 64 / 896 <= routing.hit_rate(896, 16, 64, 32) < routing.hit_rate(896, 16, 64, 2)


def test_a_run_reads_what_was_projected(tmp_path):
    folder = make_granite(tmp_path)
    family = load_family(read_config(folder))
    target = Target(hardware=Hardware("native", "float32", "cpu"), budget=10**9)
    found = project(family, target, prompt=100, max_new=9, cache=0, predict=False)
    with Engine(folder, cache=0, predict=False) as engine:
        stats = engine.generate(list(range(3, 103)), max_new=9, ignore_eos=True).stats
    size = family.layout.expert_bytes
    assert stats["decode"]["expert_reads"] * size / 8 == pytest.approx(found.bytes_per_token)
    assert stats["prefill"]["expert_reads"] * size == pytest.approx(found.prefill.nbytes, rel=0.2)
