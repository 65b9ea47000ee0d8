"""When a sequence's state is kept, and which kept state a new sequence starts from.

Without a state folder, every decision follows from the calls alone, so several ranks decide alike.
With a folder, the clock decides when files are written, and the files decide what is found.
"""

import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from xxhash import xxh3_128_hexdigest

from deltafin_pipe.compute.backends.base import Backend
from deltafin_pipe.compute.images import marked
from deltafin_pipe.compute.layers.state import State
from deltafin_pipe.compute.messages import CheckpointAt, StateDir, Submit, Token
from deltafin_pipe.compute.sampling import penalties, rules_in_use
from deltafin_pipe.compute.sequence import Sequence
from deltafin_pipe.compute.state.arithmetic import arithmetic
from deltafin_pipe.compute.state.files import SavedAnswer
from deltafin_pipe.compute.state.folder import StateFolder
from deltafin_pipe.compute.state.prefix_cache import PrefixCache
from deltafin_pipe.compute.state.snapshot import (
    Label,
    Tokens,
    as_tokens,
    capture,
    common_prefix,
    snapshot_bytes,
)
from deltafin_pipe.readers.tensors import Floats

_WORK_PER_SAVE = 50  # so that saving takes 2% of the time
_WRITE_RATE = 2_000_000  # bytes a second on average, to spare the SSD
_MIN_SHARED = 128  # tokens: a shorter prefix is not worth a copy of the recurrent state
# These have fixed places in the key of a saved answer. Any other rule joins it while it is in use.
_PLACED_RULES = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


@dataclass
class _Kept:
    """The states that have been kept for a running sequence. Each is known by its tokens."""

    answer: str  # the name of the sequence's answer file
    turn: Tokens | None = None  # the state that the conversation's next turn likely starts from
    shared: Tokens | None = None  # the state that other conversations start from
    # The latest intermediate state in each place. The sequence's next state there replaces it.
    in_memory: Tokens | None = None
    in_folder: Tokens | None = None

    @property
    def protected(self) -> list[Tokens]:
        """The states that the sequence's later states must not evict from the prefix cache."""
        return [tokens for tokens in (self.shared, self.turn) if tokens is not None]


