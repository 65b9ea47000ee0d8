"""Harmony, the format of gpt-oss. A reply is a series of messages, each with a header.

<|channel|>analysis<|message|> reasoning <|end|>
<|start|>assistant<|channel|>final<|message|> answer <|return|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>

The prompt comes from the checkpoint's template. OpenAI's `openai-harmony` is not used, because it
downloads a vocabulary that the checkpoint does not hold.
"""

import re
from collections.abc import Iterator, Sequence

from deltafin_pipe.text.formats.base import Constraint, ModelText, ThoughtTags
from deltafin_pipe.text.formats.harmony_tools import for_template
from deltafin_pipe.text.formats.jinja import Verbatim
from deltafin_pipe.text.formats.template import TemplateFormat, Turn
from deltafin_pipe.text.grammar import json_answer, json_arguments
from deltafin_pipe.text.lark import TEXT, Lark, literal
from deltafin_pipe.text.messages import Tools
from deltafin_pipe.text.options import ChatOptions
from deltafin_pipe.text.parsing.json_calls import read_named_call
from deltafin_pipe.text.parsing.parser import MarkupParser
from deltafin_pipe.text.parsing.reader import Sink, Steps
from deltafin_pipe.util.errors import ModelError

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CONSTRAIN = "<|constrain|>"
_NEXT = f"{_END}{_START}assistant"
_THOUGHT = f"{_CHANNEL}analysis{_MESSAGE}"
_ASIDE = f"{_CHANNEL}commentary{_MESSAGE}"
_CALL = f"{_START}assistant to="
_CLOSERS = (_END, _START, _CHANNEL)
_HEADER_WORDS = re.compile(
    r"(\s|<\|(start|channel|constrain)\|>|assistant|analysis|commentary|final|json|to=[^\s<]*)*",
    re.IGNORECASE,
)


class HarmonyFormat(TemplateFormat):
    endings = ("<|return|>", "<|call|>")
    _efforts = ("low", "medium", "high")

    @classmethod
    def matches(cls, model: ModelText) -> bool:
        return {_START, _CHANNEL, _MESSAGE, _END} <= model.vocabulary.controls.keys()

    def _render(self, turns: list[Turn], tools: Tools | None, options: ChatOptions) -> str:
        tools = tools and [
            {"type": "function", "function": for_template(t["function"])} for t in tools
        ]
        turns = list(_one_call_a_turn(turns))
        # The template cannot write what was said before a call, so that is put in afterwards.
        asides = [turn.pop("aside", "") for turn in turns if "tool_calls" in turn]
        text, *calls = super()._render(turns, tools, options).split(_CALL)
        if len(calls) != len(asides):
            raise ModelError(
                f"the chat template in {self._model.folder} does not write calls in Harmony: "
                "use the model's published template"
            )
        for aside, call in zip(asides, calls, strict=True):
            text += (aside and f"{_START}assistant{_ASIDE}{aside}{_END}") + _CALL + call
        if options.add_generation_prompt and not options.thinking:
            text += _THOUGHT + _NEXT
        return text

    def _open_header(self, prompt_ids: Sequence[int]) -> str:
        """The header of the message that the prompt ends in; empty if a header comes next."""
        if self._prompt_tail(prompt_ids, _START, _MESSAGE, _END).startswith(_MESSAGE):
            return self._prompt_tail(prompt_ids, _START).partition(_MESSAGE)[0]
        return ""

    def parser(self, prompt_ids: Sequence[int], options: ChatOptions) -> MarkupParser:
        def read(parser: MarkupParser) -> Steps[None]:
            messages = _Messages(parser)
            if header := self._open_header(prompt_ids):
                yield from messages.read_body(header)
            yield from messages.read_all()

        return MarkupParser(self._vocabulary, self._tools(prompt_ids, options), read)

    def thought_tags(self, prompt_ids: Sequence[int], options: ChatOptions) -> ThoughtTags:
        channel = "" if self._tools(prompt_ids, options) else f"final{_MESSAGE}"
        is_open = f"{_CHANNEL}analysis" in self._open_header(prompt_ids)
        return ThoughtTags(is_open, _THOUGHT, _CLOSERS, "", f"{_START}assistant{_CHANNEL}{channel}")

    def _reply_rule(self, lark: Lark, prompt_ids: Sequence[int], constraint: Constraint) -> str:
        header, thought = self._open_header(prompt_ids), lark.text_then(_NEXT)
        if "final" in header:
            return TEXT
        if not header:
            thought = f"({lark.markup(_THOUGHT)} {thought})?" if constraint.thinking else ""
        bodies = []
        if not constraint.must_call:
            answer = TEXT if constraint.answer is None else json_answer(lark, constraint.answer)
            bodies.append(f"{lark.markup(f'{_CHANNEL}final{_MESSAGE}')} {answer}")
        if constraint.tools:
            middle = lark.markup(f"{_CONSTRAIN}json{_MESSAGE}")
            call = lark.either(
                literal(f"commentary to=functions.{t.name} ")
                + f" {middle} {json_arguments(lark, t)}"
                for t in constraint.tools
            )
            aside = ""
            if constraint.answer is None and not constraint.must_call:
                aside = f"({lark.markup(_ASIDE)} {lark.text_then(_NEXT)})?"
            bodies.append(f"{aside} {lark.markup(_CHANNEL)} {call}")
        return f"{thought} {lark.either(bodies)}"


