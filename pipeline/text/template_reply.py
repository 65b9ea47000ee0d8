"""Reads the replies of models that have a chat template, by Qwen3's and Granite's conventions.

Qwen3:    <think> reasoning </think> answer <tool_call> {call} </tool_call> ...
Granite:  answer <|tool_call|> [{call}, ...]
"""

import json
import re

from deltafin_pipe.text.messages import ToolCall, compact_json
from deltafin_pipe.text.reply import Delta, ReplyParser, Scanner

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
CALL_LIST = "<|tool_call|>"

_BETWEEN_CALLS = re.compile(rf"(?:[\s,\]]|{CALL}|{END_CALL})*")


class TemplateReplyParser(ReplyParser):
    def __init__(self, thinking: bool, has_tools: bool, spells_marker: bool) -> None:
        """`spells_marker`: Granite 3.1 often opens its calls with <tool_call> as ordinary text."""
        super().__init__()
        self._thinking = thinking
        self._has_tools = has_tools
        self._scanner = Scanner([CALL] if spells_marker and has_tools else [])
        self._block: str | None = None  # The text of the calls being read.
        # Newlines next to a marker are layout, which the template puts back in a later turn.
        self._after_marker = thinking
        self._newlines = ""

    def text(self, text: str) -> None:
        if self._block is not None:
            self._block += text
        elif self._thinking:
            self._write(text)
        else:
            text, self._block = self._scanner.feed(text)
            self._write(text)

    def control(self, spelling: str) -> None:
        if spelling not in (THINK, END_THINK, CALL, END_CALL, CALL_LIST):
            return
        if self._thinking and spelling != END_THINK:
            return  # A call that the model only thinks about is not made.
        self._end_section()
        self._newlines, self._after_marker = "", True
        self._thinking = spelling == THINK
        if spelling in (CALL, CALL_LIST):
            self._block = ""

    def end(self) -> None:
        self._end_section()
        self._emit(self._newlines)
        self._newlines = ""

    def _write(self, text: str) -> None:
        text = text.lstrip("\n") if self._after_marker else self._newlines + text
        self._after_marker &= not text
        body = text.rstrip("\n") if self._thinking or self._has_tools else text
        self._newlines = text[len(body) :]
        self._emit(body)

    def _emit(self, text: str) -> None:
        self.pieces.append(Delta(reasoning=text) if self._thinking else Delta(text=text))

    def _end_section(self) -> None:
        self._write(self._scanner.flush())
        block, self._block = self._block, None
        if block is None:
            return
        rest, calls = block.strip().removeprefix("[").lstrip(), 0
        while found := _first_call(rest):
            call, rest = found
            self._call(call)
            calls += 1
        if not calls:
            self._broken_call(self._newlines + block.strip())
        elif rest.startswith(("{", "[")):
            self._broken_call(self._newlines + rest)
        elif rest:
            self._emit(self._newlines + rest)
        self._newlines = ""


def _first_call(text: str) -> tuple[ToolCall, str] | None:
    """The call that the text begins with, and what follows it."""
    try:
        value, end = json.JSONDecoder().raw_decode(text)
        if not isinstance(value, dict):
            return None
        name, arguments = value.pop("name", None), value.pop("arguments", None)
        if arguments is None and not value:  # Under any other key, the arguments would be lost.
            arguments = {}
        elif isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not (name and isinstance(name, str) and isinstance(arguments, dict)):
            return None
        name.encode()  # JSON can spell a lone surrogate, which could not be printed.
        call = ToolCall(name, compact_json(arguments))
    except (ValueError, RecursionError):
        return None
    return call, _BETWEEN_CALLS.sub("", text[end:], count=1)