class StateManager:
    def __init__(self, ops: Backend, prefix_cache: PrefixCache, saved: StateDir | None) -> None:
        self._ops, self.prefix_cache = ops, prefix_cache
        self._folder = StateFolder(saved, arithmetic(ops)) if saved else None
        self._kept: WeakKeyDictionary[Sequence, _Kept] = WeakKeyDictionary()
        self._next_save = 0.0

    def begin(self, sequence: Sequence) -> list[Token]:
        """Register a new sequence. If it resumes a saved answer, return that answer's tokens."""
        submit = sequence.submit
        if submit.records or not (self._folder or self.prefix_cache.limit):
            return []
        key, taken = _request_key(submit), {kept.answer for kept in self._kept.values()}
        kept = self._kept[sequence] = _Kept(f"{key}-{secrets.token_hex(4)}")
        if submit.resume and self._folder and (found := self._folder.longest_answer(key, taken)):
            kept.answer, answer = found
            return sequence.replay(answer.seed, answer.choices)
        return []

    def match_prefix(self, sequence: Sequence) -> Floats | None:
        """Start a sequence from its longest kept prefix.

        Returns the kept logits if the prefix covers all of the sequence's tokens.
        """
        if not (kept := self._kept.get(sequence)):
            sequence.checkpoint_at = CheckpointAt()
            return None
        tokens = as_tokens(sequence.marked_tokens)
        cached, snapshot = self.prefix_cache.best(tokens)
        if self._folder and snapshot:  # so that its file is still there after a restart
            self._folder.touch(snapshot.tokens)
        if self._folder and (found := self._folder.best(tokens, cached)):
            cached, snapshot = found
        sequence.checkpoint_at = sequence.checkpoint_at._replace(
            shared=self._shared_length(sequence, cached)
        )
        if snapshot is None or not cached:
            return None
        sequence.start_from(snapshot.restore(self._ops, cached))
        if snapshot.fixed and cached > len(sequence.submit.prompt):  # saved in mid-answer
            kept.in_folder = snapshot.tokens
        elif snapshot.fixed and cached == sequence.submit.checkpoint_at.shared:
            kept.shared = snapshot.tokens
        return snapshot.logits if cached == len(tokens) else None

    def _shared_length(self, sequence: Sequence, cached: int) -> int:
        """The position beyond `cached` at which to keep a state for other conversations, or 0.

        The position is normally the end of a chat's system prompt and tools. If an earlier prompt
        shares a much longer prefix, later ones probably will too, so that prefix's end is used.
        So is the end of an image that a question follows, if that saves more: others may follow it.
        """
        prompt, preamble = as_tokens(sequence.marked_prompt), sequence.submit.checkpoint_at.shared
        labels = self.prefix_cache.near(prompt)
        labels += self._folder.near(prompt) if self._folder else []
        lengths = [common_prefix(old.tokens, prompt) for old in labels if not old.rewindable]
        common = max((length for length in lengths if length < len(prompt)), default=0)
        length = preamble if preamble >= cached + _MIN_SHARED else cached
        if common >= max(cached, preamble) + _MIN_SHARED:
            length = common
        image = max((i.stop for i in sequence.submit.images if i.before_question), default=0)
        if image - length > length - cached:
            return image
        return length if length > cached else 0

    def prefilled(self, sequence: Sequence, forks: Iterable[State], logits: Floats | None) -> None:
        """Keep a sequence's states after a prefill pass. Only the last pass has `logits`."""
        if sequence not in self._kept:
            return
        state, prompt = sequence.state, len(sequence.submit.prompt)
        for fork in forks:
            self._keep(sequence, fork, lasting=True)
        if state.length in (prompt, *sequence.checkpoint_at):
            self._keep(sequence, state, logits, lasting=True)
        elif state.length < prompt:
            self._keep(sequence, state, in_folder=False)
        if logits is not None and not sequence.finish_reason:
            self._save_answer(sequence)

    def save_if_due(self, running: Iterable[Sequence]) -> None:
        """Between passes: write the running sequences' states, so that they can be resumed."""
        began, size = time.monotonic(), 0
        if not self._folder or began < self._next_save:
            return
        for sequence in running:
            if sequence in self._kept and sequence.state.length:
                self._keep(sequence, sequence.state, in_memory=False)
                size += sequence.state.nbytes
        ended = time.monotonic()
        self._next_save = ended + max(_WORK_PER_SAVE * (ended - began), size / _WRITE_RATE)

    def set_aside(self, sequence: Sequence) -> None:
        """Cache a sequence's state before preemption, which may spare it a second prefill."""
        if sequence in self._kept and sequence.state.length:
            self._keep(sequence, sequence.state, in_folder=False)

    def end(self, sequence: Sequence, whole: bool) -> None:
        """Keep a sequence's final state, and forget the sequence.

        `whole` is false in the middle of a pass, when a recurrent state is unusable.
        """
        if not (kept := self._kept.get(sequence)):
            return
        state = sequence.state
        if state.length and not sequence.error and (whole or state.rewindable):
            self._keep(sequence, state, lasting=not sequence.prefilling)
        elif sequence.unanswered and sequence.choices:  # the text, at least
            self._save_answer(sequence)
        if self._folder and not sequence.unanswered and not sequence.prefilling:
            self._folder.remove_answer(kept.answer)
        del self._kept[sequence]

    def _save_answer(self, sequence: Sequence) -> None:
        if self._folder:
            answer = SavedAnswer(sequence.sampler.seed, sequence.choices)
            self._folder.put_answer(self._kept[sequence].answer, answer)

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
        """A state that is not `lasting` is replaced by the sequence's next one."""
        kept, tokens = self._kept[sequence], as_tokens(sequence.marked_tokens[: state.length])
        label = Label(tokens, state.rewindable, logits is not None)
        folder = self._folder if in_folder else None
        cache, write = in_memory and self.prefix_cache.wants(label), folder and folder.wants(label)
        at = sequence.checkpoint_at
        is_shared = lasting and state.length == at.shared != at.turn
        is_turn = lasting and not is_shared and kept.turn is None
        if cache:
            if kept.in_memory is not None:
                self.prefix_cache.remove(kept.in_memory)
            size, protected = snapshot_bytes(state, logits), [] if is_turn else kept.protected
            cache = self.prefix_cache.make_room(label, size, protected)
        snapshot = capture(self._ops, state, tokens, logits) if cache or write else None
        if snapshot and cache:
            self.prefix_cache.put(snapshot, is_shared)
            kept.in_memory = None if lasting else tokens
        if is_shared:
            kept.shared = tokens
        elif is_turn:
            kept.turn = tokens
        if folder:
            # In this order, a crash at any point leaves an answer together with its state.
            written = snapshot and write and folder.put(snapshot)
            if state.length > len(sequence.submit.prompt) and sequence.unanswered:
                self._save_answer(sequence)
            if written:
                if kept.in_folder is not None:
                    folder.remove(kept.in_folder)
                kept.in_folder = None if lasting else tokens
                folder.trim()


def _request_key(submit: Submit) -> str:
    """A hash of everything that decides the answer, apart from its length."""
    s = submit.sampling
    filters = [float(value) for value in (s.temperature, s.top_p, s.top_k, s.min_p)]
    facts = marked(submit.prompt, submit.images), filters, s.seed, sorted(submit.stop_ids)
    # Saved answers are named by this hash, so a rule that is not in use must not change the hash.
    rules = penalties(s), sorted(s.logit_bias.items()), submit.grammar and submit.grammar.source
    key: list[object] = [facts, submit.logprobs, *([rules] if any(rules) else [])]
    key += sorted(rule for rule in rules_in_use(s).items() if rule[0] not in _PLACED_RULES)
    if submit.thinking and submit.thinking.budget is not None:
        key.append(("thinking_budget", submit.thinking.budget))
    return xxh3_128_hexdigest(repr(tuple(key)).encode())
