"""The real processes, with the CPU beside a card that runs our CUDA kernels by emulation."""

import pytest

from deltafin_pipe.checkpoint.model import open_model
from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.compute.memory.needs import Demand
from deltafin_pipe.planning.memory.loans import loan
from deltafin_pipe.planning.memory.plan import Workload, plan_memory
from support import emulation
from support.gpus import generate, least, stand_in

pytestmark = pytest.mark.skipif(not emulation.WORKS, reason="it needs g++, on Linux with no GPU")
CUDA = Hardware("mlx", "bfloat16", "cuda", 10**10)
SLOW_BUS, FAST_BUS = 1e5, 1e18  # so that the choice between the CPU and a copy is never close


def test_the_logits_hold_for_three_cards_and_three_caches(small_k3, tmp_path, monkeypatch):
    def run(card, slots, bus):
        counts = stand_in(monkeypatch, tmp_path, "cuda", card=card, bus=bus)
        result = generate(small_k3, prompt=[7, 8, 9], max_new=3, cache=slots * slot)
        return result, counts()[-1]

    slot = open_model(small_k3).family.layout.slot_bytes
    wanted, counts = run(CUDA.device_bytes, 0, FAST_BUS)
    assert not wanted.stats["memory"]["trunk"] and not any("relays" in name for name in counts)
    trunk, smallest = (
        wanted.stats["gpu_memory"]["trunk"],
        least(small_k3, CUDA, card=True, drafts=True),
    )
    hosted = []
    for card, slots in [(smallest, 64), (smallest + trunk // 4, 9), (CUDA.device_bytes, 0)]:
        result, counts = run(card, slots, SLOW_BUS)
        assert result.logits_sha256 == wanted.logits_sha256
        assert result.stats["memory"]["cache"] + result.stats["gpu_memory"]["cache"] == slots * slot
        assert not result.stats["memory"]["trunk_streamed"] and counts["relays_of_experts"]
        hosted.append(result.stats["memory"]["trunk"])
        assert bool(counts.get("relays_of_trunk")) == bool(hosted[-1])
    assert hosted[0] > hosted[1] > hosted[2] == 0


def test_decode_caches_hosted_matrices_in_the_room_that_a_prefill_had(
    small_k3, tmp_path, monkeypatch
):
    family, work = open_model(small_k3).family, {"drafts": True, "prefill_rows": 128}
    card = least(small_k3, CUDA, card=True, **work) + family.layout.trunk_bytes // 4
    plan = plan_memory(
        family, CUDA._replace(device_bytes=card), 10**11, Workload(context=128, **work)
    )
    prefill, decode = (loan(plan, demand) for demand in (Demand.prefill(128), Demand([3])))
    assert prefill.trunk_hosted > decode.trunk_hosted == 0
    stand_in(monkeypatch, tmp_path, "cuda", card=CUDA.device_bytes, bus=SLOW_BUS)
    wanted = generate(small_k3, prompt=[7, 8, 9], max_new=3, prefill_rows=128)
    counts = stand_in(monkeypatch, tmp_path, "cuda", card=card, bus=SLOW_BUS)
    found = generate(small_k3, prompt=[7, 8, 9], max_new=3, prefill_rows=128)
    assert found.logits_sha256 == wanted.logits_sha256
    relays = [so_far.get("relays_of_trunk", 0) for so_far in counts()]
    assert len(relays) == 3 and 0 < relays[0] == relays[-1]


@pytest.mark.parametrize("prompt", [3, 33])
def test_matrices_that_cross_the_bus_give_the_same_logits(small_k3, tmp_path, monkeypatch, prompt):
    """They do for a long pass, and for any pass where the bus is faster than the CPU."""
    digests, bus = set(), FAST_BUS if prompt == 3 else SLOW_BUS
    for card in (CUDA.device_bytes, least(small_k3, CUDA, card=True, drafts=True, prefill_rows=33)):
        stand_in(monkeypatch, tmp_path, "cuda", card=card, bus=bus)
        result = generate(small_k3, prompt=range(7, 7 + prompt), max_new=2, prefill_rows=33)
        digests.add(result.logits_sha256)
    assert result.stats["memory"]["trunk"] and len(digests) == 1
