"""Reading markup that arrives a token at a time.

A parser is written as if it had the whole reply: it is a generator, and `yield from` on a method
of `MarkerScanner` suspends it until enough has arrived.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]
Sink = Callable[[str], object]

# In the buffer each control token is one lone surrogate, which decoded text can never hold.
_SURROGATES = range(0xD800, 0xE000)
SYMBOLS = "\ud800-\udfff"  # For a character class.
_SYMBOL = re.compile(f"[{SYMBOLS}]")
_NO_CONTROLS = re.compile("((?!))")


class MarkerScanner:
    """Finds markers in a reply. A control token's spelling in a marker matches only that token."""

    def __init__(self, control_pattern: re.Pattern[str] = _NO_CONTROLS) -> None:
        self._control_pattern = control_pattern
        self._symbols: dict[str, str] = {}
        self._spellings: dict[int, str] = {}
        self._needles: dict[str, str] = {}
        self._transcript: list[str] = []
        self.rest = ""  # What has arrived and is not consumed. `needle` spells a marker for it.
        self.ended = False
        self.cut_off = False  # The reply ended before the model chose to stop.

    @classmethod
    def of(cls, text: str) -> "MarkerScanner":
        """A scanner that has all its text, and so never suspends."""
        reader = cls()
        reader.add_text(text)
        reader.end(cut_off=True)  # Without a model's own closing marker, brackets must be complete.
        return reader

    def add_text(self, text: str) -> None:
        self.rest += text

    def add_control(self, spelling: str) -> None:
        self.rest += self._symbol(spelling)

    def end(self, cut_off: bool) -> None:
        self.ended, self.cut_off = True, cut_off

    def until(self, *markers: str, sink: Sink, consume: bool = True) -> Steps[str]:
        """Passes text to `sink` up to the first marker. Returns the marker, or "" at the end."""
        needles = {self.needle(marker): marker for marker in markers}
        while True:
            text = self.rest
            hits = ((at, -len(n), n) for n in needles if (at := text.find(n)) >= 0)
            start, _, needle = min(hits, default=(len(text), 0, ""))
            safe = min((partial_start(text, needle) for needle in needles), default=len(text))
            # When the reply ends, an incomplete marker counts as text. It is dropped instead if
            # the reply was cut off and the incomplete marker has a control token in it.
            if self.ended and not (self.cut_off and _SYMBOL.search(text, safe)):
                safe = len(text)
            if passed := self.advance(min(start, safe)):
                sink(passed)
            if start < safe:
                self.advance(len(needle) if consume else 0)
                return needles[needle]
            if self.ended:
                self.rest = ""
                return ""
            yield

    def collect(self, *markers: str, consume: bool = True) -> Steps[tuple[str, str]]:
        """The text up to the first marker, and that marker."""
        parts: list[str] = []
        marker = yield from self.until(*markers, sink=parts.append, consume=consume)
        return "".join(parts), marker

    def ahead(self, *markers: str, past_space: bool = False) -> Steps[str]:
        """The marker that comes next, or "" if none does. Nothing is consumed."""
        needles = {self.needle(marker): marker for marker in markers}
        first = (yield from self.search(r"\S")) if past_space else None
        while True:
            text = self.rest[first.start() :] if first else self.rest
            if self.ended or not any(n != text and n.startswith(text) for n in needles):
                return needles.get(max(filter(text.startswith, needles), key=len, default=""), "")
            yield

    def take(self, *markers: str) -> Steps[str]:
        """As `ahead`, and consumes the marker."""
        marker = yield from self.ahead(*markers)
        self.advance(len(self.needle(marker)))
        return marker

    def take_run(self, pattern: str) -> Steps[str]:
        """Consumes characters for as long as each matches the pattern."""
        run, parts = re.compile(f"{pattern}*"), []
        while True:
            parts.append(self.advance(run.match(self.rest).end()))  # type: ignore[union-attr]
            if self.rest or self.ended:
                return "".join(parts)
            yield

    def skip_space(self) -> Steps[str]:
        return self.take_run(r"\s")

    def at_end(self) -> Steps[bool]:
        """Whether only white space is left."""
        return not (yield from self.search(r"\S"))

    def preview(self, *markers: str) -> Steps[str]:
        """The text up to the first marker, or else all the rest. Nothing is consumed."""
        needles = list(map(self.needle, markers))
        found = yield from self.search("|".join(map(re.escape, needles)), max(map(len, needles)))
        return self.rest[: found.start()] if found else self.rest

    def comes_later(self, marker: str) -> Steps[bool]:
        """Whether the marker appears anywhere in the rest of the reply. Nothing is consumed."""
        needle = self.needle(marker)
        return bool((yield from self.search(re.escape(needle), len(needle))))

    def search(self, pattern: str, longest: int = 1, start: int = 0) -> Steps[re.Match[str] | None]:
        """The first match from `start` on, of at most `longest` characters. Nothing is consumed."""
        compiled = re.compile(pattern)
        while not (found := compiled.search(self.rest, start)) and not self.ended:
            start = max(start, len(self.rest) - longest + 1)
            yield
        return found

    def transcript(self) -> str:
        """What was consumed since the last call of this method."""
        text, self._transcript = "".join(self._transcript), []
        return text

    def advance(self, count: int) -> str:
        text, self.rest = self.rest[:count].translate(self._spellings), self.rest[count:]
        self._transcript.append(text)
        return text

    def needle(self, marker: str) -> str:
        if marker not in self._needles:
            self._needles[marker] = self._control_pattern.sub(lambda m: self._symbol(m[0]), marker)
        return self._needles[marker]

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
