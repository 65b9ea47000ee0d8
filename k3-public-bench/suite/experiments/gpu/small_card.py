"""A gaming PC: a small card with the CPU beside it, against each of them alone."""

import json
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

from deltafin_pipe import Engine, EngineError
from deltafin_pipe.compute.backends.hardware import RELAY, Hardware
from deltafin_pipe.compute.memory.needs import Demand
from deltafin_pipe.planning.measuring.probe import probe
from deltafin_pipe.planning.projection.compute_speed import own_compute
from deltafin_pipe.planning.projection.cost import Costs, Target
from deltafin_pipe.planning.projection.presets import Compute
from deltafin_pipe.planning.projection.speed import project
from deltafin_pipe.tools.bench import tables
from deltafin_pipe.tools.bench.results import Results, paired
from deltafin_pipe.tools.bench.sweep import drive_text
from deltafin_pipe.util.tables import table
from deltafin_pipe.util.units import parse_size
from suite import environment
from suite.config import Table
from suite.parts import Logged, Ratio, Section, record
from suite.rehearsal import cores
from suite.rehearsal.scaling import AMPLE_HOST, DECODE, Scaling, card_of
from suite.rehearsal.stage import Stage, stage


def run(stage: Stage) -> None:
    """The CPU's engine stays loaded, and takes turns with each of the others.

    An earlier release runs last, so that its failure costs no other figure.
    """
    settings = stage.settings
    with cores.only(settings["engine_cores"]):
        native, beside = (probe(name, "auto").hardware for name in ("native", settings["backend"]))
        cpu_speed, card_speed = own_compute(native), own_compute(beside)
    for prompt in {0, settings["prompt"]}:
        _log_projection(stage, "CPU", native, cpu_speed, prompt)
    with stage.checkpoint.fixed_routes() if settings.get("fixed_routes") else nullcontext():
        with stage.engine("cpu", backend="native", **_options(stage)) as cpu:
            _warm_up(stage, cpu, "CPU")
            for card in settings["cards"]:
                for arm, engine in _engines(stage, card, card_speed, 0):
                    _take_turns(stage, {arm: engine, f"CPU, against {arm}": cpu})
                if tokens := settings["prompt"]:
                    for arm, engine in _engines(stage, card, card_speed, tokens):
                        stage.generate(engine, f"{arm}, compiling", stage.ids(tokens, 1), 1)
                        stage.generate(engine, f"{arm}, prefill", stage.ids(tokens, 0), 1)
            if tokens := settings["prompt"]:
                stage.generate(cpu, "CPU, prefill", stage.ids(tokens, 0), 1)
        if settings["release"]:
            _run_release(stage, settings["cards"][0])


def _options(stage: Stage) -> Table:
    """Those of every engine."""
    settings, layout = stage.settings, stage.family.layout
    places = stage.family.top_k if settings.get("fixed_routes") else settings["places"]
    cache = places * len(layout.experts.layers) * layout.slot_bytes
    return {"cache": cache, "context": max(256, settings["prompt"] + 8), "state_memory": 0}


def _scaling(stage: Stage) -> Scaling:
    return Scaling(stage.family, _options(stage)["context"])


def _engines(stage: Stage, card: str, speed: Compute, prompt: int) -> Iterator[tuple[str, Engine]]:
    """Each arm of that card in turn, scaled for such a prompt, or with 0 for decode."""
    demand = Demand.prefill(prompt) if prompt else DECODE
    memory = _scaling(stage).scaled(parse_size(card), demand)
    arms = {card: card_of(memory)}
    if stage.settings["alone"]:
        arms[f"{card} alone"] = card_of(memory)._replace(stock=(RELAY,))
    with stage.card_held_to(memory):
        for arm, hardware in arms.items():
            _log_projection(stage, arm, hardware, speed, prompt)
            alone = {} if hardware.has_relay else environment.with_stand_ins("card_alone")
            with environment.changed(alone), stage.engine(arm, **_options(stage)) as engine:
                yield arm, engine


def _warm_up(stage: Stage, engine: Engine, arm: str) -> None:
    stage.compile(engine, f"{arm}, short")
    stage.generate(engine, f"{arm}, warm-up", stage.ids(1, 1), stage.settings["warm_up"])


def _take_turns(stage: Stage, engines: dict[str, Engine]) -> None:
    settings, first = stage.settings, next(iter(engines))
    _warm_up(stage, engines[first], first)
    for turn in range(settings["repeats"]):
        for arm, engine in engines.items():
            stage.generate(engine, arm, stage.ids(1, 2 + turn), settings["tokens"] + 1)


