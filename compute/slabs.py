"""Compute's side of the conversation with the router."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence

from deltafin_pipe.readers.channel import Channel
from deltafin_pipe.readers.messages import (
    Account,
    Count,
    Counters,
    Expect,
    Lent,
    Need,
    Ready,
    Release,
)
from deltafin_pipe.readers.trace import Tracer


class SlabClient:
    def __init__(self, router: Channel, wave: int, tracer: Tracer | None = None) -> None:
        self._router, self._wave, self._tracer = router, wave, tracer
        self._pinned: dict[int, Lent] = {}
        self.account: Account = "load"
        self.totals: Counter[str] = Counter()

    def expect(self, slabs: Sequence[int]) -> None:
        self._router.send(Expect(slabs, self.account))

    def all_pinned(self, slabs: Sequence[int]) -> bool:
        return all(map(self._pinned.__contains__, slabs))

    def borrow(
        self, slabs: Sequence[int], layer: int | None = None, rows: int = 0
    ) -> Iterator[Sequence[Lent]]:
        """Ask now, and receive in waves. Each wave goes back when the next is asked for.

        The waves must be used up before anything else is borrowed.
        """
        if self.all_pinned(slabs):
            if layer is not None:
                self.totals[f"{self.account}.cache_hits"] += len(slabs)
            return iter([[self._pinned[slab] for slab in slabs]])
        self._router.send(Need(slabs, self.account, self._wave, layer, rows))
        return self._waves(len(slabs))

    def _waves(self, owed: int) -> Iterator[Sequence[Lent]]:
        while owed:
            began = time.monotonic()
            ready: Ready = self._router.receive()
            if len(ready.slabs) < owed and (later := self._router.drain()):  # we have fallen behind
                ready = Ready([lent for message in (ready, *later) for lent in message.slabs])
            ended = time.monotonic()
            self.totals[f"{self.account}.wait_s"] += ended - began  # type: ignore[assignment]
            if self._tracer:
                self._tracer.span("wait", "wait", began, ended, slabs=len(ready.slabs))
            owed -= len(ready.slabs)
            self._pinned.update((lent.slab, lent) for lent in ready.slabs if lent.pinned)
            yield ready.slabs
            if done := [lent.slab for lent in ready.slabs if not lent.pinned and lent.slot >= 0]:
                self._router.send(Release(done))

    def counters(self) -> Counters:
        """The router's totals and ours, together."""
        self._router.send(Count())
        theirs: Counters = self._router.receive()
        totals = self.totals.copy()
        totals.update(theirs.totals)
        return Counters(totals, theirs.direct)
