"""Continuous batching: every running sequence shares each pass, and so each read.

Each step schedules a batch, runs its layers and postprocesses its logits. A batch either decodes,
or prefills all the prompts that wait. Between a prefill's layers, the running streams take their
turns to decode. Messages are taken between steps and between layers.

On several machines, each rank runs this loop, and all must do the same. So a decision may depend
only on the messages and on what the ranks agree on, never on a rank's own clock or logits.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from deltafin_pipe.compute.forward import Feed, Forward, Output, Runtime
from deltafin_pipe.compute.generation.budget import MemoryBudget
from deltafin_pipe.compute.generation.counting import PassCounter
from deltafin_pipe.compute.generation.drafts import Drafter
from deltafin_pipe.compute.generation.paused import PausedPrefill
from deltafin_pipe.compute.generation.turns import Turns
from deltafin_pipe.compute.memory.needs import Demand
from deltafin_pipe.compute.messages import (
    AnswerNow,
    Cancel,
    Counts,
    Finished,
    Load,
    Order,
    Phase,
    Progress,
    Recording,
    Submit,
    Token,
)
from deltafin_pipe.compute.sequence import Agree, Batch, Sequence
from deltafin_pipe.compute.state.manager import StateManager
from deltafin_pipe.util.logs import log


class Inbox(Protocol):
    def empty(self) -> bool: ...
    def get(self) -> Order: ...


class Batcher:
    def __init__(
        self,
        runtime: Runtime,
        load: Load,
        memory: MemoryBudget,
        inbox: Inbox,
        send: Callable[[object], None],
        agree: Agree = int,
    ) -> None:
        self._runtime, self._limits, self._memory = runtime, load, memory
        self._inbox, self._send, self._agree = inbox, send, agree
        self._counter = PassCounter(runtime.family.layout, runtime.slabs, runtime.experts.owned)
        self._states = StateManager(runtime.ops, memory.prefix_cache, load.prefix_cache.saved)
        self._paused = PausedPrefill(memory.prefix_cache)
        self._drafter = Drafter(runtime.family, agree)
        self._turns = Turns(agree)
        self._waiting: deque[Submit] = deque()
        self._admitted: list[Sequence] = []  # the oldest first; the last ones may wait for memory
        self._mid_pass: list[Sequence] = []  # those of a prefill that is between two layers
        self._open_prefill: Batch | None = None
        self._choosing = False  # tokens may have been chosen and not yet sent

    def run(self) -> None:
        while True:
            try:
                if idle := not self._admitted and not self._waiting:
                    self._memory.make_room(Demand(), self._paused.nbytes)
                    self._runtime.slabs.idle()
                self._take_messages(block=idle)
                if idle:  # a request that the prefix cache covers is a stream at once
                    self._turns.owe_nothing()
                self._step()
                continue
            except Exception as error:
                if self._choosing or not self._memory.may_retry(error):
                    raise
            self._start_over()

    def phases(self) -> dict[int, Phase]:
        """For the live status. Any thread may call this."""
        return {sequence.submit.request: sequence.phase for sequence in list(self._admitted)}

    def _step(self) -> None:
        if not (running := self._schedule()):
            return
        prompts = [sequence for sequence in running if sequence.prefilling]
        streams = [sequence for sequence in running if not sequence.prefilling]
        resumed = self._paused.resume()
        if resumed:
            self._open_prefill = resumed
            self._memory.make_room(self._demand())
        if resumed or (prompts and not (streams and self._turns.decode_is_due())):
            self._prefill(resumed or self._prompt_batch(prompts), streams)
        else:
            self._decode(streams, beside_prefill=bool(prompts))

    # Schedule

    def _schedule(self) -> list[Sequence]:
        """The sequences that may run."""
        self._paused.hold_cancelled(self._admitted)
        self._retire()  # the cancelled ones, to make room
        self._admit()
        running = self._share_memory()
        self._retire()  # those that finished without a pass, from cached logits
        return [sequence for sequence in running if not sequence.finish_reason]

    def _admit(self) -> None:
        while self._waiting and len(self._admitted) < self._limits.sequences:
            counters = self._runtime.slabs.counters()
            sequence = Sequence(self._waiting.popleft(), counters, self._agree)
            self._admitted.append(sequence)
            self._emit(self._states.begin(sequence))
            self._retire()  # a resumed answer may be complete already

    def _share_memory(self) -> list[Sequence]:
        """Start the sequences that memory has room for, and preempt the others.

        A preempted sequence gives up its state, and prefills it again when there is room.
        """
        lengths = [len(sequence.tokens) for sequence in self._admitted]
        images = [sequence.largest_image for sequence in self._admitted]
        count = self._memory.how_many_fit(lengths, sum(s.started for s in self._admitted), images)
        for sequence in self._admitted[count:]:
            if sequence.started:
                self._states.set_aside(sequence)
                sequence.preempt()
        if new := [sequence for sequence in self._admitted[:count] if not sequence.started]:
            self._start(new)
        return self._admitted[:count]

    def _start(self, sequences: list[Sequence]) -> None:
        """Start from work already done: a paused prefill, or else a cached prefix."""
        if not any(other.started and other.prefilling for other in self._admitted):
            self._counter.begin_prefill()
        for sequence in sequences:
            sequence.started = True
        if not (sequences := self._paused.hand_over(sequences, self._fits_with)):
            return
        self._paused.give_way()
        self._memory.make_room(self._demand(), self._paused.nbytes, give_back=False)
        for sequence in sequences:
            if (logits := self._states.match_prefix(sequence)) is not None:
                self._choosing = True
                tokens = sequence.choose(logits)
                self._states.prefilled(sequence, (), logits)
                self._emit(tokens)
                self._choosing = False

    def _fits_with(self, prefill: Batch) -> bool:
        return self._memory.fits(self._demand(prefill))

    def _demand(self, prefill: Batch | None = None) -> Demand:
        """A cancelled sequence holds its state for as long as its rows are in a pass."""
        prefill = prefill or self._open_prefill
        members = prefill.members if prefill else []
        holding = dict.fromkeys([*(s for s in self._admitted if s.started), *members])
        rows, image = (prefill.forward.rows, prefill.forward.largest_image) if prefill else (0, 0)
        return Demand([len(sequence.tokens) for sequence in holding], rows, len(members), image)

    def _prompt_batch(self, prompts: list[Sequence]) -> Batch:
        """As many rows as memory can hold, from the oldest prompts."""
        left = [len(sequence.tokens) - sequence.state.length for sequence in prompts]
        wanted = min(sum(left), self._limits.prefill_rows or sum(left))
        image = max(sequence.largest_image for sequence in prompts)
        demand = self._demand()._replace(rows=wanted, prompts=len(prompts), image=image)
        room = rows = self._memory.most_rows(demand)
        if rows < min(left[0], wanted) and prompts[0].state.length == prompts[0].cached_tokens:
            log.warning(
                f"the prompt takes {-(-left[0] // rows)} passes of up to {rows:,} rows, each of "
                "which reads the experts again: raise --memory"
            )
        feeds = []
        for sequence in prompts:
            if room:
                feeds.append(sequence.prefill_feed(room))
                room -= len(feeds[-1].ids)
        self._memory.make_room(demand._replace(rows=rows, prompts=len(feeds)))
        return self._new_batch(prompts[: len(feeds)], feeds)

    def _stream_batch(self, streams: list[Sequence]) -> Batch:
        """One row for each stream, and its draft."""
        self._memory.make_room(self._demand())
        drafts = self._drafter.propose(streams)
        return self._new_batch(streams, [s.decode_feed(drafts.get(s, [])) for s in streams])

    def _new_batch(self, members: list[Sequence], feeds: list[Feed]) -> Batch:
        return Batch(members, time.monotonic(), Forward(self._runtime, feeds))

    # Run

    def _decode(self, streams: list[Sequence], beside_prefill: bool) -> None:
        began, batch = time.monotonic(), self._stream_batch(streams)
        if all(self._goes_on(batch) for _ in batch.forward.layers()):
            self._postprocess(batch)
        self._turns.decoded(time.monotonic() - began, beside_prefill)

    def _prefill(self, batch: Batch, streams: list[Sequence]) -> None:
        self._open_prefill, forward, last = batch, batch.forward, self._runtime.family.layers
        layers = forward.layers(alone=not streams)
        while (done := next(layers, None)) is not None:
            if not self._goes_on(batch):
                break
            if streams and done < last and self._turns.decode_is_due():
                streams = self._take_turn(streams, batch)
                layers = forward.layers(alone=not streams)
        else:
            self._postprocess(batch)
        self._open_prefill = None
        if not streams:
            self._turns.owe_nothing()

    def _take_turn(self, streams: list[Sequence], prefill: Batch) -> list[Sequence]:
        """Decode until the streams have caught up. Returns those that can go on."""
        self._mid_pass = prefill.members
        while (streams := self._able_to_decode(streams)) and self._turns.decode_is_due():
            self._decode(streams, beside_prefill=True)
        self._mid_pass = []
        return streams

    def _able_to_decode(self, streams: list[Sequence]) -> list[Sequence]:
        """A pass cannot be preempted, so streams that outgrow memory wait until it has ended."""
        if not self._memory.fits(self._demand()):
            return []
        return [sequence for sequence in streams if not sequence.finish_reason]

    def _goes_on(self, batch: Batch) -> bool:
        """After a layer. False if every sequence of the batch has been cancelled."""
        if batch.forward.account == "decode" and self._inbox.empty():
            return True  # only a message ends a sequence in mid-pass, and is answered at once
        self._take_messages()
        if all(sequence.finish_reason for sequence in batch.members):
            self._abandon(batch)
            return False
        self._after_layer(batch, batch.forward.layers_done)
        return True

    def _after_layer(self, batch: Batch, layers_done: int) -> None:
        """Report each prefill's progress, and answer the requests that were cancelled."""
        for sequence, feed in zip(batch.members, batch.forward.feeds, strict=True):
            if sequence.finish_reason and sequence in self._admitted:
                self._finish(sequence)  # its rows stay in the pass; `_postprocess` saves its state
            elif not (sequence.finish_reason or feed.decodes or sequence.preempted):
                self._report_progress(sequence, len(feed.ids), layers_done)
        self._retire()

    def _abandon(self, batch: Batch) -> None:
        self._end_layers(batch)
        for sequence in batch.members:
            self._states.end(sequence, whole=False)
        self._paused.hold(batch)
        self._retire()

    def _end_layers(self, batch: Batch) -> None:
        """Most of a prefill's working space is free now, and the prefix cache may have it."""
        if batch is self._open_prefill:
            demand = Demand(self._demand().lengths)
            self._memory.make_room(demand, batch.forward.nbytes, give_back=False)

    def _start_over(self) -> None:
        """After a failed allocation, no state can be trusted. The tokens can, so none is lost."""
        self._open_prefill, self._mid_pass = None, []
        self._paused.drop()
        for sequence in self._admitted:
            if sequence.started:
                sequence.preempt()
        self._memory.recover()

    # Postprocess

    def _postprocess(self, batch: Batch) -> None:
        forward = batch.forward
        outputs = forward.finish()
        self._counter.count_pass(forward.account, forward.routes)
        for sequence, output in zip(batch.members, outputs, strict=True):
            if scores := sequence.score(forward.logits_in_blocks(output.rows)):
                self._send(scores)
        self._end_layers(batch)
        self._choosing = True
        for sequence, feed, output in zip(batch.members, forward.feeds, outputs, strict=True):
            own_routes = forward.routes[:, output.rows]
            if feed.decodes:
                tokens = sequence.after_decode(feed.ids[1:], output.logits, own_routes)
            else:
                tokens = sequence.after_prefill(output.logits, own_routes)
                self._keep_prefill(sequence, output)
            self._emit(tokens)
        self._choosing = False
        self._drafter.observe(batch)
        for sequence in batch.members:
            if sequence not in self._admitted:  # it was cancelled during the pass
                self._states.end(sequence, whole=True)
        self._retire()
        self._states.save_if_due(s for s in self._admitted if s not in self._mid_pass)

    def _keep_prefill(self, sequence: Sequence, output: Output) -> None:
        if sequence.are_finite(output.logits):
            last = output.logits[-1] if len(output.logits) else None
            self._states.prefilled(sequence, output.forks, last)

    def _retire(self) -> None:
        """End the finished sequences.

        State is saved before Finished is sent, because the caller may then close the engine.
        """
        for sequence in [s for s in self._admitted if s.finish_reason and s not in self._mid_pass]:
            self._states.end(sequence, whole=True)
            self._finish(sequence)

    # Messages

    def _take_messages(self, block: bool = False) -> None:
        while block or not self._inbox.empty():
            block, message = False, self._inbox.get()
            if isinstance(message, Submit):
                self._waiting.append(message)
            elif isinstance(message, Cancel):
                self._cancel(message)
            else:
                self._answer_now(message)

    def _answer_now(self, order: AnswerNow) -> None:
        for sequence in self._admitted:
            if sequence.submit.request == order.request and sequence.thinking_limit:
                sequence.thinking_limit.spend()
        for place, submit in enumerate(list(self._waiting)):
            if submit.request == order.request and submit.thinking:
                self._waiting[place] = submit._replace(thinking=submit.thinking._replace(budget=0))

    def _cancel(self, cancel: Cancel) -> None:
        request = cancel.request
        for sequence in self._admitted:
            if sequence.submit.request == request:
                sequence.finish_reason = "stop" if cancel.answered else "cancelled"
        for submit in [submit for submit in self._waiting if submit.request == request]:
            self._waiting.remove(submit)
            self._send(Finished(request, "cancelled", Counts({}, ()), {}, Recording(None, None)))

    def _emit(self, tokens: list[Token]) -> None:
        for token in tokens:
            self._send(token)

    def _report_progress(self, sequence: Sequence, rows: int, layers_done: int) -> None:
        layers, cached = self._runtime.family.layers, sequence.cached_tokens
        done = (sequence.state.length - cached) * layers + rows * layers_done
        total = (len(sequence.tokens) - cached) * layers
        self._send(Progress(sequence.submit.request, done, total, cached))

    def _finish(self, sequence: Sequence) -> None:
        self._admitted.remove(sequence)
        self._memory.request_ended()
        request, reason = sequence.submit.request, sequence.finish_reason or "cancelled"
        counts, usage = self._counts(sequence), self._counter.take_usage()
        self._send(Finished(request, reason, counts, usage, sequence.recording(), sequence.error))

    def _counts(self, sequence: Sequence) -> Counts:
        counts = self._counter.since(sequence.counters_at_start)
        return counts._replace(totals={**counts.totals, **sequence.own_totals})
