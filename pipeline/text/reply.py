"""Turns generated ids into text as they come, holding back whatever could still change."""

import codecs
from collections.abc import Collection, Sequence
from typing import NamedTuple

from deltafin_pipe.readers.util.errors import InputError
from deltafin_pipe.text.messages import ToolCall, checked_text
from deltafin_pipe.text.vocabulary import Vocabulary


class CallFragment(NamedTuple):
    """A part of a tool call, as it is written. A call's parts join to its `ToolCall.arguments`."""

    index: int  # type: ignore[assignment]  # Counts the calls that the reply has begun.
    name: str  # Only in a call's first fragment; empty in the others.
    arguments: str


class Delta(NamedTuple):
    """What one token added to a reply."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # The calls that it completed.


class Scanner:
    """Passes text on up to the first of some strings, however the text is cut into pieces."""

    def __init__(self, needles: Sequence[str]) -> None:
        self._needles = needles
        self._held = ""
        self.met: str | None = None

    def feed(self, text: str) -> tuple[str, str | None]:
        """The text that is now safe and, once a string is met, the text after it."""
        text = self._held + text
        # The string that ends first wins, as it would if characters came one at a time.
        hits = [(at + len(n), at) for n in self._needles if (at := text.find(n)) >= 0]
        if hits:
            end, start = min(hits)
            self._held, self.met = "", text[start:end]
            return text[:start], text[end:]
        safe = min((_partial_start(text, needle) for needle in self._needles), default=len(text))
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _partial_start(text: str, needle: str) -> int:
    at = text.find(needle[0], max(0, len(text) - len(needle) + 1))
    while at >= 0 and not needle.startswith(text[at:]):
        at = text.find(needle[0], at + 1)
    return at if at >= 0 else len(text)


class ReplyParser:
    """Sorts a reply into its channels. This base reads plain text; chat formats subclass it."""

    def __init__(self) -> None:
        self.pieces: list[Delta] = []  # In order; the stream takes them after each token.
        self.broken_calls = 0

    def text(self, text: str) -> None:
        self.pieces.append(Delta(text=text))

    def control(self, spelling: str) -> None:
        """A control token came."""

    def end(self) -> None:
        """The reply ended, perhaps in the middle of something."""

    def _call(self, call: ToolCall) -> None:
        self.pieces.append(Delta(tool_calls=(call,)))

    def _broken_call(self, text: str) -> None:
        self.broken_calls += 1
        self.pieces.append(Delta(text=text))


class ReplyStream:
    """One reply. Push every generated id, then call `finish`; `Codec.reply` makes these."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        parser: ReplyParser,
        controls: Collection[int],
        stop_ids: Collection[int],
        stop: Sequence[str],
    ) -> None:
        needles = [checked_text(s, "stop") for s in ([stop] if isinstance(stop, str) else stop)]
        if "" in needles:
            raise InputError("stop holds an empty string, which would match at once: remove it")
        self.stopped = False  # The answer met a stop string.
        self._vocabulary = vocabulary
        self._parser = parser
        self._controls = controls
        self._stop_ids = stop_ids
        self._scanner = Scanner(needles)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def broken_calls(self) -> int:
        """How many tool calls were malformed or cut off, and so came out as answer text."""
        return self._parser.broken_calls

    @property
    def stop_string(self) -> str | None:
        """The stop string that the answer met."""
        return self._scanner.met

    def push(self, token_id: int) -> Delta:
        if self.stopped or token_id in self._stop_ids:
            return Delta()
        if token_id in self._controls:
            self._decode(b"", final=True)
            self._parser.control(self._vocabulary.spellings[token_id])
        else:
            self._decode(self._vocabulary.token_bytes(token_id), final=False)
        return self._collect()

    def finish(self) -> Delta:
        """Everything that was held back. A character that was cut short becomes U+FFFD."""
        if self.stopped:
            return Delta()
        self._decode(b"", final=True)
        self._parser.end()
        delta = self._collect()
        return delta._replace(text=delta.text + self._scanner.flush())

    def _decode(self, data: bytes, final: bool) -> None:
        if text := self._decoder.decode(data, final):
            self._parser.text(text)

    def _collect(self) -> Delta:
        total = Delta()
        for piece in self._parser.pieces:
            text, after = self._scanner.feed(piece.text)
            total = Delta(
                total.text + text,
                total.reasoning + piece.reasoning,
                total.tool_calls + piece.tool_calls,
            )
            if after is not None:
                self.stopped = True
                break
        self._parser.pieces.clear()
        return total
