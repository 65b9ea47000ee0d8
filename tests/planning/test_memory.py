import random
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from deltafin_pipe import InputError
from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.compute.families import load_family
from deltafin_pipe.compute.memory.needs import Demand
from deltafin_pipe.compute.residency import streaming_bytes
from deltafin_pipe.planning import limits
from deltafin_pipe.planning.memory.loans import loan
from deltafin_pipe.planning.memory.plan import Workload, default_budget, plan_memory
from deltafin_pipe.tools.synth.presets import k3_config
from support.configs import GRANITE

GB = 10**9
CPU, MAC = Hardware("native", "float32", "cpu"), Hardware("mlx", "bfloat16", "metal")
MAC_BUDGET = default_budget(115_400_000_000)  # of the working set that Metal allows in 128 GB
SERVER = Workload(fit_sequences=True, state_memory=None)


@pytest.fixture(scope="module")
def k3():
    return load_family(k3_config("k3"))


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/a/b", {"a/memory.max": 32 * GB, "a/memory.current": 3 * GB, "a/b/memory.max": "max"}),
        ("0::/", {"memory.max": 32 * GB, "memory.current": 3 * GB}),
        (
            "4:memory:/docker/x",
            {"memory/memory.limit_in_bytes": 32 * GB, "memory/memory.usage_in_bytes": 3 * GB},
        ),
    ],
)
def test_a_containers_limit_rules_over_the_hosts_memory(tmp_path, monkeypatch, line, files):
    host = SimpleNamespace(available=256 * GB, total=256 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": line}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert limits.available_memory(tmp_path) == 29 * GB
    assert limits.available_memory(tmp_path / "no container") == 256 * GB


def test_a_plan_never_exceeds_its_budget_and_keeps_trunk_before_cache(k3):
    rng, planned = random.Random(0), 0
    for _ in range(60):
        budget, tokens = int(rng.uniform(1, 14) ** 2 * GB), rng.choice([5, 512, 8192, 100_000])
        work = Workload(context=tokens + 256, prompt=tokens, drives=rng.randint(1, 4))
        try:
            plan = plan_memory(k3, rng.choice([CPU, MAC]), budget, work)
        except InputError:
            continue
        planned += 1
        assert sum(plan.parts.values()) <= budget
        assert not (plan.streamed and plan.cache_slots)
        packed = sum(k3.layout.trunk[name].form.nbytes for name in plan.residency.packed)
        unpacked = plan.parts["trunk"] + plan.streamed_bytes + packed / 4
        assert unpacked == pytest.approx(111.1 * GB, rel=5e-3)
    assert planned > 40


def test_the_trunk_streams_only_by_what_does_not_fit(k3):
    plan = plan_memory(k3, MAC, 110 * GB, Workload(context=600, prompt=512, pack="off"))
    assert 110 * GB - sum(plan.parts.values()) < GB
    assert not plan.predict and plan_memory(k3, MAC, 200 * GB, Workload()).predict


def test_few_large_matrices_stream_and_no_gate(k3):
    plan = plan_memory(k3, MAC, MAC_BUDGET, Workload(context=600, prompt=8, pack="off"))
    streamed = [k3.layout.trunk[name] for name in plan.streamed]
    layers = {weight.layer for weight in streamed}
    assert plan.streamed_bytes > 5 * GB and 4 < len(layers) < 20
    assert max(layers) - min(layers) > 60
    assert not {k3.gate(layer).matrix for layer in k3.layout.experts.layers} & plan.streamed


def test_a_128_gb_mac_holds_the_packed_trunk_and_a_cache(k3):
    plan = plan_memory(k3, MAC, MAC_BUDGET, Workload(context=600, prompt=8, drives=4))
    assert plan.predict and not plan.streamed and plan.parts["cache"] > 14 * GB


@pytest.mark.parametrize("hardware", [CPU, MAC])
def test_packing_leaves_three_quarters_of_k3s_trunk(k3, hardware):
    packed, plain = (
        plan_memory(k3, hardware, 200 * GB, Workload(context=600, pack=pack)).parts["trunk"]
        for pack in ("on", "off")
    )
    assert 0.75 < packed / plain < 0.76


def test_auto_packs_everything_that_our_kernels_read_with_no_buffers(k3):
    plan = plan_memory(k3, MAC, 200 * GB, Workload(context=600))
    assert plan.parts["trunk"] < 84 * GB and plan.residency.buffers == 0


def test_stock_operations_pack_only_what_frees_memory_for_use(k3):
    stock = MAC._replace(stock=("product",))
    roomy, tight = (
        plan_memory(k3, stock, budget, Workload(context=600, cache=0))
        for budget in (200 * GB, MAC_BUDGET)
    )
    assert not roomy.residency.packed and not tight.streamed
    assert not plan_memory(k3, stock, 200 * GB, Workload(context=600)).residency.packed
    assert tight.residency.buffers > 0.5 * GB
    assert 95 * GB < tight.parts["trunk"] < 110 * GB


def test_a_smaller_machine_streams_less_when_it_packs(k3):
    packed, plain = (
        plan_memory(k3, MAC, 56 * GB, Workload(context=600, pack=pack)).streamed_bytes
        for pack in ("auto", "off")
    )
    assert 0 < packed < plain - 10 * GB


def test_stock_operations_pack_a_card_where_that_frees_room_that_the_host_cannot_give(k3):
    def plan(card, host):
        hardware = Hardware("mlx", "bfloat16", "cuda", card * GB, ("product",))
        return plan_memory(k3, hardware, host * GB, Workload(context=600))

    assert plan(110, 60).residency.packed and not plan(110, 60).streamed
    assert plan(142, 6).residency.packed and plan(142, 6).card["cache"] > 45 * GB
    assert not plan(142, 100).residency.packed


def test_a_macs_server_takes_a_long_prompt_in_one_pass_and_keeps_its_trunk(k3):
    serve = plan_memory(k3, MAC, MAC_BUDGET, SERVER.shared(None, 8))
    assert serve.context >= 131_072 and serve.sequences == 8 and serve.state_memory > 5 * GB
    assert serve.rows_per_pass > 131_072
    during = loan(serve, Demand.prefill(30_000))
    assert during.trunk_read == 0 and 0 < during.cache_slots < serve.cache_slots / 2


def test_a_context_is_a_limit_and_takes_nothing_from_a_short_conversation(k3):
    run = plan_memory(k3, MAC, MAC_BUDGET, Workload().for_prompt(512, 256))
    chat = plan_memory(k3, MAC, MAC_BUDGET, Workload(context=131_072, state_memory=None))
    full = loan(chat, Demand([768]), conversations=100)
    assert full.trunk_read == 0 and full.prefix_cache > 4 * k3.state_bytes(768, 2)
    assert full.cache_slots >= 0.8 * run.cache_slots


def test_loans_stay_within_the_budget_and_take_the_trunk_last(k3):
    rng, spills, slot = random.Random(0), 0, k3.layout.slot_bytes
    card = Hardware("mlx", "bfloat16", "cuda", 110 * GB)
    for hardware, budget in [(CPU, 30 * GB), (MAC, 56 * GB), (MAC, MAC_BUDGET), (card, 20 * GB)]:
        plan = plan_memory(k3, hardware, budget, SERVER.shared(None, 8))
        lender, parts = plan.lender, plan.card or plan.parts
        for _ in range(12):
            tokens = min(plan.context, int(2 ** rng.uniform(8, 20)))
            demand = Demand.prefill(tokens, lender.most_rows(Demand.prefill(tokens)))
            prefix = min(plan.state_memory, lender.prefix_room(demand))
            slots, frames, spilled, _ = lender.allot(demand, prefix=prefix)
            used = parts["processes"] + parts["ring"] + lender.needs.total(demand)
            used += parts["trunk"] - sum(lender.kept[part] for part in spilled)
            used += streaming_bytes([*lender.streamed, *spilled], hardware, demand.rows)
            if plan.card:
                assert used + frames * slot <= hardware.device_bytes
                host = sum(plan.parts[name] for name in ("processes", "ring", "trunk"))
                assert host + slots * slot + prefix <= budget
            else:
                assert used + slots * slot + prefix <= budget
            assert not (spilled and (frames if plan.card else slots))
            spills += bool(spilled)
    assert 10 < spills < 40


@pytest.mark.parametrize("hardware", [CPU, MAC])
@pytest.mark.parametrize("sequences", [1, 64])
def test_a_context_that_the_plan_chooses_fits(hardware, sequences):
    family = load_family(GRANITE | {"max_position_embeddings": 131072})
    work = replace(SERVER, sequences=sequences, fit_sequences=False)
    for budget in range(780 * 10**6, 2 * GB, 40 * 10**6):
        plan_memory(family, hardware, budget, replace(work, context=256))
        assert sum(plan_memory(family, hardware, budget, work).parts.values()) <= budget


def test_a_prompt_past_the_budget_takes_the_fewest_passes(k3):
    plan = plan_memory(k3, CPU, 12 * GB, Workload(context=20_000, prompt=19_000))
    assert 1000 < plan.rows_per_pass < 19_000
    during = loan(plan, Demand.prefill(19_000, plan.rows_per_pass))
    assert 111.1 * GB - during.trunk_read < GB / 2 < 8 * GB < plan.parts["trunk"]


def test_a_prompt_past_the_memory_is_refused_with_the_numbers(k3):
    with pytest.raises(
        InputError, match=r"1,000,000 tokens needs at least .* GB.*budget is 12.0 GB"
    ):
        plan_memory(k3, CPU, 12 * GB, Workload(context=1_000_000))


@pytest.mark.parametrize(
    ("work", "advice"),
    [
        ({"prompt": 900_000, "at_least": 1_000_000}, "shorten the prompt, lower --max-new"),
        ({"context": 1_000_000, "state_memory": GB}, "lower --context or --state-memory"),
        ({"context": 1_000_000, "prefill_rows": 8}, "lower --context or --prefill-rows"),
    ],
)
def test_a_refusal_names_the_options_that_would_help(k3, work, advice):
    with pytest.raises(InputError, match=f"GB: {advice}, or raise --memory"):
        plan_memory(k3, CPU, 12 * GB, Workload(**work))


def test_short_prompts_of_several_sequences_share_a_pass(k3):
    assert plan_memory(k3, CPU, 200 * GB, Workload(context=16, sequences=32)).rows_per_pass == 512


def test_a_short_prompt_leaves_its_read_ahead_to_the_cache(k3):
    short, long = (plan_memory(k3, CPU, 200 * GB, Workload(context=99, prompt=n)) for n in (5, 98))
    assert (short.ring_slots, long.ring_slots) == (48, 61)
    assert short.cache_slots >= long.cache_slots + 13


def test_the_ring_gives_way_only_if_every_expert_then_fits():
    family = load_family(GRANITE | {"num_local_experts": 64, "num_hidden_layers": 24})
    slot, roomy = family.layout.slot_bytes, plan_memory(family, CPU, 10 * GB, Workload())
    full = sum(roomy.parts.values())
    near, far = (plan_memory(family, CPU, full - n * slot, Workload()) for n in (50, 200))
    assert (roomy.ring_slots, near.ring_slots, far.ring_slots) == (128, 16, 128)
    assert roomy.cache_slots == near.cache_slots == 24 * 64 > far.cache_slots
    assert sum(near.parts.values()) <= near.budget
