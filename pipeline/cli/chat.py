"""`deltafin-pipe chat`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from deltafin_pipe.cli.chatting.archive import Archive
from deltafin_pipe.cli.chatting.keyboard import Keyboard
from deltafin_pipe.cli.chatting.model import ChatModel, LocalModel
from deltafin_pipe.cli.chatting.remote import RemoteModel
from deltafin_pipe.cli.chatting.session import COMMANDS, ChatSession
from deltafin_pipe.cli.chatting.settings import ChatSettings
from deltafin_pipe.cli.chatting.transcript import Transcript
from deltafin_pipe.cli.conversation import ChatMessage, with_system
from deltafin_pipe.cli.flags import (
    engine_options,
    sampling_options,
    state_memory_flag,
    thinking_options,
)
from deltafin_pipe.cli.opening import open_engine, take_sampling_flags
from deltafin_pipe.cli.output import echo, notice
from deltafin_pipe.cli.progress import progress_bar
from deltafin_pipe.serving.access import KEY_VARIABLE
from deltafin_pipe.util import interrupts
from deltafin_pipe.util.errors import InputError


@click.command("chat")
@click.option("--server", metavar="URL", help="Use the model of a running serve, and load none.")
@click.option("--api-key", envvar=KEY_VARIABLE, show_envvar=True, help="That server's API key.")
@click.option("--system", help="A system message. It replaces that of a saved conversation.")
@thinking_options
@click.option(
    "--conversation",
    metavar="FILE|N",
    help="Save to this file after every turn, and go on with it if it exists. A number goes on "
    "with that conversation of --list.",
)
@click.option("--resume", is_flag=True, help="Go on with the last conversation of --list.")
@click.option("--list", "only_list", is_flag=True, help="Show the saved conversations, and exit.")
@click.option("--no-history", is_flag=True, help="Save neither the conversation nor typed lines.")
@click.option(
    "--max-new",
    type=click.IntRange(1),
    help="The most tokens in an answer. By default it runs to its end.",
)
@sampling_options
@click.option("--stats", is_flag=True, help="Show the drives live, and a summary of each answer.")
@engine_options(sequences=None, state_memory=state_memory_flag)
def command(
    server: str | None,
    api_key: str | None,
    system: str | None,
    thinking: str | None,
    thinking_budget: int | None,
    conversation: str | None,
    resume: bool,
    only_list: bool,
    no_history: bool,
    max_new: int | None,
    stats: bool,
    **options: Any,
) -> None:
    """Talk with a model. From a pipe, each line is a message.

    MODEL is a folder or a Hugging Face id. Without it, a small demonstration model is downloaded.
    """
    archive, interactive = Archive(), sys.stdin.isatty()
    if only_list:
        return echo(archive.describe())
    if resume and (conversation or no_history):
        raise click.UsageError("--resume cannot go with --conversation or --no-history")
    sampling = take_sampling_flags(options)
    settings = ChatSettings(
        thinking=thinking,
        thinking_budget=thinking_budget,
        sampling=sampling,
        max_new=max_new,
        stats=stats,
    )
    keeps = interactive and not no_history and archive.prepare()
    transcript = Transcript(archive if keeps else None, interactive)
    if file := _conversation_file(archive, conversation, resume):
        transcript.open(file, may_be_new=True)
    if system is not None:
        transcript.messages = with_system(transcript.messages, system)

    opening = _local(options, settings) if server is None else _remote(server, api_key, options)
    with opening as model:
        keyboard = Keyboard(archive.history if keeps else None, COMMANDS) if interactive else None
        ChatSession(model=model, transcript=transcript, settings=settings, keyboard=keyboard).run()


def _conversation_file(archive: Archive, name: str | None, resume: bool) -> Path | None:
    if resume:
        if not (files := archive.files()):
            raise InputError("there is no earlier conversation: leave out --resume")
        return files[0]
    if name is None:
        return None
    file = archive.find(name) or Path(name).absolute()
    if not file.parent.is_dir():
        raise InputError(f"{file.parent} is not a folder: make it, or name another file")
    return file


@contextmanager
def _local(options: dict[str, Any], settings: ChatSettings) -> Iterator[ChatModel]:
    with open_engine(**options) as engine:
        model = LocalModel(engine)
        model.count_tokens([ChatMessage("user", "?")], settings)  # refuses bad settings early
        with progress_bar("loading", in_bytes=True) as report:
            engine.load(progress=report)
        yield model


@contextmanager
def _remote(url: str, key: str | None, options: dict[str, Any]) -> Iterator[ChatModel]:
    context = click.get_current_context()
    for given in context.command.params:
        source = context.get_parameter_source(given.name or "")
        if given.name in options and source == ParameterSource.COMMANDLINE:
            name = given.get_error_hint(context).strip("'[]")
            raise click.UsageError(f"{name} cannot go with --server: give it to serve")
    model = RemoteModel(url, key)
    if sys.stdin.isatty():
        notice(f"Talking with {model.name} at {url}.")
    with interrupts.unwinding():  # or the server would go on answering
        yield model
