"""Every option of every command reaches the engine."""

import ast
import inspect
import json
import sys
import textwrap
from contextlib import closing

import click
import pytest
from click.testing import CliRunner

from deltafin_pipe import ChatOptions, Engine, Sampling
from deltafin_pipe.checkpoint.model import read_family
from deltafin_pipe.cli.flags import list_flag
from deltafin_pipe.cli.main import cli
from deltafin_pipe.compute.messages import Submit
from deltafin_pipe.compute.sampling import RULES
from deltafin_pipe.compute.state.manager import _request_key
from deltafin_pipe.engine import core
from deltafin_pipe.engine.settings import PLANNED, SETTINGS, Settings
from deltafin_pipe.planning.projection import speed
from deltafin_pipe.serving import listening
from deltafin_pipe.serving.protocol.apis import APIS
from deltafin_pipe.serving.protocol.base import Defaults
from deltafin_pipe.tools.bench import arms, worker
from deltafin_pipe.tools.bench.jobs import EngineJob
from deltafin_pipe.tools.doctor import system
from deltafin_pipe.util.declared import ByToken, Choice, Location, Number, Size, Switch
from support.cli import run_cli

BODY = {"prompt": "a", "messages": [{"role": "user", "content": "a"}], "max_tokens": 2}


class Reached(Exception):
    """Ends a command at the point where the test can see what arrived."""


def stop_with(*arrived):
    raise Reached(*arrived)


def unusual(option, folder=None):
    """A valid value that is not the default."""
    values = option.values
    if isinstance(values, Choice):
        return values.words[1]
    if isinstance(values, Switch):
        return not option.default
    if isinstance(values, Location):
        return folder / option.name
    if isinstance(values, ByToken):
        return {7: 0.5}
    return 0.5 if isinstance(values, Number) else 7_000_000 if isinstance(values, Size) else 200


