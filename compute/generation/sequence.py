"""One request as compute sees it: its tokens, its state, and its next token."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from deltafin_pipe.compute.backends.base import Ids
from deltafin_pipe.compute.forward import Feed
from deltafin_pipe.compute.layers.state import State
from deltafin_pipe.compute.messages import Choice, Recording, Submit, Token
from deltafin_pipe.compute.sampling import Sampler, log_probabilities
from deltafin_pipe.readers.ipc.messages import Counters
from deltafin_pipe.readers.tensors import Floats
from deltafin_pipe.readers.util.errors import DeltafinError, ModelError

_NOT_FINITE = (
    "the model gave logits that are not finite, so its weights are probably damaged: "
    "run `deltafin-pipe verify`, or download it again"
)


class Sequence:
    def __init__(self, submit: Submit, counters: Counters, agree: Callable[[int], int]) -> None:
        """`agree` has the last word on whatever is decided from the logits."""
        self.submit, self.counters_at_start, self._agree = submit, counters, agree
        self.tokens = list(submit.prompt)
        self.choices: list[Choice] = []
        self.state = State()
        self.seed = submit.spare_seed if submit.sampling.seed is None else submit.sampling.seed
        self.cached_tokens = 0
        self.finish_reason: str | None = None
        self.error: DeltafinError | None = None
        self._given = len(self.tokens)  # the prompt, and what was replayed
        self._digest = hashlib.sha256()
        self._routes: list[Ids] = []
        self._logits: list[Floats] = []

    @property
    def prefilling(self) -> bool:
        return self.state.length < self._given

    @property
    def unanswered(self) -> bool:
        return self.finish_reason not in ("stop", "length")

    @property
    def state_bytes(self) -> int:
        return self.state.nbytes

    def replay(self, seed: int | None, choices: list[Choice]) -> list[Token]:
        """Take over what an earlier run of the same request had generated."""
        self.seed = seed
        tokens = [self._append(choice) for choice in choices[: self.submit.max_new]]
        self._given = len(self.tokens)
        return [token._replace(replayed=True) for token in tokens]

    def start_from(self, state: State) -> None:
        self.state, self.cached_tokens = state, min(state.length, len(self.submit.prompt))

    def feed(self, most: int) -> Feed:
        start, submit = self.state.length, self.submit
        ids = self.tokens[start : start + most]
        logits = len(ids) if submit.record_logits else int(start + len(ids) == len(self.tokens))
        fork = submit.keep_at - start if start < submit.keep_at < start + len(ids) else 0
        return Feed(self.state, ids, logits, fork)

    def are_finite(self, logits: Floats) -> bool:
        return bool(self._agree(int(np.isfinite(logits).all())))

    def advance(self, logits: Floats, routes: Ids) -> Token | None:
        """Take the outcome of a pass. There is a token unless more of the prompt is left."""
        if not self.are_finite(logits):
            self.finish_reason, self.error = "error", ModelError(_NOT_FINITE)
            return None
        if self.submit.record_routes:
            self._routes.append(routes)
        if self.submit.record_logits:
            self._logits.append(logits)
        return None if self.prefilling else self.choose(logits[-1])

    def choose(self, logits: Floats) -> Token:
        submit, row = self.submit, np.ascontiguousarray(logits)
        self._digest.update(row.data)
        token = Sampler(replace(submit.sampling, seed=self.seed)).choose(row, len(self.tokens))
        token = self._agree(token)
        if submit.logprobs is None:
            return self._append(Choice(token, None, ()))
        return self._append(Choice(token, *log_probabilities(row, token, submit.logprobs)))

    def recording(self) -> Recording:
        return Recording(
            np.concatenate(self._routes, axis=1) if self._routes else None,
            np.concatenate(self._logits) if self._logits else None,
        )

    def _append(self, choice: Choice) -> Token:
        self.tokens.append(choice.token)
        self.choices.append(choice)
        if choice.token in self.submit.stop_ids:
            self.finish_reason = "stop"
        elif len(self.choices) >= self.submit.max_new:
            self.finish_reason = "length"
        return Token(self.submit.request, *choice, self._digest.hexdigest(), time.monotonic())
