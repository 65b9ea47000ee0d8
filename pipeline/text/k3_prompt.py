"""Kimi K3's chat prompt. Each segment is encoded by itself, so text cannot forge a tag."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from deltafin_pipe.readers.util.errors import InputError
from deltafin_pipe.text.k3_reply import CLOSE, END, OPEN, SEP, K3ReplyParser
from deltafin_pipe.text.messages import Message, PastCall, compact_json
from deltafin_pipe.text.options import ChatOptions
from deltafin_pipe.text.reply import ReplyParser
from deltafin_pipe.text.vocabulary import Vocabulary

# The model was trained on these words exactly.
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n"
_LATE_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n"
)
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the "
    "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_TOOL_CHOICE = "The system is invoked with `tool_choice={}`.\nYou MUST {} in the next message."
_DUTIES = {"required": "call tools", "none": "NOT call any tools"}
_JSON_ONLY = (
    "The system is invoked with `response_format={}`.\nYour response must be raw JSON data "
    "without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n"


class Marker(NamedTuple):
    spelling: str


Segments = Iterable[str | Marker]


class K3Format:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def encode(self, messages: Sequence[Message], options: ChatOptions) -> list[int]:
        ids = []
        for segment in _prompt(messages, options):
            if isinstance(segment, Marker):
                ids.append(self._vocabulary.controls[segment.spelling])
            else:
                ids += self._vocabulary.encode(segment)
        return ids

    def parser(self, prompt_ids: Sequence[int], options: ChatOptions) -> ReplyParser:
        return K3ReplyParser(thinking=options.thinking and options.add_generation_prompt)


def _prompt(messages: Sequence[Message], options: ChatOptions) -> Segments:
    tools, choice = options.tools, options.tool_choice
    if isinstance(choice, Mapping):
        # The format cannot name one function, so offer that one alone and require a call.
        tools = [t for t in tools or () if t["function"]["name"] == choice["function"]["name"]]
        choice = "required"
    if choice == "required" and not tools and not any(message.tools for message in messages):
        raise InputError("tool_choice is 'required' but there are no tools: give some")
    if tools:
        yield from _notice("tool-declare", _TOOLS + _json_block(tools))
    if options.thinking and options.thinking_effort is not None:
        if options.thinking_effort not in ("low", "high", "max"):
            raise InputError("thinking_effort must be 'low', 'high' or 'max' for Kimi K3")
        yield from _notice("thinking-effort", _EFFORT.format(options.thinking_effort))
    yield from _history(messages, options.thinking)
    if choice in _DUTIES:
        yield from _notice("tool-choice", _TOOL_CHOICE.format(choice, _DUTIES[choice]))
    if (wanted := options.response_format) and wanted["type"] != "text":
        body = _JSON_ONLY.format(wanted["type"])
        if wanted["type"] == "json_schema":
            body += _SCHEMA + _json_block(dict(wanted["json_schema"]["schema"]))
        yield from _notice("response-format", body)
    if options.add_generation_prompt:
        yield from _opening("message", role="assistant")
        yield from _opening("think" if options.thinking else "response")


def _history(messages: Sequence[Message], thinking: bool) -> Segments:
    calls: Sequence[PastCall] = ()
    answered = 0
    for are_results, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            for result in _named_results(list(run), calls, answered):
                answered += 1
                yield from _message(
                    result.parts, role="tool", tool=result.name, index=f"{answered}"
                )
            continue
        for message in run:
            name = {"name": message.name} if message.name else {}
            if message.tools:
                yield from _notice("tool-declare", _LATE_TOOLS + _json_block(message.tools))
            elif message.role == "assistant":
                calls, answered = message.calls, 0
                yield from _message(_turn(message, thinking), role="assistant", **name)
            else:
                yield from _message(message.parts, role=message.role, **name)


def _named_results(
    results: list[Message], calls: Sequence[PastCall], answered: int
) -> Iterator[Message]:
    """Call ids are not rendered, so results go in the order of their calls where ids allow."""
    position = {call.id: n for n, call in enumerate(calls) if call.id}
    if all(result.call_id in position for result in results):
        for result in sorted(results, key=lambda result: position[result.call_id]):
            yield replace(result, name=calls[position[result.call_id]].name)
        return
    for n, result in enumerate(results, answered):
        if not result.name and n >= len(calls):
            raise InputError(
                f"{result.field}.tool_call_id matches no call of the last assistant message: "
                "correct it, or give the tool's name"
            )
        yield replace(result, name=result.name or calls[n].name)


def _turn(message: Message, thinking: bool) -> Segments:
    if thinking:
        yield from _element("think", [message.reasoning] if message.reasoning.strip() else [])
    yield from _element("response", message.parts)
    if message.calls:
        calls = (
            _element("call", _arguments(call), tool=call.name, index=str(n))
            for n, call in enumerate(message.calls, 1)
        )
        yield from _element("tools", itertools.chain.from_iterable(calls))


def _arguments(call: PastCall) -> Segments:
    if call.arguments is None:
        yield from _element("json", [call.spelling], type="object")
        return
    for key, value in call.arguments.items():
        body = value if isinstance(value, str) else compact_json(value)
        yield from _element("argument", [body], key=key, type=_json_type(value))


def _json_type(value: object) -> str:
    kinds = ((str, "string"), (bool, "boolean"), (int | float, "number"), (dict, "object"))
    other = "null" if value is None else "array"
    return next((name for kind, name in kinds if isinstance(value, kind)), other)


def _json_block(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
    return f"```json\n{text}\n```"


def _notice(kind: str, body: str) -> Segments:
    return _message([body], role="system", type=kind)


def _message(body: Segments, /, **attributes: str) -> Segments:
    yield from _element("message", body, **attributes)
    yield Marker(END)


def _element(tag: str, body: Segments, /, **attributes: str) -> Segments:
    yield from _opening(tag, **attributes)
    yield from body
    yield from (Marker(CLOSE), tag, Marker(SEP))


def _opening(tag: str, /, **attributes: str) -> Segments:
    yield from (Marker(OPEN), tag)
    for key, value in attributes.items():
        yield from (f" {key}", '="', value.replace("&", "&amp;").replace('"', "&quot;"), '"')
    yield Marker(SEP)
