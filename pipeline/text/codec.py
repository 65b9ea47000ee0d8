"""A checkpoint's way between text and ids. None of the checkpoint's own code is run."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from deltafin_pipe.readers.util.errors import InputError, ModelError
from deltafin_pipe.readers.util.textfiles import read_json_object
from deltafin_pipe.text.k3_prompt import K3Format
from deltafin_pipe.text.k3_vocabulary import END, K3Vocabulary
from deltafin_pipe.text.messages import (
    ChatOptions,
    Message,
    check_options,
    checked_text,
    read_messages,
)
from deltafin_pipe.text.reply import ReplyParser, ReplyStream
from deltafin_pipe.text.template_prompt import TemplateFormat, named_tokens
from deltafin_pipe.text.vocabulary import JsonVocabulary, NoVocabulary, Vocabulary


class ChatFormat(Protocol):
    """How a family writes a conversation, and how its reply is read."""

    def encode(self, messages: Sequence[Message], options: ChatOptions) -> list[int]: ...

    def parser(self, prompt_ids: Sequence[int], options: ChatOptions) -> ReplyParser: ...


class _NoFormat:
    def __init__(self, problem: str) -> None:
        self._problem = problem

    def encode(self, messages: Sequence[Message], options: ChatOptions) -> list[int]:
        raise InputError(self._problem)

    def parser(self, prompt_ids: Sequence[int], options: ChatOptions) -> ReplyParser:
        return ReplyParser()


class Codec:
    """Keeps no state between calls, so requests and threads can share one."""

    def __init__(self, vocabulary: Vocabulary, chat: ChatFormat, stop_ids: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self._chat = chat
        self.stop_ids = stop_ids

    def encode(self, text: str) -> list[int]:
        """A raw prompt. A control token's spelling stays text; to place one, give ids."""
        return self._vocabulary.encode_prompt(checked_text(text, "prompt"))

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], options: ChatOptions) -> list[int]:
        """A conversation of OpenAI-shaped messages. Nothing in them becomes a control token."""
        check_options(options)
        return self._chat.encode(read_messages(messages), options)

    @property
    def missing_file(self) -> Path | None:
        """The tokenizer's file, if the checkpoint lacks it and so takes only ids."""
        return self._vocabulary.missing if isinstance(self._vocabulary, NoVocabulary) else None

    def token_bytes(self, token_id: int) -> bytes:
        """A token's bytes, a control token's spelling, or nothing for an id with no token."""
        return self._vocabulary.token_bytes(token_id)

    def reply(
        self, prompt_ids: Sequence[int], chat: ChatOptions | None = None, stop: Sequence[str] = ()
    ) -> ReplyStream:
        """A stream for what follows the prompt: plain text, or with `chat` a parsed reply."""
        vocabulary = self._vocabulary
        if chat is None:
            return ReplyStream(vocabulary, ReplyParser(), vocabulary.hidden, self.stop_ids, stop)
        parser = self._chat.parser(prompt_ids, chat)
        return ReplyStream(vocabulary, parser, vocabulary.spellings, self.stop_ids, stop)


def load_codec(folder: Path, config: Mapping[str, Any]) -> Codec:
    """`folder` holds a checkpoint's small files, and `config` is its config.json."""
    settings = _read_if_present(folder / "tokenizer_config.json")
    is_k3 = config.get("model_type") == "kimi_k3"
    path = folder / ("tiktoken.model" if is_k3 else "tokenizer.json")
    vocabulary: Vocabulary
    chat: ChatFormat
    if not path.exists():
        vocabulary = NoVocabulary(path)
        chat = _NoFormat(vocabulary.problem)
    elif is_k3:
        vocabulary = K3Vocabulary(path, settings)
        chat = K3Format(vocabulary)
    else:
        vocabulary = JsonVocabulary(path)
        chat = TemplateFormat(folder, vocabulary, settings)
    endings = {named_tokens(settings).get("eos_token"), END if is_k3 else None}
    stop_ids = {token for spelling, token in vocabulary.controls.items() if spelling in endings}
    generation = folder / "generation_config.json"
    stop_ids.update(_eos_ids(config, folder / "config.json"))
    stop_ids.update(_eos_ids(_read_if_present(generation), generation))
    return Codec(vocabulary, chat, frozenset(stop_ids))


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.exists() else {}


def _eos_ids(config: Mapping[str, Any], path: Path) -> Iterator[int]:
    value = config.get("eos_token_id")
    for token in value if isinstance(value, list) else [] if value is None else [value]:
        if type(token) is not int:
            raise ModelError(f"eos_token_id in {path} is not a token id: download the file again")
        yield token
    if isinstance(text_config := config.get("text_config"), Mapping):
        yield from _eos_ids(text_config, path)
