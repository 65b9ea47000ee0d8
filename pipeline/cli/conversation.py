"""A conversation and its file. Later releases must go on reading versions 1 and 2.

Only a conversation with images is of version 2: a reader of version 1 would save it without them.
"""

import os
from pathlib import Path
from typing import Any, Literal

import msgspec

from deltafin_pipe.text.checks import mended_text
from deltafin_pipe.text.parts import user_message
from deltafin_pipe.util.durable import replacing
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.textfiles import read_text

_VERSIONS = (1, 2)


class ChatMessage(msgspec.Struct, omit_defaults=True):
    role: Literal["system", "user", "assistant"]
    content: str
    reasoning_content: str = ""
    images: tuple[str, ...] = ()  # as data: URLs; they come before the text

    def __post_init__(self) -> None:
        """Bytes that are not UTF-8, from a keyboard or an argument, could not be saved."""
        self.content = mended_text(self.content, "content")

    def for_model(self) -> dict[str, Any]:
        """In the shape of OpenAI's chat API."""
        parts = user_message(self.content, self.images)["content"]
        return {"role": self.role, "content": parts, "reasoning_content": self.reasoning_content}


class _Header(msgspec.Struct):
    format: Literal["deltafin-pipe conversation"]
    version: int


class _File(_Header):
    messages: list[ChatMessage]


def with_system(messages: list[ChatMessage], text: str | None) -> list[ChatMessage]:
    """The conversation with its system messages replaced by `text`, or removed if that is None."""
    system = [] if text is None else [ChatMessage("system", text)]
    return [*system, *(message for message in messages if message.role != "system")]


def load_conversation(path: Path) -> list[ChatMessage]:
    text = read_text(path)
    try:
        if (version := msgspec.json.decode(text, type=_Header).version) not in _VERSIONS:
            raise InputError(f"{path} is a conversation of version {version}: upgrade to open it")
        return msgspec.json.decode(text, type=_File).messages
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a saved conversation ({error}): name another") from None


def save_conversation(path: Path, messages: list[ChatMessage]) -> None:
    """Replace the file atomically. Only its owner can read it."""
    version = 2 if any(message.images for message in messages) else 1
    data = msgspec.json.encode(_File("deltafin-pipe conversation", version, messages))
    try:
        with replacing(Path(os.path.realpath(path)), shared=True) as temporary:
            temporary.touch(0o600, exist_ok=False)
            temporary.write_bytes(msgspec.json.format(data) + b"\n")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; name another file") from None
