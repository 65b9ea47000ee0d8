"""One choice of a response. Its streamed parts and its whole are built from the same pieces."""

import codecs
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import asdict
from typing import Any, NamedTuple

from deltafin_pipe.engine.generation import Piece
from deltafin_pipe.serving.protocol.requests import Request

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


class Tokens(NamedTuple):
    """What logprobs need of the vocabulary."""

    bytes_of: Callable[[int], bytes]
    stop_ids: Collection[int]


class Choice(ABC):
    def __init__(self, index: int, request: Request, tokens: Tokens) -> None:
        self._index, self._request, self._tokens = index, request, tokens
        self._text: list[str] = []
        self._reason: str | None = None
        self.reasoning_tokens = 0

    @abstractmethod
    def opening(self) -> Json | None:
        """The part that a stream begins with."""

    @abstractmethod
    def add(self, piece: Piece) -> Json | None:
        """Its part of a stream, if it adds anything."""

    @abstractmethod
    def empty(self) -> Json:
        """A part that adds nothing."""

    @abstractmethod
    def whole(self) -> Json: ...

    @property
    def finished(self) -> bool:
        return self._reason is not None

    def finish(self, reason: str) -> Json:
        self._reason = reason
        return self.empty()

    def _choice(self, logprobs: Json | None = None, **content: Any) -> Json:
        return {
            "index": self._index,
            **content,
            "logprobs": logprobs,
            "finish_reason": self._reason,
        }

    def _scored(self, piece: Piece) -> list[tuple[bytes, float]]:
        """The token and then the best ones, if asked for. The token that ends a reply has none."""
        if piece.token is None or piece.logprob is None:
            return []
        if piece.token in self._tokens.stop_ids and not self._request.ignore_eos:
            return []
        return [
            (self._tokens.bytes_of(token), max(_LEAST_LOGPROB, logprob))
            for token, logprob in ((piece.token, piece.logprob), *piece.top_logprobs)
        ]


class ChatChoice(Choice):
    def __init__(self, index: int, request: Request, tokens: Tokens) -> None:
        super().__init__(index, request, tokens)
        self._reasoning: list[str] = []
        self._calls: list[Json] = []
        self._logprobs: list[Json] = []
        self._count = 0

    def opening(self) -> Json:
        return self._choice(delta={"role": "assistant", "content": ""})

    def add(self, piece: Piece) -> Json | None:
        delta: Json = {}
        self._count += piece.token is not None
        if piece.reasoning:
            self.reasoning_tokens = self._count
            self._reasoning.append(piece.reasoning)
            delta["reasoning_content"] = piece.reasoning
        if piece.text:
            self._text.append(piece.text)
            delta["content"] = piece.text
        for call in piece.tool_calls:
            if not (self._request.one_call and self._calls):
                call_id = f"call_{uuid.uuid4().hex[:24]}"
                entry = {"id": call_id, "type": "function", "function": asdict(call)}
                delta.setdefault("tool_calls", []).append({"index": len(self._calls), **entry})
                self._calls.append(entry)
        entries = [
            {"token": _spelling(data), "logprob": logprob, "bytes": list(data)}
            for data, logprob in self._scored(piece)
        ]
        if not entries:
            return self._choice(delta=delta) if delta else None
        self._logprobs.append({**entries[0], "top_logprobs": entries[1:]})
        return self._choice({"content": self._logprobs[-1:], "refusal": None}, delta=delta)

    def empty(self) -> Json:
        return self._choice(delta={})

    def finish(self, reason: str) -> Json:
        return super().finish("tool_calls" if self._calls and reason == "stop" else reason)

    def whole(self) -> Json:
        text = "".join(self._text)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if self._reasoning:
            message["reasoning_content"] = "".join(self._reasoning)
        if self._calls:
            message |= {"content": text or None, "tool_calls": self._calls}
        logprobs = {"content": self._logprobs, "refusal": None}
        return self._choice(None if self._request.logprobs is None else logprobs, message=message)


class TextChoice(Choice):
    _COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

    def __init__(self, index: int, request: Request, tokens: Tokens) -> None:
        super().__init__(index, request, tokens)
        prompt: Any = request.prompts[index // request.n]
        if not isinstance(prompt, str):
            prompt = b"".join(map(tokens.bytes_of, prompt)).decode(errors="replace")
        self._echo = prompt if request.echo else ""
        self._offset = len(prompt)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._logprobs: dict[str, list[Any]] = {column: [] for column in self._COLUMNS}

    def opening(self) -> Json | None:
        return self._choice(text=self._echo) if self._echo else None

    def add(self, piece: Piece) -> Json | None:
        self._text.append(piece.text)
        if not (scored := self._scored(piece)):
            return self._choice(text=piece.text) if piece.text else None
        (data, logprob), *best = scored
        top = {_spelling(other): value for other, value in (*best, (data, logprob))}
        row = (_spelling(data), logprob, top, self._offset)
        self._offset += len(self._decoder.decode(data))
        for column, value in zip(self._logprobs.values(), row, strict=True):
            column.append(value)
        logprobs = {name: column[-1:] for name, column in self._logprobs.items()}
        return self._choice(logprobs, text=piece.text)

    def empty(self) -> Json:
        return self._choice(text="")

    def whole(self) -> Json:
        logprobs = None if self._request.logprobs is None else self._logprobs
        return self._choice(logprobs, text=self._echo + "".join(self._text))


def _spelling(data: bytes) -> str:
    """Part of a character is written as OpenAI does, so that different tokens stay different."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
