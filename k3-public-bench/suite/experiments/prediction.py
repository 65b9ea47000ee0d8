"""What prediction gains and costs, and the memory that a run with a small cache takes."""

from deltafin_pipe.readers.util.errors import InputError
from deltafin_pipe.tools.bench import tables
from deltafin_pipe.tools.bench.arms import Arm, run_job
from deltafin_pipe.tools.bench.jobs import EngineJob
from deltafin_pipe.tools.bench.log import Log
from deltafin_pipe.tools.bench.results import ratio
from suite.config import Table
from suite.parts import Chart, Experiment, Logged, Section, Target, granite
from suite.rig import READERS, Rig

_REGIMES = {"reads dominate": -1, "balanced": 0, "compute dominates": 1}  # powers of `imbalance`
_SWITCH = {"off": False, "on": True}


def run_prediction(rig: Rig, settings: Table, log: Log) -> None:
    threads = max(1, rig.threads - settings["spare_cores"])
    with rig.mirrors(1) as (folder,):

        def job(drive: str, predict: bool) -> EngineJob:
            options = {"cache": settings["cache"], "predict": predict, "threads": threads}
            return rig.ours(rig.short_prompt, settings["new"], drives=[drive], options=options)

        trial = run_job(job(str(folder), False))
        balanced = trial["decode_useful_bytes"] / trial["decode_busy_s"]
        if not balanced:
            raise InputError("the cache holds every expert that is used: lower prediction.cache")
        log.write("balance", rate=balanced, threads=threads)
        arms = []
        for regime, power in _REGIMES.items():
            drive = f"{folder},limit={balanced * settings['imbalance'] ** power:.0f}"
            alone = rig.readers(job(drive, False), f"{regime}, {READERS}", repeats=1)
            arms += [alone]
            arms += [Arm(f"{regime}, {k}", job(drive, on), alone.name) for k, on in _SWITCH.items()]
        rig.run(arms, settings, log)


def report_prediction(logged: Logged) -> list[Section]:
    results, settings, _ = logged
    balance = results.of_type("balance")[0]
    text = (
        f"Granite with {settings['cache']} of cache, from a folder {logged.folders}, with "
        f"`--threads {balance['threads']}`, for {settings['new']} tokens. At "
        f"{tables.size(balance['rate'])}/s, found by a trial, reads take as long as compute. "
        f"The other two limits are {settings['imbalance']} times lower and higher."
    )
    targets, rows = [], []
    for regime, power in _REGIMES.items():
        on, off = results[f"{regime}, on"], results[f"{regime}, off"]
        gain = ratio(on.median("steady_tok_s"), off.median("steady_tok_s"))
        targets.append(Target(f"Prediction on over off, {regime}", gain, 0.97 if power else 1.1))
        shares = (tables.percent(on.median(key)) for key in ("recall", "precision"))
        rows.append([regime, tables.times(gain), *shares])
    guesses = tables.table(["", "On over off", "Recall", "Fetched guesses used"], rows)
    series = {
        f"prediction {key}": [
            results[f"{regime}, {key}"].spread("steady_tok_s") for regime in _REGIMES
        ]
        for key in ("on", "off")
    }
    chart = Chart("Steady tok/s", list(_REGIMES), series)
    paragraphs = [text, guesses, tables.decode_table(results)]
    return [Section("DECODE", "Prediction", paragraphs, targets, chart)]


def run_memory(rig: Rig, settings: Table, log: Log) -> None:
    prompt, options = rig.prompts.of_length(settings["tokens"]), {"cache": settings["cache"]}
    job = rig.ours(prompt, settings["new"], options=options, watch_memory=True)
    rig.run([Arm("watched", job)], settings, log)


def report_memory(logged: Logged) -> list[Section]:
    results, settings, _ = logged
    arm, cache = results["watched"], f"`--cache {settings['cache']}`"
    peak, recall = arm.median("peak_memory_bytes"), arm.median("recall")
    text = (
        f"Granite with {cache}, a prompt of {settings['tokens']} tokens and {settings['new']} new "
        "ones. Memory is the peak over all processes, sampled five times a second. On Linux it is "
        "their proportional set sizes, which count the ring once."
    )
    row = [tables.size(peak), tables.percent(arm.median("decode_hit_rate")), tables.percent(recall)]
    targets = [
        Target(f"Granite with {cache}: memory", peak, most=1.6e9, show=tables.size),
        Target("Granite: recall of the next layer's experts", recall, 0.85, show=tables.percent),
    ]
    paragraphs = [text, tables.table(["Memory", "Cache hits", "Recall"], [row])]
    return [Section("DECODE", "Memory and recall", paragraphs, targets)]


EXPERIMENTS = [
    Experiment(
        "prediction",
        "Prediction on and off, at three drive speeds",
        "DECODE",
        run_prediction,
        report_prediction,
        [granite],
    ),
    Experiment(
        "memory",
        "Memory over all processes, and recall",
        "DECODE",
        run_memory,
        report_memory,
        [granite],
    ),
]
