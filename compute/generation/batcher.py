"""Continuous batching: every running sequence shares each pass, and so each read.

Messages are taken between layers and between passes. What happens follows from them and from where
they were taken, and never from the clock.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from deltafin_pipe.compute.forward import Forward, Runtime
from deltafin_pipe.compute.generation.ledger import Ledger
from deltafin_pipe.compute.generation.sequence import Sequence
from deltafin_pipe.compute.messages import (
    Cancel,
    Counts,
    Finished,
    Keeping,
    Progress,
    Recording,
    Submit,
    Token,
)
from deltafin_pipe.compute.state.manager import StateManager

_NOTHING = Keeping()


class Inbox(Protocol):
    def empty(self) -> bool: ...
    def get(self) -> Submit | Cancel: ...


class _Step(NamedTuple):
    """A pass and the sequences in it. A parked step may be one that has not begun."""

    members: list[Sequence]
    forward: Forward | None


class Batcher:
    def __init__(
        self,
        runtime: Runtime,
        inbox: Inbox,
        send: Callable[[object], None],
        rows_per_pass: int,
        sequences: int,
        keeping: Keeping = _NOTHING,
        agree: Callable[[int], int] = int,
    ) -> None:
        """Among several ranks, `agree` gives rank 0's decision in place of this one's."""
        self._agree = agree
        self._runtime, self._inbox, self._send = runtime, inbox, send
        self._rows_per_pass, self._most = rows_per_pass, sequences
        self._ledger = Ledger(runtime.family.layout, runtime.slabs, runtime.experts.owned)
        self._states = StateManager(runtime.ops, keeping)
        self._waiting: deque[Submit] = deque()
        self._running: list[Sequence] = []
        self._parked: _Step | None = None  # a cancelled prefill, in case it is asked for again

    def run(self) -> None:
        while True:
            self._take_messages(block=not self._running and not self._waiting)
            cut_short = [s for s in self._running if s.finish_reason and s.prefilling]
            if begun := [sequence for sequence in cut_short if sequence.state.length]:
                self._park(_Step(begun, None))
            self._retire()
            self._admit()
            if self._running:
                self._run_pass(*self._next_pass())
                self._retire()
                self._states.save_if_due(self._running)

    def _take_messages(self, block: bool = False) -> None:
        while block or not self._inbox.empty():
            block, message = False, self._inbox.get()
            if isinstance(message, Submit):
                self._waiting.append(message)
            else:
                self._cancel(message)

    def _cancel(self, cancel: Cancel) -> None:
        request = cancel.request
        for sequence in self._running:
            if sequence.submit.request == request:
                sequence.finish_reason = "stop" if cancel.answered else "cancelled"
        for submit in [submit for submit in self._waiting if submit.request == request]:
            self._waiting.remove(submit)
            self._send(Finished(request, "cancelled", Counts({}, ()), {}, Recording(None, None)))

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._most:
            if not any(sequence.prefilling for sequence in self._running):
                self._ledger.begin_prefill()
            sequence = Sequence(self._waiting.popleft(), self._runtime.slabs.counters(), self._agree)
            self._running.append(sequence)
            for token in self._states.begin(sequence):
                self._send(token)
            if not sequence.finish_reason and not self._adopt(sequence):
                self._start(sequence)
            self._retire()

    def _start(self, sequence: Sequence) -> None:
        if (logits := self._states.recall(sequence)) is not None:
            token = sequence.choose(logits)
            self._states.prefilled(sequence, None, logits)
            self._emit(sequence, token)

    def _adopt(self, sequence: Sequence) -> bool:
        """Put it in the place of a parked sequence with the same tokens."""
        members = self._parked.members if self._parked else []
        for place, old in enumerate(members):
            free = old.finish_reason and old.prefilling
            records = old.submit.records or sequence.submit.records
            if free and not records and old.tokens == sequence.tokens:
                sequence.start_from(old.state)
                members[place] = sequence
                return True
        return False

    def _park(self, step: _Step | None) -> None:
        self._parked = step
        self._states.prefix_cache.lend(0)

    def _next_pass(self) -> tuple[list[Sequence], Forward]:
        if parked := self._parked:
            if any(not sequence.finish_reason for sequence in parked.members):
                self._park(None)
                if parked.forward:
                    return parked.members, parked.forward
            else:  # other work needs its room, unless that for kept state can take it
                size = sum(sequence.state_bytes for sequence in parked.members)
                size += parked.forward.nbytes if parked.forward else 0
                if not self._states.prefix_cache.lend(size):
                    self._park(None)
            del parked
        return self._new_pass()

    def _new_pass(self) -> tuple[list[Sequence], Forward]:
        """A row for each sequence that decodes, and prompts as far as they fit."""
        members, feeds, room = [], [], self._rows_per_pass
        for sequence in self._running:
            if room or not sequence.prefilling:
                members.append(sequence)
                feeds.append(sequence.feed(room if sequence.prefilling else 1))
                room -= len(feeds[-1].ids) if sequence.prefilling else 0
        prefills = any(sequence.prefilling for sequence in members)
        return members, Forward(self._runtime, feeds, "prefill" if prefills else "decode")

    def _run_pass(self, members: list[Sequence], forward: Forward) -> None:
        prefills = [sequence.prefilling for sequence in members]
        for done in forward.layers():
            self._take_messages()
            if all(sequence.finish_reason for sequence in members):
                for sequence in members:
                    self._states.end(sequence, whole=False)
                if any(prefills):
                    self._park(_Step(members, forward))
                return
            for sequence in [s for s in members if s.finish_reason and s in self._running]:
                self._dismiss(sequence)  # its rows go on with the others', and their work is kept
            self._retire()
            for sequence, feed in zip(members, forward.feeds, strict=True):
                if sequence.prefilling and not sequence.finish_reason:
                    self._report(sequence, len(feed.ids), done)
        self._finish_pass(members, forward, prefills)
        for sequence in members:
            if sequence not in self._running:
                self._states.end(sequence, whole=True)

    def _finish_pass(self, members: list[Sequence], forward: Forward, prefills: list[bool]) -> None:
        outcomes = forward.finish()
        routes = np.stack(forward.routes)
        self._ledger.count_pass(forward.account, routes)
        for place, (sequence, logits) in enumerate(zip(members, outcomes, strict=True)):
            token = None
            if not sequence.finish_reason:
                token = sequence.advance(logits, routes[:, forward.rows[place]])
            if prefills[place] and sequence.are_finite(logits):
                last = logits[-1] if len(logits) else None
                self._states.prefilled(sequence, forward.forks.get(place), last)
            if token:
                self._emit(sequence, token)

    def _emit(self, sequence: Sequence, token: Token) -> None:
        self._send(token._replace(counts=self._live_counts(sequence)))

    def _report(self, sequence: Sequence, rows: int, layers_done: int) -> None:
        layers, cached = self._runtime.family.layers, sequence.cached_tokens
        done = (sequence.state.length - cached) * layers + rows * layers_done
        total = (len(sequence.tokens) - cached) * layers
        self._send(Progress(sequence.submit.request, done, total, self._live_counts(sequence)))

    def _counts(self, sequence: Sequence) -> Counts:
        totals, direct = self._ledger.since(sequence.counters_at_start)
        return Counts({**totals, "prefill.cached_tokens": sequence.cached_tokens}, direct)

    def _live_counts(self, sequence: Sequence) -> Counts | None:
        return self._counts(sequence) if sequence.submit.live else None

    def _retire(self) -> None:
        """State is saved first, because the engine may be closed at once."""
        for sequence in [s for s in self._running if s.finish_reason]:
            self._states.end(sequence, whole=True)
            self._dismiss(sequence)

    def _dismiss(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        request, reason = sequence.submit.request, sequence.finish_reason or "cancelled"
        counts, usage = self._counts(sequence), self._ledger.take_usage()
        self._send(Finished(request, reason, counts, usage, sequence.recording(), sequence.error))
