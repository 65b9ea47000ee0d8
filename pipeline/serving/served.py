"""An engine that is set up for many requests, and what the protocol needs to know of it."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from deltafin_pipe.checkpoint import hub
from deltafin_pipe.engine.engine import Engine, Progress, Prompt
from deltafin_pipe.planning import limits
from deltafin_pipe.planning.memory import run_budget
from deltafin_pipe.readers.util.errors import InputError
from deltafin_pipe.serving.protocol.choices import Tokens
from deltafin_pipe.serving.protocol.errors import ApiError
from deltafin_pipe.text import ChatOptions

_USUAL_CONTEXT = 8192
_MOST_CHARACTERS_A_TOKEN = 64  # prose has about 4
_FIELD = re.compile(r"(messages|tools|tool_choice|response_format|prompt|stop)\b\S*")


class Served:
    """`load` sets `sequences`, and may lower `context` to fit the memory."""

    sequences: int

    def __init__(self, engine: Engine, name: str | None = None) -> None:
        self.engine = engine
        given = engine._model.name
        self.name = name or (given if hub.is_hub_id(given) else Path(given).absolute().name)
        self.tokens = Tokens(engine._codec.token_bytes, engine._codec.stop_ids)
        self._reserved = engine._settings.context  # None leaves it to the memory plan
        self.context = self._reserved or min(engine._model.family.context, _USUAL_CONTEXT)

    def narrow(self, longest: int) -> None:
        """Before `load`: no sequence will be longer, so more of them fit."""
        if longest < self.context:
            self.context = self._reserved = longest

    def load(self, sequences: int | None, most: int, progress: Progress | None = None) -> None:
        """Without `sequences`, as many as suit the memory, up to `most`."""
        self.sequences = sequences or min(most, self._sequences_that_fit())
        loaded = self.engine._load(self._reserved, None, 0, progress, self.sequences)
        self._supervisor, setup = loaded
        self.context = setup.plan.context

    @property
    def failure(self) -> str | None:
        """Why the engine stopped, if it has."""
        return self._supervisor.failure

    @property
    def can_restart(self) -> bool:
        """Not as one of several ranks, because the others have exited."""
        return self.engine._rank is None

    def encode(self, prompt: Prompt, chat: ChatOptions | None) -> list[int]:
        field = "prompt" if chat is None else "messages"
        # Tokenizing megabytes takes seconds, and memory that the engine has taken.
        texts = [prompt, chat.tools, chat.response_format] if chat else prompt
        size = len(json.dumps(texts, ensure_ascii=False))
        if size > _MOST_CHARACTERS_A_TOKEN * max(self.context, _USUAL_CONTEXT):
            raise self._too_long(field, f"{size:,} characters")
        if chat and self.engine._model.config.get("model_type") != "kimi_k3":
            chat = replace(chat, thinking_effort=None)  # the others think, or do not
        try:
            ids = self._tokenize(prompt, chat)
            if len(ids) >= self.context:
                raise self._too_long(field, f"{len(ids):,} tokens")
            return self.engine.encode(ids)
        except InputError as error:
            raise refusal(error, field) from None

    def _tokenize(self, prompt: Any, chat: ChatOptions | None) -> list[int]:
        codec = self.engine._codec
        if chat is not None:
            return codec.encode_chat(prompt, chat)
        return codec.encode(prompt) if isinstance(prompt, str) else list(prompt)

    def _too_long(self, field: str, size: str) -> ApiError:
        return ApiError(
            f"the prompt has {size}, and the maximum context length is {self.context:,} tokens "
            "with the reply: shorten it, or raise --context",
            code="context_length_exceeded",
            param=field,
        )

    def _sequences_that_fit(self) -> int:
        """State may take a quarter of the budget: the trunk and the cache need the rest."""
        settings, family = self.engine._settings, self.engine._model.family
        budget = run_budget(settings.memory, limits.available_memory())
        each = family.state_bytes(self.context, 2 if settings.dtype == "bfloat16" else 4)
        return max(1, budget // 4 // each)


def refusal(error: InputError, field: str | None = None) -> ApiError:
    """The engine's messages begin with the field at fault, where there is one."""
    named = _FIELD.match(str(error))
    return ApiError(str(error), code="invalid_value", param=named[0] if named else field)
