"""The live count of an answer's tokens and time."""

import time
from collections.abc import Iterable, Iterator

from deltafin_pipe.engine.generation import Piece
from deltafin_pipe.util.units import format_count, format_duration, format_number


class AnswerMeter:
    """Counts an answer's tokens, and keeps its text so that an answer that fails is not lost."""

    def __init__(self) -> None:
        self._asked = time.monotonic()
        self._first = self._latest = 0.0  # when pieces came
        self.tokens = 0  # a server's stream has no event for a token that adds no text
        self.text = self.thinking = ""

    def counting(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            self._latest = time.monotonic()
            self._first = self._first or self._latest
            self.text += piece.text
            self.thinking += piece.reasoning
            yield piece
            self.tokens += 1

    @property
    def is_thinking(self) -> bool:
        return bool(self.thinking and not self.text)

    def describe(self) -> str:
        spent = format_duration(time.monotonic() - self._asked)
        words = f"{format_count(self.tokens, 'token')} in {spent}"
        if decode_s := self._latest - self._first:
            words += f", {format_number((self.tokens - 1) / decode_s)} tok/s"
        return words
