"""When a sequence's state is kept, and which kept state a new sequence starts from.

Without a folder, all of it follows from the calls alone. With one, the clock decides when files
are written, and the files decide what `begin` and `recall` find.
"""

import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass

from xxhash import xxh3_128_hexdigest

from deltafin_pipe.compute.backends.base import Backend
from deltafin_pipe.compute.generation.sequence import Sequence
from deltafin_pipe.compute.layers.state import State
from deltafin_pipe.compute.messages import Keeping, Submit, Token
from deltafin_pipe.compute.sampling import penalties
from deltafin_pipe.compute.state.files import Answer
from deltafin_pipe.compute.state.folder import StateFolder
from deltafin_pipe.compute.state.prefix_cache import PrefixCache
from deltafin_pipe.compute.state.snapshot import Label, Tokens, as_tokens, capture
from deltafin_pipe.readers.tensors import Floats

_WORK_PER_SAVE = 50  # so that saving takes 2% of the time
_WRITE_RATE = 2_000_000  # bytes a second on average, to spare the SSD


@dataclass
class _Trail:
    """What a running sequence has left so far."""

    answer: str  # the name of its file
    landmark: Tokens | None = None  # the state that its next turn is surest to use
    # States on the way, each of which the next one replaces.
    in_memory: Tokens | None = None
    in_folder: Tokens | None = None


class StateManager:
    def __init__(self, ops: Backend, keeping: Keeping) -> None:
        self._ops, self.prefix_cache = ops, PrefixCache(keeping.memory)
        self._folder = StateFolder(keeping.saved) if keeping.saved else None
        self._trails: dict[Sequence, _Trail] = {}
        self._next_save = 0.0

    def begin(self, sequence: Sequence) -> list[Token]:
        """Take a new sequence on. If it resumes an answer, these are its tokens so far."""
        submit = sequence.submit
        if submit.records or not (self._folder or self.prefix_cache.budget):
            return []
        key, taken = _request_key(submit), {trail.answer for trail in self._trails.values()}
        trail = self._trails[sequence] = _Trail(f"{key}-{secrets.token_hex(4)}")
        if submit.resume and self._folder and (found := self._folder.longest_answer(key, taken)):
            trail.answer, answer = found
            return sequence.replay(answer.seed, answer.choices)
        return []

    def recall(self, sequence: Sequence) -> Floats | None:
        """Give it the longest kept state. If that leaves nothing to feed, these are its logits."""
        if sequence not in self._trails:
            return None
        tokens = as_tokens(sequence.tokens)
        reach, snapshot = self.prefix_cache.best(tokens)
        if self._folder and (found := self._folder.best(tokens, reach)):
            reach, snapshot = found
        if snapshot is None or not reach:
            return None
        sequence.start_from(snapshot.restore(self._ops, reach))
        if reach > len(sequence.submit.prompt) and snapshot.fixed:
            self._trails[sequence].in_folder = snapshot.tokens
        return snapshot.logits if reach == len(tokens) else None

    def prefilled(self, sequence: Sequence, fork: State | None, logits: Floats | None) -> None:
        """After a pass over part of its prompt, or with `logits` over the last of it."""
        if not (trail := self._trails.get(sequence)):
            return
        state, prompt = sequence.state, len(sequence.submit.prompt)
        if fork:
            self._keep(sequence, fork, lasting=True)
        if state.length in (prompt, sequence.submit.keep_at):
            self._keep(sequence, state, logits, lasting=True)
        elif state.length < prompt:
            self._keep(sequence, state, in_folder=False)
        if self._folder and logits is not None and not sequence.finish_reason:
            self._folder.put_answer(trail.answer, Answer(sequence.seed, sequence.choices))

    def save_if_due(self, running: Iterable[Sequence]) -> None:
        """Between passes."""
        began, size = time.monotonic(), 0
        if not self._folder or began < self._next_save:
            return
        for sequence in running:
            if sequence in self._trails and sequence.state.length:
                self._keep(sequence, sequence.state, in_memory=False)
                size += sequence.state_bytes
        ended = time.monotonic()
        self._next_save = ended + max(_WORK_PER_SAVE * (ended - began), size / _WRITE_RATE)

    def end(self, sequence: Sequence, whole: bool) -> None:
        """`whole` is false in the middle of a pass, which leaves `fixed` arrays of no use."""
        if not (trail := self._trails.get(sequence)):
            return
        state = sequence.state
        if state.length and not sequence.error and (whole or state.rewindable):
            self._keep(sequence, state, lasting=not sequence.prefilling)
        if self._folder and not sequence.unanswered and not sequence.prefilling:
            self._folder.remove_answer(trail.answer)
        del self._trails[sequence]

    def _keep(
        self,
        sequence: Sequence,
        state: State,
        logits: Floats | None = None,
        *,
        lasting: bool = False,
        in_memory: bool = True,
        in_folder: bool = True,
    ) -> None:
        trail, tokens = self._trails[sequence], as_tokens(sequence.tokens[: state.length])
        label = Label(tokens, state.rewindable, logits is not None)
        folder = self._folder if in_folder else None
        cache, write = in_memory and self.prefix_cache.wants(label), folder and folder.wants(label)
        snapshot = capture(self._ops, state, tokens, logits) if cache or write else None
        if snapshot and cache:
            if trail.in_memory is not None:
                self.prefix_cache.remove(trail.in_memory)
            self.prefix_cache.put(snapshot, spare=trail.landmark)
            trail.in_memory = None if lasting else tokens
        if lasting and trail.landmark is None:
            trail.landmark = tokens
        if folder:
            # In this order, a crash at any point leaves an answer together with its state.
            written = snapshot and write and folder.put(snapshot)
            if state.length > len(sequence.submit.prompt) and sequence.unanswered:
                folder.put_answer(trail.answer, Answer(sequence.seed, sequence.choices))
            if written:
                if trail.in_folder is not None:
                    folder.remove(trail.in_folder)
                trail.in_folder = None if lasting else tokens
                folder.trim()


def _request_key(submit: Submit) -> str:
    """Of all that decides the answer, apart from its length."""
    s = submit.sampling
    filters = [float(value) for value in (s.temperature, s.top_p, s.top_k, s.min_p)]
    facts = list(submit.prompt), filters, s.seed, sorted(submit.stop_ids)
    # Saved answers have this in their names, so a rule that is not in use must not change it.
    rules = penalties(s), sorted(s.logit_bias.items()), submit.grammar and submit.grammar.source
    key = (facts, submit.logprobs, rules) if any(rules) else (facts, submit.logprobs)
    return xxh3_128_hexdigest(repr(key).encode())
