"""One request as compute sees it: its tokens, its state, and its next token."""

import hashlib
import time

import numpy as np

from deltafin_pipe.compute.backends.base import Ids
from deltafin_pipe.compute.families.base import State
from deltafin_pipe.compute.forward import Feed
from deltafin_pipe.compute.messages import Recording, Submit, Token
from deltafin_pipe.compute.sampling import Sampler, log_probabilities
from deltafin_pipe.readers.messages import Counters
from deltafin_pipe.readers.tensors import Floats


class Sequence:
    def __init__(self, submit: Submit, counters: Counters) -> None:
        self.submit, self.counters_at_start = submit, counters
        self.tokens = list(submit.prompt)
        self.state = State()
        self.finish_reason: str | None = None
        self._sampler = Sampler(submit.sampling)
        self._digest = hashlib.sha256()
        self._routes: list[Ids] = []
        self._logits: list[Floats] = []

    @property
    def prefilling(self) -> bool:
        return self.state.length < len(self.submit.prompt)

    def feed(self, most: int) -> Feed:
        ids = self.tokens[self.state.length : self.state.length + most]
        reaches_end = self.state.length + len(ids) == len(self.tokens)
        return Feed(self.state, ids, len(ids) if self.submit.record_logits else int(reaches_end))

    def advance(self, logits: Floats, routes: Ids) -> Token | None:
        """Take the outcome of a pass. There is a token unless more of the prompt is left."""
        submit = self.submit
        if submit.record_routes:
            self._routes.append(routes)
        if submit.record_logits:
            self._logits.append(logits)
        if self.prefilling:
            return None
        row = np.ascontiguousarray(logits[-1])
        self._digest.update(row.data)
        token = self._sampler.choose(row, len(self.tokens))
        self.tokens.append(token)
        if token in submit.stop_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) - len(submit.prompt) >= submit.max_new:
            self.finish_reason = "length"
        logprob, top = None, []
        if submit.logprobs is not None:
            logprob, top = log_probabilities(row, token, submit.logprobs)
        digest = self._digest.hexdigest()
        return Token(submit.request, token, logprob, top, digest, time.monotonic())

    def recording(self) -> Recording:
        return Recording(
            np.concatenate(self._routes, axis=1) if self._routes else None,
            np.concatenate(self._logits) if self._logits else None,
        )
