"""One request as compute sees it: its tokens, its state, and its next token."""

import hashlib
import time
from collections import Counter, abc
from typing import NamedTuple

import numpy as np

from deltafin_pipe.compute.backends.base import Ids
from deltafin_pipe.compute.forward import Feed, Forward, Routes
from deltafin_pipe.compute.grammar import GrammarProcessor
from deltafin_pipe.compute.images import marked
from deltafin_pipe.compute.layers.state import State
from deltafin_pipe.compute.messages import (
    ChosenToken,
    Phase,
    PromptScores,
    Recording,
    Submit,
    Token,
)
from deltafin_pipe.compute.sampling import Sampler, log_probabilities
from deltafin_pipe.compute.thinking import ThinkingLimit
from deltafin_pipe.compute.vision import SequenceImages
from deltafin_pipe.readers.ipc.messages import Counters
from deltafin_pipe.readers.tensors import Floats
from deltafin_pipe.util.errors import DeltafinError, InputError, ModelError

Agree = abc.Callable[[int], int]
"""Takes this rank's decision and gives rank 0's. On one machine, they are the same."""

_FAILED = -1  # in place of a token
_NOT_FINITE = (
    "the model gave logits that are not finite, so its weights are probably damaged: "
    "run `deltafin-pipe verify`, or download it again"
)


