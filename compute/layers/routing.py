"""Choosing each row's experts from its gate's logits.

Routing runs in float32 on the host, which must know the experts to ask for them. A row's result
depends on that row alone.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from deltafin_pipe.compute import kernels
from deltafin_pipe.compute.backends.base import Ids
from deltafin_pipe.readers.tensors import Floats

_SOFTMAX, _SIGMOID, _ROOT_SOFTPLUS = range(3)  # the `shares` of `Routing` in kernels.h
_Rule = tuple[int, int, bool, float, int, int]


@dataclass(frozen=True)
class Routing(ABC):
    top_k: int

    @property
    @abstractmethod
    def _rule(self) -> _Rule:
        """The fields of `Routing` in kernels.h."""

    def scores(self, logits: Floats, bias: Floats | None) -> Floats:
        """[T, E]: the experts with the highest scores are chosen, and of equal ones the first."""
        scores = np.empty(logits.shape, np.float32)
        kernels.score_experts(self._rule, np.ascontiguousarray(logits), bias, scores)
        return scores

    def select(self, logits: Floats, bias: Floats | None) -> tuple[Ids, Floats]:
        """Each row's experts and their weights, by ascending id: the order of summation."""
        chosen = np.empty((len(logits), self.top_k), np.intp)
        return chosen, self._weights(logits, bias, chosen, listed=False)

    def weigh(self, logits: Floats, listed: Ids) -> tuple[Ids, Floats]:
        """As `select`, where a table has listed each row's experts.

        One that is listed twice gets both weights, and another fills its place with a weight of 0.
        """
        rows, counts = np.arange(len(listed))[:, None], np.zeros(logits.shape, np.int16)
        shares = np.zeros_like(logits)
        shares[rows, listed] = self._weights(logits, None, np.ascontiguousarray(listed), True)
        np.add.at(counts, (rows, listed), 1)
        chosen = np.sort(np.argsort(-counts, kind="stable")[:, : self.top_k])
        return chosen, shares[rows, chosen] * counts[rows, chosen]

    def _weights(self, logits: Floats, bias: Floats | None, chosen: Ids, listed: bool) -> Floats:
        """[T, K]. It fills `chosen`, unless the experts are `listed` there already."""
        weights, logits = np.empty(chosen.shape, np.float32), np.ascontiguousarray(logits)
        kernels.choose_experts(self._rule, logits, bias, listed, chosen, weights)
        return weights


@dataclass(frozen=True)
class SoftmaxRouting(Routing):
    """A softmax over the chosen experts, or without `normalize` over all of them."""

    normalize: bool = True

    @property
    def _rule(self) -> _Rule:
        return _SOFTMAX, self.top_k, self.normalize, 1, 1, 1


@dataclass(frozen=True)
class SigmoidRouting(Routing):
    """Sigmoid scores. The bias affects which experts are chosen, but not their weights.

    With `normalize`, a row's weights add up to `scale`. The experts form equal `groups`, ranked by
    their best two scores, and a row chooses only among its `top_groups`.
    """

    scale: float
    normalize: bool = True
    groups: int = 1
    top_groups: int = 1
    _shares = _SIGMOID

    @property
    def _rule(self) -> _Rule:
        return self._shares, self.top_k, self.normalize, self.scale, self.groups, self.top_groups


class RootSoftplusRouting(SigmoidRouting):
    """The square root of softplus takes the sigmoid's place."""

    _shares = _ROOT_SOFTPLUS
