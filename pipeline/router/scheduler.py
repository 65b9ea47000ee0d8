"""The slot table, and which drive reads what and when.

This is a plain state machine. It does no I/O and has no clock: events come in as calls, `advance`
starts what can be started, and the caller takes the results to send them.

Work is of four kinds, in order of priority. *Demands* are what compute is waiting for.
*Expected* slabs are trunk that it will certainly need. *Prefetches* are experts that it may need.
*Warming* fills the cache while compute is idle. All but demands are read ahead, and may never take
the slots that demands need to make progress.
"""

import math
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import get_args

from deltafin_pipe.readers.ipc.messages import (
    Account,
    Done,
    Frame,
    Need,
    Place,
    Prefetched,
    Read,
    Ready,
    ResizeCache,
)
from deltafin_pipe.readers.placement import Placement
from deltafin_pipe.router.cache import ExpertCache
from deltafin_pipe.router.failover import Failover
from deltafin_pipe.router.flights import Fill, Flights, Kind
from deltafin_pipe.router.health import DriveHealth
from deltafin_pipe.router.split import split_slab

FEWEST_SLOTS = 4
# A demand waits behind the prefetches in flight. Two keep slow drives busy. Fast ones need more,
# to cover their latency, and get as many as they read within the backlog that a slab allows.
_PREFETCHES_IN_FLIGHT = 2, 8
# A slab that goes whole to one mirror costs fewer messages than one that is split among them. It
# goes whole only if, for each drive:
_TO_COME = 4  # this many slabs are still queued, so that the drives can finish together
_DEEP = 3  # and this many may be in flight, so that no drive stands idle
_LONG_PREFILL = 64  # rows from which a pass may borrow the cache's slots