def _run_release(stage: Stage, card: str) -> None:
    """`release` is the command of an earlier version, which is timed by its own `run`.

    That has no warm-up, so it decodes all the rounds' tokens, over which a slow start is spread.
    """
    settings, cache = stage.settings, _options(stage)["cache"]
    tokens = settings["repeats"] * settings["tokens"]
    line = [*shlex.split(settings["release"]), "run", stage.checkpoint.folder, "--json"]
    line += [f"--drive={drive_text(drive)}" for drive in stage.drives()]
    line += [f"--backend={settings['backend']}", f"--cache={cache}B", "--draft=off"]
    line += ["--prompt-ids=1", f"--max-new={tokens + 1}", "--ignore-eos"]
    with stage.card_held_to(_scaling(stage).in_proportion(parse_size(card))):
        done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        raise EngineError(done.stderr.strip().rpartition("\n")[2])
    stats = json.loads(done.stdout)["stats"]
    record(stage.log, f"{card}, last release", steady_tok_s=stats["steady_tok_s"], stats=stats)


def _log_projection(
    stage: Stage, arm: str, hardware: Hardware, speed: Compute, prompt: int
) -> None:
    """Of that prompt, or with 0 of decode. `plan` itself cannot know of fixed routes."""
    rates = [drive.limit or 0 for drive in stage.drives()]
    target = Target(hardware=hardware, budget=AMPLE_HOST, rates=rates, compute=speed)
    work = _options(stage) | {"drafts": False, "max_new": stage.settings["tokens"]}
    if prompt:
        ttft_s = project(stage.family, target, prompt=prompt, **work).ttft_s
        record(stage.log, f"{arm}, projected prefill", ttft_s=ttft_s)
        return
    found = project(stage.family, target, prompt=1, **work)
    step, left = found.step, found.in_decode
    if stage.settings.get("fixed_routes"):
        on_card = left.frames / (left.frames + left.cache_slots)
        step = Costs(stage.family, target, left).decode(1, 1.0, on_card, 1)
    held = hardware.device_bytes and _scaling(stage).held(hardware.device_bytes)
    figures = {"steady_tok_s": 1 / (step.seconds or 1), "held": held}
    record(stage.log, f"{arm}, projected", **figures, compute=repr(speed))


def _row(results: Results, arm: str) -> list[str]:
    own = "CPU" if arm.startswith("CPU") else arm
    short, projected = results[f"{own}, short"].runs, results[f"{own}, projected"]
    prefills = (results[f"{own}, {kind}"] for kind in ("prefill", "projected prefill"))
    return [
        arm,
        tables.percent(projected.median("held")),
        *(tables.spread(runs.spread("steady_tok_s")) for runs in (results[arm], projected)),
        *(tables.spread(runs.spread("ttft_s")) for runs in prefills),
        f"`{short[0]['logits_sha256'][:8]}`" if short else "",
    ]


def report(title: str, logged: Logged) -> list[Section]:
    results, settings = logged
    others = "short", "warm-up", "compiling", "prefill", "projected"
    arms = [arm.name for arm in results if arm.runs and not arm.name.endswith(others)]
    text = (
        "Each card is held to the memory with which it lacks the same share of this trunk as a "
        "card of its size lacks of all K3's, in decode and again in a prefill. The embeddings "
        "weigh more in a shorter trunk, so it holds fewer of the matrices than it would of K3's. "
        "*Alone*, it gets no help from the CPU. The CPU's own engine is `--backend native`, which "
        "takes turns with each. `plan` projects from its own timing of this machine."
    )
    if settings["prompt"]:
        text += f" Each prefill is one prompt of {settings['prompt']:,} tokens."
    header = ["", "Matrices on the card", "Steady tok/s", "Projected", "Prefill, s", "Projected"]
    found = table([*header, "A short request's logits"], [_row(results, arm) for arm in arms])
    speed = {arm: results[arm].series("steady_tok_s") for arm in arms}
    ratios = [
        Ratio(f"Decode with {arm} over the CPU's", paired(speed[arm], speed[f"CPU, against {arm}"]))
        for arm in arms
        if f"CPU, against {arm}" in speed
    ]
    return [Section("GPU", title, [text, found], ratios)]


_TITLES = {
    "gpu-pc": "A small card beside the CPU, every expert cached",
    "gpu-pc-drives": "A small card beside the CPU, with drives",
}
EXPERIMENTS = [stage(name, title, run, partial(report, title)) for name, title in _TITLES.items()]
