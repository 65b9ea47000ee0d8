"""Continuous batching: every running sequence shares each pass, and so each read."""

from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np

from deltafin_pipe.compute.forward import Forward, Runtime
from deltafin_pipe.compute.ledger import Ledger
from deltafin_pipe.compute.messages import (
    Cancel,
    Counts,
    Finished,
    Progress,
    Recording,
    Submit,
)
from deltafin_pipe.compute.sequence import Sequence


class Batcher:
    def __init__(
        self,
        runtime: Runtime,
        inbox: "SimpleQueue[Submit | Cancel]",
        send: Callable[[object], None],
        rows_per_pass: int,
        sequences: int,
    ) -> None:
        self._runtime, self._inbox, self._send = runtime, inbox, send
        self._rows_per_pass, self._most = rows_per_pass, sequences
        self._ledger = Ledger(runtime.family.layout, runtime.slabs)
        self._waiting: deque[Submit] = deque()
        self._running: list[Sequence] = []

    def run(self) -> None:
        while True:
            self._take_messages(block=not self._running and not self._waiting)
            self._retire()
            self._admit()
            if self._running:
                self._step()
                self._retire()

    def _take_messages(self, block: bool = False) -> None:
        while block or not self._inbox.empty():
            block, message = False, self._inbox.get()
            if isinstance(message, Submit):
                self._waiting.append(message)
            else:
                self._cancel(message.request)

    def _cancel(self, request: int) -> None:
        for sequence in self._running:
            if sequence.submit.request == request:
                sequence.finish_reason = "cancelled"
        for submit in [submit for submit in self._waiting if submit.request == request]:
            self._waiting.remove(submit)
            self._send(Finished(request, "cancelled", Counts({}, ()), {}, Recording(None, None)))

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._most:
            if not any(sequence.prefilling for sequence in self._running):
                self._ledger.begin_prefill()
            self._running.append(Sequence(self._waiting.popleft(), self._runtime.slabs.counters()))

    def _step(self) -> None:
        """One pass: a row for each sequence that decodes, and prompts as far as they fit."""
        members, feeds, room = [], [], self._rows_per_pass
        for sequence in self._running:
            if room or not sequence.prefilling:
                members.append(sequence)
                feeds.append(sequence.feed(room if sequence.prefilling else 1))
                room -= len(feeds[-1].ids) if sequence.prefilling else 0
        prompts = [(s, len(f.ids)) for s, f in zip(members, feeds, strict=True) if s.prefilling]
        forward = Forward(self._runtime, feeds, "prefill" if prompts else "decode")
        for done in forward.layers():
            self._take_messages()
            if all(sequence.finish_reason for sequence in members):
                return
            for sequence, rows in prompts:
                self._report(sequence, rows, done)
        outcomes = forward.finish()
        routes = np.stack(forward.routes)
        self._ledger.count_pass(forward.account, routes)
        for sequence, logits, span in zip(members, outcomes, forward.rows, strict=True):
            if not sequence.finish_reason and (token := sequence.advance(logits, routes[:, span])):
                self._send(token._replace(counts=self._live_counts(sequence)))

    def _report(self, sequence: Sequence, rows: int, layers_done: int) -> None:
        layers, submit = self._runtime.family.layers, sequence.submit
        done = sequence.state.length * layers + rows * layers_done
        total = len(submit.prompt) * layers
        self._send(Progress(submit.request, done, total, self._live_counts(sequence)))

    def _live_counts(self, sequence: Sequence) -> Counts | None:
        return self._ledger.since(sequence.counters_at_start) if sequence.submit.live else None

    def _retire(self) -> None:
        for sequence in self._running.copy():
            if reason := sequence.finish_reason:
                self._running.remove(sequence)
                counts = self._ledger.since(sequence.counters_at_start)
                usage, request = self._ledger.take_usage(), sequence.submit.request
                self._send(Finished(request, reason, counts, usage, sequence.recording()))
