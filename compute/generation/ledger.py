"""Counting what the passes used, for statistics and for the usage record."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from deltafin_pipe.compute.backends.base import Ids
from deltafin_pipe.compute.messages import Counts
from deltafin_pipe.compute.slabs import SlabClient
from deltafin_pipe.readers.ipc.messages import Account, Counters
from deltafin_pipe.readers.layout import Layout


class Ledger:
    def __init__(self, layout: Layout, slabs: SlabClient, owned: NDArray[np.bool_]) -> None:
        """Only the experts that are `owned` count."""
        self._owned = owned
        self._slabs, self._per_layer = slabs, layout.experts.per_layer
        self._usage = np.zeros(layout.expert_slabs, np.int64)
        self._prefilled = np.zeros(layout.expert_slabs, bool)

    def begin_prefill(self) -> None:
        """Restart the count of distinct experts, which spans all the passes of a prefill."""
        self._prefilled[:] = False

    def count_pass(self, routes: Ids, decoding: Sequence[int]) -> None:
        """`routes` is [layers, T, K]. A mixed pass counts as both a prefill and a decode."""
        decodes = np.zeros(routes.shape[1], bool)
        decodes[list(decoding)] = True
        if decodes.any():
            slabs, uses = self._count("decode", routes[:, decodes])
            self._usage[slabs] += uses
        if not decodes.all():
            slabs, _ = self._count("prefill", routes[:, ~decodes])
            self._slabs.totals["prefill.distinct_experts"] += int((~self._prefilled[slabs]).sum())
            self._prefilled[slabs] = True

    def _count(self, account: Account, routes: Ids) -> tuple[Ids, Ids]:
        """The slabs that these rows used, and how often."""
        first = np.arange(len(routes))[:, None, None] * self._per_layer
        slabs, uses = np.unique((routes + first)[self._owned[routes]], return_counts=True)
        totals = self._slabs.totals
        totals[f"{account}.passes"] += 1
        totals[f"{account}.layer_passes"] += len(routes)
        totals[f"{account}.expert_uses"] += len(slabs)
        return slabs, uses

    def since(self, start: Counters) -> Counts:
        now = self._slabs.counters()
        change = {key: value - start.totals.get(key, 0) for key, value in now.totals.items()}
        return Counts(change, now.direct)

    def take_usage(self) -> dict[int, int]:
        """Each expert's uses in decode since the last call.

        Prefill is left out, because it uses nearly every expert.
        """
        used = np.flatnonzero(self._usage)
        usage = dict(zip(used.tolist(), self._usage[used].tolist(), strict=True))
        self._usage[:] = 0
        return usage
