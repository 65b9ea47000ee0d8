"""Keeps the compute process within its budget, by moving memory between passes and layers.

Memory is always freed before its new owner takes it. Each rank has its own budget and lends by
itself, but whatever steers the batcher is the least of all the ranks' answers.
"""

import gc
from collections.abc import Callable, Sequence

from deltafin_pipe.compute.forward import Runtime
from deltafin_pipe.compute.memory.lending import Allotment, Lender
from deltafin_pipe.compute.memory.needs import GROWTH, USUAL_CHAT, Demand, rounded
from deltafin_pipe.compute.messages import Load
from deltafin_pipe.compute.state.prefix_cache import PrefixCache
from deltafin_pipe.util.logs import log
from deltafin_pipe.util.units import format_size

_FEWEST_ROWS = 512  # a prompt waits for others to end, rather than take smaller passes than this
_RETRIES = 3


class MemoryBudget:
    def __init__(self, runtime: Runtime, load: Load, least: Callable[[int], int] = int) -> None:
        """The trunk has been loaded. `least` gives the smallest of the ranks' values."""
        self._ops, self._slabs, self._trunk = runtime.ops, runtime.slabs, runtime.trunk
        self._needs, pools = load.needs, load.pools
        self._lender = Lender(load.needs, pools, *runtime.trunk.residence())
        self._least, self._has_ranks = least, load.share is not None
        self._other_slots, self._slot = load.ring.slots - pools.cache_slots, load.ring.slot_bytes
        self._chats = (load.sequences - 1) * load.needs.state(Demand([USUAL_CHAT]))
        self.prefix_cache = PrefixCache(
            load.prefix_cache.memory, load.prefix_cache.checkpoints, load.sequences
        )
        self.prefix_cache.before_growth = lambda nbytes: self._move(nbytes, give_back=False)
        self._now = Allotment(pools.cache_slots, pools.frames, frozenset())
        self._demand, self._extra = Demand(), 0
        self._settled: object = None  # what memory was last moved for
        self._failures = 0

    # What may run

    def how_many_fit(self, lengths: Sequence[int], started: int, images: Sequence[int]) -> int:
        """How many of the oldest sequences may hold state. The others wait, or are preempted.

        The first always may. A sequence takes room for the tokens that it has, not for those that
        `max_new` would allow. One after the first `started` also needs room for all to grow.
        `images` has the tokens of the largest image that each has yet to prefill.
        """
        needs, lender, count = self._needs, self._lender, len(lengths)
        if count < 2:
            return count
        while count > 1:
            new = count > started
            held = sorted(length + GROWTH * new for length in lengths[:count])
            demand = Demand(
                held, min(_FEWEST_ROWS, lengths[count - 1]) * new, new, max(images[:count])
            )
            # The trunk gives way to the longest sequence, and to others of a usual length.
            modest = needs.state(Demand(held[:-1])) <= self._chats
            if lender.fits(demand) and (modest or lender.spares_trunk(demand)):
                break
            count -= 1
        return self._least(count)

    def most_rows(self, demand: Demand) -> int:
        """How many of those rows the next prefill pass may have, with room for streams to grow."""
        if len(demand.lengths) > demand.prompts:
            demand = demand._replace(lengths=[length + GROWTH for length in demand.lengths])
        rows = self._least(self._lender.most_rows(demand))
        return max(1, rows >> max(0, self._failures - 1))

    def fits(self, demand: Demand) -> bool:
        return bool(self._least(int(self._lender.fits(demand))))

    # Moving memory

    def make_room(self, demand: Demand, extra: int = 0, *, give_back: bool = True) -> None:
        """Lend what those requests need, and `extra` bytes, and take back what they do not."""
        key = list(map(rounded, demand.lengths)), *demand[1:], extra, give_back
        if key == self._settled:
            return
        self._demand, self._extra, self._settled = demand, extra, key
        if self.prefix_cache.limit and demand.lengths:
            self.prefix_cache.fit(self._least(self._lender.prefix_room(demand, extra)))
        self._move(self.prefix_cache.nbytes, give_back)

    def _move(self, prefix: int, give_back: bool) -> None:
        now, extra = self._now, self._extra
        if self._needs.hardware.profile.card:  # that is where a paused prefill lies
            extra += self.prefix_cache.reserved
        slots, frames, spilled, cached = self._lender.allot(self._demand, extra, prefix)
        if self._failures:
            cached = frozenset()
            slots, frames = (slots // 2, frames // 2) if self._failures == 1 else (0, 0)
        shrunk = Allotment(
            min(slots, now.cache_slots),
            min(frames, now.frames),
            spilled | now.spilled,
            cached & now.cached,
        )
        if shrunk != now:
            self._lend(shrunk)
        if give_back and (wanted := Allotment(slots, frames, spilled, cached)) != shrunk:
            self._take_back(wanted)

    def _lend(self, left: Allotment) -> None:
        now, totals = self._now, self._slabs.totals
        if left.spilled and not now.spilled:
            on_card = self._needs.hardware.profile.card  # --memory is the host's
            log.warning(
                "the requests need more memory than the expert cache can lend, so "
                f"{format_size(_plain_bytes(left))} of the trunk is read on every pass until they "
                f"need less: {'lower --context' if on_card else 'raise --memory'} to avoid that"
            )
        totals["memory.trunk_lent"] += _plain_bytes(left) - _plain_bytes(now)
        places = now.cache_slots - left.cache_slots + now.frames - left.frames
        totals["memory.cache_lent"] += places * self._slot
        self._trunk.spill(left.spilled - now.spilled)
        self._trunk.cache(left.cached)
        self._resize(left)

    def _take_back(self, wanted: Allotment) -> None:
        """The trunk comes first, since packing it needs room for a while."""
        if regained := self._now.spilled - wanted.spilled:
            self._resize(self._now)  # which frees what the requests have left behind
            self._trunk.regain(regained)
        self._resize(wanted)
        try:
            self._trunk.cache(wanted.cached)
        except Exception as error:
            if not self._ops.is_shortage(error):
                raise
            # No state is harmed, so nothing runs again. All go, as the next pass needs room too.
            log.info("the card is fuller than was planned, so it caches no hosted matrices")
            self._trunk.cache(())
            self._resize(wanted._replace(cached=frozenset()))

    def _resize(self, allotment: Allotment) -> None:
        slots = self._other_slots + allotment.cache_slots
        self._slabs.resize_cache(slots, allotment.frames, self._ops.release)
        self._now = allotment
        log.debug("memory moved", **self.use())

    def use(self) -> dict[str, int]:
        """Bytes, for the live status. Any thread may call this."""
        now = self._now
        return {
            "cache": now.cache_slots * self._slot,
            "gpu_cache": now.frames * self._slot,
            "prefix_cache": self.prefix_cache.nbytes,
            "trunk_spilled": _plain_bytes(now),
        }

    # Failed allocations

    def may_retry(self, error: Exception) -> bool:
        """Whether a pass that failed so is worth running again. Ranks would fall out of step."""
        return self._ops.is_shortage(error) and self._failures < _RETRIES and not self._has_ranks

    def recover(self) -> None:
        """Once the failed pass has been dropped. There is less memory than was planned for.

        So until a request ends, the cache is halved. A second failure takes the rest of it, and
        from then on each halves the rows of a pass.
        """
        log.warning("an allocation failed, so the pass runs again with a smaller expert cache")
        self._failures, self._settled = self._failures + 1, None
        gc.collect()  # a traceback's frames hold the pass's arrays
        self._slabs.abandon()
        self._trunk.spill(self._now.spilled)  # in case it was being regained
        self._trunk.cache(())
        self._resize(self._now._replace(frames=0, cached=frozenset()))

    def request_ended(self) -> None:
        self._failures, self._settled = 0, None


def _plain_bytes(allotment: Allotment) -> int:
    return sum(part.form.nbytes for part in allotment.spilled)
