"""The router process: a loop that connects the scheduler to compute and the readers."""

import gc
import math
import selectors
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from deltafin_pipe.checkpoint import locks
from deltafin_pipe.checkpoint.finding import left_out
from deltafin_pipe.readers.ipc.channel import Channel, channel_from
from deltafin_pipe.readers.ipc.child import child_main
from deltafin_pipe.readers.ipc.messages import (
    REPORT_S,
    CacheResized,
    Counters,
    Done,
    DriveProblem,
    DriveState,
    DriveStates,
    Expect,
    Failed,
    GetCounters,
    HashRouted,
    Idle,
    Need,
    Prefill,
    Release,
    ResizeCache,
    Reuse,
    Scores,
    SetReaders,
    Started,
    Traffic,
)
from deltafin_pipe.readers.ipc.ring import Ring
from deltafin_pipe.router.health import DriveHealth
from deltafin_pipe.router.launch import RouterSetup
from deltafin_pipe.router.lookahead import Lookahead
from deltafin_pipe.router.readers import ReaderHandle
from deltafin_pipe.router.scheduler import Scheduler
from deltafin_pipe.util.logs import log
from deltafin_pipe.util.trace import Tracer

_CHECK_S = 0.2
_IDLE_S = 0.5  # before the cache is warmed, since one request often follows another at once
_REPORTED_SILENCE_S = 10.0  # reads move to other drives much sooner, but a short stall is no fault
_AT_ONCE = 2  # slabs to plan before their reads are sent, so that the drives do not wait for all


