import random
from types import SimpleNamespace

import psutil
import pytest

from deltafin_pipe import InputError
from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.compute.families import load_family
from deltafin_pipe.planning import limits
from deltafin_pipe.planning.memory import Workload, plan_memory
from deltafin_pipe.tools.synth.presets import k3_config

GB = 10**9
CPU, MAC = Hardware("native", "float32", "cpu"), Hardware("mlx", "bfloat16", "metal")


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
        assert plan.parts["trunk"] + plan.streamed_bytes == pytest.approx(111.1 * GB, rel=1e-3)
    assert planned > 40


def test_the_trunk_streams_only_by_what_does_not_fit(k3):
    plan = plan_memory(k3, MAC, 110 * GB, Workload(context=600, prompt=512))
    assert 110 * GB - sum(plan.parts.values()) < GB
    assert not plan.predict and plan_memory(k3, MAC, 200 * GB, Workload()).predict
    assert len({k3.layout.trunk[name].layer for name in plan.streamed}) > 30


def test_a_prompt_past_the_budget_takes_the_fewest_passes(k3):
    plan = plan_memory(k3, CPU, 12 * GB, Workload(context=20_000, prompt=19_000))
    assert 1000 < plan.rows_per_pass < 19_000
    assert plan.parts["trunk"] < GB / 2


def test_a_prompt_past_the_memory_is_refused_with_the_numbers(k3):
    with pytest.raises(
        InputError, match=r"1,000,000 tokens needs at least .* GB.*budget is 12.0 GB"
    ):
        plan_memory(k3, CPU, 12 * GB, Workload(context=1_000_000))


@pytest.mark.parametrize(
    ("work", "advice"),
    [
        ({"prompt": 900_000}, "shorten the prompt, lower --max-new"),
        ({"sequences": 2}, "lower --context or --sequences"),
        ({"prefill_rows": 8}, "lower --context or --prefill-rows"),
    ],
)
def test_a_refusal_names_the_options_that_would_help(k3, work, advice):
    with pytest.raises(InputError, match=f"GB: {advice}, or raise --memory"):
        plan_memory(k3, CPU, 12 * GB, Workload(context=1_000_000, **work))


def test_short_prompts_of_several_sequences_share_a_pass(k3):
    assert plan_memory(k3, CPU, 200 * GB, Workload(context=16, sequences=32)).rows_per_pass == 512


def test_a_short_prompt_leaves_its_read_ahead_to_the_cache(k3):
    short, long = (plan_memory(k3, CPU, 200 * GB, Workload(context=99, prompt=n)) for n in (5, 98))
    assert (short.ring_slots, long.ring_slots) == (48, 61)
    assert short.cache_slots >= long.cache_slots + 13
