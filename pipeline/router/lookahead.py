"""Joins predictions to the scheduler: makes them from scores, checks them, and prefetches.

Compute sends the next gate's scores for this layer's input, and may later send better ones from a
preview. The first guesses fill any time that the drives have until then.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from deltafin_pipe.compute.backends.base import Ids
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.readers.ipc.messages import HashRouted, Need, Scores
from deltafin_pipe.router.chances import Calibration, Ranking, rank
from deltafin_pipe.router.prefetch import SURE, PrefetchPolicy, backlogs
from deltafin_pipe.router.scheduler import Scheduler

# Only a sample of a prefill's rows is scored. When a layer uses more than this share of
# its experts, as many are prefetched for the next layer, beyond those that the sample chooses.
_MOST = 0.5
# Where nothing predicts a layer's experts, they are all prefetched if the pass has this many
# picks for each, at which K3 uses three quarters of them.
_PICKS_PER_EXPERT = 8


class _Guess(NamedTuple):
    """The experts that a prediction expects some rows to choose."""

    source: Calibration
    chosen: list[int]
    bands: list[int]


class Lookahead:
    def __init__(
        self, family: Family, scheduler: Scheduler, owned: Collection[int] | None = None
    ) -> None:
        self._owned = range(family.layout.experts.per_layer) if owned is None else owned
        self._layout, self._scheduler, self._top_k = family.layout, scheduler, family.top_k
        self._next = dict(pairwise(family.layout.experts.layers))
        self._policy = PrefetchPolicy()
        self._by_gate, self._by_preview = Calibration(0.35, 0.85), Calibration(0.5, 0.99)
        self._hash_routed = HashRouted({}, "load")
        self._last = Need((), "load")
        self._coming = 0  # the layer after `_last`'s
        self._guesses: list[_Guess] = []  # at its experts, the best last
        self._needed_at = self._read = self._wasted = 0.0  # the last two are totals, in experts
        self._idle_since: float | None = None

    def on_prefill(self, rows: int, layer: int, alone: bool) -> None:
        """Keep the drives busy while the trunk computes up to that layer's gate."""
        if rows * self._top_k >= _PICKS_PER_EXPERT * self._layout.experts.per_layer:
            first = self._layout.first_expert(layer)
            slabs = (first + expert for expert in self._owned)
            self._scheduler.prefetch(slabs, "prefill", rows if alone else 1)

    def on_hash_routed(self, hash_routed: HashRouted) -> None:
        """These experts are certain. Each layer's are read as soon as the last's are asked for."""
        self._hash_routed = hash_routed
        self._prefetch_hash_routed(min(hash_routed.slabs))

    def _prefetch_hash_routed(self, layer: int) -> None:
        first, (slabs, account) = self._layout.first_expert(layer), self._hash_routed
        self._scheduler.prefetch((s for s in slabs[layer] if s - first in self._owned), account)

    def on_need(self, need: Need, now: float) -> None:
        if need.layer is None:
            self._idle_since, self._needed_at = None, math.inf
            return
        if self._last.layer is not None and self._next.get(self._last.layer) == need.layer:
            if self._idle_since is not None:
                self._policy.saw_gap(need.account, now - self._idle_since)
            if self._guesses and need.account == "decode":
                self._learn(need.layer, need.slabs)
                self._count_waste()
        self._needed_at = now
        self._last, self._guesses, self._idle_since = need, [], None
        self._coming = self._next.get(need.layer, need.layer)
        wanted = need.layer in self._next and need.predicts
        if wanted and self._coming in self._hash_routed.slabs:
            self._prefetch_hash_routed(self._coming)

    def on_satisfied(self, now: float) -> None:
        """The drives count as idle from when their reads could have ended, but for latency."""
        if self._idle_since is None:
            self._idle_since = min(now, self._needed_at + self._scheduler.reading_seconds)

    def on_scores(self, message: Scores) -> None:
        if message.previewed:
            self._scheduler.totals["prediction.previews"] += 1
        elif not self._policy.wants_prediction(self._last.account):
            return
        scores = np.frombuffer(message.scores, np.float32)
        ranking = rank(scores.reshape(-1, self._layout.experts.per_layer), self._top_k)
        source = self._by_preview if message.previewed else self._by_gate
        bands = source.bands(self._coming, ranking.margins)
        self._guesses.append(_Guess(source, ranking.chosen, bands))
        self._prefetch(ranking, source.of(self._coming, bands), message.previewed)

    def _prefetch(self, ranking: Ranking, chances: Sequence[float], previewed: bool) -> None:
        need, scheduler = self._last, self._scheduler
        first, each = self._layout.first_expert(self._coming), need.rows / len(ranking.ranked)
        experts = self._policy.likely(ranking.chosen, chances, each, need.account)
        likely = {first + e: chance for e, chance in experts.items() if e in self._owned}
        cached = scheduler.cache.__contains__
        slabs = self._policy.choose(likely, need.account, cached, scheduler.read_seconds)
        if need.account == "prefill" and len(need.slabs) > _MOST * len(self._owned):
            others = [first + e for e in _by_best_place(ranking.ranked) if e in self._owned]
            slabs = list(dict.fromkeys(slabs + others[: len(need.slabs)]))
        scheduler.prefetch(slabs, need.account, need.rows, backlogs(likely, previewed))
        if need.copies_early:
            scheduler.report_when_landed([s for s, chance in likely.items() if chance >= SURE])

    def _learn(self, layer: int, slabs: Sequence[int]) -> None:
        """Only an owned expert's outcome is known, and only that of all the rows together."""
        first, totals = self._layout.first_expert(layer), self._scheduler.totals
        needed = {slab - first for slab in slabs}
        for source, chosen, bands in self._guesses:
            votes, pairs = Counter(chosen), zip(chosen, bands, strict=True)
            telling = [(e, band) for e, band in pairs if votes[e] == 1 and e in self._owned]
            source.learn(layer, [(band, expert in needed) for expert, band in telling])
        totals["prediction.found"] += len(needed.intersection(votes))
        totals["prediction.sought"] += len(slabs)

    def _count_waste(self) -> None:
        totals, size = self._scheduler.totals, self._layout.expert_bytes
        read, wasted = totals["decode.expert_reads"], totals["decode.wasted_bytes"] / size
        previewed = self._guesses[-1].source is self._by_preview
        self._policy.saw_layer(previewed, read - self._read, wasted - self._wasted)
        self._read, self._wasted = read, wasted


def _by_best_place(ranked: Ids) -> list[int]:
    """The experts, ordered by the best place that any row gives them."""
    experts, first_seen = np.unique(ranked.T, return_index=True)
    order: list[int] = experts[np.argsort(first_seen)].tolist()
    return order
