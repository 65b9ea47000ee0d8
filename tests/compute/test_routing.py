import numpy as np
import pytest

from deltafin_pipe.compute.layers.routing import RootSoftplusRouting, SigmoidRouting, SoftmaxRouting


@pytest.mark.parametrize(
    "routing", [SoftmaxRouting(4), SigmoidRouting(4, 2.5), SigmoidRouting(4, 1.0, True, 4, 2)]
)
def test_each_row_of_a_long_pass_chooses_as_it_would_alone(routing):
    rng = np.random.default_rng(0)
    logits, bias = rng.standard_normal((300, 32), np.float32), rng.random(32, np.float32) / 10
    alone = [routing.select(row[None], bias) for row in logits]
    for found, wanted in zip(routing.select(logits, bias), zip(*alone, strict=True), strict=True):
        np.testing.assert_array_equal(found, np.concatenate(wanted))


@pytest.mark.parametrize("kind", [SigmoidRouting, RootSoftplusRouting])
@pytest.mark.parametrize(("groups", "top_groups"), [(1, 1), (7, 3)])
def test_the_best_experts_of_the_best_groups_are_chosen(kind, groups, top_groups):
    rng = np.random.default_rng(0)
    logits, bias = rng.standard_normal((50, 91), np.float32), rng.random(91, np.float32) / 10
    x = logits.astype(float)
    shares = 1 / (1 + np.exp(-x)) if kind is SigmoidRouting else np.sqrt(np.logaddexp(0, x))
    grouped = (shares + bias).reshape(50, groups, -1)
    dropped = np.sort(grouped)[..., -2:].sum(2).argsort()[:, :-top_groups]
    grouped[np.arange(50)[:, None], dropped] = -np.inf
    scores = grouped.reshape(50, -1)
    routing = kind(6, 2.5, True, groups, top_groups)
    chosen, weights = routing.select(logits, bias)
    np.testing.assert_allclose(routing.scores(logits, bias), scores, rtol=1e-6)
    np.testing.assert_array_equal(chosen, np.sort(scores.argsort()[:, -6:]))
    own = np.take_along_axis(shares, chosen, 1)
    np.testing.assert_allclose(weights, 2.5 * own / own.sum(1, keepdims=True), rtol=1e-6)


def test_the_first_of_equal_experts_wins_and_a_nan_is_never_hidden():
    logits = np.array([[1, 2, 1, 1, 0], [1, 2, 3, 4, np.nan], [-np.inf] * 5, [np.nan] * 5], "f4")
    chosen, weights = SoftmaxRouting(3).select(logits, None)
    assert chosen.tolist() == [[0, 1, 2], [2, 3, 4], [0, 1, 2], [0, 1, 2]]
    assert np.isnan(weights).any(1).tolist() == [False, True, True, True]


@pytest.mark.parametrize("routing", [SoftmaxRouting(9), SigmoidRouting(2, 1, True, 8, 2)])
def test_a_routing_that_does_not_fit_the_logits_is_refused(routing):
    with pytest.raises(ValueError, match=r"routing|groups"):
        routing.select(np.zeros((1, 8), np.float32), None)