class Sequence:
    def __init__(self, submit: Submit, counters: Counters, agree: Agree) -> None:
        self.submit, self.counters_at_start, self._agree = submit, counters, agree
        self.tokens = list(submit.prompt)
        self.images = SequenceImages(submit.images)
        self.marked_prompt = marked(submit.prompt, submit.images)
        self.choices: list[ChosenToken] = []
        self.state = State()
        self.checkpoint_at = submit.checkpoint_at  # where the state is kept for other requests
        self.cached_tokens = 0
        self.started = False  # memory has been set aside for the sequence
        self.preempted = False  # the sequence has been preempted at least once
        self.finish_reason: str | None = None
        self.error: DeltafinError | None = None
        self._grammar = GrammarProcessor(submit.grammar) if submit.grammar else None
        self.thinking_limit = ThinkingLimit(submit.thinking) if submit.thinking else None
        self.sampler = Sampler(submit.sampling, submit.prompt, self._grammar, self.thinking_limit)
        if self.sampler.seed is None:
            self.sampler.seed = submit.spare_seed
        self._accepted = 0  # how many of the choices the sampler has been told of
        self._prefill_length = len(self.tokens)  # how many tokens to prefill
        self._digest = hashlib.sha256()
        self._drafted: Counter[str] = Counter()
        self._scores: list[ChosenToken] | None = None if submit.prompt_logprobs is None else []
        self._routes: list[Ids] = []
        self._logits: list[Floats] = []

    @property
    def marked_tokens(self) -> list[int]:
        """Its key in the prefix cache: the tokens, with each image's replaced by a digest."""
        return self.marked_prompt + self.tokens[len(self.marked_prompt) :]

    @property
    def largest_image(self) -> int:
        """The tokens of the largest image that it has yet to prefill, or 0."""
        return self.images.largest(self.state.length, len(self.tokens))

    @property
    def prefilling(self) -> bool:
        return self.state.length < self._prefill_length

    @property
    def phase(self) -> Phase:
        return "queued" if not self.started else "prefill" if self.prefilling else "decode"

    @property
    def unanswered(self) -> bool:
        return self.finish_reason not in ("stop", "length")

    @property
    def tokens_left(self) -> int:
        return self.submit.max_new - len(self.choices)

    @property
    def own_totals(self) -> dict[str, int]:
        """The statistics of this request alone. All other statistics cover the whole engine."""
        drafted = {f"draft.{name}": count for name, count in self._drafted.items()}
        return {"prefill.cached_tokens": self.cached_tokens, **drafted}

    # Starting

    def replay(self, seed: int | None, choices: list[ChosenToken]) -> list[Token]:
        """Take over what an earlier run of the same request had generated."""
        self.sampler.seed = seed
        tokens = [self._append(choice) for choice in choices[: self.submit.max_new]]
        self._prefill_length = len(self.tokens)
        return [token._replace(replayed=True) for token in tokens]

    def start_from(self, state: State) -> None:
        self.state = state
        if not self.preempted:
            self.cached_tokens = min(state.length, len(self.submit.prompt))

    def preempt(self) -> None:
        """Drop the state. The next prefill covers the answer so far as well."""
        self.state, self._prefill_length = State(), len(self.tokens)
        self.started, self.preempted = False, True
        for partial in (self._scores or [], self._routes, self._logits):
            partial.clear()

    # Before a pass

    def prefill_feed(self, most: int) -> Feed:
        start = self.state.length
        ids = self.tokens[start : start + most]
        end = start + len(ids)
        logits = len(ids) if self.submit.record_logits else int(end == len(self.tokens))
        forks = tuple(at - start for at in sorted(set(self.checkpoint_at)) if start < at < end)
        return Feed(self.state, ids, logits, forks, images=self.images)

    def decode_feed(self, draft: abc.Sequence[int]) -> Feed:
        if draft:
            self.state.begin_tentative()
        return Feed(self.state, [self.tokens[-1], *draft], 1 + len(draft), decodes=True)

    def forced_tokens(self) -> list[int]:
        """The next tokens, as far as the thinking budget or the grammar leaves no choice."""
        try:
            self._update_sampler()
            closing = self.thinking_limit.forced() if self.thinking_limit else []
            return closing or (self._grammar.forced() if self._grammar else [])
        except InputError:  # `_sample` will get the same error, and report it
            return []

    # After a pass

    def score(self, blocks: abc.Iterable[Floats]) -> PromptScores | None:
        """Collect a prefill pass's prompt logprobs, if asked for. The last pass returns all."""
        scores, prompt, count = self._scores, self.submit.prompt, self.submit.prompt_logprobs or 0
        if scores is None or self.finish_reason:
            return None
        for logits in blocks:
            if not self._check_finite(logits):
                return None
            following = prompt[len(scores) + 1 : len(scores) + 1 + len(logits)]
            for row, token in zip(logits, following, strict=False):
                scores.append(ChosenToken(token, *log_probabilities(row, token, count)))
        if self.prefilling:
            return None
        self._scores = None
        return PromptScores(self.submit.request, scores)

    def after_prefill(self, logits: Floats, routes: Routes) -> list[Token]:
        """The first token, unless more of the prompt is left."""
        if self.finish_reason or not self._check_finite(logits):
            return []
        self._record(logits, routes)
        return [] if self.prefilling else self.choose(logits[-1])

    def after_decode(self, draft: abc.Sequence[int], logits: Floats, routes: Routes) -> list[Token]:
        """Choose a token from each row until one differs from the draft, and drop the rest."""
        tokens: list[Token] = []
        for row, drafted in zip(logits, [*draft, None], strict=True):
            if self.finish_reason or not self._check_finite(row):
                break
            tokens += self.choose(row)
            if self.tokens[-1] != drafted:
                break
        self.state.commit(max(1, len(tokens)))
        if draft:
            right = sum(new.token == old for new, old in zip(tokens, draft, strict=False))
            self._drafted.update(blocks=1, proposed=len(draft), accepted=right)
        if tokens:
            self._record(logits[: len(tokens)], routes[:, : len(tokens)])
        return tokens

    def choose(self, logits: Floats) -> list[Token]:
        """The token that follows these logits, or none if the sequence ends without it."""
        if not self.tokens_left:
            self.finish_reason = "length"
            return []
        row, count = np.ascontiguousarray(logits), self.submit.logprobs
        token = self._agree(self._sample(row))
        if token == _FAILED:
            self.finish_reason, self.error = "error", self.error or InputError("rank 0 refused it")
            return []
        self._digest.update(row.data)
        if count is None:
            return [self._append(ChosenToken(token, None, ()))]
        return [self._append(ChosenToken(token, *log_probabilities(row, token, count)))]

    def are_finite(self, logits: Floats) -> bool:
        return bool(self._agree(int(np.isfinite(logits).all())))

    def recording(self) -> Recording:
        return Recording(
            np.concatenate(self._routes, axis=1) if self._routes else None,
            np.concatenate(self._logits) if self._logits else None,
        )

    def _check_finite(self, logits: Floats) -> bool:
        if not (finite := self.are_finite(logits)):
            self.finish_reason, self.error = "error", ModelError(_NOT_FINITE)
        return finite

    def _sample(self, logits: Floats) -> int:
        try:
            self._update_sampler()
            return self.sampler.choose(logits, len(self.tokens))
        except InputError as error:
            self.error = error
            return _FAILED

    def _update_sampler(self) -> None:
        """Give the sampler the new tokens. Deferred, so that `_sample` catches grammar errors."""
        for choice in self.choices[self._accepted :]:
            self.sampler.accept(choice.token)
            self._accepted += 1

    def _record(self, logits: Floats, routes: Routes) -> None:
        if self.submit.record_routes:
            self._routes.append(routes.astype(np.intp))
        if self.submit.record_logits:
            self._logits.append(logits)

    def _append(self, choice: ChosenToken) -> Token:
        self.tokens.append(choice.token)
        self.choices.append(choice)
        if choice.token in self.submit.stop_ids:
            self.finish_reason = "stop"
        elif not self.tokens_left:
            self.finish_reason = "length"
        return Token(self.submit.request, *choice, self._digest.hexdigest(), time.monotonic())


class Batch(NamedTuple):
    """A pass and its sequences, in the order of its feeds."""

    members: list[Sequence]
    began: float  # by `time.monotonic`
    forward: Forward
