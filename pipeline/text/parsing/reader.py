"""Reading markup that arrives a token at a time.

A parser is written as if it had the whole reply: it is a generator, and `yield from` on a method
of `Reader` suspends it until enough has arrived.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]
Sink = Callable[[str], object]

# In the buffer each control token is one lone surrogate, which decoded text can never hold.
_SURROGATES = range(0xD800, 0xE000)
_SYMBOL = re.compile("[\ud800-\udfff]")
_NO_CONTROLS = re.compile("((?!))")


class Reader:
    """Finds markers in a reply. A control token's spelling in a marker matches only that token."""

    def __init__(self, control_pattern: re.Pattern[str] = _NO_CONTROLS) -> None:
        self._control_pattern = control_pattern
        self._symbols: dict[str, str] = {}
        self._spellings: dict[int, str] = {}
        self._buffer = ""
        self._ended = False
        self._transcript: list[str] = []
        self.cut_off = False  # The reply ended before the model chose to stop.

    def add_text(self, text: str) -> None:
        self._buffer += text

    def add_control(self, spelling: str) -> None:
        self._buffer += self._symbol(spelling)

    def end(self, cut_off: bool) -> None:
        self._ended, self.cut_off = True, cut_off

    def until(self, *markers: str, sink: Sink, consume: bool = True) -> Steps[str]:
        """Passes text to `sink` up to the first marker. Returns the marker, or "" at the end."""
        needles = {self._needle(marker): marker for marker in markers}
        while True:
            text = self._buffer
            hits = ((at, -len(n), n) for n in needles if (at := text.find(n)) >= 0)
            start, _, needle = min(hits, default=(len(text), 0, ""))
            safe = min((partial_start(text, needle) for needle in needles), default=len(text))
            # When the reply ends, an incomplete marker counts as text. It is dropped instead if
            # the reply was cut off and the incomplete marker has a control token in it.
            if self._ended and not (self.cut_off and _SYMBOL.search(text, safe)):
                safe = len(text)
            if passed := self._advance(min(start, safe)):
                sink(passed)
            if start < safe:
                self._advance(len(needle) if consume else 0)
                return needles[needle]
            if self._ended:
                self._buffer = ""
                return ""
            yield

    def collect(self, *markers: str, consume: bool = True) -> Steps[tuple[str, str]]:
        """The text up to the first marker, and that marker."""
        parts: list[str] = []
        marker = yield from self.until(*markers, sink=parts.append, consume=consume)
        return "".join(parts), marker

    def ahead(self, *markers: str, past_space: bool = False) -> Steps[str]:
        """The marker that comes next, or "" if none does. Nothing is consumed."""
        needles = {self._needle(marker): marker for marker in markers}
        while True:
            text = self._buffer.lstrip() if past_space else self._buffer
            if self._ended or not any(n != text and n.startswith(text) for n in needles):
                return needles.get(max(filter(text.startswith, needles), key=len, default=""), "")
            yield

    def take(self, *markers: str) -> Steps[str]:
        """As `ahead`, and consumes the marker."""
        marker = yield from self.ahead(*markers)
        self._advance(len(self._needle(marker)))
        return marker

    def take_run(self, pattern: str) -> Steps[str]:
        """Consumes characters for as long as each matches the pattern."""
        run = re.compile(f"{pattern}*")
        while (end := run.match(self._buffer).end()) == len(self._buffer):  # type: ignore[union-attr]
            if self._ended:
                break
            yield
        return self._advance(end)

    def skip_space(self) -> Steps[str]:
        return self.take_run(r"\s")

    def at_end(self) -> Steps[bool]:
        """Whether only white space is left."""
        while not (self._buffer.strip() or self._ended):
            yield
        return not self._buffer.strip()

    def comes_later(self, marker: str) -> Steps[bool]:
        """Whether the marker appears anywhere in the rest of the reply. Nothing is consumed."""
        needle = self._needle(marker)
        while needle not in self._buffer and not self._ended:
            yield
        return needle in self._buffer

    def transcript(self) -> str:
        """What was consumed since the last call of this method."""
        text, self._transcript = "".join(self._transcript), []
        return text

    def _advance(self, count: int) -> str:
        text, self._buffer = self._buffer[:count].translate(self._spellings), self._buffer[count:]
        self._transcript.append(text)
        return text

    def _needle(self, marker: str) -> str:
        return self._control_pattern.sub(lambda match: self._symbol(match[0]), marker)

    def _symbol(self, spelling: str) -> str:
        if spelling not in self._symbols and len(self._symbols) < len(_SURROGATES):
            code = _SURROGATES[len(self._symbols)]
            self._symbols[spelling], self._spellings[code] = chr(code), spelling
        return self._symbols.get(spelling, spelling)


def partial_start(text: str, needle: str) -> int:
    """The start of the longest suffix of `text` that is an incomplete `needle`, or `len(text)`."""
    at = text.find(needle[0], max(0, len(text) - len(needle) + 1))
    while at >= 0 and not needle.startswith(text[at:]):
        at = text.find(needle[0], at + 1)
    return at if at >= 0 else len(text)
