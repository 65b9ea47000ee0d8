"""What every API has: a request in the engine's terms, and a response built from its pieces."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from deltafin_pipe.engine.engine import Prompt
from deltafin_pipe.engine.generation import Piece, Result
from deltafin_pipe.engine.settings import SamplingFlags
from deltafin_pipe.serving.protocol.errors import ApiError, Json, openai_error
from deltafin_pipe.text import ChatOptions
from deltafin_pipe.text.image_processor import images_of


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """The command line's defaults for every request."""

    max_tokens: int | None = None  # also caps a request's own limit
    sampling: SamplingFlags = field(default_factory=SamplingFlags)
    thinking: str = "max"  # or off, or a lower effort
    thinking_budget: int | None = None  # also caps a request's own budget


@dataclass(frozen=True, kw_only=True)
class Request:
    prompts: list[Prompt]
    chat: ChatOptions | None
    max_tokens: int | None = None  # None runs until the context is full
    sampling: SamplingFlags = field(default_factory=SamplingFlags)
    stream: bool = False
    return_progress: bool = False  # a stream also has the prefill's progress
    background: bool = False  # it goes on when its client leaves
    ignore_eos: bool = False
    n: int = 1  # choices for each prompt
    stop: Sequence[str] = ()
    logprobs: int | None = None
    echo: bool = False
    schema: Json | None = None  # for a raw prompt; a chat has its own in `chat`
    parse_special: bool = False  # in a raw prompt, a control token's spelling becomes that token
    add_special: bool = True  # a raw prompt gets the tokenizer's opening token, if it has one
    # Errors name fields as OpenAI's chat API does. This gives the names that the client used.
    client_names: Mapping[str, str] = field(default_factory=dict)
    extras: Any = None  # what only this API's `Response` needs

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None


class ModelInfo(NamedTuple):
    """What a response needs to know of the model."""

    name: str
    token_bytes: Callable[[int], bytes]
    stop_ids: Collection[int]


class PromptProgress(NamedTuple):
    """A prefill's progress in tokens, under llama.cpp's names."""

    total: int
    cache: int
    processed: int  # with those from the cache
    time_ms: int


class Update(NamedTuple):
    """A choice's progress or next piece or, last, its result."""

    choice: int
    outcome: PromptProgress | Piece | Result


@dataclass
class Usage:
    prompt: int
    images: int = 0  # of the prompt
    cached: int = 0  # of the prompt
    completion: int = 0
    reasoning: int = 0  # of the completion, up to the last token of thinking


class Response(ABC):
    """Takes a request's updates, and gives both the events of a stream and the whole body."""

    names_events: ClassVar[bool] = True  # each event has an `event:` line with its type
    stream_ending: ClassVar[bytes] = b""

    def __init__(self, request: Request, model: ModelInfo, prompts: list[list[int]]) -> None:
        self._request, self._model = request, model
        self._usage = Usage(
            sum(map(len, prompts)), sum(i.tokens for ids in prompts for i in images_of(ids))
        )
        self._generated = [0] * request.choices
        self._reasoned = [0] * request.choices
        self.choices_left = request.choices

    @property
    def finished(self) -> bool:
        return not self.choices_left

    def take(self, update: Update) -> list[Json]:
        """Record the update, and return the events that it adds to a stream."""
        choice, outcome = update
        if isinstance(outcome, PromptProgress):
            return [self.keep_alive() | {"prompt_progress": {"index": choice, **outcome._asdict()}}]
        if isinstance(outcome, Piece):
            self._generated[choice] += outcome.token is not None
            if outcome.reasoning:
                self._reasoned[choice] = self._generated[choice]
            return self._add(choice, outcome)
        self.choices_left -= 1
        self._usage.completion += len(outcome.ids)
        self._usage.reasoning += self._reasoned[choice]
        if choice % self._request.n == 0:  # a prompt counts once
            self._usage.cached += cached_tokens(outcome)
        return self._finish(choice, outcome)

    @abstractmethod
    def opening(self) -> list[Json]:
        """The events that a stream begins with."""

    @abstractmethod
    def keep_alive(self) -> Json:
        """An event that adds nothing. An SSE comment would not reset a client's event timeout."""

    @abstractmethod
    def failure(self, error: ApiError) -> list[Json]:
        """The events that end a stream that has failed."""

    @abstractmethod
    def whole(self) -> Json:
        """The body of an unstreamed response, once it has finished. It has an id and a model."""

    @abstractmethod
    def _add(self, choice: int, piece: Piece) -> list[Json]: ...

    @abstractmethod
    def _finish(self, choice: int, result: Result) -> list[Json]: ...


@dataclass(frozen=True, kw_only=True)
class Api:
    path: str
    read: Callable[[Json, Defaults], Request]
    response: type[Response]
    error_body: Callable[[ApiError], Json] = openai_error
    count_path: str | None = None  # takes the same body, and gives {"input_tokens": N}
    count_extras: Json = field(default_factory=dict)  # the rest of that answer


def cached_tokens(result: Result) -> int:
    return min(len(result.prompt_ids), int(result.stats["prefill"]["cached_tokens"]))


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex
