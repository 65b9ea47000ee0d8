"""Several drives: the ladder, and the cost of checking reads."""

from dataclasses import replace

from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.util.units import parse_rate
from deltafin_pipe.stores.planning import Options
from deltafin_pipe.tools.bench import ladder, tables
from deltafin_pipe.tools.bench.arms import Arm
from deltafin_pipe.tools.bench.charts import Chart
from deltafin_pipe.tools.bench.log import Log
from deltafin_pipe.tools.bench.results import Spread, paired
from deltafin_pipe.tools.bench.sweep import Request, drive_text
from suite.config import Table
from suite.parts import Experiment, Logged, Section, granite
from suite.rig import READERS, Rig, announce, weight_bytes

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


def report_ladder(logged: Logged) -> list[Section]:
    results, settings = logged
    rungs = [arm for arm in results if "placement" in arm.facts]
    plans = {plan["name"]: plan for plan in results.of_type("projection")}
    text = (
        f"Granite with no cache and one copy, in folders {logged.folders} that are limited to "
        f"{', '.join(settings['limits'])}: a prompt of {settings['tokens']} tokens, and "
        f"{settings['new'] - 1} steps of decode. These rates are a hundredth of real SSDs', so "
        "compute hardly counts, and this shows only how evenly the drives are used. "
        "[GPU.md](GPU.md) has K3's shape at real rates. The projections are `plan`'s."
    )
    series: dict[str, list[Spread | float | None]] = {
        "measured": [arm.spread("steady_tok_s") for arm in rungs],
        "projected": [plans.get(arm.name, {}).get("tok_s") for arm in rungs],
    }
    chart = Chart("Steady tok/s", [arm.name for arm in rungs], series)
    paragraphs = [text, *(tables.ladder_table(results, phase) for phase in ("decode", "prefill"))]
    return [Section("SCALING", "From one drive to four", paragraphs, chart=chart)]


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
            tables.times(paired(arms[1].series(key), arms[0].series(key))),
        ]
        for title, (arms, key, unit) in measures.items()
    ]
    text = (
        f"Granite with no cache, from one store {logged.folders} with no limit. The readers share "
        "their cores with compute and never wait for a drive, so none of the cost is hidden."
    )
    paragraphs = [text, tables.without_blanks(["", "Unchecked", "`--verify-reads`", "Ratio"], rows)]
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
        "verify", "The cost of `--verify-reads`", "SCALING", run_verify, report_verify, [granite]
    ),
]
