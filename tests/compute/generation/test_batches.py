"""Sequences that share passes, and one pool of KV-cache tokens."""

from types import SimpleNamespace

import numpy as np
import pytest

from deltafin_pipe import Engine, Sampling
from deltafin_pipe.checkpoint.model import open_model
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


def test_the_cache_learns_from_rows_that_decode_beside_another_prompt(
    small_granite, monkeypatch, tmp_path
):
    """One sequence repeats a token, and the cache has room for just one token's experts."""
    ration, family = Ration(monkeypatch, small_granite, tmp_path), open_model(small_granite).family
    uses = family.layers * family.top_k
    prompt = np.random.default_rng(0).integers(0, 400, 200).tolist()
    settings = {"sequences": 2, "prefill_rows": 4, "cache": uses * family.layout.slot_bytes}
    with Engine(small_granite, backend="native", threads=1, predict=False, **settings) as engine:
        engine.load()
        ration.allow(0)
        short = engine.stream([3], max_new=41, sampling=Sampling(logit_bias={77: 100}))
        with engine.stream(prompt):
            ration.allow(10**9)
            stats = short.result().stats
    assert (stats["prefill"]["passes"], stats["decode"]["passes"]) == (41, 40)
    assert stats["decode"]["expert_uses"] == 40 * uses
    assert stats["decode"]["cache_hits"] > 0.7 * 40 * uses
