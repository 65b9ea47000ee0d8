"""Reads Kimi K3's reply by its marker tokens. Tag names are ordinary text between them."""

import json
import re
from dataclasses import dataclass, field

from deltafin_pipe.text.messages import ToolCall, compact_json
from deltafin_pipe.text.reply import Delta, ReplyParser

OPEN, CLOSE, SEP, END = "<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"

# A tag's name and attributes, or any beginning of them.
_TAG_SO_FAR = re.compile(r'[\w-]*( [\w-]+="[^"]*")*( [\w-]*(=("[^"]*)?)?)?', re.ASCII)
_ATTRIBUTE = re.compile(r' ([\w-]+)="([^"]*)"')


@dataclass
class _Argument:
    key: str | None  # None for a `json` element, which holds all the arguments.
    is_string: bool
    body: str = ""

    def spelled(self) -> str:
        value = compact_json(self.body) if self.is_string else self.body
        return value if self.key is None else f"{compact_json(self.key)}: {value}"


@dataclass
class _Call:
    name: str
    arguments: list[_Argument] = field(default_factory=list)

    def spelled_arguments(self) -> str:
        text = ", ".join(argument.spelled() for argument in self.arguments)
        return text if [argument.key for argument in self.arguments] == [None] else f"{{{text}}}"

    def parsed(self) -> ToolCall | None:
        try:
            for argument in self.arguments:
                if not argument.is_string:
                    json.loads(argument.body)  # One value, so it cannot add keys of its own.
            arguments = json.loads(self.spelled_arguments())
            if self.name and isinstance(arguments, dict):
                return ToolCall(self.name, compact_json(arguments))
        except (ValueError, RecursionError):
            pass
        return None


class K3ReplyParser(ReplyParser):
    def __init__(self, thinking: bool) -> None:
        super().__init__()
        self._section = "think" if thinking else "response"  # Empty between sections.
        self._marker: str | None = None  # The marker that began the tag being read.
        self._tag = ""
        self._open_call: _Call | None = None
        self._argument: _Argument | None = None

    def text(self, text: str) -> None:
        if self._marker is not None:
            self._tag += text
            if _TAG_SO_FAR.fullmatch(self._tag):
                return
            # No tag after all. Waiting for its end could swallow the rest of the reply.
            text, self._marker = self._tag, None
        if self._argument is not None:
            self._argument.body += text
        elif self._section == "think":
            self.pieces.append(Delta(reasoning=text))
        elif self._section == "response" or text.strip():
            if self._open_call is not None:
                self._argument = _Argument(None, is_string=False, body=text)
                self._open_call.arguments.append(self._argument)
            else:
                self._section = "response"
                super().text(text)

    def control(self, spelling: str) -> None:
        if spelling not in (OPEN, CLOSE, SEP):
            return
        self._end_tag()
        if spelling != SEP:
            self._marker, self._tag = spelling, ""

    def end(self) -> None:
        if self._marker == OPEN and self._open_call is not None:
            self._marker = None  # An argument that had barely begun.
        self._end_tag()
        self._end_call(closed=False)

    def _end_tag(self) -> None:
        marker, self._marker = self._marker, None
        if marker is None:
            return
        name = self._tag.partition(" ")[0]
        self._argument = None
        if marker == OPEN:
            pairs = _ATTRIBUTE.findall(self._tag)
            self._open(name, {k: v.replace("&quot;", '"').replace("&amp;", "&") for k, v in pairs})
        elif name in ("call", "tools", "message"):
            self._end_call(closed=name == "call")
            self._section = ""
        elif name == self._section:
            self._section = ""

    def _open(self, name: str, attributes: dict[str, str]) -> None:
        if name in ("think", "response", "tools", "call"):
            self._end_call(closed=False)
            self._section = name if name in ("think", "response") else ""
        if name == "call":
            self._open_call = _Call(attributes.get("tool", ""))
        elif name in ("argument", "json") and self._open_call is not None:
            if name == "json":
                self._argument = _Argument(None, is_string=False)
            else:
                is_string = attributes.get("type", "string") == "string"
                self._argument = _Argument(attributes.get("key"), is_string)
            self._open_call.arguments.append(self._argument)

    def _end_call(self, closed: bool) -> None:
        call, self._open_call, self._argument = self._open_call, None, None
        if call is None:
            return
        if closed and (parsed := call.parsed()):
            self._call(parsed)
        else:
            # Without the last brace if it was cut off, so that it cannot pass for a whole call.
            text = f'{{"name": {compact_json(call.name)}, "arguments": {call.spelled_arguments()}'
            self._broken_call(text + "}" * closed)
