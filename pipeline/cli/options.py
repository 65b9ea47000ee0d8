"""Arguments and options that several commands share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.logs import LEVELS, log
from deltafin_pipe.util.units import parse_rate, parse_size

_F = TypeVar("_F", bound=Callable[..., Any])
THINKING_LEVELS = ("off", "low", "medium", "high", "max")


class Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A value read by one of our own parsers."""

    choices: Sequence[str] = ()  # the words that it takes, if it takes only some

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except InputError as error:
            self.fail(str(error), param, ctx)


class FloatRange(click.FloatRange):
    """click's own lets `nan` through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


SIZE = Parsed("size", parse_size)
RATE = Parsed("rate", parse_rate)
DRIVE = Parsed("drive", Drive.parse)


def list_of(name: str, parse: Callable[[str], object], auto: bool = False) -> Parsed:
    """A comma-separated list, without repeats. If `auto` is set, the word "auto" gives None."""

    def parse_all(text: str) -> list[object]:
        words = (word.strip() for word in text.split(","))
        return list(dict.fromkeys(None if auto and w == "auto" else parse(w) for w in words))

    return Parsed(f"{name},...", parse_all)


def counts(most: int, auto: bool = False) -> Parsed:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and 1 <= int(text) <= most):
            raise InputError(f"{text!r} is not a count from 1 to {most:,}: write a list like 1,2,4")
        return int(text)

    return list_of("n", parse, auto)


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
        type=click.Choice(LEVELS),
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
