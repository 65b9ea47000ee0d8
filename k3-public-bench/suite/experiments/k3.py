"""Prefill on a few layers with Kimi K3's shapes and random weights."""

import random
from pathlib import Path

from deltafin_pipe.checkpoint.model import read_config
from deltafin_pipe.compute.families import load_family
from deltafin_pipe.tools.bench import tables
from deltafin_pipe.tools.bench.arms import Arm
from deltafin_pipe.tools.bench.log import Log
from deltafin_pipe.tools.bench.results import ratio
from deltafin_pipe.tools.synth.presets import k3_config
from suite.config import Table
from suite.parts import Chart, Experiment, Logged, Section, Target
from suite.rig import READERS, Rig

ONE_PASS, IN_PARTS = "one pass", "in parts"


def _prompt(folder: Path, tokens: int) -> list[int]:
    """Random ids: a synthetic vocabulary would turn text into a few dozen distinct ones."""
    return random.Random(0).choices(range(load_family(read_config(folder)).vocab_size), k=tokens)


def _about_model(logged: Logged) -> str:
    models, true = logged.settings["models"], k3_config()["text_config"]["num_experts"]
    widths = "K3's true widths" if models["k3_preset"] == "k3" else "**reduced widths**"
    experts = f"{models['k3_experts']} experts a layer"
    if models["k3_experts"] != true:
        experts = f"**only {experts}**, where K3 has {true}"
    files = "They are read from disk."
    if count := models["k3_expert_files"]:
        files = (
            f"They are links to {count} files {logged.folders}, each read as if it were its own."
        )
    return (
        f"{models['k3_layers']} layers at {widths}, with {experts}. {files} There is no cache, and "
        f"the prompt is {logged.settings['tokens']} random ids."
    )


def run_prefill(rig: Rig, settings: Table, log: Log) -> None:
    with rig.k3_in_memory() as folder:
        job = rig.ours(
            _prompt(folder, settings["tokens"]),
            settings["new"],
            model=str(folder),
            drives=[f"{folder},limit={settings['limit']}"],
            options={"cache": 0},
            profile=True,
        )
        rig.run([rig.readers(job), Arm(ONE_PASS, job, READERS)], settings, log)


def report_prefill(logged: Logged) -> list[Section]:
    results, settings, _ = logged
    arm = results[ONE_PASS]
    floors, read = results.floors(arm, "prefill"), arm.median("prefill_bytes")
    targets = [
        Target(
            "K3's shapes: first token over the larger floor",
            ratio(arm.median("ttft_s"), floors.larger),
            most=1.15,
        ),
        Target(
            "K3's shapes: bytes read over the distinct experts'",
            ratio(read, arm.median("distinct_bytes")),
            most=1.05,
        ),
    ]
    paragraphs = [
        f"{_about_model(logged)} The drive is limited to {settings['limit']}. The ratio is kindest "
        "when one floor is far above the other: where they are near equal, reads stop once the "
        "ring is full during the trunk's products. A larger `--ring` reads further ahead, which "
        "this experiment does not measure.",
        tables.prefill_table(results),
    ]
    if arm.runs:
        paragraphs += [
            f"Where the compute process spent that prefill, and {settings['new'] - 1} steps of "
            "decode after it, by the run's trace. `wait` is for reads. `other` is all that is "
            "outside the backend's operations: routing, sampling and NumPy's additions.",
            tables.profile_table(arm),
        ]
    seconds = [arm.spread("ttft_s"), floors.reads, floors.compute]
    chart = Chart("Seconds", ["first token", "read floor", "compute floor"], {"": seconds})
    return [Section("PREFILL", "K3's shapes, in one pass", paragraphs, targets, chart)]


def run_rows(rig: Rig, settings: Table, log: Log) -> None:
    with rig.k3_in_memory() as folder:
        options = {"cache": 0, "prefill_rows": settings["rows"]}
        job = rig.ours(_prompt(folder, settings["tokens"]), 1, model=str(folder), options=options)
        rig.run([Arm(IN_PARTS, job)], settings, log)


def report_rows(logged: Logged) -> list[Section]:
    results, settings, others = logged
    arm, rows = results[IN_PARTS], settings["rows"]
    read, routed = arm.median("prefill_bytes"), arm.median("routed_bytes")
    figures = {
        f"read with {rows} rows a pass": read,
        "implied by that run's routes": routed,
        "its distinct experts": arm.median("distinct_bytes"),
    }
    if (single := others.get("k3-prefill")) and all(
        single.of_type("settings")[0][key] == settings[key] for key in ("models", "tokens")
    ):
        figures["read in one pass"] = single[ONE_PASS].median("prefill_bytes")
    over = ratio(read, figures.get("read in one pass"))
    targets = [
        Target(f"K3's shapes: bytes with {rows} rows a pass over one pass", over, 3.5),
        Target(
            "K3's shapes: those bytes over what the routes imply", ratio(read, routed), 0.95, 1.05
        ),
    ]
    paragraphs = [
        f"{_about_model(logged)} Only bytes are compared, so the drive has no limit.",
        tables.table(["", "Bytes"], [[name, tables.size(n)] for name, n in figures.items()]),
    ]
    chart = Chart("GB", list(figures), {"": [ratio(n, 1e9) for n in figures.values()]})
    return [Section("PREFILL", f"K3's shapes, {rows} rows a pass", paragraphs, targets, chart)]


EXPERIMENTS = [
    Experiment(
        "k3-prefill",
        "K3's shapes: one pass beside its floors, and its profile",
        "PREFILL",
        run_prefill,
        report_prefill,
        [Rig.k3],
    ),
    Experiment(
        "k3-rows",
        "K3's shapes: the bytes that 64 rows a pass read",
        "PREFILL",
        run_rows,
        report_rows,
        [Rig.k3],
    ),
]
