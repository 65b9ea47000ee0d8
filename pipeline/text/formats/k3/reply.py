"""Reads Kimi K3's reply by its marker tokens. Tag names are ordinary text between them."""

import re
from collections.abc import Iterable

from deltafin_pipe.text.messages import compact_json
from deltafin_pipe.text.parsing.loose_json import mend_object
from deltafin_pipe.text.parsing.parser import ReplyParser
from deltafin_pipe.text.tools import Tool

OPEN, CLOSE, SEP, END = "<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"

_TAGS = ("message", "think", "response", "tools", "call", "argument", "json")
# A tag's name and attributes, or any beginning of them.
_TAG_SO_FAR = re.compile(r'[\w-]*( [\w-]+="[^"]*")*( [\w-]*(=("[^"]*)?)?)?', re.ASCII)
_ATTRIBUTE = re.compile(r' ([\w-]+)="([^"]*)"')


class K3ReplyParser(ReplyParser):
    def __init__(self, tools: Iterable[Tool], section: str) -> None:
        super().__init__(tools)
        self._section = section  # "think" or "response"; empty between sections.
        self._marker: str | None = None  # The marker that began the tag being read.
        self._tag = ""
        self._has_arguments = False
        self._body = ""  # The text of a call with no `argument` element; it may be JSON arguments.

    def text(self, text: str) -> None:
        if self._marker is None:
            self._write(text)
            return
        self._tag += text
        if not _TAG_SO_FAR.fullmatch(self._tag):
            # This text is not a tag. Waiting for a tag's end could swallow the rest of the reply.
            self._marker = None
            self._write(self._tag)

    def control(self, spelling: str) -> None:
        if spelling == SEP and self._marker is not None:
            self._end_tag(SEP)
            return
        self._end_tag("")
        if spelling in (OPEN, CLOSE):
            self._marker, self._tag = spelling, ""
        elif spelling != SEP:
            self._write(spelling)

    def end(self, cut_off: bool) -> None:
        name = self._tag.partition(" ")[0]
        if cut_off and any(tag.startswith(name) for tag in _TAGS):
            if self._marker == CLOSE and name == "call":
                self._end_call()
            self._marker = None
        self._end_tag("")
        if cut_off and self.calls.tool:
            self.calls.add_text(self._body)
            self.calls.abandon()
        self._end_call()

    def _write(self, text: str) -> None:
        if self.calls.tool and self._has_arguments:
            self.calls.add_text(text)
        elif self.calls.tool:
            self._body += text
        elif self._section == "think":
            self.think(text)
        elif self._section == "response" or text.strip():
            self._section = "response"
            self.say(text)

    def _end_tag(self, ending: str) -> None:
        marker, self._marker = self._marker, None
        if marker is None:
            return
        name = self._tag.partition(" ")[0]
        pairs = _ATTRIBUTE.findall(self._tag)
        attributes = {k: v.replace("&quot;", '"').replace("&amp;", "&") for k, v in pairs}
        if not (self._open(name, attributes) if marker == OPEN else self._close(name)):
            self._write(marker + self._tag + ending)

    def _open(self, name: str, attributes: dict[str, str]) -> bool:
        """Handles an opening tag. Returns False if the tag is unknown or out of place."""
        if name in ("think", "response", "tools") or (name == "call" and attributes.get("tool")):
            self._end_call()
            self._section = name if name in ("think", "response") else ""
            if name == "call":
                self.calls.begin(attributes["tool"])
            return True
        if name == "argument" and self.calls.tool and "key" in attributes:
            self.calls.add_text(self._body)
            self._has_arguments, self._body = True, ""
            is_string = attributes["type"] == "string" if "type" in attributes else None
            self.calls.open_argument(attributes["key"], is_string)
            return True
        return name == "message" or (name == "json" and self.calls.tool is not None)

    def _close(self, name: str) -> bool:
        if name == "argument":
            self.calls.close_argument()
        elif name in ("call", "tools", "message"):
            self._end_call()
            self._section = ""
        elif name == self._section:
            self._section = ""
        return name in _TAGS

    def _end_call(self) -> None:
        calls, body = self.calls, self._body.strip()
        self._has_arguments, self._body = False, ""
        if calls.tool is None:
            return
        if not body:
            calls.finish_arguments()
        elif (arguments := mend_object(body)) is not None:
            calls.write(arguments)
            calls.finish()
        else:
            calls.abandon(f'{{"name": {compact_json(calls.tool.name)}, "arguments": {body}}}')
