"""Sequences that share passes, and one pool of KV-cache tokens."""

from types import SimpleNamespace

import numpy as np
import pytest

from deltafin_pipe import Engine, Sampling
from deltafin_pipe.compute.generation.pool import how_many_fit
from deltafin_pipe.engine import supervisor
from support.faults import Ration


def sequence(tokens, left, started):
    return SimpleNamespace(tokens=[0] * tokens, tokens_left=left, started=started)


@pytest.mark.parametrize(
    ("sequences", "count"),
    [
        ([(10, 10**6, True), (10, 10**6, False)], 2),  # a limit takes no room
        ([(500, 400, True), (400, 50, False)], 1),  # it would soon be preempted
        ([(500, 400, True), (400, 50, True)], 2),
        ([(600, 300, True), (401, 50, True), (1, 1, False)], 1),
        ([(999, 1, False), (1, 1, False)], 1),
    ],
)
def test_who_fits_a_pool_of_1000(sequences, count):
    assert how_many_fit([sequence(*facts) for facts in sequences], 1000) == count


@pytest.mark.parametrize("state_memory", [0, "50MB"])
def test_a_preempted_sequence_ends_with_the_same_logits(
    small_granite, monkeypatch, tmp_path, state_memory
):
    load = supervisor.Load
    monkeypatch.setattr(supervisor, "Load", lambda **f: load(**f | {"pool_tokens": 530}))
    ration = Ration(monkeypatch, small_granite, tmp_path)
    options = {"max_new": 280, "ignore_eos": True, "sampling": Sampling(temperature=5, seed=1)}
    settings = {"context": 300, "sequences": 2, "predict": False, "state_memory": state_memory}
    with Engine(small_granite, backend="native", threads=1, **settings) as engine:
        engine.load()
        ration.allow(0)
        older, younger = [engine.stream([n, 9], **options) for n in (1, 2)]
        ration.allow(10**9)
        older, younger = older.result(), younger.result()
        alone = engine.generate([2, 9], **options)
    assert (younger.ids, younger.logits_sha256) == (alone.ids, alone.logits_sha256)
    assert len(older.ids) == 280
    assert 290 < younger.stats["decode"]["passes"] < 300  # together for 263, and then in turn


def test_decode_rows_count_as_decode_beside_another_prompt(small_granite, monkeypatch, tmp_path):
    ration = Ration(monkeypatch, small_granite, tmp_path)
    prompt = np.random.default_rng(0).integers(0, 400, 120).tolist()
    settings = {"sequences": 2, "prefill_rows": 4, "draft": "off"}
    with Engine(small_granite, backend="native", threads=1, **settings) as engine:
        engine.load()
        ration.allow(0)
        short, long = engine.stream([3], max_new=12, ignore_eos=True), engine.stream(prompt)
        ration.allow(10**9)
        stats, family = short.result().stats, engine._model.family
        long.cancel()
    assert stats["prefill"]["passes"] == 12
    assert stats["decode"]["passes"] == 11
    assert stats["decode"]["expert_uses"] == 11 * family.layers * family.top_k