class Scheduler:
    def __init__(
        self,
        placement: Placement,
        drives: Sequence[DriveHealth],
        slots: int,
        cache_slots: int,
        deadline: float,
        frames: int = 0,
        owned: int | None = None,
    ) -> None:
        self._placement, self._layout = placement, placement.layout
        self.drives, self._failover = drives, Failover(placement, drives, deadline)
        self._flights = Flights(drives, self._layout.slot_bytes)
        experts = self._layout.experts
        self.cache = ExpertCache[Place](
            cache_slots, len(experts.layers), experts.per_layer, frames, owned
        )
        self.slots = slots  # the first so many of the ring's are in use
        self._working = slots - cache_slots
        self._free = list(range(slots))[::-1]  # a stack, so that untouched pages stay untouched

        self._need, self._needs = Need((), "load"), 0
        self._to_report: list[int] = []  # compute is told when these lie in slots
        self._queues: dict[Kind, deque[int]] = {kind: deque() for kind in get_args(Kind)}
        self._accounts: dict[Kind, Account] = {}
        self._fills: dict[int, Fill] = {}  # by slab: being read, or read ahead and not yet needed
        self._landed: list[Place] = []  # demands that wait for their wave
        self._crowded = False  # some demands of this need have had to wait for slots
        self._may_borrow = False  # the queued prefetches may take the cache's slots
        self._backlogs: Mapping[int, float] = {}  # for those that are in doubt
        self._owed = 0  # demands that have not landed
        # Seconds of reading for each drive: its backlog when the need came, and the demands since.
        self._work = [0.0] * len(drives)
        self._serving: set[int] = set()  # the drives that have had some of those demands
        self._served: Collection[int] = range(len(drives))  # or else, those of an earlier need
        self._lent: dict[int, Place] = {}

        self.ready: list[Place] = []
        self.vacated = False  # slots past `slots` hold memory, until the caller frees it
        self.totals: Counter[str] = Counter()

    @property
    def satisfied(self) -> bool:
        """Whether everything needed has landed."""
        return not self._owed

    @property
    def read_seconds(self) -> float:
        """For one expert, from the drives that last read experts on demand."""
        rate = 0.0
        for index in self._serving or self._served:
            rate += self.drives[index].rate * self.drives[index].alive
        return self._layout.expert_bytes / (rate or 1.0)

    @property
    def reading_seconds(self) -> float:
        """How long the busiest drive has had to read for the last need, had it never paused."""
        return max(self._work)

    @property
    def vacating(self) -> bool:
        """Whether a drive that still answers is writing to a slot that was given up."""
        writing = self._flights.drives_of(self._flights.set_aside)
        return not all(self.drives[index].silent for index in writing)

    def take_reads(self) -> list[tuple[int, Read]]:
        """Those to send now, each with its drive."""
        reads, self._flights.unsent = self._flights.unsent, []
        return reads

    def take_ready(self) -> Ready | None:
        """What compute should be told now, if anything."""
        newly = not self._crowded and len(self._queues["demand"]) > len(self._free)
        self._crowded |= newly
        slabs, self.ready = self.ready, []
        return Ready(slabs, self._crowded, self.read_seconds) if slabs or newly else None

    def take_prefetched(self) -> Prefetched | None:
        """Only once no demand is left, since one may take the slot of a slab read ahead."""
        if self._owed or not self._to_report:
            return None
        landed = []
        for slab in self._to_report:
            if (fill := self._fills.get(slab)) and not fill.pending:
                landed.append(Place(slab, fill.slot, fill.offsets, False))
            elif place := self.cache.place(slab):
                landed.append(place)
        for place in landed:
            self._to_report.remove(place.slab)
        return Prefetched(self._needs, landed) if landed else None

    # From compute

    def need(self, need: Need) -> None:
        self.release(need.release)
        self._needs, self._to_report = self._needs + 1, []
        self._need, self._accounts["demand"], self._crowded = need, need.account, False
        self._work = [drive.backlog / drive.rate for drive in self.drives]
        self._serving, self._served = set(), self._serving or self._served
        wanted = set(need.slabs)
        if need.layer is None:
            queue = self._queues["expected"]
            while queue and queue[0] in wanted:
                queue.popleft()
        else:
            self._settle_prefetches(wanted)
            if need.account == "decode":
                self.cache.take_back()
            self.cache.count_uses(*([need.slabs] if need.account == "decode" else need.last_rows))
        # Compute counts on the experts that were on the GPU when it asked. So hits are settled
        # before a prefetch lands, which may take one's frame.
        hits = {slab for slab in wanted if slab in self.cache} if need.layer is not None else set()
        for slab in need.slabs:
            if slab in hits:
                if kept := self.cache.take(slab):  # otherwise it is on the GPU, as compute knows
                    self._lend_hit(kept)
                continue
            self._owed += 1
            if fill := self._fills.get(slab):
                fill.kind = "demand"
                if not fill.pending:
                    self._land(fill)
            else:
                self._queues["demand"].append(slab)
                if need.layer is not None:
                    self.totals[f"{need.account}.expert_reads"] += 1
        self.totals[f"{need.account}.cache_hits"] += len(hits)
        self._lend_landed(patient=True)

    def expect(self, slabs: Iterable[int], account: Account) -> None:
        for fill in [fill for fill in self._fills.values() if fill.kind == "expected"]:
            self._abandon(fill)
        self._queues["expected"], self._accounts["expected"] = deque(slabs), account

    def prefetch(
        self,
        slabs: Iterable[int],
        account: Account,
        rows: int = 1,
        backlogs: Mapping[int, float] | None = None,
    ) -> None:
        """Experts for the next layer of a pass with that many rows, the likeliest first.

        In decode, one of `backlogs` waits until only so many seconds of reading are in flight.
        """
        self._queues["prefetch"], self._accounts["prefetch"] = deque(slabs), account
        self._may_borrow = account == "prefill" and rows >= _LONG_PREFILL
        self._backlogs = backlogs or {}

    def warm(self, slabs: Iterable[int]) -> None:
        """Read these experts into the cache. Stop it with `warm([])` before any other request."""
        for fill in [fill for fill in self._fills.values() if fill.kind == "warming"]:
            self._abandon(fill)
        self._queues["warming"], self._accounts["warming"] = deque(slabs), "load"

    def report_when_landed(self, slabs: list[int]) -> None:
        self._to_report = slabs

    def release(self, slabs: Iterable[int]) -> None:
        for slab in slabs:
            place: Place | None = self._lent.pop(slab)
            if place and slab < self._layout.expert_slabs and not place.frame:
                place = self.cache.offer(slab, place)
            if place:
                self._free.append(place.slot)

    def resize(self, resize: ResizeCache) -> None:
        self._lend_landed(patient=False)
        self.release(list(self._lent))
        self.ready.clear()
        self._queues["demand"].clear()
        self._owed, self._to_report = 0, []
        before, slots = self.slots, resize.slots
        for fill in [f for f in self._fills.values() if f.kind == "demand" or f.slot >= slots]:
            self._abandon(fill)
        cache_slots = slots - self._working
        freed = self.cache.resize(
            cache_slots, resize.frames, resize.in_frames, lambda place: place.slot < slots
        )
        regained = set(range(before, slots)) - {fill.slot for fill in self._flights.set_aside}
        free = [*sorted(regained, reverse=True), *self._free, *(place.slot for place in freed)]
        self.slots, self._free = slots, [slot for slot in free if slot < slots]
        self.vacated |= slots < before

    def _settle_prefetches(self, wanted: set[int]) -> None:
        self.totals["prediction.cancelled"] += len(set(self._queues["prefetch"]) - wanted)
        self._queues["prefetch"].clear()
        for fill in [fill for fill in self._fills.values() if fill.kind == "prefetch"]:
            self.totals["prediction.fetched"] += 1
            if fill.slab in wanted:
                self.totals["prediction.used"] += 1
            else:
                self.totals[f"{fill.account}.wasted_bytes"] += fill.nbytes
                self._abandon(fill)

    # From the readers

    def done(self, done: Done, now: float) -> None:
        fill, drive, nbytes = self._flights[done.ticket]
        self.totals[f"drive.{drive}.bytes_read"] += done.nbytes
        self.totals[f"{fill.account}.bytes_read"] += done.nbytes
        if done.error:
            self.drives[drive].failed(f"cannot read {done.error}", now)
            if fill.kind == "demand" and fill in self._flights.filling:
                self._failover.demand_failed(fill.slab, drive)
            self._restart(fill)
        else:
            self.drives[drive].succeeded(nbytes, done.ended)
        if self._flights.end(done.ticket):
            self._free_abandoned(fill)
        elif not fill.pending:
            self._filled(fill, drive)

    def _filled(self, fill: Fill, drive: int) -> None:
        """That drive was the last. A slab that was read ahead waits until it is needed."""
        if fill.kind == "warming":
            del self._fills[fill.slab]
            if freed := self.cache.offer(
                fill.slab, Place(fill.slab, fill.slot, fill.offsets, False)
            ):
                self._free.append(freed.slot)
        elif fill.kind == "demand":
            self._land(fill)
            if not self._owed and self._need.layer is not None:
                self.totals[f"drive.{drive}.finished_last"] += 1

    def reader_lost(self, drive: int, problem: str, now: float) -> None:
        """The drive's reader is dead and reaped, so none of its reads can still reach the ring."""
        self.drives[drive].alive = False
        self.drives[drive].failed(problem, now)
        for ticket, fill in self._flights.on_drive(drive).items():
            self._restart(fill)
            if self._flights.end(ticket):
                self._free_abandoned(fill)

    def reader_started(self, drive: int) -> None:
        self.drives[drive].alive = True

    def check(self, now: float) -> list[int]:
        """Move overdue reads to other holders. Returns the drives whose readers should be killed.

        Call it a few times a second.
        """
        movable, hung = self._failover.check(self._flights, now)
        for fill in movable:
            self._restart(fill)
        if hung and self._queues["demand"] and not (self._free or self._lent or self._fills):
            raise self._failover.stuck(hung)
        return hung

    # Starting reads

    def advance(self, now: float, most: float = math.inf) -> bool:
        """Start `most` demands at most. Returns whether it stopped for that reason."""
        more = any(self._queues.values()) and self._start_reads(now, most)
        if self._landed:
            self._lend_landed(patient=self._demand_in_flight())
        return more

    def _start_reads(self, now: float, most: float) -> bool:
        # Half of the working slots at most are being read, so a drive that hangs leaves spares.
        depth = max(1, (self._working - len(self._flights.set_aside)) // 2)
        demands, filling = self._queues["demand"], self._flights.filling
        if demands and not self._free and not self._lent and not self._landed:
            self._reclaim()
        while demands and self._free and (len(filling) < depth or not self._demand_in_flight()):
            if most <= 0:
                return True
            slab, most = demands.popleft(), most - 1
            if not self._start(slab, "demand", depth, now):
                raise self._failover.unreadable(slab)
        if not demands and len(filling) < depth:
            self._read_ahead(depth, now)
        return False

    def _read_ahead(self, depth: int, now: float) -> None:
        room = self._working * 3 // 4 + self.cache.lent - len(self._flights.set_aside)
        room -= len([fill for fill in self._fills.values() if fill.kind != "demand"])
        if room <= 0 and self._may_borrow and self._queues["prefetch"]:
            room += self._borrow_cache()
        for kind, queue in self._queues.items():
            while queue and self._free and room > 0:
                limit = min(depth, self._most_in_flight(kind, queue[0]))
                if len(self._flights.filling) >= limit:
                    break
                slab = queue.popleft()
                held = slab in self._fills or slab in self._lent
                if not held and not (kind == "prefetch" and slab in self.cache):
                    room -= self._start(slab, kind, limit, now)

    def _most_in_flight(self, kind: Kind, slab: int) -> int:
        """The slabs, counting this one, that may be in flight when it is read ahead."""
        if kind != "prefetch":
            return max(drive.readers for drive in self.drives) + 1
        if self._accounts[kind] != "decode":
            return self._working
        fewest, most = _PREFETCHES_IN_FLIGHT
        return max(fewest, round(min(self._backlogs.get(slab, math.inf) / self.read_seconds, most)))

    def _borrow_cache(self) -> int:
        """Take cache slots, so that the drives can go on while a prefill's trunk computes.

        Returns how many more slabs may now be read ahead.
        """
        before = self.cache.lent
        self._free += [place.slot for place in self.cache.lend() or ()]
        return self.cache.lent - before

    def _demand_in_flight(self) -> bool:
        return any(fill.kind == "demand" for fill in self._fills.values())

    def _start(self, slab: int, kind: Kind, depth: int, now: float) -> bool:
        trusted = self._failover.trusted(slab, now)
        usable = self._failover.allowed(slab) if kind == "demand" else trusted
        share = len(self._queues[kind]) < _TO_COME * len(usable) or depth < _DEEP * len(usable)
        split = split_slab(self._placement, slab, self.drives, trusted, usable, share)
        if split is None:
            return False
        fill = Fill(slab, self._free.pop(), split.offsets, kind, self._accounts[kind])
        self._fills[slab] = fill
        if kind == "prefetch":
            self.totals[f"{fill.account}.expert_reads"] += 1
        sizes = self._flights.start(fill, split, now)
        if kind == "demand":
            for drive, nbytes in sizes.items():
                self._work[drive] += nbytes / self.drives[drive].rate
            self._serving.update(sizes if self._need.layer is not None else ())
        return True

    def _reclaim(self) -> None:
        """Free a slot for a demand that has none, by dropping the last slab read ahead."""
        if not self._demand_in_flight():
            ahead = [fill for fill in self._fills.values() if not fill.pending]
            if ahead:
                self._abandon(ahead[-1])

    # Slots changing hands

    def _land(self, fill: Fill) -> None:
        del self._fills[fill.slab]
        self._failover.demand_landed(fill.slab)
        self._owed -= 1
        pinned, frame = False, None
        if fill.slab < self._layout.expert_slabs:
            pinned, number = self.cache.pins(fill.slab), self.cache.give_frame(fill.slab)
            frame = None if number is None else Frame(number)
        self._landed.append(Place(fill.slab, fill.slot, fill.offsets, pinned, frame))

    def _lend_landed(self, patient: bool) -> None:
        if not patient or len(self._landed) >= min(self._need.wave, self._owed):
            for place in self._landed:
                self._lend(place)
            self._landed.clear()

    def _lend_hit(self, place: Place) -> None:
        """It takes a free frame, or a card would stay empty beside a warmed cache."""
        cache, slab = self.cache, place.slab
        number = cache.give_frame(slab) if cache.has_free_frame(slab) else None
        frame = None if number is None else Frame(number)
        self._lend(place._replace(pinned=cache.pins(slab), frame=frame))

    def _lend(self, place: Place) -> None:
        if not place.pinned:
            self._lent[place.slab] = place
        else:
            self.cache.offer(place.slab, place)
        self.ready.append(place)

    def _abandon(self, fill: Fill) -> None:
        del self._fills[fill.slab]
        if fill.pending:
            self._flights.abandon(fill)
        else:
            self._free_abandoned(fill)

    def _free_abandoned(self, fill: Fill) -> None:
        if fill.slot < self.slots:
            self._free.append(fill.slot)
        else:
            self.vacated = True

    def _restart(self, fill: Fill) -> None:
        """Queue a demand again. A slab read ahead is dropped, and is demanded if it is needed."""
        if fill in self._flights.filling:
            self._abandon(fill)
            if fill.kind == "demand":
                self.totals["reads_moved"] += 1
                self._queues["demand"].appendleft(fill.slab)
