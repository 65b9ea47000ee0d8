"""Results as tables."""

from collections.abc import Sequence

from deltafin_pipe.tools.bench.log import Record
from deltafin_pipe.tools.bench.results import (
    Measured,
    Results,
    Spread,
    paired,
    ratio,
    side_of,
    spread_of,
)
from deltafin_pipe.util.tables import table
from deltafin_pipe.util.units import format_size

_FORMS = {"mxfp4": "MXFP4", "bf16": "bfloat16", "packed": "packed bfloat16", "fp8": "FP8"}


def number(value: float | None, unit: float = 1) -> str:
    if value is None:
        return "-"
    value /= unit
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 1e-3 else "0"


def spread(found: Spread | None, unit: float = 1) -> str:
    """The median, with the lowest and the highest."""
    if found is None or found.low == found.high:
        return number(found and found.median, unit)
    return f"{number(found.median, unit)} ({number(found.low, unit)}–{number(found.high, unit)})"


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def times(found: Spread | None) -> str:
    """Formats a ratio from `paired`."""
    return "-" if found is None else f"{found.median:.2f}× ({found.low:.2f}–{found.high:.2f})"


def size(value: float | None) -> str:
    return "-" if value is None else format_size(value)


def requests(results: Results) -> list[Measured]:
    return [arm for arm in results if "new" in arm.job]


def _floor_cells(results: Results, arm: Measured, phase: str) -> list[str]:
    """The two floors, in seconds for a whole prefill or for one decoded token, and the ratio."""
    steps = arm.job["new"] - 1 if phase == "decode" else 1
    floors = (spread_of(floor.values()) for floor in results.floors(arm, phase))
    seconds = [number(floor.median if floor else None, steps) for floor in floors]
    return [*seconds, times(results.over_floor(arm, phase))]


def without_blanks(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Leaves out the columns in which nothing was measured."""
    kept = [n for n in range(len(header)) if not n or any(row[n] != "-" for row in rows)]
    return table([header[n] for n in kept], [[row[n] for n in kept] for row in rows])


def _with_floors(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return without_blanks([*header, "Read floor, s", "Compute floor, s", "Over larger floor"], rows)


def prefill_table(results: Results, arms: Sequence[Measured] | None = None) -> str:
    rows = [
        [
            arm.name,
            len(arm.runs),
            spread(arm.spread("ttft_s")),
            number(arm.median("prefill_tok_s")),
            size(arm.median("prefill_bytes")),
            *_floor_cells(results, arm, "prefill"),
        ]
        for arm in arms or requests(results)
    ]
    return _with_floors(["Arm", "Runs", "First token, s", "Prompt tok/s", "Read"], rows)


def decode_table(results: Results) -> str:
    rows = [
        [
            arm.name,
            len(arm.runs),
            spread(arm.spread("steady_tok_s")),
            "-" if arm.job.get("warm", True) else spread(arm.spread("inclusive_tok_s")),
            percent(arm.median("decode_hit_rate")),
            size(ratio(arm.median("decode_bytes"), arm.job["new"] - 1)),
            *_floor_cells(results, arm, "decode"),
        ]
        for arm in requests(results)
    ]
    header = ["Arm", "Runs", "Steady tok/s", "Inclusive tok/s", "Cache hits", "Read a token"]
    return _with_floors(header, rows)


def ladder_table(results: Results, phase: str) -> str:
    key, title, projected = {
        "prefill": ("ttft_s", "First token, s", "ttft_s"),
        "decode": ("steady_tok_s", "Steady tok/s", "tok_s"),
    }[phase]
    plans = {record["name"]: record[projected] for record in results.of_type("projection")}
    rows = [
        [
            arm.name,
            len(arm.runs),
            spread(arm.spread(key)),
            number(plans.get(arm.name)),
            number(arm.median(f"{phase}_useful_rate"), 1e6),
            percent(ratio(arm.median(f"{phase}_useful_rate"), sum(arm.facts["limits"] or ()))),
            *_floor_cells(results, arm, phase),
        ]
        for arm in requests(results)
        if "placement" in arm.facts
    ]
    header = [phase.capitalize(), "Runs", title, "Projected", "Useful MB/s", "Of the limits"]
    return _with_floors(header, rows)


def peer_table(results: Results, key: str) -> str | None:
    """Compares each peer with our arm for the same request, preferring the arm in memory."""
    ours = [arm for arm in requests(results) if arm.job["kind"] == "deltafin-pipe"]
    ours.sort(key=lambda arm: not arm.job["warm"])
    rows = []
    for peer in (arm for arm in requests(results) if arm not in ours):
        same = (a for a in ours if all(a.job[k] == peer.job[k] for k in ("prompts_sha256", "new")))
        if (arm := next(same, None)) and (found := paired(arm.series(key), peer.series(key))):
            verdict = ("level", "faster", "slower")[side_of(found, 1)]
            rows.append([arm.name, peer.name, times(found), verdict])
    return table(["This engine", "Peer", "Speed over the peer's", ""], rows) if rows else None


def forms(arm: Measured) -> dict[str, str]:
    """The keys and names of the weights' forms that a kernels arm measured."""
    figures = arm.runs[0].items() if arm.runs else ()
    keys = (key for key, found in figures if isinstance(found, dict) and "matvec_rate" in found)
    return {key: _FORMS.get(key, key) for key in keys}


def vector_table(arm: Measured) -> str:
    rows = [
        [
            name,
            spread(arm.spread(form, "matvec_rate"), 1e9),
            spread(arm.spread(form, "memory_rate"), 1e9),
            times(paired(arm.series(form, "matvec_rate"), arm.series(form, "memory_rate"))),
            times(paired(arm.series(form, "weights_s"), arm.series("bf16", "weights_s")))
            if form != "bf16"
            else "-",
            spread(arm.spread(form, "mlx_rate"), 1e9),
        ]
        for form, name in forms(arm).items()
    ]
    header = ["One row", "Weights, GB/s", "Memory, GB/s", "Of memory", "Speed over bfloat16"]
    return without_blanks([*header, "MLX's CPU, GB/s"], rows)


def product_table(arm: Measured) -> str:
    rows = []
    for count in map(str, arm.job["rows"]):
        numpy = arm.series("numpy", count)
        rows.append([count, "NumPy, float32", spread(arm.spread("numpy", count), 1e9), "-"])
        for form, name in forms(arm).items():
            over = times(paired(arm.series(form, count), numpy))
            rows.append([count, name, spread(arm.spread(form, count), 1e9), over])
    return without_blanks(["Rows", "Weights", "GFLOP/s", "Over NumPy"], rows)


def figures_table(results: Results) -> str:
    """For arms that an experiment timed by itself: every figure, by its name in the log."""
    rows = [
        [arm.name, f"`{'.'.join(path)}`", spread(arm.spread(*path))]
        for arm in results
        for path in arm.figures()
    ]
    return table(["Arm", "Figure", "Median"], rows)


def replay_table(replayed: Record) -> str:
    rates = zip(*(replayed["hit_rates"][name] for name in ("ours", "lru", "optimum")), strict=True)
    rows = [[n, *map(percent, row)] for n, row in zip(replayed["slots"], rates, strict=True)]
    return table(["Slots a layer", "This cache", "LRU per layer", "Optimum"], rows)
