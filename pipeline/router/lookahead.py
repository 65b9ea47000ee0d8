"""Joins the predictor to the scheduler: asks for predictions, scores them, and prefetches."""

import math
from collections.abc import Collection
from itertools import pairwise

from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.readers.ipc.messages import Need
from deltafin_pipe.router.predictor import Prediction, Predictor
from deltafin_pipe.router.prefetch import PrefetchPolicy
from deltafin_pipe.router.scheduler import Scheduler

# A prefill that uses this share of one layer's experts will do so in the next. The predictor sees
# only a sample of its rows, so the experts that it does not name are then prefetched too.
_NEARLY_ALL = 0.9


class Lookahead:
    def __init__(
        self,
        family: Family,
        scheduler: Scheduler,
        predictor: Predictor,
        owned: Collection[int] | None = None,
    ) -> None:
        self._owned = range(family.layout.experts.per_layer) if owned is None else owned
        self._layout, self._scheduler, self.predictor = family.layout, scheduler, predictor
        self._next = dict(pairwise(family.layout.experts.layers))
        self._policy = PrefetchPolicy(family.top_k, family.layout.experts.per_layer)
        self._serial = 0
        self._last = Need((), "load")
        self._ranked: list[int | None] = []  # one row's prediction for the layer after `_last`
        self._needed_at = 0.0
        self._idle_since: float | None = None

    def on_need(self, need: Need, now: float) -> None:
        if need.layer is None:
            self._idle_since, self._needed_at = None, math.inf
            return
        if self._last.layer is not None and self._next.get(self._last.layer) == need.layer:
            if self._idle_since is not None:
                self._policy.saw_gap(need.account, now - self._idle_since)
            if self._ranked:
                totals = self._scheduler.totals
                totals["prediction.found"] += self._policy.saw_outcome(self._ranked, need.slabs)
                totals["prediction.sought"] += len(self._ranked) - self._ranked.count(None)
        self._serial += 1
        self._needed_at = now
        self._last, self._ranked, self._idle_since = need, [], None
        if need.layer in self._next and self._policy.wants_prediction(need.account):
            self.predictor.request(self._serial, need.layer, need.rows, self._next[need.layer])

    def on_satisfied(self, now: float) -> None:
        """What the layer took beyond its reading, in planning and latency, was idle time too."""
        if self._idle_since is None:
            self._idle_since = min(now, self._needed_at + self._scheduler.reading_seconds)

    def on_prediction(self, prediction: Prediction) -> None:
        need, scheduler = self._last, self._scheduler
        if prediction.serial != self._serial or need.layer is None:
            return  # too late
        first = self._layout.first_expert(self._next[need.layer])
        if need.rows == 1:
            ranked = prediction.ranked[0].tolist()
            self._ranked = [first + expert if expert in self._owned else None for expert in ranked]

        def needless(slab: int) -> bool:
            return slab in scheduler.cache or slab - first not in self._owned

        slabs = self._policy.choose(
            prediction.ranked, need.rows, need.account, first, needless, scheduler.read_seconds
        )
        if need.account == "prefill" and len(need.slabs) >= _NEARLY_ALL * len(self._owned):
            predicted = set(slabs)
            others = (first + expert for expert in self._owned)
            slabs += [slab for slab in others if slab not in predicted]
        scheduler.prefetch(slabs, need.account)
