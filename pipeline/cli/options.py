"""Arguments and options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.util.errors import InputError
from deltafin_pipe.readers.util.logs import log
from deltafin_pipe.readers.util.units import parse_rate, parse_size

_F = TypeVar("_F", bound=Callable[..., Any])


class Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A value read by one of our own parsers."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except InputError as error:
            self.fail(str(error), param, ctx)


SIZE = Parsed("size", parse_size)
RATE = Parsed("rate", parse_rate)
DRIVE = Parsed("drive", Drive.parse)


def group(*options: Callable[[Any], Any]) -> Callable[[_F], _F]:
    """Several options as one decorator, in the order of the help."""

    def decorate(function: _F) -> _F:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def _set_log(_ctx: click.Context, param: click.Parameter, value: Any) -> None:
    log.settings = log.settings._replace(**{str(param.name).removeprefix("log_"): value})


log_options = group(
    click.option(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"]),
        default="warning",
        callback=_set_log,
        expose_value=False,
        is_eager=True,
        help="What to log to standard error.  [default: warning]",
    ),
    click.option(
        "--log-json",
        is_flag=True,
        callback=_set_log,
        expose_value=False,
        is_eager=True,
        help="Log JSON lines.",
    ),
)

drive_option = click.option(
    "--drive",
    "drives",
    type=DRIVE,
    multiple=True,
    metavar="PATH[,readers=N][,limit=RATE]",
    help="A folder that holds all or part of the model. Repeat it for each drive.",
)

# These are the keyword arguments of Engine, by the same names.
engine_options = group(
    click.argument("model", required=False),
    drive_option,
    click.option("--memory", type=SIZE, help="Budget for all processes.  [default: what is free]"),
    click.option("--cache", type=SIZE, help="Experts kept for reuse.  [default: the rest of it]"),
    click.option("--ring", type=SIZE, help="Slots for reads and read-ahead.  [default: up to 1GB]"),
    click.option(
        "--backend",
        type=click.Choice(["auto", "mlx", "native"]),
        default="auto",
        help="auto is mlx with a GPU, and native without.",
    ),
    click.option(
        "--dtype",
        type=click.Choice(["auto", "float32", "bfloat16"]),
        default="auto",
        help="Of activations. auto is bfloat16 on a GPU.",
    ),
    click.option(
        "--trunk",
        type=click.Choice(["exact", "int8"]),
        default="exact",
        help="int8 halves the non-expert weights, and is lossy.",
    ),
    click.option("--predict/--no-predict", default=True, help="Read likely experts early."),
    click.option(
        "--prefill-rows",
        type=click.IntRange(1),
        help="Rows a pass.  [default: the whole prompt, if it fits]",
    ),
    click.option("--threads", type=click.IntRange(1, 256), help="Of the native backend."),
    click.option(
        "--read-deadline",
        type=click.FloatRange(0, min_open=True),
        default=30.0,
        metavar="SECONDS",
        help="Give up on a silent drive that no other can replace, or rank.  [default: 30]",
    ),
    click.option("--verify-reads", is_flag=True, help="Check a store's sums as reads arrive."),
    click.option(
        "--trace",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Write a Perfetto trace of every read, wait and kernel.",
    ),
    log_options,
)

state_dir_option = group(
    click.option(
        "--state-dir",
        type=click.Path(file_okay=False, path_type=Path),
        help="Save sequence state here, to reuse it after a restart and to resume long answers.",
    ),
    click.option("--state-disk", type=SIZE, help="The most to keep there.  [default: 20GB]"),
)

# Also keyword arguments of Engine.
state_options = group(
    click.option(
        "--state-memory",
        type=SIZE,
        help="State of past requests kept for reuse.  [default: up to a tenth of --memory]",
    ),
    state_dir_option,
)

# These are the fields of Sampling.
sampling_options = group(
    click.option("--temperature", type=float, default=0.0, help="0, the default, is greedy."),
    click.option("--top-p", type=float, default=1.0, help="Keep this much of the probability."),
    click.option("--top-k", type=int, default=0, help="Keep this many tokens."),
    click.option("--min-p", type=float, default=0.0, help="Drop tokens this far below the best."),
    click.option("--seed", type=int, help="Makes sampling repeatable."),
)
