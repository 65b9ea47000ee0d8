"""The turns and commands of `chat`."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from deltafin_pipe.cli.chatting.archive import Archive
from deltafin_pipe.cli.chatting.keyboard import Keyboard
from deltafin_pipe.cli.chatting.meter import AnswerMeter
from deltafin_pipe.cli.chatting.model import ChatModel, Ending
from deltafin_pipe.cli.chatting.settings import ChatSettings
from deltafin_pipe.cli.chatting.transcript import Transcript
from deltafin_pipe.cli.conversation import ChatMessage, with_system
from deltafin_pipe.cli.footer import Line
from deltafin_pipe.cli.output import echo
from deltafin_pipe.cli.prompts import image_url, join_parts, quote_file
from deltafin_pipe.cli.report import describe_cut
from deltafin_pipe.cli.screen import Screen
from deltafin_pipe.util.errors import InputError, ModelError
from deltafin_pipe.util.home import user_path
from deltafin_pipe.util.logs import log
from deltafin_pipe.util.textfiles import decode_text
from deltafin_pipe.util.units import format_count

_HELP = """\
/file FILE...    attach text files to the next question
/image FILE...   show the model images with the next question
/continue        go on with an answer that was stopped or cut off
/retry           answer the last question again
/undo            take back the attached files, or else the last question and its answer
/clear           start a new conversation
/list            show the earlier conversations
/load N|FILE     go on with one of those, or with a saved file
/save FILE       save the conversation there, now and after every turn
/system TEXT     change the system message; `/system off` removes it
/thinking LEVEL  off, low, medium, high or max; or the most tokens to think for, or unlimited
/sampling ...    greedy, model, or settings such as temperature=0.7 top_p=0.9
/stats           show the last answer's statistics; `/stats on` shows them live
/exit            leave; so does Ctrl-D
Alone, /system, /thinking and /sampling show what is set. Tab completes commands and files.
Ctrl-C stops an answer, and Ctrl-N ends its thinking so that it answers now.
Alt-Enter starts a new line. Begin with // to send a slash."""
COMMANDS = ["/help", *(line.split()[0] for line in _HELP.splitlines() if line.startswith("/"))]
_RECAP = 1500  # characters of each message that are shown again when a conversation is resumed


def _blank_question() -> ChatMessage:
    return ChatMessage("user", "")


