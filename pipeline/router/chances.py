"""How likely a predicted expert is to be chosen, as learnt during the run.

An expert's *margin* is how far its predicted score lies above the best one that is left out. That
tells more than its rank: the last of a clear choice is safer than the first of a close one. Margins
are measured against the layer's usual one, and sorted into bands that each have a chance.

Decode has a dozen values at a time, for which lists are several times as quick as NumPy.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from deltafin_pipe.compute.backends.base import Ids
from deltafin_pipe.readers.tensors import Floats

_EDGES = (0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2.5)
_BANDS = len(_EDGES) + 1
_PRIOR_WEIGHT = 8  # in outcomes
_KEPT = 1 - 1 / 500  # of the outcomes, with each prediction


class Ranking(NamedTuple):
    ranked: Ids  # [rows, E]: all the experts for each row, the likeliest first
    chosen: list[int]  # the first K of each row, row after row
    margins: list[float]  # of those


def rank(scores: Floats, top_k: int) -> Ranking:
    ranked = (-scores).argsort()
    chosen: list[int] = []
    margins: list[float] = []
    for row, best in zip(scores, ranked[:, : top_k + 1], strict=True):
        values = row[best].tolist()
        chosen += best[:top_k].tolist()
        margins += [value - values[-1] for value in values[:top_k]]
    return Ranking(ranked, chosen, [margin if math.isfinite(margin) else 1 for margin in margins])


class _Tally:
    """Outcomes by band, of which the older ones fade."""

    def __init__(self) -> None:
        self._right, self._seen = [0.0] * _BANDS, [0.0] * _BANDS

    def add(self, outcomes: Iterable[tuple[int, bool]]) -> None:
        self._right = [count * _KEPT for count in self._right]
        self._seen = [count * _KEPT for count in self._seen]
        for band, right in outcomes:
            self._right[band] += right
            self._seen[band] += 1

    def chances(self, prior: Sequence[float]) -> list[float]:
        counts = zip(self._right, self._seen, prior, strict=True)
        return [(right + _PRIOR_WEIGHT * p) / (seen + _PRIOR_WEIGHT) for right, seen, p in counts]


class Calibration:
    """For one kind of prediction. Each layer starts from what all the layers have shown."""

    def __init__(self, narrowest: float, widest: float) -> None:
        """Those are the chances to start from, for the bands at the two ends."""
        self._prior, self._overall = np.linspace(narrowest, widest, _BANDS).tolist(), _Tally()
        self._layers: dict[int, _Tally] = {}
        self._usual: dict[int, float] = {}

    def bands(self, layer: int, margins: Sequence[float]) -> list[int]:
        mean = sum(margins) / len(margins)
        usual = self._usual.get(layer, mean)
        self._usual[layer] = usual = usual + (mean - usual) / 16
        edges = [edge * usual for edge in _EDGES]
        return [bisect_left(edges, margin) for margin in margins]

    def of(self, layer: int, bands: Iterable[int]) -> list[float]:
        chances = self._overall.chances(self._prior)
        if layer in self._layers:
            chances = self._layers[layer].chances(chances)
        rising = list(accumulate(chances, max))
        return [rising[band] for band in bands]

    def learn(self, layer: int, outcomes: Sequence[tuple[int, bool]]) -> None:
        """Each is a predicted expert's band, and whether it was chosen."""
        if layer not in self._layers:
            self._layers[layer] = _Tally()
        for tally in (self._overall, self._layers[layer]):
            tally.add(outcomes)
