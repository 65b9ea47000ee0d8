"""Several drives: the ladder, a mirror that turns slow, and the cost of checking reads."""

import json
from dataclasses import replace
from itertools import pairwise
from statistics import mean

from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.util.units import parse_rate
from deltafin_pipe.stores.planning import Options
from deltafin_pipe.tools.bench import ladder, tables
from deltafin_pipe.tools.bench.arms import Arm
from deltafin_pipe.tools.bench.log import Log
from deltafin_pipe.tools.bench.results import Measured, Spread, ratio
from deltafin_pipe.tools.bench.sweep import Request, drive_text
from suite.config import Table
from suite.parts import Chart, Experiment, Logged, Section, Target, granite
from suite.rig import HERE, READERS, Rig, announce, weight_bytes

_GRACE_LAYERS = 10
_SLOWED = "slowed"
_CHECKS = {"unchecked": False, "--verify-reads": True}


def run_ladder(rig: Rig, settings: Table, log: Log) -> None:
    rates, whole = list(map(parse_rate, settings["limits"])), settings["whole_experts"]
    request = Request("", rig.prompts.of_length(settings["tokens"]), settings["new"])
    with rig.scratch((len(rates) + len(whole)) * weight_bytes(rig.granite.folder)) as root:
        drives = [Drive(root / f"drive{n + 1}", limit=rate) for n, rate in enumerate(rates)]
        for drive in drives:
            drive.path.mkdir()
        with ladder.placed_rungs(rig.granite, drives, whole) as rungs:
            options, repeats = rig.config["engine"], settings["repeats"]
            ladder.run_ladder(rig.granite, rungs, request, options, repeats, log, announce)


def _share(arm: Measured, phase: str) -> float | None:
    return ratio(arm.median(f"{phase}_useful_rate"), sum(arm.facts["limits"]))


def report_ladder(logged: Logged) -> list[Section]:
    results, settings, _ = logged
    rungs = [arm for arm in results if "placement" in arm.facts]
    striped = [arm for arm in rungs if arm.facts["placement"] == "striped"]
    targets = [
        Target(
            f"{arm.name}: {phase}, of the summed limits",
            _share(arm, phase),
            0.9,
            show=tables.percent,
        )
        for phase in ("decode", "prefill")
        for arm in striped
    ]
    plans = {plan["name"]: plan for plan in results.of_type("projection")}
    for phase, ours, theirs in (
        ("decode", "steady_tok_s", "tok_s"),
        ("prefill", "ttft_s", "ttft_s"),
    ):
        ratios = [ratio(plan[theirs], results[name].median(ours)) for name, plan in plans.items()]
        worst = max((abs(found - 1) for found in ratios if found), default=None)
        targets.append(
            Target(
                f"`plan`'s largest error on the ladder, {phase}",
                worst,
                most=0.2,
                show=tables.percent,
            )
        )
    text = (
        f"Granite with no cache and one copy, in folders {logged.folders} that are limited to "
        f"{', '.join(settings['limits'])}: a prompt of {settings['tokens']} tokens, and "
        f"{settings['new'] - 1} steps of decode. The projections are `plan`'s, given those limits "
        "and the kernels' speed in the same run. The log has each placement's manifests."
    )
    series: dict[str, list[Spread | float | None]] = {
        "measured": [arm.spread("steady_tok_s") for arm in rungs],
        "projected": [plans.get(arm.name, {}).get("tok_s") for arm in rungs],
    }
    chart = Chart("Steady tok/s", [arm.name for arm in rungs], series)
    paragraphs = [text, *(tables.ladder_table(results, phase) for phase in ("decode", "prefill"))]
    return [Section("SCALING", "From one drive to four", paragraphs, targets, chart)]


def run_mirror(rig: Rig, settings: Table, log: Log) -> None:
    rates, family = list(map(parse_rate, rig.config["ladder"]["limits"])), rig.granite.family
    layout, layers = family.layout, len(family.layout.experts.layers)
    # The prompt is one token. The drive's share of the bytes says when the moment has come.
    passes = 2 + settings["tokens_before"] - min(0.9, _GRACE_LAYERS / layers)
    read = layout.trunk_bytes + passes * layers * family.top_k * layout.expert_bytes
    slow_rate, new = (
        rates[0] / settings["slowdown"],
        2 + settings["tokens_before"] + settings["tokens_after"],
    )
    with rig.mirrors(len(rates)) as folders:
        mark = folders[0].with_name("mark")
        slow = {
            "folder": str(folders[0]),
            "after": read * rates[0] / sum(rates),
            "rate": slow_rate,
            "mark": str(mark),
        }
        drives = [drive_text(Drive(f, limit=rate)) for f, rate in zip(folders, rates, strict=True)]
        asked = {"prompt": rig.short_prompt[:1], "new": new, "options": {"cache": 0}}
        healthy = Arm("unlimited", rig.ours(**asked, drives=[str(folders[0])]), repeats=1)
        slowed = Arm(
            _SLOWED,
            rig.ours(**asked, drives=drives, token_times=True),
            facts={"before": sum(rates), "after": sum(rates[1:]) + slow_rate, "layers": layers},
            before=lambda: mark.unlink(missing_ok=True),
            after=lambda: {"slowed_at": float(mark.read_text()) if mark.exists() else None},
            environment={"PYTHONPATH": str(HERE / "slow_drive"), "SLOW_DRIVE": json.dumps(slow)},
        )
        rig.run([healthy, slowed], settings, log)


def report_mirror(logged: Logged) -> list[Section]:
    arm = logged.results[_SLOWED]
    steps: dict[str, list[float]] = {"before": [], "during": [], "after": []}
    healthy = []  # the seconds of the token "during" that passed before the drive slowed
    for run in (run for run in arm.runs if run["slowed_at"]):
        for began, ended in pairwise(run["token_times"]):
            if began < run["slowed_at"] < ended:
                healthy.append(run["slowed_at"] - began)
                steps["during"].append(ended - began)
            else:
                steps["before" if began < run["slowed_at"] else "after"].append(ended - began)
    seconds = {when: mean(found) if found else None for when, found in steps.items()}
    allowed = ratio(seconds["before"], arm.facts["after"] / arm.facts["before"])
    text = (
        f"Granite with no cache, from the ladder's drives as full mirrors {logged.folders}. In "
        f"mid-token the first slows {logged.settings['slowdown']} times, so their sum falls from "
        f"{tables.size(arm.facts['before'])}/s to {tables.size(arm.facts['after'])}/s."
    )
    if healthy and seconds["before"]:
        left = arm.facts["layers"] * max(0.0, 1 - mean(healthy) / seconds["before"])
        text += f" That token had about {left:.0f} layers left, and is shown apart."
    rows = [[when, len(steps[when]), tables.number(value)] for when, value in seconds.items()]
    rows.append(["by the lost bandwidth alone", "", tables.number(allowed)])
    excess = ratio(seconds["after"], allowed)
    target = Target("A slow mirror: time over what its lost bandwidth explains", excess, most=1.15)
    paragraphs = [text, tables.table(["", "Tokens", "Seconds a token"], rows)]
    return [Section("SCALING", "A mirror that turns slow", paragraphs, [target])]


def run_verify(rig: Rig, settings: Table, log: Log) -> None:
    with (
        rig.scratch(weight_bytes(rig.granite.folder)) as root,
        ladder.scratch_stores(rig.granite, [Drive(root, limit=1e9)], Options()) as (store,),
    ):  # with a limit, placing does not measure the drive
        ladder.log_manifests(log, "store", [store])
        arms, drives = [], [drive_text(replace(store, limit=None))]
        for name, verify in _CHECKS.items():
            options = {"cache": 0, "verify_reads": verify}
            job = rig.ours(rig.short_prompt, settings["new"], drives=drives, options=options)
            alone = rig.readers(job, f"{name}, {READERS}")
            arms += [alone, Arm(name, job, alone.name)]
        rig.run(arms, settings, log)


def report_verify(logged: Logged) -> list[Section]:
    results = logged.results
    measures = {
        "Readers alone, GB/s": (
            [results[results[n].readers] for n in _CHECKS],
            "prefill_rate",
            1e9,
        ),
        "Decode, steady tok/s": ([results[name] for name in _CHECKS], "steady_tok_s", 1),
    }
    rows = [
        [
            title,
            *(tables.spread(arm.spread(key), unit) for arm in arms),
            tables.times(ratio(arms[1].median(key), arms[0].median(key))),
        ]
        for title, (arms, key, unit) in measures.items()
    ]
    text = (
        f"Granite with no cache, from one store {logged.folders} with no limit. The readers share "
        "their cores with compute and never wait for a drive, so none of the cost is hidden."
    )
    paragraphs = [text, tables.table(["", "Unchecked", "`--verify-reads`", "Ratio"], rows)]
    return [Section("SCALING", "Checking reads as they arrive", paragraphs)]


EXPERIMENTS = [
    Experiment(
        "ladder",
        "One to four drives, beside whole experts and `plan`",
        "SCALING",
        run_ladder,
        report_ladder,
        [granite],
    ),
    Experiment(
        "mirror",
        "A mirror that slows 20 times in mid-run",
        "SCALING",
        run_mirror,
        report_mirror,
        [granite],
    ),
    Experiment(
        "verify", "The cost of `--verify-reads`", "SCALING", run_verify, report_verify, [granite]
    ),
]