@dataclass(kw_only=True)
class ChatSession:
    model: ChatModel
    transcript: Transcript
    settings: ChatSettings
    keyboard: Keyboard | None  # None reads the lines from a pipe
    _attached: ChatMessage = field(default_factory=_blank_question)
    _last_stats: str | None = None

    def run(self) -> None:
        if self.keyboard:
            _note("/help lists the commands.")
        self._attempt(self._resume_conversation)
        for line in self.keyboard.lines() if self.keyboard else _piped_lines():
            if line.strip() in ("/exit", "/quit"):
                return
            if line.startswith("/") and not line.startswith("//"):
                self._attempt(self._command, line)
            elif line.strip():
                self._attempt(self._ask, line.removeprefix("/"))

    @property
    def _messages(self) -> list[ChatMessage]:
        return self.transcript.messages

    def _attempt(self, action: Callable[..., None], *args: str) -> None:
        """Run the action. At a terminal, log an input or model error, and let the chat go on."""
        try:
            action(*args)
        except (InputError, ModelError) as error:
            if not self.keyboard:
                raise
            log.error(str(error))

    def _command(self, line: str) -> None:
        match line.strip().split(maxsplit=1):
            case ["/help"]:
                _note(_HELP)
            case ["/file", names]:
                self._attach(texts=[quote_file(name) for name in _file_names(names)])
            case ["/image", names]:
                self._attach(images=[image_url(name) for name in _file_names(names)])
            case ["/continue"]:
                self._continue()
            case ["/retry"]:
                self._retry()
            case ["/undo"] if self._attached != _blank_question():
                self._attached = _blank_question()
                _note("Took back the attached files.")
            case ["/undo"]:
                self.transcript.update(self._messages[: self._last_question("take back")])
                _note("Took back the last question.")
            case ["/clear"]:
                self.transcript.clear()
                self._attached = _blank_question()
                _note("This is a new conversation.")
            case ["/list"]:
                _note(Archive().describe())
            case ["/load", name]:
                self.transcript.open(Archive().find(name) or user_path(name))
                self._resume_conversation()
            case ["/save", name]:
                self.transcript.save_as(user_path(name))
                _note(f"Saved to {self.transcript.file}.")
            case ["/system"]:
                system = [m.content for m in self._messages if m.role == "system"]
                _note("\n".join(system) or "There is no system message.")
            case ["/system", text]:
                messages = with_system(self._messages, None if text == "off" else text)
                self._check_fit([*messages, ChatMessage("user", "?")], "with this system message")
                self.transcript.update(messages)
                _note(f"{'Removed' if text == 'off' else 'Changed'} the system message.")
            case ["/thinking", *level]:
                if level:
                    changed = self.settings.with_thinking(level[0])
                    self.model.count_tokens([ChatMessage("user", "?")], changed)
                    self.settings = changed
                _note(self.settings.describe_thinking())
            case ["/sampling", *changes]:
                self.settings = self.settings.with_sampling("".join(changes))
                _note(self.settings.describe_sampling(self.model.recommended_sampling))
            case ["/stats"]:
                if self._last_stats is None:
                    raise InputError("there are no statistics yet: ask something first")
                echo(self._last_stats, err=True)
            case ["/stats", "on" | "off" as state]:
                self.settings = replace(self.settings, stats=state == "on")
                _note(f"Statistics are {state}.")
            case ["/file" | "/image" | "/save" | "/load" as name]:
                raise InputError(f"{name} needs a file: write {name} FILE")
            case _:
                raise InputError(f"{line.split()[0]} is not a command in that form: see /help")

    # Questions

    def _attach(self, texts: Sequence[str] = (), images: Sequence[str] = ()) -> None:
        def tokens_with(attached: ChatMessage) -> int:
            question = _extended(attached, ["?"])
            return self._check_fit([*self._messages, question], "with that attached")

        attached = _extended(self._attached, texts, images)
        added = tokens_with(attached) - tokens_with(self._attached)
        self._attached = attached
        _note(f"Attached {added:,} tokens to your next question.")

    def _ask(self, text: str) -> None:
        asked = [*self._messages, _extended(self._attached, [text])]
        self._check_fit(asked, "with this question")
        self.transcript.update(asked)
        attached, self._attached = self._attached, _blank_question()
        if not self._answer_open_question(resume=False):
            self._attached = attached

    def _resume_conversation(self) -> None:
        """Show the end of a saved conversation, and answer its last question if unanswered."""
        said = [message for message in self._messages if message.role != "system"]
        if said and self.keyboard:
            _note(
                f"Going on with {self.transcript.file}, after {format_count(len(said), 'message')}:"
            )
            for message in said[-2:]:
                end = "..." * (len(message.content) > _RECAP) + message.content[-_RECAP:]
                _note(f"> {end}" if message.role == "user" else end)
        if said and self._messages[-1].role == "user":
            self._check_fit(self._messages, "with its last question")
            self._answer_open_question(resume=True)

    def _answer_open_question(self, resume: bool) -> bool:
        if not (answered := self._answer(self._messages, resume)):
            self.transcript.update(self._messages[:-1])
            _note("Stopped before the answer; Up brings the question back.")
        return answered

    def _retry(self) -> None:
        asked = self._messages[: self._last_question("answer again") + 1]
        self._check_fit(asked, "with its last question")
        if not self._answer(asked):
            _note("Stopped before the answer; the old one stays.")
        elif self.settings.is_repeatable(self.model.recommended_sampling):
            _note("With this sampling, a retry gives the same answer: see /sampling.")

    def _continue(self) -> None:
        if not self._messages or (last := self._messages[-1]).role != "assistant":
            raise InputError("there is no answer to continue: ask something first")
        # An answer that was stopped within a character ends with a replacement for it.
        text, thought = (t.rstrip("\ufffd") for t in (last.content, last.reasoning_content))
        begun = [*self._messages[:-1], ChatMessage("assistant", text, thought)]
        self._check_fit(begun, "with this answer")
        if not self._answer(begun):
            _note("Stopped.")

    def _last_question(self, purpose: str) -> int:
        asked = [n for n, message in enumerate(self._messages) if message.role == "user"]
        if not asked:
            raise InputError(f"there is nothing to {purpose}: ask something first")
        return asked[-1]

    def _check_fit(self, messages: list[ChatMessage], how: str) -> int:
        if (tokens := self.model.count_tokens(messages, self.settings)) >= self.model.context:
            raise InputError(f"{how} the conversation has {self._overflow(tokens)}")
        return tokens

    def _overflow(self, tokens: int) -> str:
        return (
            f"{tokens:,} tokens, and there is room for {self.model.context:,}: /undo, /clear, or "
            "start again with --resume and a larger --context"
        )

    # Answers

    def _answer(self, messages: list[ChatMessage], resume: bool = False) -> bool:
        """Answer or continue `messages`, and make the result the conversation.

        Returns False, and changes nothing, if it was stopped before it said anything.
        """
        meter = AnswerMeter()
        try:
            ending = self._generate(messages, meter, resume)
        except (InputError, ModelError):
            if meter.text or meter.thinking:
                self.transcript.update(_with_answer(messages, meter))
            raise
        if ending.reason == "cancelled" and not (meter.text or meter.thinking):
            return False
        self.transcript.update(_with_answer(messages, meter))
        self._report(ending, meter)
        return True

    def _generate(self, messages: list[ChatMessage], meter: AnswerMeter, resume: bool) -> Ending:
        status, keyboard = self.model.status if self.settings.stats else None, self.keyboard
        live = partial(_live_lines, meter, keyboard) if keyboard else None
        with (
            Screen(show_text=True, status=status, more_lines=live) as screen,
            closing(self.model.answer(messages, self.settings, screen.prefilled, resume)) as answer,
            keyboard.steering(answer) if keyboard else nullcontext(),
        ):
            screen.follow(meter.counting(answer))
            return answer.ending()

    def _report(self, ending: Ending, meter: AnswerMeter) -> None:
        meter.tokens, self._last_stats = ending.tokens, ending.stats
        cut = describe_cut(meter.text, meter.thinking, ending.tokens).capitalize()
        tokens = ending.prompt_tokens + ending.tokens
        if ending.reason == "length" and tokens >= self.model.context:
            _note(f"{cut}. The conversation has {self._overflow(tokens)}.")
        elif ending.reason == "length":
            _note(f"{cut}. /continue goes on.")
        elif ending.reason == "cancelled":
            _note(f"Stopped. {meter.describe()}. /continue goes on.")
        elif self.keyboard:
            _note(meter.describe())
        if self.settings.stats:
            echo(ending.stats, err=True)
        if self.keyboard:
            echo(err=True)


