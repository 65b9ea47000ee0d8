"""Reading tool calls that are written in JSON."""

import json
from collections.abc import Sequence

from deltafin_pipe.text.messages import compact_json
from deltafin_pipe.text.parsing.loose_json import LooseJson, Malformed, mend_object
from deltafin_pipe.text.parsing.parser import MarkupParser
from deltafin_pipe.text.parsing.reader import Steps

_NAME_KEYS = ("name", "function", "tool")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_FENCES = ("```json", "```")


def read_named_call(parser: MarkupParser, name: str, closers: Sequence[str]) -> Steps[None]:
    """Reads the arguments of a call whose name is known. The closing marker is left unread."""
    reader, calls = parser.reader, parser.calls
    yield from reader.skip_space()
    yield from reader.take(*_FENCES)
    yield from reader.skip_space()
    reader.transcript()
    try:
        if not name:
            raise Malformed
        calls.begin(name)
        if (yield from reader.ahead(*closers)) or (
            (yield from reader.at_end()) and not reader.cut_off
        ):
            calls.write("{}")
        else:
            yield from _read_arguments(parser, LooseJson(reader, closers))
    except Malformed:
        yield from reader.collect(*closers, consume=False)
        calls.abandon(f'{{"name": {compact_json(name)}, "arguments": {reader.transcript()}'.strip())
    else:
        calls.finish()
        yield from reader.take_run(r"[\s}`]")


def read_call_objects(parser: MarkupParser, closers: Sequence[str]) -> Steps[None]:
    """One or more `{"name": ..., "arguments": ...}`, perhaps in a list or a code fence."""
    reader = parser.reader
    for opening in (_FENCES, ("[",)):
        yield from reader.skip_space()
        yield from reader.take(*opening)
    yield from reader.skip_space()
    while True:
        reader.transcript()
        call = _CallObject(parser, LooseJson(reader, closers))
        try:
            yield from call.read()
        except Malformed:
            yield from reader.collect(*closers, consume=False)
            if not call.is_made:
                parser.calls.abandon(reader.transcript().strip())
            else:
                parser.say(reader.transcript().strip())
            return
        yield from reader.take_run(r"[\s,\]}]")
        if not (yield from reader.ahead("{")):
            yield from reader.take("```")
            return


class _CallObject:
    """One call written as a JSON object. Its arguments stream only if its name came first."""

    def __init__(self, parser: MarkupParser, loose: LooseJson) -> None:
        self._parser, self._loose = parser, loose
        self._name = ""
        self._arguments: str | None = None
        self._others: list[str] = []
        self._is_wrapped = False
        self.is_made = False

    def read(self) -> Steps[None]:
        if not (yield from self._parser.reader.take("{")):
            raise Malformed
        yield from self._loose.members(self._member)
        if not self.is_made:
            # Unknown keys beside a name may be the arguments, so the object becomes answer text.
            if not self._name or (self._arguments is None and self._others):
                raise Malformed
            self._parser.calls.begin(self._name)
            self._parser.calls.write(self._arguments or "{}")
            self._parser.calls.finish()
        if self._others:
            self._parser.say(f"{{{', '.join(self._others)}}}")

    def _member(self, key: str) -> Steps[None]:
        reader, calls = self._parser.reader, self._parser.calls
        yield from reader.skip_space()
        is_new_name = key in _NAME_KEYS and not self._name
        is_arguments = key in _ARGUMENT_KEYS and self._arguments is None and not self.is_made
        if is_new_name and not self._is_wrapped and (yield from reader.take("{")):
            self._is_wrapped = True  # OpenAI's shape: {"function": {"name": ...}}
            yield from self._loose.members(self._member)
        elif is_arguments and self._name and (yield from reader.ahead("{")):
            calls.begin(self._name)
            yield from self._loose.value(calls.write)
            calls.finish()
            reader.transcript()
            self.is_made = True
        else:
            value = yield from self._loose.whole_value()
            if is_new_name and value.startswith('"'):
                self._name = json.loads(value).strip()
            elif is_arguments:
                self._arguments = _checked_arguments(value)
            elif key not in ("id", "type"):
                self._others.append(f"{compact_json(key)}: {value}")


def _read_arguments(parser: MarkupParser, loose: LooseJson) -> Steps[None]:
    if (yield from parser.reader.ahead("{")):
        yield from loose.value(parser.calls.write)
    else:
        parser.calls.write(_checked_arguments((yield from loose.whole_value())))


def _checked_arguments(value: str) -> str:
    if (arguments := "{}" if value == "null" else mend_object(value)) is None:
        raise Malformed
    return arguments


def read_unmarked_calls(parser: MarkupParser, closers: Sequence[str]) -> Steps[None]:
    """Reads calls with no marker, if what comes next can only be a call of an offered tool."""
    beginnings = [
        f'{before}{{"name": {compact_json(name)}, "arguments"'
        for before in ("", "[", "```json\n", "```json\n[")
        for name in parser.calls.tools
    ]
    if (yield from parser.reader.ahead(*beginnings)):
        yield from read_call_objects(parser, closers)
        yield from parser.reader.skip_space()
