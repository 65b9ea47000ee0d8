import numpy as np
import pytest

from deltafin_pipe import InputError, Sampling
from deltafin_pipe.compute.sampling import Sampler, log_probabilities

CHANCES = np.array([0.05, 0.5, 0.15, 0.3])
LOGITS = np.log(CHANCES).astype(np.float32) + 7


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, CHANCES**2),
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
    "bad", [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 2}, {"top_k": -1}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        Sampling(**bad)
