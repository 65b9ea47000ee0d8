"""Programs that were written against an earlier release keep working.

`fixtures/public-N.txt` lists what release N offered, as `python THIS_FILE SMALL_K3` printed it
there. Never write one again: add a file for a new release.
"""

import dataclasses
import inspect
import json
import subprocess
import sys
from pathlib import Path

import click

import deltafin_pipe
from deltafin_pipe.cli.main import cli

FIXTURES = Path(__file__).parent / "fixtures"
ONLY_THE_ENGINE_MAKES = ("Generation", "Piece", "Result")


def parameters(name, function):
    required = []
    for place, given in enumerate(inspect.signature(function).parameters.values()):
        if given.default is given.empty:
            required.append(given.name)
        if not given.name.startswith("_"):
            position = "" if given.kind is given.KEYWORD_ONLY else f" at {place}"
            yield f"{name}({given.name}){position}"
    yield f"{name} requires {required}"


def python_names():
    for name in deltafin_pipe.__all__:
        kind = getattr(deltafin_pipe, name)
        if issubclass(kind, Exception):
            yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-2])
            continue
        if name not in ONLY_THE_ENGINE_MAKES:
            yield from parameters(name, kind)
        if dataclasses.is_dataclass(kind):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
        for member, value in vars(kind).items():
            if not member.startswith("_") or member in ("__enter__", "__iter__"):
                yield f"{name}.{member}"
                if inspect.isroutine(value):
                    yield from parameters(f"{name}.{member}", getattr(kind, member))


def flags(command, path):
    yield f"{path} requires {[given.name for given in command.params if given.required]}"
    for given in command.params:
        for flag in (*given.opts, *given.secondary_opts):
            if flag.startswith("-"):
                yield f"{path} {flag}{'' if given.is_flag else ' VALUE'}{' ...' * given.multiple}"
                yield from (
                    f"{path} {flag} {value}" for value in getattr(given.type, "choices", ())
                )
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from flags(command.get_command(context, name), f"{path} {name}")


def keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from keys(item, f"{path}.{key}")


def public(model):
    run = ["run", model, "--prompt-ids", "1", "--max-new", "2", "--backend", "native", "--json"]
    printed = json.loads(subprocess.check_output([sys.executable, "-m", "deltafin_pipe", *run]))
    return {*python_names(), *flags(cli, "deltafin-pipe"), *keys(printed, "run --json ")}


def test_every_name_parameter_flag_and_key_of_earlier_releases_is_there(small_k3):
    promised = {line for f in FIXTURES.glob("public-*.txt") for line in f.read_text().splitlines()}
    assert len(promised) > 400
    assert promised - public(small_k3) == set()


if __name__ == "__main__":
    print(*sorted(public(sys.argv[1])), sep="\n")
