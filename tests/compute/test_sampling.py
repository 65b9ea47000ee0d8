from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

from deltafin_pipe import InputError, Sampling
from deltafin_pipe.compute.sampling import Sampler, best, log_probabilities

CHANCES = np.array([0.05, 0.5, 0.15, 0.3])
LOGITS = np.log(CHANCES).astype(np.float32) + 7


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": Fraction(1, 2), "presence_penalty": Fraction(1)}, CHANCES**2),
        ({"top_k": 2}, [0, 0.5, 0, 0.3]),
        ({"top_k": 99}, CHANCES),
        ({"top_p": 0.85}, [0, 0.5, 0.15, 0.3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"min_p": 0.5}, [0, 0.5, 0, 0.3]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_filtered_distribution(settings, weights):
    sampler = Sampler(Sampling(**{"temperature": 1, "seed": -3, **settings}))
    seen = np.bincount([sampler.choose(LOGITS, n) for n in range(1500)], minlength=4) / 1500
    expected = np.array(weights) / sum(weights)
    assert ((seen > 0) == (expected > 0)).all()
    assert seen == pytest.approx(expected, abs=0.04)


def test_log_probabilities():
    own, top = log_probabilities(LOGITS, 2, 2)
    assert own == pytest.approx(np.log(0.15), abs=1e-5)
    assert [index for index, _ in top] == [1, 3]


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": float("inf")},
        {"temperature": 10**400},
        {"top_p": 2},
        {"top_k": -1},
        {"top_p": "high"},
        {"presence_penalty": 3},
        {"frequency_penalty": float("nan")},
        {"repetition_penalty": 0},
        {"logit_bias": {"5": 1}},
        {"logit_bias": {5: 101}},
        {"logit_bias": [5]},
    ],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        Sampling(**bad)


def by_sorting(logits, s, position):
    """The plain way, which seeded answers of the first release also took."""
    weights = np.exp((logits.astype(np.float64) - logits.max()) / s.temperature)
    ids = np.arange(len(weights))
    if s.top_k or s.top_p < 1:
        ids = best(logits, s.top_k or len(logits))
        total = np.cumsum(weights[ids])
        ids = ids[: np.searchsorted(total, s.top_p * total[-1]) + 1]
    ids = ids[weights[ids] >= s.min_p]
    total = np.cumsum(weights[ids])
    draw = np.random.default_rng((s.seed, position)).random() * total[-1]
    return ids[np.searchsorted(total, draw, side="right")]


def test_seeded_draws_are_those_of_sorting_the_vocabulary():
    rng = np.random.default_rng(0)
    for position in range(1000):
        logits = (rng.normal(size=3000) * rng.choice([0, 0.01, 1, 8])).astype(np.float32)
        if position % 2:
            logits = np.round(logits * 8) / 8  # ties, as bfloat16 has
        logits[1:][rng.random(2999) < rng.choice([0, 0.5, 0.999])] = -np.inf
        settings = Sampling(
            temperature=rng.choice([0.1, 1, 1e6]),
            top_p=rng.choice([0, 0.3137, 0.9513, 1]),
            top_k=int(rng.choice([0, 0, 40])),
            min_p=rng.choice([0, 0, 0.05]),
            seed=7,
        )
        assert Sampler(settings).choose(logits, position) == by_sorting(logits, settings, position)


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"repetition_penalty": 2}, [1, -4, 1, 2]),
        ({"presence_penalty": 0.5}, [2, -2.5, 1.5, 2]),
        ({"frequency_penalty": 0.5}, [2, -2.5, 1, 2]),
        ({"logit_bias": {0: 2, 3: -1}, "repetition_penalty": 2}, [2, -4, 1, 1]),
    ],
)
def test_what_the_rules_do_to_the_logits(rules, expected):
    seen = []
    last = SimpleNamespace(apply=lambda x: seen.append(x.tolist()) or x, accept=lambda token: None)
    sampler, logits = Sampler(Sampling(**rules), [0], last), np.array([2, -2, 2, 2], np.float32)
    for token in (1, 2, 2):
        sampler.accept(token)
    sampler.choose(logits, 4)
    assert seen == [expected]
    assert logits.tolist() == [2, -2, 2, 2]
