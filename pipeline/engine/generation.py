"""One running request: compute's tokens turned into text, and then into a result."""

import hashlib
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import deltafin_pipe
from deltafin_pipe.compute.messages import (
    Counts,
    Finished,
    Progress,
    PromptScores,
    Recording,
    Submit,
    Token,
)
from deltafin_pipe.engine.forks import unless_forked
from deltafin_pipe.engine.stats import EngineInfo, Timing, build_stats, summary
from deltafin_pipe.engine.supervisor import Supervisor
from deltafin_pipe.readers.ipc.messages import Failed
from deltafin_pipe.text import CallFragment, Delta, ReplyStream, ToolCall
from deltafin_pipe.util.errors import EngineError
from deltafin_pipe.util.logs import log
from deltafin_pipe.util.progress import OnProgress

Score = tuple[float, list[tuple[int, float]]]
"""A token's log-probability, and the best tokens at its position as (id, logprob)."""
_Message = Progress | PromptScores | Token | Finished | Failed


@dataclass(frozen=True, kw_only=True)
class Piece:
    """What one token adds. Text may lag behind; the last piece, with no token, has the rest.

    The scores of the prompt, if they were asked for, come first in a piece with no token.
    """

    token: int | None
    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
    call_fragments: tuple[CallFragment, ...] = ()  # parts of tool calls, as they are generated
    prompt_logprobs: list[Score] | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    prompt_ids: list[int]
    ids: list[int]  # with the stop token, if the model gave one
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: str  # "stop", "length" or "cancelled"
    logprobs: list[list[tuple[int, float]]] | None  # for each token, the best as (id, logprob)
    logits_sha256: str  # of the float32 logits of every token but those replayed
    stats: dict[str, Any]
    stop_string: str | None = None  # the one that ended the text
    prompt_logprobs: list[Score] | None = None  # for each of the prompt's tokens after the first


class Generation:
    """Made by `Engine.stream`. Iterate over it for pieces, or call `result`.

    Leaving its `with` block cancels it, and so does dropping it.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        info: EngineInfo,
        submit: Submit,
        reply: ReplyStream,
        progress: OnProgress | None,
    ) -> None:
        self._supervisor, self._info, self._submit = supervisor, info, submit
        self._reply, self._progress = reply, progress
        self._messages: SimpleQueue[_Message] = SimpleQueue()
        # Without it, a second consumer could block after the last message.
        self._taking = threading.RLock()
        self._pieces: list[Piece] = []
        self.times: list[float] = []  # when each new token was chosen, by `time.monotonic`
        self.cached_tokens = 0  # of the prompt, whose saved state was reused
        self._replayed = 0
        self._scores: list[Score] | None = None
        self._digest = hashlib.sha256().hexdigest()
        self._counts = Counts({}, ())
        self._finished: Finished | None = None
        self._submitted = time.monotonic()
        supervisor.submit(submit, self._messages.put)
        self._cancel = unless_forked(supervisor.cancel)
        self._answer_now = unless_forked(supervisor.answer_now)
        self._if_dropped = weakref.finalize(self, self._cancel, submit.request)

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def cancel(self) -> None:
        """Stops within a layer. Any thread may call it; `result` then has what was generated."""
        if not self._finished:
            self._cancel(self._submit.request, self._reply.stopped)

    def answer_now(self) -> None:
        """Ends the thinking at the next token, and the answer follows. Any thread may call it."""
        if not self._finished:
            self._answer_now(self._submit.request)

    def __iter__(self) -> Iterator[Piece]:
        while True:
            with self._taking:
                if self._finished:
                    return
                if piece := self._take(self._messages.get()):
                    self._pieces.append(piece)
            if piece:
                yield piece

    def result(self) -> Result:
        """Wait for the request to end, and return all that it generated."""
        for _ in self:
            pass
        pieces, tokens = self._pieces, [p for p in self._pieces if p.token is not None]
        reason = self._finished.reason if self._finished else "cancelled"
        wants_logprobs = self._submit.logprobs is not None
        return Result(
            prompt_ids=list(self._submit.prompt),
            ids=[piece.token for piece in pieces if piece.token is not None],
            text="".join(piece.text for piece in pieces),
            reasoning="".join(piece.reasoning for piece in pieces),
            tool_calls=[call for piece in pieces for call in piece.tool_calls],
            finish_reason="stop" if self._reply.stopped else reason,
            logprobs=[list(piece.top_logprobs) for piece in tokens] if wants_logprobs else None,
            logits_sha256=self._digest,
            stats=self._stats(),
            stop_string=self._reply.stop_string,
            prompt_logprobs=self._scores,
        )

    def _stats(self) -> dict[str, Any]:
        timing = Timing(deltafin_pipe._STARTED, self._submitted, self.times)
        drives = self._supervisor.monitor.drives
        images = [image.tokens for image in self._submit.images]
        return build_stats(self._info, self._counts, timing, drives, self._replayed, images)

    def routes(self) -> list[list[list[int]]]:
        """With `record_routes`: each layer's experts, for each token of the answer but the last."""
        routes = self.recording().routes
        return [] if routes is None else routes.swapaxes(0, 1)[len(self._submit.prompt) :].tolist()

    def recording(self) -> Recording:
        """The routes and logits of every position, if the request asked for them."""
        self.result()
        return self._finished.recording if self._finished else Recording(None, None)

    def _take(self, message: _Message) -> Piece | None:
        if isinstance(message, Failed):
            self._messages.put(message)  # so that a later call raises too
            raise EngineError(message.reason)
        if isinstance(message, Finished) and message.error and not self._reply.stopped:
            self._messages.put(message)
            raise message.error
        if isinstance(message, PromptScores):
            self._scores = [(choice.logprob or 0.0, list(choice.top)) for choice in message.choices]
            return Piece(token=None, **Delta()._asdict(), prompt_logprobs=self._scores)
        if isinstance(message, Finished):
            self._finished, self._counts = message, message.counts
            self._if_dropped.detach()
            log.info(
                "answered", **summary(self._stats(), len(self._submit.prompt), len(self.times))
            )
            rest = self._reply.finish()
            return Piece(token=None, **rest._asdict()) if any(rest) else None
        if isinstance(message, Progress):
            self.cached_tokens = message.cached
            if self._progress:
                self._progress(message.done, message.total)
            return None
        if self._reply.stopped:  # compute ran ahead of the stop string
            return None
        if message.replayed:
            self._replayed += 1
        else:
            self.times.append(message.time)
        self._digest = message.digest
        delta = self._reply.push(message.token)
        if self._reply.stopped:
            self.cancel()
        return Piece(
            token=message.token,
            **delta._asdict(),
            logprob=message.logprob,
            top_logprobs=tuple(message.top),
        )
