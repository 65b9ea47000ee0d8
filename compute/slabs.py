"""Compute's side of the conversation with the router."""

import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from deltafin_pipe.readers.ipc.channel import Channel
from deltafin_pipe.readers.ipc.messages import (
    Account,
    Count,
    Counters,
    Expect,
    Lent,
    Need,
    Ready,
    Release,
)
from deltafin_pipe.readers.util.trace import Tracer


class SlabClient:
    def __init__(
        self, router: Channel, wave: int, longest: int | None = None, tracer: Tracer | None = None
    ) -> None:
        """`wave` slabs are worth waiting for, and a wave has `longest` at most."""
        self._router, self._tracer = router, tracer
        self._wave, self._longest = wave, longest or sys.maxsize
        self._pinned: dict[int, Lent] = {}
        self.account: Account = "load"
        self.totals: Counter[str] = Counter()

    def begin(self, account: Account) -> None:
        """What follows is counted under this account."""
        self.account = account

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
        landed: list[Lent] = []
        while owed:
            if not landed:
                landed += self._wait()
            if len(landed) < min(owed, self._longest):  # more may have come, if we are behind
                landed += [lent for ready in self._router.drain() for lent in ready.slabs]
            count = min(len(landed), self._longest)
            wave, landed, owed = landed[:count], landed[count:], owed - count
            self._pinned.update((lent.slab, lent) for lent in wave if lent.pinned)
            yield wave
            if done := [lent.slab for lent in wave if not lent.pinned and lent.slot >= 0]:
                self._router.send(Release(done))

    def _wait(self) -> Sequence[Lent]:
        began = time.monotonic()
        ready: Ready = self._router.receive()
        ended = time.monotonic()
        self.totals[f"{self.account}.wait_s"] += ended - began  # type: ignore[assignment]
        if self._tracer:
            self._tracer.span("wait", "wait", began, ended, slabs=len(ready.slabs))
        return ready.slabs

    def counters(self) -> Counters:
        """The router's totals and ours, together."""
        self._router.send(Count())
        theirs: Counters = self._router.receive()
        totals = self.totals.copy()
        totals.update(theirs.totals)
        return Counters(totals, theirs.direct)