class Router:
    def __init__(self, setup: RouterSetup, main: Channel) -> None:
        self._selector = selectors.DefaultSelector()
        self._selector.register(main, selectors.EVENT_READ, partial(self._on_main, main))
        self._full: set[Channel] = set()  # the selector also says when these can take more
        self._tracer = Tracer(setup.trace, "router") if setup.trace else None
        self._readers = [
            ReaderHandle(drive, paths, setup.ring, setup.verify)
            for drive, paths in zip(setup.drives, setup.placement.files, strict=True)
        ]
        self._starting = set(range(len(self._readers)))
        health = [DriveHealth(r.state.path, r.state.readers, r.drive.limit) for r in self._readers]
        self._scheduler = Scheduler(
            setup.placement,
            health,
            setup.ring.slots,
            setup.cache_slots,
            setup.read_deadline,
            setup.frames,
            None if setup.owned is None else len(setup.owned),
        )
        self._scheduler.cache.remember(setup.usage, setup.family.top_k)
        self._is_warming, self._warm_at = False, math.inf
        self._compute = channel_from(setup.compute_fd)
        self._compute.socket.setblocking(False)
        self._selector.register(self._compute, selectors.EVENT_READ, self._on_compute)
        self._ring, self._resizing, self._can_discard = Ring(setup.ring), False, True
        self._lookahead = None
        if setup.predict:
            self._lookahead = Lookahead(setup.family, self._scheduler, setup.owned)
        self._main = main if setup.report_drives else None
        self._problems: list[str | None] = [None] * len(self._readers)  # as the readers last said
        self._left_out = left_out([drive.path for drive in setup.drives], setup.placement.files)
        self._reported = DriveStates(())
        self._traffic = Traffic(0.0, {})
        self._poll_s = setup.poll_s

    def run(self) -> None:
        """Until the main process closes its channel."""
        try:
            for index in self._starting:
                self._start_reader(index)
            self._loop()
        finally:
            self._compute.close()
            for reader in self._readers:
                reader.kill()
            for reader in self._readers:
                reader.reap(0.2)

    def _loop(self) -> None:
        now = next_check = poll_until = time.monotonic()
        more = False
        while True:
            self._flush()
            events = self._selector.select(0 if more or now < poll_until else _CHECK_S)
            now = time.monotonic()
            if events:
                poll_until = now + self._poll_s
            if now - next_check > 2 * _CHECK_S:  # a paused container, or a machine asleep
                for drive in self._scheduler.drives:
                    drive.discount_pause(now - next_check, now)
            for key, _ in events:
                handle: Callable[[float], None] = key.data
                handle(now)
            if now >= next_check:
                next_check = now + _CHECK_S
                self._check(now)
            if not self._starting:  # or a reader's start-up would count against its drive's rate
                more = self._scheduler.advance(now, _AT_ONCE)
            if self._lookahead and self._scheduler.satisfied:
                self._lookahead.on_satisfied(now)

    def _answer(self) -> None:
        if ready := self._scheduler.take_ready():
            self._compute.post(ready)
            self._send(self._compute)

    def _flush(self) -> None:
        scheduler = self._scheduler
        self._answer()
        for drive, read in scheduler.take_reads():
            self._readers[drive].post(read)
        for index, reader in enumerate(self._readers):
            if reader.child and reader.child.channel.has_unsent and not reader.dying:
                try:
                    self._send(reader.child.channel)
                except EOFError:
                    self._lose_reader(index, time.monotonic())
        if prefetched := scheduler.take_prefetched():
            self._compute.post(prefetched)
        if (self._resizing or scheduler.vacated) and not scheduler.vacating:
            self._finish_resize()
        self._send(self._compute)

    def _resize(self, resize: ResizeCache) -> None:
        regained, self._resizing = range(self._scheduler.slots, resize.slots), True
        self._scheduler.resize(resize)
        for reader in self._readers:
            if regained and reader.child:
                reader.child.channel.post(Reuse(regained))

    def _finish_resize(self) -> None:
        """A hung drive is not waited for. If its read ever returns, the slots are freed again."""
        if self._scheduler.vacated and self._can_discard:
            try:
                self._ring.discard(range(self._scheduler.slots, self._ring.slots))
            except OSError as error:
                self._can_discard = False
                log.warning(
                    f"this system cannot free shared memory ({error.strerror}), so long requests "
                    "may use more than the budget: lower --cache to leave them room"
                )
        if self._resizing:
            self._compute.post(CacheResized())
        self._resizing = self._scheduler.vacated = False

    def _send(self, channel: Channel) -> None:
        if not channel.has_unsent:
            return
        if (is_full := not channel.flush()) != (channel in self._full):
            self._full ^= {channel}
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if is_full else 0)
            self._selector.modify(channel, events, self._selector.get_key(channel).data)

    def _on_main(self, main: Channel, now: float) -> None:
        try:
            changes: list[SetReaders] = main.drain()
        except EOFError:
            sys.exit(0)
        for drive, readers in changes:
            self._readers[drive].resize(readers)
            self._scheduler.drives[drive].readers = readers
        self._report_drives(now)

    def _on_compute(self, now: float) -> None:
        for message in self._compute.drain():
            if self._is_warming:
                self._scheduler.warm(())
            self._is_warming, self._warm_at = False, math.inf
            match message:
                case Idle() if self._lookahead:
                    self._warm_at = now + _IDLE_S
                case Release():
                    self._scheduler.release(message.slabs)
                case Need():
                    self._on_need(message, now)
                case Scores() if self._lookahead:
                    began = time.monotonic()
                    self._lookahead.on_scores(message)
                    if self._tracer:
                        self._tracer.span("predict", "predict", began, time.monotonic())
                case Prefill() if self._lookahead:
                    self._lookahead.on_prefill(*message)
                case HashRouted() if self._lookahead:
                    self._lookahead.on_hash_routed(message)
                case Expect():
                    self._scheduler.expect(*message)
                case ResizeCache():
                    self._resize(message)
                case GetCounters():
                    self._report_drives(now)  # so that a request's statistics are up to date
                    direct = [reader.direct for reader in self._readers]
                    self._compute.post(Counters(self._totals(), direct))

    def _on_need(self, need: Need, now: float) -> None:
        """Compute hears what is here, and then the reads leave, before anything less urgent."""
        self._scheduler.need(need)
        self._answer()
        if need.layer is not None and need.account == "decode":
            self._scheduler.totals["decode.experts_needed"] += len(need.slabs)
        more = not self._starting
        while more:
            more = self._scheduler.advance(now, 1)
            self._flush()
        if self._lookahead:
            self._lookahead.on_need(need, now)

    def _on_reader(self, index: int, now: float) -> None:
        reader = self._readers[index]
        if not (child := reader.child) or reader.dying:
            return
        try:
            messages = child.channel.drain()
        except EOFError:
            messages = [Failed("")]
        for message in messages:
            match message:
                case Done():
                    self._scheduler.done(message, now)
                    reader.saw_read(message)
                    if self._tracer:
                        where = message.began, message.ended, child.process.pid, message.thread
                        self._tracer.span("read", "read", *where, bytes=message.nbytes)
                case DriveProblem():
                    self._problems[index] = message.problem and f"cannot read {message.problem}"
                    if not message.problem:
                        self._scheduler.drives[index].recovered()
                case Started():
                    self._starting.discard(index)
                    self._scheduler.reader_started(index)
                case Failed():
                    self._scheduler.drives[index].problem = message.reason
                    self._lose_reader(index, now)
                    return

    def _start_reader(self, index: int) -> None:
        child = self._readers[index].start()
        handler = partial(self._on_reader, index)
        self._selector.register(child.channel, selectors.EVENT_READ, handler)
        log.debug("reader started", drive=str(self._readers[index].drive.path))
        if self._tracer:
            self._tracer.name_process(child.process.pid, child.name)

    def _lose_reader(self, index: int, now: float) -> None:
        reader, drive = self._readers[index], self._scheduler.drives[index]
        if reader.child and not reader.dying:
            self._selector.unregister(reader.child.channel)
            self._full.discard(reader.child.channel)
            self._starting.discard(index)
            drive.alive = False
            reader.kill()
            if ending := reader.reap(0.05):
                self._scheduler.reader_lost(index, drive.problem or ending, now)
        elif ending := reader.reap():
            self._scheduler.reader_lost(index, drive.problem or ending, now)
        drive.problem = drive.problem or f"the reader of {drive.name} has stopped"
        # The problem is reported until the next reader has read from the drive.
        self._problems[index] = self._problems[index] or reader.state.problem or drive.problem

    def _check(self, now: float) -> None:
        if now >= self._warm_at:
            self._is_warming, self._warm_at = True, math.inf
            self._scheduler.warm(self._scheduler.cache.missing())
        hung = self._scheduler.check(now)
        for index, reader in enumerate(self._readers):
            drive = self._scheduler.drives[index]
            if index in hung or reader.dying:
                self._lose_reader(index, now)
            elif not reader.child and drive.may_restart(now):
                self._start_reader(index)
        self._report_drives(now)
        if now >= self._traffic.time + REPORT_S:
            self._report_traffic(now)

    def _report_drives(self, now: float) -> None:
        drives = zip(self._readers, self._scheduler.drives, self._problems, strict=True)
        for reader, drive, problem in drives:
            silent = drive.silence(now) > _REPORTED_SILENCE_S
            reader.set_problem(problem or ("it has stopped answering" if silent else None))
        by_path = {reader.state.path: reader.state for reader in self._readers}
        for path, problem in self._left_out.items():  # these were logged when the model was opened
            state = by_path.get(path, DriveState(path))
            by_path[path] = state._replace(problem=state.problem or problem)
        states = DriveStates(tuple(by_path.values()))
        if states != self._reported:
            self._reported = states
            self._tell_main(states)

    def _totals(self) -> dict[str, float]:
        totals: dict[str, float] = dict(self._scheduler.totals)
        for index, reader in enumerate(self._readers):
            totals |= {f"drive.{index}.{name}": value for name, value in reader.totals().items()}
        return totals

    def _report_traffic(self, now: float) -> None:
        if (totals := self._totals()) != self._traffic.totals:
            self._traffic = Traffic(now, totals)
            self._tell_main(self._traffic)

    def _tell_main(self, report: DriveStates | Traffic) -> None:
        if self._main:
            with suppress(EOFError):  # the loop ends when it next looks at that channel
                self._main.send(report)


def serve(main: Channel) -> None:
    setup: RouterSetup = main.receive()
    files = (path for paths in setup.placement.files for path in paths)
    with suppress(SystemExit), locks.reading(files, setup.user):
        router = Router(setup, main)
        gc.freeze()  # a full collection would otherwise walk the placement while reads wait
        router.run()


if __name__ == "__main__":
    child_main(serve)