class _Messages:
    def __init__(self, parser: MarkupParser) -> None:
        self._parser = parser
        self._has_spoken = {"think": False, "say": False}

    def read_all(self) -> Steps[None]:
        reader = self._parser.reader
        while not (yield from reader.at_end()):
            header, marker = yield from reader.collect(_MESSAGE, _END)
            words = _HEADER_WORDS.match(header).end()  # type: ignore[union-attr]
            if marker == _MESSAGE:
                # Models repeat channels and content types. Other header text goes to the answer.
                unknown = re.sub(r"(?i)\b(code|text)\b|[^\w\s]", "", _HEADER_WORDS.sub("", header))
                if unknown.strip():
                    self._parser.say(header[words:].removesuffix(_CHANNEL + "final"))
                yield from self.read_body(header)
            elif not (reader.cut_off and len(header[words:].split()) < 2 and _is_header(header)):
                self._sink(header[:words])(header[words:] if _is_header(header) else header)

    def read_body(self, header: str) -> Steps[None]:
        reader = self._parser.reader
        recipient = re.search(r"\bto=(?!assistant\b)([^\s<]+)", header)
        if recipient:
            name = recipient[1].removeprefix("functions.")
            yield from read_named_call(self._parser, name, _CLOSERS)
        yield from reader.until(*_CLOSERS, sink=self._sink(header), consume=False)
        yield from reader.take(_END)

    def _sink(self, header: str) -> Sink:
        """A writer for a message's text. A blank line separates messages of the same kind."""
        kind = "think" if f"{_CHANNEL}analysis" in header else "say"
        separator = "\n\n" * self._has_spoken[kind]

        def write(text: str) -> None:
            nonlocal separator
            if text:
                getattr(self._parser, kind)(separator + text)
                separator, self._has_spoken[kind] = "", True

        return write


def _is_header(text: str) -> bool:
    return text.lstrip().startswith((_START, _CHANNEL, "to="))


def _one_call_a_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Gives each tool call a turn of its own, followed by its result.

    The template writes only a turn's first call, and attributes each result to the latest call.
    """
    waiting: list[Turn] = []
    for turn in turns:
        if turn["role"] != "tool":
            yield from waiting
            waiting = []
        if reasoning := turn.pop("reasoning_content", ""):
            turn["thinking"] = reasoning
        if calls := turn.get("tool_calls"):
            waiting = [{"role": "assistant", "content": "", "tool_calls": [c]} for c in calls[1:]]
            turn |= {"tool_calls": calls[:1], "content": "", "aside": turn["content"]}
        if turn["role"] == "tool":  # The template would write a result as a JSON string.
            turn["content"] = Verbatim(turn["content"])
        yield turn
        if turn["role"] == "tool" and waiting:
            yield waiting.pop(0)
    yield from waiting
