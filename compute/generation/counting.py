"""Counting what the passes used, for statistics and for the usage record."""

import numpy as np
from numpy.typing import NDArray

from deltafin_pipe.compute.forward import Routes
from deltafin_pipe.compute.messages import Counts
from deltafin_pipe.compute.slabs import SlabClient
from deltafin_pipe.readers.ipc.messages import Account, Counters
from deltafin_pipe.readers.layout import Layout

_ROWS_AT_ONCE = 256  # so that a long prefill needs little memory for this


class PassCounter:
    def __init__(self, layout: Layout, slabs: SlabClient, owned: NDArray[np.bool_]) -> None:
        """Only the experts that are `owned` count."""
        self._owned = owned
        self._slabs = slabs
        firsts = np.arange(0, layout.expert_slabs, layout.experts.per_layer)
        self._first_slabs = firsts[:, None, None]
        self._usage = np.zeros(layout.expert_slabs, np.int64)
        self._prefilled = np.zeros(layout.expert_slabs, bool)

    def begin_prefill(self) -> None:
        """Restart the count of distinct experts, which spans all the passes of a prefill."""
        self._prefilled[:] = False

    def count_pass(self, account: Account, routes: Routes) -> None:
        counts = np.zeros_like(self._usage)
        for start in range(0, routes.shape[1], _ROWS_AT_ONCE):
            slabs = routes[:, start : start + _ROWS_AT_ONCE] + self._first_slabs
            counts += np.bincount(slabs.ravel(), minlength=len(counts))
        uses, totals = (counts.reshape(len(routes), -1) * self._owned).ravel(), self._slabs.totals
        used = uses > 0
        totals[f"{account}.passes"] += 1
        totals[f"{account}.layer_passes"] += len(routes)
        totals[f"{account}.expert_uses"] += int(used.sum())
        if account == "decode":
            self._usage += uses
        else:
            totals["prefill.distinct_experts"] += int((used & ~self._prefilled).sum())
            self._prefilled |= used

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
