"""Concurrent requests, which share every read."""

from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.compute.families import load_family
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.planning.projection import Target as Machine
from deltafin_pipe.planning.projection import project
from deltafin_pipe.readers.util.errors import InputError
from deltafin_pipe.readers.util.textfiles import read_text
from deltafin_pipe.readers.util.units import parse_rate
from deltafin_pipe.tools.bench import tables
from deltafin_pipe.tools.bench.arms import Arm
from deltafin_pipe.tools.bench.log import Log
from deltafin_pipe.tools.bench.results import Measured, ratio
from deltafin_pipe.tools.synth.presets import k3_config
from suite.config import Table
from suite.parts import Chart, Experiment, Logged, Section, Target, granite
from suite.rig import HERE, READERS, Rig

_WANTED = {8: 2.0, 32: 5.0}
_ROOMY = 10**12  # a budget that keeps K3's whole trunk, so that only experts are read


def _name(count: int) -> str:
    return f"{count} request{'s' * (count > 1)}"


def _projected(family: Family, rate: int, count: int) -> float | None:
    machine = Machine(hardware=Hardware("native", "float32", "cpu"), budget=_ROOMY, rates=[rate])
    return project(family, machine, prompt=16, max_new=16, sequences=count, cache=0).tok_s


def run(rig: Rig, settings: Table, log: Log) -> None:
    prompts = list(map(rig.prompts.encode, read_text(HERE / "requests.txt").splitlines()))
    if not all(0 < count <= len(prompts) for count in settings["requests"]):
        raise InputError(f"requests.txt has {len(prompts)} prompts: add some, or ask for fewer")
    rate, arms = parse_rate(settings["limit"]), []
    families = {"granite": rig.granite.family, "k3": load_family(k3_config())}
    drives = [f"{rig.granite.folder},limit={rate}"]
    for count in settings["requests"]:
        others, options = prompts[1:count], {"cache": 0}
        job = rig.ours(prompts[0], settings["new"], others=others, drives=drives, options=options)
        facts = {name: _projected(family, rate, count) for name, family in families.items()}
        arms.append(Arm(_name(count), job, READERS, facts=facts))
    rig.run([rig.readers(job), *arms], settings, log)


def _answers(arm: Measured) -> list[list[int]]:
    return arm.runs[0].get("all_ids", [arm.runs[0]["ids"]]) if arm.runs else []


def report(logged: Logged) -> list[Section]:
    results, settings, _ = logged
    arms = {count: results[_name(count)] for count in settings["requests"]}
    first, last = arms[min(arms)], arms[max(arms)]
    gains = {
        n: ratio(arm.median("steady_tok_s"), first.median("steady_tok_s"))
        for n, arm in arms.items()
    }
    plans = {
        key: [ratio(a.facts[key], first.facts[key]) for a in arms.values()] for key in first.facts
    }
    rows = [
        [
            count,
            tables.spread(arm.spread("steady_tok_s")),
            tables.times(ratio(arm.median("decode_s"), results.floors(arm, "decode").larger)),
            *map(tables.times, (gains[count], *projected)),
        ]
        for (count, arm), *projected in zip(
            arms.items(), plans["granite"], plans["k3"], strict=True
        )
    ]
    header = ["Requests", "Steady tok/s, all together", "Over larger floor", "Gain"]
    header += ["Projected for Granite", "Projected for K3"]
    same = [
        ours == theirs
        for arm in arms.values()
        if arm is not last
        for ours, theirs in zip(_answers(arm), _answers(last), strict=False)
    ]
    paragraphs = [
        f"Granite with no cache, from a drive limited to {settings['limit']}. The prompts are "
        f"unrelated and start together, and {settings['new'] - 1} steps of decode are timed.",
        tables.table(header, rows),
        "The projections are `plan`'s, for reads alone with the trunk in memory, and are not "
        "measurements. K3 gains far less because its 896 experts overlap less. Of the answers in "
        f"the smaller batches, {sum(same)} of {len(same)} had the same tokens in the largest.",
    ]
    targets = [
        Target(f"{count} requests over one", gains[count], least)
        for count, least in _WANTED.items()
        if count in arms and 1 in arms
    ]
    series = {"Granite, measured": list(gains.values()), "K3, projected": plans["k3"]}
    chart = Chart(f"Tok/s over that of {first.name}", list(map(_name, arms)), series)
    return [Section("SCALING", "Concurrent requests", paragraphs, targets, chart)]


EXPERIMENTS = [
    Experiment("batch", "1, 8 and 32 concurrent requests", "SCALING", run, report, [granite])
]
