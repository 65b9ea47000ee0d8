"""Results as Markdown tables, padded so that they also read well on a terminal."""

from collections.abc import Sequence

from deltafin_pipe.readers.util.units import format_size
from deltafin_pipe.tools.bench.log import Record
from deltafin_pipe.tools.bench.results import PHASE_SECONDS, Measured, Results, Spread, ratio

_ENCODINGS = {"mxfp4": "MXFP4", "bf16": "bfloat16"}
_BUSY_NOTE = "\n\n† Compute's busy time in that same run, summed over its layers."


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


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


def times(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}×"


def size(value: float | None) -> str:
    return "-" if value is None else format_size(value)


def _requests(results: Results) -> list[Measured]:
    return [arm for arm in results if "new" in arm.job]


def _floor_cells(results: Results, arm: Measured, phase: str) -> list[str]:
    """Seconds for the prefill, and for each token of decode."""
    if not arm.readers:
        return ["-"] * 3
    floors, steps = results.floors(arm, phase), arm.job["new"] - 1 if phase == "decode" else 1
    return [
        number(ratio(floors.reads, steps)),
        number(ratio(floors.compute, steps)) + ("" if floors.in_memory else "†"),
        times(ratio(arm.median(PHASE_SECONDS[phase]), floors.larger)),
    ]


def _with_floors(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    if all(row[-1] == "-" for row in rows):
        return table(header, [row[:-3] for row in rows])
    text = table([*header, "Read floor, s", "Compute floor, s", "Over larger floor"], rows)
    return text + (_BUSY_NOTE if "†" in text else "")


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
        for arm in arms or _requests(results)
    ]
    return _with_floors(["Arm", "Runs", "First token, s", "Prompt tok/s", "Read"], rows)


def decode_table(results: Results, arms: Sequence[Measured] | None = None) -> str:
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
        for arm in arms or _requests(results)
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
        for arm in _requests(results)
    ]
    header = [phase.capitalize(), "Runs", title, "Projected", "Useful MB/s", "Of the limits"]
    return _with_floors(header, rows)


def vector_table(arm: Measured) -> str:
    vectors = [
        [
            name,
            spread(arm.spread(kind, "matvec_rate"), 1e9),
            spread(arm.spread(kind, "memory_rate"), 1e9),
            percent(ratio(arm.median(kind, "matvec_rate"), arm.median(kind, "memory_rate"))),
            spread(arm.spread(kind, "mlx_rate"), 1e9),
            times(ratio(arm.median(kind, "matvec_rate"), arm.median(kind, "mlx_rate"))),
        ]
        for kind, name in _ENCODINGS.items()
    ]
    header = [
        "One row",
        "Weights, GB/s",
        "Memory, GB/s",
        "Of memory",
        "MLX's CPU, GB/s",
        "Over MLX",
    ]
    return table(header, vectors)


def product_table(arm: Measured) -> str:
    products = []
    for rows in map(str, arm.job["rows"]):
        products.append([rows, spread(arm.spread("numpy", rows), 1e9)])
        for kind in _ENCODINGS:
            share = ratio(arm.median(kind, rows), arm.median("numpy", rows))
            products[-1] += [spread(arm.spread(kind, rows), 1e9), percent(share)]
    return table(["Rows", "NumPy, GFLOP/s", "MXFP4", "Of NumPy", "bfloat16", "Of NumPy"], products)


def replay_table(replayed: Record) -> str:
    rates = zip(*(replayed["hit_rates"][name] for name in ("ours", "lru", "optimum")), strict=True)
    rows = [[n, *map(percent, row)] for n, row in zip(replayed["slots"], rates, strict=True)]
    return table(["Slots a layer", "This cache", "LRU per layer", "Optimum"], rows)


def profile_table(arm: Measured) -> str:
    """Of the arm's first run."""
    phases = arm.runs[0]["profile"]
    rows = []
    for name in dict.fromkeys([*phases["prefill"], *phases["decode"]]):
        rows.append([f"`{name}`"])
        for seconds in phases.values():
            share = ratio(seconds.get(name), sum(seconds.values()))
            rows[-1] += [number(seconds.get(name), 1e-3), percent(share)]
    return table(["Operation", "Prefill, ms", "Share", "Decode, ms", "Share"], rows)


def conditions(results: Results) -> list[str]:
    """What was real and what was not, by the engine's own account of its runs."""
    stats = [run["stats"] for arm in results for run in arm.runs if "stats" in run]
    drives = [drive for found in stats for drive in found["drives"]]
    said = ["synthetic weights" if found["synthetic"] else "real weights" for found in stats]
    said += [f"{s['backend']} backend on {s['device']}, {s['dtype']}" for s in stats]
    said += ["lossy int8 trunk" for found in stats if found["trunk"] == "int8"]
    said += ["rate-limited drives" for drive in drives if drive["limit"]]
    said += ["buffered reads" for drive in drives if drive["direct_io"] is False]
    return list(dict.fromkeys(said))