def commands(group=cli, path=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


COMMANDS = dict(commands())


def given(name, declared, folder):
    """Each of the declared options that the command has, and the words that give them."""
    values, words = {}, []
    for flag in COMMANDS[name].params:
        if flag.name in declared:
            value = values[flag.name] = unusual(declared[flag.name], folder)
            if flag.is_flag:
                words.append((flag.opts if value else flag.secondary_opts)[0])
            else:
                words += [flag.opts[0], {True: "on", False: "off"}.get(value, value)]
    return values, words


def arrival(name, model, folder, words):
    line = {"custom_id": "a", "url": "/v1/chat/completions", "body": BODY}
    (folder / "in").write_text(json.dumps(line))
    needed = {
        "run": ["--prompt", "a", "--chat"],
        "serve": ["--port", 0],
        "batch": [folder / "in", folder / "out"],
        "bench prefill": ["--prompt-tokens", 4],
        "bench decode": ["--new-tokens", 2],
        "bench drives": ["--drive", model, "--in-place", "--prompt-tokens", 4],
    }
    everything = map(str, [*name.split(), *needed.get(name, ()), model, *words])
    with pytest.raises(Reached) as reached:
        done = CliRunner().invoke(cli, list(everything), input="a\n", catch_exceptions=False)
        pytest.fail(done.output)
    return reached.value.args


@pytest.mark.parametrize(
    "name", ["run", "chat", "serve", "batch", "bench prefill", "bench decode", "bench drives"]
)
def test_each_setting_reaches_the_supervisor(name, small_k3, tmp_path, monkeypatch):
    def run_here(job, _environment):
        return worker.measure(job, 0) if isinstance(job, EngineJob) and not job.warm else {}

    monkeypatch.setattr(core, "Supervisor", stop_with)
    monkeypatch.setattr(arms, "run_job", run_here)
    values, words = given(name, SETTINGS, tmp_path)
    assert len(values) > 10
    _, settings, work, _ = arrival(name, small_k3, tmp_path, words)
    arrived = vars(settings) | {key: getattr(work, key) for key in PLANNED}
    if name == "batch" or name.startswith("bench"):  # they plan for no more than they will ask
        arrived["context"] = settings.context
    assert {key: arrived[key] for key in values} == values


def test_each_setting_of_plan_reaches_the_memory_plan(small_k3, tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "plan_memory", stop_with)
    values, words = given("plan", SETTINGS, tmp_path)
    words += ["--for", "serve", "--machine", "desktop", "--prompt-tokens", 4]
    family, hardware, budget, work = arrival("plan", small_k3, tmp_path, words)
    is_int8 = family.layout.trunk_bytes < read_family(small_k3).layout.trunk_bytes
    arrived = vars(work) | hardware._asdict() | {"memory": budget, "trunk": is_int8 and "int8"}
    assert {key: arrived[key] for key in values} == values


def test_each_setting_of_doctor_reaches_its_checks(small_k3, tmp_path, monkeypatch):
    monkeypatch.setattr(system, "check_memory", stop_with)
    values, words = given("doctor", SETTINGS, tmp_path)
    _, hardware, memory, trunk = arrival("doctor", small_k3, tmp_path, words)
    arrived = hardware._asdict() | {"memory": memory, "trunk": trunk}
    assert {key: arrived[key] for key in values} == values


@pytest.mark.parametrize("name", ["run", "chat", "serve", "batch"])
def test_sampling_thinking_and_limits_reach_the_request(name, small_k3, tmp_path, monkeypatch):
    def answer_one(self, service, settings, _ready):
        request = APIS["/v1/chat/completions"].read(BODY, settings.defaults)
        with closing(service):
            service.served.generate(request, 0, *service.served.encode(request), False)

    monkeypatch.setattr(core.EngineCore, "submit", lambda self, submit, *_: stop_with(submit))
    monkeypatch.setattr(listening.Server, "__init__", answer_one)
    values, words = given(name, RULES, tmp_path)
    assert values.keys() == RULES.keys() - {"logit_bias"}
    words += ["--thinking", "low", "--thinking-budget", 7]
    words += ["--max-new" if name in ("run", "chat") else "--max-tokens", 1]
    (submit,) = arrival(name, small_k3, tmp_path, words)
    assert (submit.sampling, submit.max_new, submit.thinking.budget) == (Sampling(**values), 1, 7)
    with Engine(small_k3) as engine:
        assert submit.prompt == engine.encode("a", ChatOptions(thinking_effort="low"))


@pytest.mark.parametrize("path", APIS)
def test_each_sampling_rule_is_a_field_of_every_api(path):
    values = {name: unusual(rule) for name, rule in RULES.items()}
    body = {"input": "a"} if path == "/v1/responses" else BODY
    request = APIS[path].read(json.loads(json.dumps(body | values)), Defaults())
    assert request.sampling.resolve({}, is_chat=True) == Sampling(**values)


def test_each_sampling_rule_changes_the_name_of_a_saved_answer():
    rules = [Sampling(), *(Sampling(**{name: unusual(rule)}) for name, rule in RULES.items())]
    assert len({_request_key(Submit(0, [1], 1, sampling=rule)) for rule in rules}) == len(rules)


def test_the_engine_reads_each_setting(small_k3, tmp_path, monkeypatch):
    def watch(settings, name):
        if not sys._getframe(1).f_code.co_filename.endswith("declared.py"):  # which checks them all
            read.add(name)
        return object.__getattribute__(settings, name)

    read = set()
    monkeypatch.setattr(Settings, "__getattribute__", watch)
    with Engine(small_k3, state_dir=tmp_path / "state") as engine:
        engine.generate([{"role": "user", "content": "a"}], max_new=1)
    assert read >= SETTINGS.keys()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_uses_each_option_that_it_takes(name):
    source = textwrap.dedent(inspect.getsource(inspect.unwrap(COMMANDS[name].callback)))
    (function,) = ast.parse(source).body
    used = {n.id for line in function.body for n in ast.walk(line) if isinstance(n, ast.Name)}
    assert {n.arg for n in ast.walk(function.args) if isinstance(n, ast.arg)} <= used


@pytest.mark.parametrize("name", COMMANDS)
def test_each_option_has_help(name):
    options = (flag for flag in COMMANDS[name].params if isinstance(flag, click.Option))
    assert not [flag.name for flag in options if not (flag.help or flag.hidden)]


@pytest.mark.parametrize("name", ["sequences", "state_memory", "predict", "threads"])
def test_a_sweep_starts_from_the_settings_default(name):
    """The first two are 1 and 0, which equal True and False."""
    command = click.command()(list_flag(SETTINGS[name])(lambda **given: given))
    assert command([], standalone_mode=False) == {name: [SETTINGS[name].default]}


def test_help_is_in_whole_sentences_and_in_the_docstrings():
    for kind, declared in ((Engine, SETTINGS), (Sampling, RULES)):
        for name, option in declared.items():
            assert option.help[0].isupper() and option.help.endswith(".")
            assert f"{name}={option.default!r} {option.help}" in " ".join(kind.__doc__.split())


def test_bench_drafts_when_asked_to(small_granite, tmp_path):
    (tmp_path / "text").write_text("a" * 100)
    flags = "--prompt-file", tmp_path / "text", "--prompt-tokens", 40, "--new-tokens", 60
    done = run_cli(
        "bench", "decode", small_granite, *flags, "--draft", "lookup", "--repeats=1", "--json"
    )
    runs = [record for record in map(json.loads, done.stdout.splitlines()) if "stats" in record]
    assert runs and all(run["stats"]["draft"]["proposed"] for run in runs), done.stderr