def _extended(
    question: ChatMessage, texts: Sequence[str], images: Sequence[str] = ()
) -> ChatMessage:
    text = join_parts([question.content, *texts])
    return ChatMessage("user", text, images=(*question.images, *images))


def _with_answer(messages: list[ChatMessage], meter: AnswerMeter) -> list[ChatMessage]:
    if messages[-1].role != "assistant":
        return [*messages, ChatMessage("assistant", meter.text, meter.thinking)]
    *earlier, begun = messages
    texts = begun.content + meter.text, begun.reasoning_content + meter.thinking
    return [*earlier, ChatMessage("assistant", *texts)]


def _live_lines(meter: AnswerMeter, keyboard: Keyboard) -> list[Line]:
    if not meter.tokens:  # the prefill's bar has the line until then
        return []
    keys = "Ctrl-C stops." + " Ctrl-N answers now." * meter.is_thinking
    lines = [Line(f"{meter.describe()}. {keys}", "cyan")]
    if typed := " ".join(keyboard.typed_ahead.split()):
        lines.append(Line(f"> {typed[-70:]}"))
    return lines


def _file_names(text: str) -> list[str]:
    """One name as it stands, or several as a shell would read them. Dragged files come so."""
    names = [text]
    if not os.path.exists(os.path.expanduser(text)):
        with suppress(ValueError):
            names = shlex.split(text)
    if "-" in names:
        raise InputError("standard input holds the chat itself: name a file")
    return names


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin.buffer:
        yield decode_text(line, "standard input").removesuffix("\n")


def _note(text: str) -> None:
    echo(text, err=True, color="cyan")
