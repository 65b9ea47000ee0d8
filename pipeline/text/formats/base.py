"""What a chat format is: how a conversation is written, and how a reply is read and constrained."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from deltafin_pipe.text.grammar import (
    MAX_SCHEMA_BYTES,
    check_grammar,
    check_size,
    checked_grammar,
    json_arguments,
    json_size,
    schema_grammar,
)
from deltafin_pipe.text.lark import Lark, Unenforceable
from deltafin_pipe.text.messages import Message
from deltafin_pipe.text.options import ChatOptions, answer_schema, tool_choice
from deltafin_pipe.text.parsing.parser import ReplyParser
from deltafin_pipe.text.tools import Schema, Tool, callable_tools
from deltafin_pipe.text.vocabulary import Vocabulary
from deltafin_pipe.util.errors import InputError


@dataclass(frozen=True)
class ModelText:
    """The parts of a checkpoint that determine its chat format."""

    folder: Path
    model_type: str
    vocabulary: Vocabulary
    named_tokens: Mapping[str, str]  # The spellings of `eos_token`, `bos_token` and so on.
    template: str  # The Jinja chat template; empty if the checkpoint has none.
    tool_template: str  # The template for requests with tools, which is usually the same.


@dataclass(frozen=True)
class Constraint:
    """What a grammar must enforce on a reply, after any thinking."""

    answer: Schema | None  # None if the answer is free text.
    tools: Sequence[Tool]  # The tools that the reply may call.
    must_call: bool
    many_calls: bool
    thinking: bool


@dataclass(frozen=True)
class ThoughtTags:
    """`compute.thinking.Thinking` as text, before it is encoded. That class explains the fields."""

    is_open: bool
    opening: str
    ends: Sequence[str]
    before_end: str = ""
    after_end: str = ""


class ChatFormat(ABC):
    endings: ClassVar[tuple[str, ...]] = ()  # Control tokens that end a reply.

    def __init__(self, model: ModelText) -> None:
        self._model = model
        self._vocabulary = model.vocabulary

    @property
    def card_sampling(self) -> dict[str, Any]:
        """Defaults that only the model card gives."""
        return {}

    @classmethod
    @abstractmethod
    def matches(cls, model: ModelText) -> bool: ...

    @abstractmethod
    def encode(self, messages: Sequence[Message], options: ChatOptions) -> list[int]:
        """Each call's result follows it. If the last message is `partial`, the prompt ends in it.

        A system message's `tools` are declared from there on.
        """

    @abstractmethod
    def parser(self, prompt_ids: Sequence[int], options: ChatOptions) -> ReplyParser: ...

    @abstractmethod
    def thought_tags(self, prompt_ids: Sequence[int], options: ChatOptions) -> ThoughtTags | None:
        """None if the model cannot think."""

    @abstractmethod
    def _reply_rule(self, lark: Lark, prompt_ids: Sequence[int], constraint: Constraint) -> str:
        """The Lark expression for the whole reply, without its stop token."""

    def writes_lone_result(self, result: Message) -> bool:
        """Whether the format can write a tool's result that follows no call."""
        return False

    def preamble_length(self, prompt_ids: Sequence[int]) -> int:
        """Where the first user message begins. Only models with recurrent state need this."""
        return 0

    def image_starts(self, prompt_ids: Sequence[int]) -> list[int]:
        """The position of each image's first placeholder."""
        return []

    def _as_shown(self, parameters: Schema) -> Schema:
        """A tool's schema, with its properties in the order in which the prompt shows them."""
        return parameters

    def _arguments_rule(self, lark: Lark, tool: Tool) -> str:
        return json_arguments(lark, tool)

    def _tools(self, prompt_ids: Sequence[int], options: ChatOptions) -> list[Tool]:
        return callable_tools(options)

    def _is_constrained(self, options: ChatOptions, tools: Sequence[Tool]) -> bool:
        return (
            answer_schema(options) is not None
            or tool_choice(options).names is not None
            or any(tool.enforced for tool in tools)
        )

    def grammar(self, prompt_ids: Sequence[int], options: ChatOptions) -> str | None:
        """The source of the reply's grammar, or None if the reply is unconstrained."""
        tools, choice = self._tools(prompt_ids, options), tool_choice(options)
        if not self._is_constrained(options, tools):
            return None
        if (answer := answer_schema(options)) is not None:
            schema_grammar(self._vocabulary, answer, "response_format.json_schema.schema")
        check_size([tool.parameters for tool in tools if tool.strict], "tools")
        if json_size([tool.parameters for tool in tools if tool.enforced]) > MAX_SCHEMA_BYTES:
            tools = [replace(tool, enforced=tool.strict) for tool in tools]
        constraint = Constraint(
            answer=answer,
            tools=[self._checked_tool(tool) for tool in tools],
            must_call=choice.mode == "required" and bool(tools),
            many_calls=options.parallel_tool_calls and not choice.is_named,
            thinking=options.thinking,
        )
        write = partial(self._reply_rule, prompt_ids=prompt_ids, constraint=constraint)
        return checked_grammar(self._vocabulary, write, "tools" if tools else "response_format")

    def _checked_tool(self, tool: Tool) -> Tool:
        """If the schema is unenforceable, a strict tool raises, and others take any arguments."""
        if not re.fullmatch(r'[^\s<>"{]+', tool.name):
            raise InputError(
                f"{tool.field}.name cannot be enforced: use no spaces, quotes or brackets in it"
            )
        tool = replace(tool, parameters=self._as_shown(tool.parameters))
        write = partial(self._arguments_rule, tool=tool)
        if tool.strict:
            checked_grammar(self._vocabulary, write, f"{tool.field}.parameters")
        elif tool.enforced:
            try:
                check_grammar(self._vocabulary, write)
            except Unenforceable:
                return replace(tool, enforced=False)
        return tool

    def _prompt_tail(self, prompt_ids: Sequence[int], *spellings: str) -> str:
        """The prompt's text from the last of these control tokens on; empty if it has none."""
        wanted = {self._vocabulary.controls.get(spelling) for spelling in spellings}
        places = reversed(range(len(prompt_ids)))
        start = next((n for n in places if prompt_ids[n] in wanted), len(prompt_ids))
        return self._vocabulary.decode(prompt_ids[start:])
