"""Compute's side of the conversation with the router."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from deltafin_pipe.readers.ipc.channel import Channel
from deltafin_pipe.readers.ipc.messages import (
    Account,
    CacheResized,
    Counters,
    Expect,
    Frame,
    GetCounters,
    HashRouted,
    Idle,
    Need,
    Place,
    Prefetched,
    Prefill,
    Ready,
    Release,
    ResizeCache,
    Scores,
)
from deltafin_pipe.readers.tensors import Floats
from deltafin_pipe.util.stopwatch import Stopwatch
from deltafin_pipe.util.trace import Tracer

_MOST_HELD = 32  # a layer with more experts gives their slots back as it goes, for reading ahead


class SlabClient:
    """Borrows slabs from the router, and gives them back once no kernel reads them.

    A lazy backend still reads a layer's slots while the next layer is being launched. Those kernels
    have ended by the time that the next gate's logits are known, so the slots go back with the next
    request, and nothing waits for them.
    """

    def __init__(
        self,
        router: Channel,
        wave: int,
        longest: int | None = None,
        tracer: Tracer | None = None,
        settle: Callable[[int], None] | None = None,
        poll_s: float = 0,
    ) -> None:
        """Slabs come in waves of at least `wave`, where that many are left, and at most `longest`.

        A lazy backend gives its `Backend.settle`.
        """
        self._router, self._tracer, self._settle = router, tracer, settle
        self._wave, self._longest, self._poll_s = wave, longest or sys.maxsize, poll_s
        self._known: dict[int, Place] = {}  # pinned in the ring, or kept on the GPU
        self._in_frame: dict[int, int] = {}  # the slab that each frame on the GPU keeps
        self._held: list[list[int]] = []  # by wave: slabs that the backend may still be reading
        self.is_open = False  # the waves of a borrow have not all been taken
        self.all_pinned = False  # the last layer's experts were, so the router was not asked
        self._owed = 0  # its slabs that are in no wave yet
        self._landed: list[Place] = []  # those of them that have arrived
        self._answered = self._hurry = False
        self.read_seconds = 0.0  # for each slab, as the router last said
        self._needs = 0  # sent so far
        self._prefetched: list[Place] = []  # since the last Need, and not yet taken
        self._taken: set[int] = set()  # likewise, but taken
        self.were_prefetched: set[int] = set()  # those that were taken before the last Need
        self.account: Account = "load"
        self.totals: Counter[str] = Counter()
        self.stopwatch = Stopwatch()  # where compute's time goes
        self._awaited = "trunk"  # what the open borrow is for

    def begin(self, account: Account) -> None:
        """What follows is counted under this account."""
        self._close()
        self.account, self._prefetched, self._taken = account, [], set()
        self.stopwatch.switch(f"{account}.compute_s")

    def idle(self) -> None:
        self.stopwatch.switch(None)
        self._router.send(Idle())

    def expect(self, slabs: Sequence[int]) -> None:
        self._close()
        self._router.send(Expect(slabs, self.account))

    def announce_prefill(self, rows: int, layer: int, alone: bool) -> None:
        self._router.send(Prefill(rows, layer, alone))

    def announce_hash_routed(self, slabs: Mapping[int, Sequence[int]]) -> None:
        self._router.send(HashRouted(slabs, self.account))

    def send_scores(self, scores: Floats, previewed: bool) -> None:
        self._router.send(Scores(np.asarray(scores, np.float32).tobytes(), previewed))

    def being_read(self) -> int:
        """How many slabs the open borrow waits for, or 0 if its next wave may be there at once."""
        if self._owed and not self._landed:
            self._take(self._router.drain())
        return self._owed if self._answered and not self._landed else 0

    def take_prefetched(self) -> list[Place]:
        """The router's news since the last call. See `Prefetched`."""
        self._take(self._router.drain())
        prefetched, self._prefetched = self._prefetched, []
        self._taken.update(place.slab for place in prefetched)
        return prefetched

    def borrow(
        self,
        slabs: Sequence[int],
        layer: int | None = None,
        rows: int = 0,
        predicts: bool = True,
        copies_early: bool = False,
        last_rows: Sequence[Sequence[int]] = (),
    ) -> Iterator[Sequence[Place]]:
        """Ask now, and receive in waves. Each wave goes back when the next is asked for.

        The waves must be used up before anything else is borrowed.
        """
        if self.is_open:
            self._close()
        known = self._known
        here = [known[slab] for slab in slabs if slab in known]
        owed = len(slabs) - len(here)
        if not owed and not [place for place in here if not place.pinned]:
            if layer is not None and slabs:  # a rank may own none of the chosen experts
                self.all_pinned = True
                self.totals[f"{self.account}.cache_hits"] += len(slabs)
                self.totals[f"{self.account}.experts_needed"] += len(slabs)
            return iter([here] if here else [])
        # The router lends pinned slots again, and says nothing of the experts on the GPU.
        on_gpu = [place for place in here if not place.in_ring] if here else here
        asked = slabs, self.account, self._wave, layer, rows, predicts
        self._router.send(Need(*asked, self._finished(), copies_early, last_rows))
        self._needs, self._prefetched, self.all_pinned = self._needs + 1, [], False
        self.were_prefetched, self._taken = self._taken, set()
        self._owed, self._landed, self._answered = len(slabs), on_gpu, False
        self.is_open, self._awaited = True, "trunk" if layer is None else "experts"
        return self._waves(bool(self._settle) and layer is not None)

    def resize_cache(
        self, slots: int, frames: int, release: Callable[[int, int], Collection[int]]
    ) -> None:
        """Returns once the memory that was given up is free. `release` is `Backend.release`."""
        self._close()
        self._finished()
        remaining = release(slots, frames)
        frames_of = {slab: p.frame.number for slab, p in self._known.items() if p.frame}
        in_frames = {slab: number for slab, number in frames_of.items() if number in remaining}
        self._known = {slab: self._known[slab] for slab in in_frames}
        self._router.send(ResizeCache(slots, frames, in_frames))
        while not isinstance(self._router.receive(), CacheResized):
            pass  # the rest of a borrow that was abandoned

    def abandon(self) -> None:
        """After a failed pass, whose frames may be half filled. Resize to no frames next."""
        self.is_open, self._held, self._owed = False, [], 0

    def _waves(self, lazy: bool) -> Iterator[Sequence[Place]]:
        self._hurry, longest = not lazy or self._owed > _MOST_HELD, self._longest
        while self._owed:
            if not self._landed:
                if self._hurry:
                    self._give_back()
                self._take([self._wait()])
            if self._hurry:  # we may be behind, and a longer wave costs less for each slab
                self._take(self._router.drain())
            if not self._landed:
                continue
            wave, self._landed = self._landed[:longest], self._landed[longest:]
            self._owed -= len(wave)
            yield wave
            lent = [place for place in wave if not place.frame or place.in_ring]
            for place in lent:
                if place.pinned or place.frame:
                    self._remember(place)
            self._held.append([place.slab for place in lent if not place.pinned])
            if self._hurry:
                self._give_back(keep=int(lazy))
        self.is_open = False

    def _take(self, messages: Sequence[Ready | Prefetched]) -> None:
        for message in messages:
            if type(message) is Prefetched:
                self._prefetched += message.slabs if message.needs == self._needs else ()
            elif type(message) is Ready:
                self._landed += message.slabs
                self._hurry |= message.crowded
                self._answered, self.read_seconds = True, message.read_seconds

    def _close(self) -> None:
        """Have a lazy backend take the waves that it has left for later."""
        if self.is_open and self._settle:
            self._settle(0)

    def _remember(self, place: Place) -> None:
        if place.frame:
            filled = Frame(place.frame.number, filled=True)
            evicted = self._known.get(self._in_frame.get(filled.number, place.slab))
            if evicted and evicted.frame == filled:
                del self._known[evicted.slab]
            self._in_frame[filled.number] = place.slab
            place = place._replace(frame=filled)
        self._known[place.slab] = place

    def _finished(self, keep: int = 0) -> list[int]:
        """The slabs of all but the last `keep` waves, once nothing reads them."""
        count = len(self._held) - keep
        if count <= 0:
            return []
        if self._settle:
            self._settle(keep)
        waves, self._held = self._held[:count], self._held[count:]
        return [slab for wave in waves for slab in wave]

    def _give_back(self, keep: int = 0) -> None:
        if slabs := self._finished(keep):
            self._router.send(Release(slabs))

    def _wait(self) -> Any:
        began = self.stopwatch.switch(f"{self.account}.wait_{self._awaited}_s")
        message = self._router.receive(self._poll_s)
        ended = self.stopwatch.switch(f"{self.account}.compute_s")
        if self._tracer:
            self._tracer.span("wait", "wait", began, ended, slabs=len(message.slabs))
        return message

    def own_totals(self) -> dict[str, float]:
        """Any thread may call this."""
        return {**self.totals, **self.stopwatch.read()}

    def counters(self) -> Counters:
        """The router's totals and ours, together."""
        self._close()
        self._router.send(GetCounters())
        while not isinstance(theirs := self._router.receive(), Counters):
            pass  # Prefetched, for a pass that was cancelled
        totals = Counter(self.own_totals())
        totals.update(theirs.totals)
        return Counters(totals, theirs.direct)
