"""A gaming PC: a small card with the CPU beside it, against each of them alone."""

import json
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from deltafin_pipe import Engine, EngineError, InputError
from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.compute.families import load_family
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.memory.lending import largest
from deltafin_pipe.compute.memory.needs import Demand
from deltafin_pipe.planning.memory.loans import loan
from deltafin_pipe.planning.memory.plan import MemoryPlan, Workload, plan_memory
from deltafin_pipe.planning.projection.cost import Costs, Target
from deltafin_pipe.planning.projection.presets import PRESETS
from deltafin_pipe.planning.projection.speed import project
from deltafin_pipe.tools.bench import tables
from deltafin_pipe.tools.bench.results import Results, paired
from deltafin_pipe.tools.bench.sweep import drive_text
from deltafin_pipe.tools.synth.presets import k3_config
from deltafin_pipe.util.tables import table
from deltafin_pipe.util.units import parse_size
from suite import environment
from suite.config import Table
from suite.parts import Logged, Ratio, Section, record
from suite.rehearsal.stage import Stage, stage

_HOST = 10**12  # bytes: ample, for plans that only the card's memory decides
_STEP = 10**7
_K3, _DECODE = load_family(k3_config()), Demand([1])


def run(stage: Stage) -> None:
    """The CPU's engine stays loaded, and takes turns with each of the others.

    An earlier release runs last, so that its failure costs no other figure.
    """
    settings, options = stage.settings, _options(stage)
    with stage.checkpoint.fixed_routes() if settings.get("fixed_routes") else nullcontext():
        with stage.engine("cpu", backend="native", **options) as cpu:
            _warm_up(stage, cpu, "CPU")
            for card in settings["cards"]:
                _time_decode(stage, card, cpu)
                if settings["prompt"]:
                    _time_prefill(stage, card)
            if tokens := settings["prompt"]:
                arm = f"CPU, against {settings['cards'][0]}, prefill"
                stage.generate(cpu, arm, stage.ids(tokens, 0), 1)
        for card in settings["cards"] if settings["release"] else ():
            with stage.card_held_to(_in_proportion(stage, parse_size(card))):
                _run_release(stage, f"{card}, last release")


def _time_decode(stage: Stage, card: str, cpu: Engine) -> None:
    budget = _scaled(stage, parse_size(card), _DECODE)
    with stage.card_held_to(budget):
        for arm in _arms(stage, card):
            with _engine(stage, arm) as engine:
                _take_turns(stage, {arm: engine, f"CPU, against {arm}": cpu})
    _log_projection(stage, card, budget)


def _time_prefill(stage: Stage, card: str) -> None:
    tokens = stage.settings["prompt"]
    with stage.card_held_to(_scaled(stage, parse_size(card), Demand.prefill(tokens))):
        for arm in _arms(stage, card):
            with _engine(stage, arm) as engine:
                stage.generate(engine, f"{arm}, compiling", stage.ids(tokens, 1), 1)
                stage.generate(engine, f"{arm}, prefill", stage.ids(tokens, 0), 1)


def _arms(stage: Stage, card: str) -> list[str]:
    return [card, f"{card} alone"] if stage.settings["alone"] else [card]


def _options(stage: Stage) -> Table:
    """Those of every engine."""
    settings, layout = stage.settings, stage.family.layout
    places = stage.family.top_k if settings.get("fixed_routes") else settings["places"]
    cache = places * len(layout.experts.layers) * layout.slot_bytes
    return {"cache": cache, "context": max(256, settings["prompt"] + 8), "state_memory": 0}


@contextmanager
def _engine(stage: Stage, arm: str) -> Iterator[Engine]:
    alone = environment.with_stand_ins("card_alone") if arm.endswith("alone") else {}
    with environment.changed(alone), stage.engine(arm, **_options(stage)) as engine:
        yield engine


def _plan(stage: Stage, family: Family, memory: int) -> MemoryPlan:
    hardware = Hardware("mlx", "bfloat16", "cuda", memory)
    return plan_memory(family, hardware, _HOST, Workload(context=_options(stage)["context"]))


def _lacking(stage: Stage, family: Family, memory: int, demand: Demand) -> float:
    """The share of the trunk that a card of that memory lacks while `demand` runs; 1 if refused.

    The embeddings count as trunk, and are never lacking. They are a larger part of a few layers'
    trunk, so the same share leaves a card fewer of the matrices than it has of all K3's.
    """
    try:
        found = loan(_plan(stage, family, memory), demand)
    except InputError:
        return 1
    return (found.trunk_hosted + found.trunk_copied) / family.layout.trunk_bytes


