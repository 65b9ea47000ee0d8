"""Which predicted experts are worth their bytes.

Drives stand idle from the end of one layer's reads until those of the next layer reach them.
A prefetch that is read within that gap is free. One that overhangs it delays the next demands if it
is wrong. So a prefetch is taken when its chance times the idle time that it uses outweighs the rest
of the chance times its overhang. Chances and the gap are both learnt during the run.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from deltafin_pipe.compute.backends.base import Ids
from deltafin_pipe.readers.ipc.messages import Account

# Even a free read costs power and memory bandwidth, and a prefill should read little in vain.
_LEAST_CHANCE: dict[Account, float] = {"decode": 0.4, "prefill": 0.95}
# A drive looks busy while any read is on its way, so the gap is longer than it seems by about one
# read's latency. The latency is taken to be this many seconds, or two reads' time if that is less.
_UNSEEN_S = 1e-3
_USELESS, _PROBE_EVERY = 32, 8  # after that many useless predictions, make only one in so many


class PrefetchPolicy:
    def __init__(self, top_k: int, experts: int) -> None:
        self._experts = experts
        self._chance = np.linspace(0.8, 0.3, top_k)  # of being chosen, by place in a prediction
        self._observed = 4.0
        self._gap: dict[Account, float] = {}
        self._useless = 0

    def wants_prediction(self, account: Account) -> bool:
        self._useless += 1
        return account != "decode" or self._useless < _USELESS or not self._useless % _PROBE_EVERY

    def saw_gap(self, account: Account, seconds: float) -> None:
        usual = self._gap.get(account, seconds)
        self._gap[account] = usual + 0.1 * (min(seconds, 4 * usual + 1e-3) - usual)

    def saw_outcome(self, ranked: Sequence[int | None], chosen: Collection[int]) -> int:
        """Learn from one row's prediction. Returns how many of its experts were chosen.

        None stands for an expert of another rank, of which this one hears nothing.
        """
        seen = np.array([expert is not None for expert in ranked])
        right = np.array([expert in chosen for expert in ranked])
        self._observed = min(self._observed + 1, 200)
        self._chance += seen * (right - self._chance) / self._observed
        return int(right.sum())

    def choose(
        self,
        ranked: Ids,
        rows: int,
        account: Account,
        first_slab: int,
        cached: Callable[[int], bool],
        read_seconds: float,
    ) -> list[int]:
        """Slabs to read, the likeliest first. `ranked` is for a sample of `rows` rows."""
        doubt = np.log1p(-np.minimum(self._chance, 0.999)) * (rows / len(ranked))
        doubts = np.bincount(ranked.ravel(), np.tile(doubt, len(ranked)), self._experts)
        likely = np.flatnonzero(doubts <= np.log1p(-_LEAST_CHANCE[account]))
        likely = likely[np.argsort(doubts[likely])]
        idle = float("inf")
        if account == "decode":
            idle = self._gap.get(account, 0.0) + min(_UNSEEN_S, 2 * read_seconds)
        slabs = []
        for expert, wrong in zip(likely.tolist(), np.exp(doubts[likely]).tolist(), strict=True):
            if cached(first_slab + expert):
                continue
            used = min(idle, read_seconds)
            if (1 - wrong) * used <= wrong * (read_seconds - used):
                break
            idle -= used
            slabs.append(first_slab + expert)
        if slabs:
            self._useless = 0
        return slabs
