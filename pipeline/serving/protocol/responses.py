"""A response, as the chunks of a stream and as a whole."""

import time
import uuid
from typing import NamedTuple

from deltafin_pipe.engine.generation import Piece, Result
from deltafin_pipe.serving.protocol.choices import ChatChoice, Json, TextChoice, Tokens
from deltafin_pipe.serving.protocol.requests import Request


class Update(NamedTuple):
    """A choice's next piece or, last, its result."""

    choice: int
    outcome: Piece | Result


def cached_tokens(result: Result) -> int:
    return min(len(result.prompt_ids), int(result.stats["prefill"]["cached_tokens"]))


class Response:
    def __init__(self, request: Request, model: str, tokens: Tokens) -> None:
        self._request, self._model, self._created = request, model, int(time.time())
        is_chat = request.chat is not None
        self.id = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._whole_kind = "chat.completion" if is_chat else "text_completion"
        self._chunk_kind = "chat.completion.chunk" if is_chat else "text_completion"
        kind = ChatChoice if is_chat else TextChoice
        self._choices = [kind(index, request, tokens) for index in range(request.choices)]
        self._prompt_tokens = self._cached_tokens = self.completion_tokens = 0

    @property
    def finished(self) -> bool:
        return all(choice.finished for choice in self._choices)

    @property
    def choices_left(self) -> int:
        return sum(not choice.finished for choice in self._choices)

    def opening(self) -> list[Json]:
        return [self._chunk(part) for choice in self._choices if (part := choice.opening())]

    def take(self, update: Update) -> list[Json]:
        """The chunks that it adds to a stream."""
        choice, outcome = self._choices[update.choice], update.outcome
        if isinstance(outcome, Piece):
            part = choice.add(outcome)
            return [self._chunk(part)] if part else []
        self.completion_tokens += len(outcome.ids)
        if update.choice % self._request.n == 0:  # a prompt counts once
            self._prompt_tokens += len(outcome.prompt_ids)
            self._cached_tokens += cached_tokens(outcome)
        chunks = [self._chunk(choice.finish(outcome.finish_reason))]
        if self.finished and self._request.stream_usage:
            chunks.append(self._envelope(self._chunk_kind, []) | {"usage": self._usage()})
        return chunks

    def keep_alive(self) -> Json:
        """An empty chunk. Clients that time chunks, and not bytes, would overlook a comment."""
        return self._chunk(next(c for c in self._choices if not c.finished).empty())

    def whole(self) -> Json:
        choices = [choice.whole() for choice in self._choices]
        return self._envelope(self._whole_kind, choices) | {"usage": self._usage()}

    def _chunk(self, part: Json) -> Json:
        chunk = self._envelope(self._chunk_kind, [part])
        return chunk | {"usage": None} if self._request.stream_usage else chunk

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }

    def _usage(self) -> Json:
        reasoning = sum(choice.reasoning_tokens for choice in self._choices)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self._prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
