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


def relays_in_decode(counts):
    """Loading has some too, to time the CPU."""
    return counts[-1].get("relays_of_trunk", 0) - counts[0].get("relays_of_trunk", 0)


def test_the_logits_hold_for_three_cards_and_three_caches(small_k3, tmp_path, monkeypatch):
    """The room for a longer pass would cache the whole trunk, and leave the CPU none in decode."""

    def run(card, slots, bus):
        counts = stand_in(monkeypatch, tmp_path, "cuda", card=card, bus=bus)
        options = {"cache": slots * slot, "prefill_rows": 3, "draft": "off"}
        return generate(small_k3, prompt=[7, 8, 9], max_new=3, **options), counts()

    slot = open_model(small_k3).family.layout.slot_bytes
    wanted, counts = run(CUDA.device_bytes, 0, FAST_BUS)
    assert not wanted.stats["memory"]["trunk"] and not any("relays" in name for name in counts[-1])
    trunk, smallest = (
        wanted.stats["gpu_memory"]["trunk"],
        least(small_k3, CUDA, card=True, prefill_rows=3),
    )
    hosted = []
    for card, slots in [(smallest, 64), (smallest + trunk // 4, 9), (CUDA.device_bytes, 0)]:
        result, counts = run(card, slots, SLOW_BUS)
        assert result.logits_sha256 == wanted.logits_sha256
        assert result.stats["memory"]["cache"] + result.stats["gpu_memory"]["cache"] == slots * slot
        assert not result.stats["memory"]["trunk_streamed"] and counts[-1]["relays_of_experts"]
        hosted.append(result.stats["memory"]["trunk"])
        assert bool(relays_in_decode(counts)) == bool(hosted[-1])
    assert hosted[0] > hosted[1] > hosted[2] == 0


def test_decode_caches_hosted_matrices_in_the_room_that_a_prefill_had(
    small_k3, tmp_path, monkeypatch
):
    """If another program has taken that room, they stay on the host, and no pass runs again."""
    card = least(small_k3, CUDA, card=True, drafts=True)
    work = Workload(context=128, prefill_rows=20, drafts=True)
    plan = plan_memory(open_model(small_k3).family, CUDA._replace(device_bytes=card), 10**11, work)
    prefill, decode = (loan(plan, demand) for demand in (Demand.prefill(3), Demand([4])))
    assert prefill.trunk_hosted > decode.trunk_hosted == 0
    digests = set()
    for short_after in (None, 1):
        options = {"card": card, "bus": SLOW_BUS, "short_after": short_after}
        counts = stand_in(monkeypatch, tmp_path, "cuda", **options)
        found = generate(small_k3, prompt=[7, 8, 9], max_new=3)
        digests.add(found.logits_sha256)
        assert (found.stats["prefill"]["passes"], found.stats["decode"]["passes"]) == (1, 2)
        assert bool(relays_in_decode(counts())) == bool(short_after)
    assert len(digests) == 1


@pytest.mark.parametrize("prompt", [3, 33])
def test_matrices_that_cross_the_bus_give_the_same_logits(small_k3, tmp_path, monkeypatch, prompt):
    """They do for a long pass, and for any pass where the bus is faster than the CPU."""
    digests, bus = set(), FAST_BUS if prompt == 3 else SLOW_BUS
    for card in (CUDA.device_bytes, least(small_k3, CUDA, card=True, drafts=True, prefill_rows=33)):
        stand_in(monkeypatch, tmp_path, "cuda", card=card, bus=bus)
        result = generate(small_k3, prompt=range(7, 7 + prompt), max_new=2, prefill_rows=33)
        digests.add(result.logits_sha256)
    assert result.stats["memory"]["trunk"] and len(digests) == 1
