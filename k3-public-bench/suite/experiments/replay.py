"""The cache on other people's routing traces, which are given by path and never copied."""

from deltafin_pipe.readers.util.errors import InputError
from deltafin_pipe.tools.bench import tables
from deltafin_pipe.tools.bench.log import Log
from deltafin_pipe.tools.bench.replay import replay
from suite.config import Table
from suite.parts import Chart, Experiment, Logged, Section
from suite.rig import Rig

_POLICIES = {"this cache": "ours", "LRU per layer": "lru", "optimum": "optimum"}


def _routes(rig: Rig) -> None:
    if not rig.routes:
        raise InputError("there is no routing trace to replay: give one with --routes FILE")


def run(rig: Rig, settings: Table, log: Log) -> None:
    for path in rig.routes:
        log.write("replay", **replay(path, settings["slots"]))


def report(logged: Logged) -> list[Section]:
    traces = logged.results.of_type("replay")
    paragraphs = ["Hits over all uses, starting from an empty cache. The optimum knows the future."]
    for trace in traces:
        origin = logged.settings["origins"].get(trace["trace"], f"`{trace['trace']}`")
        shape = f"{trace['tokens']} tokens, {trace['layers']} layers, {trace['top_k']} experts each"
        paragraphs += [f"{origin}. {shape}.", tables.replay_table(trace)]
    longest = max(traces, key=lambda trace: trace["tokens"])
    series = {name: [100 * r for r in longest["hit_rates"][key]] for name, key in _POLICIES.items()}
    labels = [f"{slots} slots" for slots in longest["slots"]]
    chart = Chart(f"Hits on the {longest['tokens']}-token trace, %", labels, series)
    return [
        Section(
            "DECODE",
            "The cache on recorded routes",
            paragraphs,
            (),
            chart,
            ["real routing, replayed"],
        )
    ]


EXPERIMENTS = [
    Experiment(
        "replay",
        "The cache beside LRU and the optimum; needs --routes",
        "DECODE",
        run,
        report,
        [_routes],
        by_default=False,
    )
]
