"""The base classes of reply parsers, and the `Delta` that they produce."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from deltafin_pipe.text.messages import ToolCall
from deltafin_pipe.text.parsing.calls import CallFragment, CallWriter
from deltafin_pipe.text.parsing.reader import MarkerScanner, Steps
from deltafin_pipe.text.tools import Tool
from deltafin_pipe.text.vocabulary import Vocabulary


class Delta(NamedTuple):
    """What one token added to a reply."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # The calls that the token completed.
    call_fragments: tuple[CallFragment, ...] = ()


class ReplyParser:
    """Sorts a reply into answer, reasoning and calls. This base class takes all text as answer."""

    def __init__(self, tools: Iterable[Tool] = ()) -> None:
        self.pieces: list[Delta] = []  # In order; the stream takes them after each token.
        self.calls = CallWriter(tools, self._emit, self.say)

    def text(self, text: str) -> None:
        """Receives the text of ordinary tokens."""
        self.say(text)

    def control(self, spelling: str) -> None:
        """Receives a control token."""

    def end(self, cut_off: bool) -> None:
        """Ends the reply. `cut_off` means that it ended without a stop token."""

    def say(self, text: str) -> None:
        self.pieces.append(Delta(text=text))

    def think(self, text: str) -> None:
        self.pieces.append(Delta(reasoning=text))

    def _emit(self, part: CallFragment | ToolCall) -> None:
        if isinstance(part, ToolCall):
            self.pieces.append(Delta(tool_calls=(part,)))
        else:
            self.pieces.append(Delta(call_fragments=(part,)))


class MarkupParser(ReplyParser):
    """Runs a format's parsing generator. Control tokens that `read` does not seek become text."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        tools: Iterable[Tool],
        read: Callable[["MarkupParser"], Steps[None]],
    ) -> None:
        super().__init__(tools)
        self.reader = MarkerScanner(vocabulary.control_pattern)
        self._steps = read(self)

    def text(self, text: str) -> None:
        self.reader.add_text(text)
        next(self._steps, None)

    def control(self, spelling: str) -> None:
        self.reader.add_control(spelling)
        next(self._steps, None)

    def end(self, cut_off: bool) -> None:
        self.reader.end(cut_off)
        next(self._steps, None)
