"""Which predicted experts are worth their bytes.

Drives stand idle from the end of one layer's reads until those of the next layer reach them.
A prefetch that is read within that gap is free. One that overhangs it delays the next demands if it
is wrong. So a prefetch is taken when its chance times the idle time that it uses outweighs the rest
of the chance times its overhang. The gap is learnt during the run, like the chances.

With previews, few experts are left to be demanded, so a doubtful read gains little. The least
chance that is worth a read then rises until few bytes are wasted.
"""

from collections.abc import Callable, Mapping, Sequence

from deltafin_pipe.readers.ipc.messages import Account

# Even a free read costs power and memory bandwidth, and a prefill should read little in vain.
_LEAST_CHANCE: dict[Account, float] = {"decode": 0.4, "prefill": 0.95}
# A drive looks busy while any read is on its way, so the gap is longer than it seems by about one
# read's latency. The latency is taken to be this many seconds, or two reads' time if that is less.
_UNSEEN_S = 1e-3
SURE = 0.9  # so likely an expert is read however short the gap seems, and copied to a card early
_LEAST_DOUBT = 1e-3
# The backlog of reads that an expert at even odds may join. A read cannot be recalled, so one that
# a preview or the real gate may yet rule out starts late. More can overrule the gate's guesses.
_EVEN_BACKLOG_S = {"gate": 5e-4, "preview": 1.5e-3}
_MOST_WASTE = 0.045  # of the experts that are read, with previews
_CAUTION_STEP = 0.01  # of chance, for each expert that is wasted beyond that
_USELESS, _PROBE_EVERY = 32, 8  # after that many useless predictions, make only one in so many


def backlogs(likely: Mapping[int, float], previewed: bool) -> dict[int, float]:
    """For each slab, the seconds of reading that may be in flight when it starts, by its odds."""
    even = _EVEN_BACKLOG_S["preview" if previewed else "gate"]
    return {slab: even * chance / max(1 - chance, _LEAST_DOUBT) for slab, chance in likely.items()}


class PrefetchPolicy:
    def __init__(self) -> None:
        self._gap: dict[Account, float] = {}
        self._useless = 0
        self._least = self._least_with_previews = _LEAST_CHANCE["decode"]

    def wants_prediction(self, account: Account) -> bool:
        self._useless += 1
        return account != "decode" or self._useless < _USELESS or not self._useless % _PROBE_EVERY

    def saw_gap(self, account: Account, seconds: float) -> None:
        usual = self._gap.get(account, seconds)
        self._gap[account] = usual + 0.1 * (min(seconds, 4 * usual + 1e-3) - usual)

    def saw_layer(self, previewed: bool, read: float, wasted: float) -> None:
        """In decode: how many experts were read since the last layer, and how many in vain."""
        self._least = _LEAST_CHANCE["decode"]
        if previewed:
            least = self._least_with_previews + _CAUTION_STEP * (wasted - _MOST_WASTE * read)
            self._least = self._least_with_previews = min(max(self._least, least), SURE)

    def likely(
        self, chosen: Sequence[int], chances: Sequence[float], each: float, account: Account
    ) -> dict[int, float]:
        """The experts that some row may choose, the likeliest first, each with that chance.

        `chosen` are the choices of a sample of rows, of which `each` stands for so many rows.
        """
        doubts: dict[int, float] = {}
        for expert, chance in zip(chosen, chances, strict=True):
            doubts[expert] = doubts.get(expert, 1) * max(1 - chance, _LEAST_DOUBT) ** each
        most = 1 - (self._least if account == "decode" else _LEAST_CHANCE[account])
        ordered = sorted(doubts, key=doubts.__getitem__)
        return {expert: 1 - doubts[expert] for expert in ordered if doubts[expert] <= most}

    def choose(
        self,
        likely: dict[int, float],
        account: Account,
        cached: Callable[[int], bool],
        read_seconds: float,
    ) -> list[int]:
        """Those of the likely slabs that are worth reading, in the same order."""
        idle = float("inf")
        if account == "decode":
            idle = self._gap.get(account, 0.0) + min(_UNSEEN_S, 2 * read_seconds)
        slabs = []
        for slab, chance in likely.items():
            if cached(slab):
                continue
            used = min(idle, read_seconds)
            if chance < SURE and chance * used <= (1 - chance) * (read_seconds - used):
                break
            idle -= used
            slabs.append(slab)
        if slabs:
            self._useless = 0
        return slabs