def _held(stage: Stage, memory: int) -> float:
    """The share of the trunk's matrices that is on a card of that memory, in decode."""
    layout = stage.family.layout
    matrices = sum(w.form.nbytes for w in layout.trunk.values() if w.role == "matrix")
    return 1 - _lacking(stage, stage.family, memory, _DECODE) * layout.trunk_bytes / matrices


def _scaled(stage: Stage, card: int, demand: Demand) -> int:
    """The most memory that lacks no smaller share of this trunk than `card` lacks of all K3's."""
    if not (share := _lacking(stage, _K3, card, demand)):
        return _in_proportion(stage, card)

    def lacking(steps: int) -> float:
        return _lacking(stage, stage.family, steps * _STEP, demand)

    steps = largest(card // _STEP, lambda n: lacking(n) >= share)
    return (steps + (lacking(steps) == 1)) * _STEP


def _in_proportion(stage: Stage, card: int) -> int:
    """`card`, less what it keeps for good of the layers that this model lacks."""
    missing = 1 - stage.family.layout.trunk_bytes / _K3.layout.trunk_bytes
    return card - round(_plan(stage, _K3, card).card["trunk"] * missing)


def _warm_up(stage: Stage, engine: Engine, arm: str) -> None:
    stage.compile(engine, f"{arm}, short")
    stage.generate(engine, f"{arm}, warm-up", stage.ids(1, 1), stage.settings["warm_up"])


def _take_turns(stage: Stage, engines: dict[str, Engine]) -> None:
    settings, first = stage.settings, next(iter(engines))
    _warm_up(stage, engines[first], first)
    for turn in range(settings["repeats"]):
        for arm, engine in engines.items():
            stage.generate(engine, arm, stage.ids(1, 2 + turn), settings["tokens"] + 1)


def _run_release(stage: Stage, arm: str) -> None:
    """`release` is the command of an earlier version, which is timed by its own `run`.

    That has no warm-up, so it decodes all the rounds' tokens, over which a slow start is spread.
    """
    settings, cache = stage.settings, _options(stage)["cache"]
    tokens = settings["repeats"] * settings["tokens"]
    line = [*shlex.split(settings["release"]), "run", stage.checkpoint.folder, "--json"]
    line += [f"--drive={drive_text(drive)}" for drive in stage.drives()]
    line += [f"--backend={settings['backend']}", f"--cache={cache}B", "--draft=off"]
    line += ["--prompt-ids=1", f"--max-new={tokens + 1}", "--ignore-eos"]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        raise EngineError(done.stderr.strip().rpartition("\n")[2])
    stats = json.loads(done.stdout)["stats"]
    record(stage.log, arm, steady_tok_s=stats["steady_tok_s"], stats=stats)


def _log_projection(stage: Stage, card: str, budget: int) -> None:
    """By the `h200` preset. `plan` takes real K3's routing, and cannot know of fixed routes."""
    target = Target(
        hardware=Hardware("mlx", "bfloat16", "cuda", budget),
        budget=_HOST,
        rates=[drive.limit or 0 for drive in stage.drives()],
        compute=PRESETS["h200"].compute,
    )
    work = _options(stage) | {"drafts": False}
    found = project(stage.family, target, prompt=1, max_new=stage.settings["tokens"], **work)
    step, left = found.step, found.in_decode
    if stage.settings.get("fixed_routes"):
        on_card = left.frames / (left.frames + left.cache_slots)
        step = Costs(stage.family, target, left).decode(1, 1.0, on_card, 1)
    held = _held(stage, budget)
    record(stage.log, f"{card}, projected", steady_tok_s=1 / (step.seconds or 1), held=held)


def _row(results: Results, arm: str) -> list[str]:
    short = results[f"{arm}, short"].runs
    projected, prefill = (results[f"{arm}, {kind}"] for kind in ("projected", "prefill"))
    return [
        arm,
        tables.percent(projected.median("held")),
        tables.spread(results[arm].spread("steady_tok_s")),
        tables.spread(projected.spread("steady_tok_s")),
        tables.spread(prefill.spread("ttft_s")),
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
        "takes turns with each. The stand-in drives share its cores."
    )
    if settings["prompt"]:
        text += f" Each prefill is one prompt of {settings['prompt']:,} tokens."
    header = ["", "Matrices on the card", "Steady tok/s", "Projected", "Prefill, s"]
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
