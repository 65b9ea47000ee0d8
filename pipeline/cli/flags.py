"""The flags that follow from the declarations of `Settings` and `Sampling`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from deltafin_pipe.cli.options import (
    THINKING_LEVELS,
    Parsed,
    drive_option,
    group,
    list_of,
    log_options,
)
from deltafin_pipe.compute.sampling import RULES
from deltafin_pipe.engine.settings import SETTINGS
from deltafin_pipe.util.declared import Choice, Location, Option, Switch

Decorator = Callable[[Any], Any]


def flag(declared: Option, **changes: Any) -> Decorator:
    """`changes` give one command a `default` and a `help` of its own."""
    declared = replace(declared, **changes)
    values, names = declared.values, declared.flag
    kind: Any = Parsed(values.metavar or "", declared.parse)
    if isinstance(values, Switch):
        kind, names = bool, f"{names}/--no-{names[2:]}"
    elif isinstance(values, Choice):
        kind = click.Choice(values.words)
    elif isinstance(values, Location):
        kind = click.Path(file_okay=not values.is_folder, dir_okay=values.is_folder, path_type=Path)
    return click.option(
        names, type=kind, default=declared.default, show_default=True, help=declared.help
    )


def list_flag(declared: Option) -> Decorator:
    """A flag that takes several values, for a sweep. "auto" stands for None."""
    words = getattr(declared.values, "words", ())
    name = "|".join(words) or declared.values.metavar or ""
    kind = list_of(name, declared.parse, auto=declared.optional)
    kind.choices = words
    default = "auto" if declared.default is None else declared.default
    if isinstance(declared.values, Switch):
        default = "on" if default else "off"
    return click.option(
        declared.flag,
        type=kind,
        metavar=kind.name,
        default=str(default),
        show_default=True,
        help=declared.help,
    )


def setting_flags(*names: str) -> Decorator:
    return group(*(flag(SETTINGS[name]) for name in names))


def engine_options(**instead: Decorator | None) -> Decorator:
    """The arguments of `Engine`, by the same names. `instead` replaces a flag, or leaves it out."""
    flags = {name: flag(setting) for name, setting in SETTINGS.items()} | instead
    model = click.argument("model", required=False)
    return group(model, drive_option, *filter(None, flags.values()), log_options)


# For the commands that answer many requests.
state_memory_flag = flag(
    SETTINGS["state_memory"],
    default=None,
    help="Memory for the state of past requests, so that a prompt that continues one prefills only "
    "what is new. By default it is up to a tenth of --memory.",
)

thinking_options = group(
    click.option(
        "--thinking",
        type=click.Choice(THINKING_LEVELS),
        help="How hard a reasoning model thinks in a chat. By default it is max.",
    ),
    click.option(
        "--thinking-budget",
        type=click.IntRange(0, 2**31),
        metavar="N",
        help="The most tokens of thinking, after which the answer follows. By default there is "
        "no limit.",
    ),
)

sampling_options = group(
    click.option(
        "--sampling",
        type=click.Choice(["greedy", "model"]),
        help="Where the options below take their defaults from. model uses the values that the "
        "model recommends, and is the default for a chat. Raw text is greedy by default.",
    ),
    *(flag(rule, default=None) for rule in RULES.values() if rule.values.metavar),
)
