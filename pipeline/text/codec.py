"""A checkpoint's way between text and ids. None of the checkpoint's own code is run."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from deltafin_pipe.compute.grammar import Grammar
from deltafin_pipe.readers.util.errors import InputError, ModelError
from deltafin_pipe.readers.util.textfiles import read_json_object
from deltafin_pipe.text.grammar import check_schema, json_rule
from deltafin_pipe.text.k3_prompt import K3Format
from deltafin_pipe.text.k3_reply import END
from deltafin_pipe.text.messages import Message, checked_object, checked_text, read_messages
from deltafin_pipe.text.options import ChatOptions, answer_schema, check_options, with_schema
from deltafin_pipe.text.reply import ReplyParser, ReplyStream
from deltafin_pipe.text.template_prompt import TemplateFormat, named_tokens
from deltafin_pipe.text.tiktoken_vocabulary import TiktokenVocabulary
from deltafin_pipe.text.vocabulary import JsonVocabulary, NoVocabulary, Vocabulary

_SAMPLING_RANGES: dict[str, tuple[type, Any, Any]] = {
    "temperature": (float, 0, 100),
    "top_p": (float, 0, 1),
    "top_k": (int, 0, 2**32),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 0.01, 100),
}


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


@dataclass(frozen=True)
class TokenizerFile:
    """Where a vocabulary is, so that the compute process can load its own copy."""

    path: Path

    def load(self) -> Vocabulary:
        if not self.path.exists():
            return NoVocabulary(self.path)
        if self.path.suffix == ".json":
            return JsonVocabulary(self.path)
        settings = _read_if_present(self.path.with_name("tokenizer_config.json"))
        return TiktokenVocabulary(self.path, settings)


@dataclass(frozen=True, eq=False)
class Codec:
    """Keeps no state between calls, so requests and threads can share one."""

    _file: TokenizerFile
    _vocabulary: Vocabulary
    _chat: ChatFormat
    stop_ids: frozenset[int]
    recommended_sampling: dict[str, Any]  # Arguments of `Sampling`; empty if there is no advice.

    @property
    def missing_file(self) -> Path | None:
        """The tokenizer's file, if the checkpoint lacks it and so takes only ids."""
        return self._file.path if isinstance(self._vocabulary, NoVocabulary) else None

    def encode(self, text: str, controls: bool = False, add_special: bool = True) -> list[int]:
        """A raw prompt.

        controls     a control token's spelling becomes that token, instead of staying text
        add_special  add what the tokenizer puts around a prompt, such as a first token
        """
        vocabulary, text = self._vocabulary, checked_text(text, "prompt")
        ids = vocabulary.encode_markup(text) if controls else vocabulary.encode(text)
        return vocabulary.as_prompt(ids) if add_special else ids

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], options: ChatOptions) -> list[int]:
        """A conversation of OpenAI-shaped messages. Nothing in them becomes a control token."""
        check_options(options)
        return self._chat.encode(read_messages(messages), options)

    def preamble_length(self, messages: Sequence[Mapping[str, Any]], options: ChatOptions) -> int:
        """How many ids every chat begins with that has these system messages and options."""
        system = list(itertools.takewhile(lambda m: m.role == "system", read_messages(messages)))
        options = replace(options, continue_final_message=False)
        check_options(options)
        try:
            one, other = (
                self._chat.encode([*system, Message("", "user", (question,))], options)
                for question in ("a", "?")
            )
        except InputError:  # The real conversation may have what this short one lacks.
            return 0
        shared = next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
        # Text after the last control token could merge with a question into other tokens.
        ends = (n for n in range(shared, 0, -1) if one[n - 1] in self._vocabulary.control_ids)
        return next(ends, 0)

    def token_bytes(self, token_id: int) -> bytes:
        """A token's bytes, a control token's spelling, or nothing for an id with no token."""
        return self._vocabulary.token_bytes(token_id)

    def decode(self, ids: Iterable[int], controls: bool = True) -> str:
        """Without `controls`, special tokens are left out. Bytes that are no text give U+FFFD."""
        kept = (token for token in ids if controls or token not in self._vocabulary.hidden)
        return b"".join(map(self.token_bytes, kept)).decode(errors="replace")

    def grammar(
        self,
        prompt_ids: Sequence[int],
        chat: ChatOptions | None = None,
        schema: Mapping[str, Any] | None = None,
    ) -> Grammar | None:
        """What the reply must match, if anything. What cannot be enforced is an InputError."""
        if chat is not None:
            check_options(chat)
            schema = answer_schema(chat if schema is None else with_schema(chat, schema))
        if schema is None:
            return None
        check_schema(checked_object(schema, "schema"), "schema")
        source = f"start: {json_rule(schema)}"
        if isinstance(self._vocabulary, NoVocabulary):
            raise InputError(f"a schema needs the tokenizer: add {self._file.path}")
        if not self.stop_ids:
            raise InputError("a schema needs a stop token: add eos_token_id to config.json")
        return Grammar(source, self._file, self.stop_ids)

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
    is_k3 = config.get("model_type") in ("kimi_k3", "kimi_k31")
    path = folder / ("tiktoken.model" if is_k3 else "tokenizer.json")
    vocabulary: Vocabulary
    chat: ChatFormat
    if not path.exists():
        vocabulary = NoVocabulary(path)
        chat = _NoFormat(vocabulary.problem)
    elif is_k3:
        vocabulary = TiktokenVocabulary(path, settings)
        chat = K3Format(vocabulary)
    else:
        vocabulary = JsonVocabulary(path)
        chat = TemplateFormat(folder, vocabulary, settings)
    endings = {named_tokens(settings).get("eos_token"), END if is_k3 else None}
    stop_ids = {token for spelling, token in vocabulary.controls.items() if spelling in endings}
    generation = folder / "generation_config.json"
    stop_ids.update(_eos_ids(config, folder / "config.json"))
    stop_ids.update(_eos_ids(_read_if_present(generation), generation))
    card = {"temperature": 1.0, "top_p": 0.95} if is_k3 else {}
    sampling = _recommended_sampling(_read_if_present(generation)) or card
    return Codec(TokenizerFile(path.absolute()), vocabulary, chat, frozenset(stop_ids), sampling)


def _recommended_sampling(generation: Mapping[str, Any]) -> dict[str, Any]:
    """What generation_config.json advises. Values that no sampler could take are left out."""
    given = {
        name: value
        for name, (kind, least, most) in _SAMPLING_RANGES.items()
        if type(value := generation.get(name)) in (int, kind) and least <= value <= most
    }
    draws = {name: value for name, value in given.items() if name != "repetition_penalty"}
    if generation.get("do_sample", bool(draws)):
        return {"temperature": 1.0} | given
    return {name: value for name, value in given.items() if name not in draws and value != 1}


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
