"""Streams tool calls out as JSON, whether the model writes JSON or a tag for each argument."""

import json
from collections.abc import Callable, Iterable
from typing import NamedTuple

from deltafin_pipe.text.messages import ToolCall, compact_json
from deltafin_pipe.text.parsing.loose_json import mend_json
from deltafin_pipe.text.tools import Tool, json_kind

_NULLS = ("null", "None")


class CallFragment(NamedTuple):
    """A part of a tool call, as it is written. A call's parts join to its `ToolCall.arguments`."""

    index: int  # type: ignore[assignment]  # Counts the calls that the reply has begun.
    name: str  # Only in a call's first fragment; empty in the others.
    arguments: str


class CallWriter:
    """Streams a reply's tool calls, one at a time. Each ends with `finish` or `abandon`."""

    def __init__(
        self,
        tools: Iterable[Tool],
        emit: Callable[[CallFragment | ToolCall], None],
        say: Callable[[str], None],
    ) -> None:
        """`say` adds text to the answer. It receives whatever cannot be part of a call."""
        self.tools = {tool.name: tool for tool in tools}
        self.tool: Tool | None = None  # The open call's tool.
        self.broken = 0
        self.are_forbidden = False  # If set, any call that the model makes becomes answer text.
        self._emit, self._say = emit, say
        self._index = -1
        self._written: list[str] = []
        self._stray = ""
        self._value: _Value | None = None

    @property
    def is_enforced(self) -> bool:
        """Whether a grammar shapes the open call. If so, a misplaced tag is part of a value."""
        return self.tool is not None and self.tool.enforced

    def begin(self, name: str) -> None:
        if name not in self.tools and name.removeprefix("functions.") in self.tools:
            name = name.removeprefix("functions.")
        self.tool = self.tools.get(name) or Tool(name, {})
        self._index += 1
        self._stream(name, "")

    def write(self, text: str) -> None:
        """Appends JSON text to the open call's arguments."""
        if text:
            self._written.append(text)
            self._stream("", text)

    def open_argument(self, key: str, is_string: bool | None = None) -> None:
        """`is_string` is whether the model tagged the value as a string; None if it did not say."""
        assert self.tool is not None
        self.close_argument()
        self.write(f"{', ' if self._written else '{'}{compact_json(key)}: ")
        self._value = _Value(self.tool, key, is_string, self.write)

    def add_text(self, text: str) -> None:
        """Appends to the open argument's value, or to the stray text if no argument is open."""
        if self._value is None:
            self._stray += text
        else:
            self._value.add(text)

    def close_argument(self) -> None:
        if self._value is not None:
            self._value.close()
            self._value = None

    def finish_arguments(self) -> None:
        """Ends a call that was written argument by argument."""
        self.close_argument()
        stray = self._stray.strip()
        if stray and not self._written:  # The stray text may be the arguments, in an unknown form.
            self.abandon()
            return
        self._stray = ""
        self.write("}" if self._written else "{}")
        self.finish()
        self._say(stray)

    def finish(self) -> None:
        assert self.tool is not None
        if self.are_forbidden:
            self.abandon(f"{self._as_text()}}}")
        else:
            self._emit(ToolCall(self.tool.name, "".join(self._written)))
            self._reset()

    def abandon(self, text: str | None = None) -> None:
        """Turns a cut-off or malformed call into answer text: `text`, or else the call so far."""
        text = self._as_text() if text is None else text
        self.broken += 1
        self._reset()
        self._say(text)

    def _stream(self, name: str, arguments: str) -> None:
        if not self.are_forbidden:
            self._emit(CallFragment(self._index, name, arguments))

    def _as_text(self) -> str:
        """The open call so far."""
        name = compact_json(self.tool.name if self.tool else "")
        rest = (self._value.held if self._value else "") + self._stray.strip()
        return f'{{"name": {name}, "arguments": {"".join(self._written)}{rest}'

    def _reset(self) -> None:
        self.tool, self._written, self._stray, self._value = None, [], "", None


class _Value:
    """An argument written as bare text. A string streams; other values are parsed once complete."""

    def __init__(
        self, tool: Tool, key: str, is_string: bool | None, write: Callable[[str], None]
    ) -> None:
        kinds, is_plain_text, _ = tool.value_type(key)
        if tool.enforced and not is_plain_text and (kinds or tool.parameters.get("properties")):
            kinds, is_string = frozenset(), False  # The grammar makes the model write JSON here.
        elif is_string and (not kinds or "string" in kinds):
            kinds = frozenset({"string"})
        elif is_string is False:
            kinds -= {"string"}
        self._kinds, self._write = kinds, write
        self._keeps_quotes = is_string is None and (not kinds or "string" in kinds)
        self._is_text = kinds - {"null"} == {"string"}
        self._streaming = False
        self.held = ""

    def add(self, text: str) -> None:
        self.held += text
        if not self._is_text:
            return
        if not self._streaming:
            if "null" in self._kinds and any(null.startswith(self.held) for null in _NULLS):
                return
            self._streaming = True
            self._write('"')
        self._write(compact_json(self.held)[1:-1])
        self.held = ""

    def close(self) -> None:
        self._write('"' if self._streaming else self._typed() or compact_json(self.held))

    def _typed(self) -> str | None:
        """The value as JSON, or None if the held text is to be taken as a string."""
        if self._is_text:
            return "null" if self.held in _NULLS else None
        value = mend_json(self.held)
        if value is None:
            return None
        parsed = json.loads(value)
        if not isinstance(parsed, str):
            return (
                None if "string" in self._kinds and json_kind(parsed) not in self._kinds else value
            )
        if self._keeps_quotes:
            return None
        # A number or a list that the model put in quotes.
        return (mend_json(parsed) if self._kinds else None) or value
