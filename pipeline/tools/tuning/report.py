"""A sweep's results, for programs and for people."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from deltafin_pipe.planning.meter import Setting
from deltafin_pipe.planning.tuning_file import Tuned, format_read_size
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.util.units import format_size
from deltafin_pipe.tools.tuning.sweep import Rates, Swept


def to_save(drives: Sequence[Drive], results: Mapping[int, Swept]) -> dict[Path, Tuned]:
    """What is found under `limit=` says nothing of the drive, nor does a rate beside one."""
    held_up = any(drives[number].limit for number in results)
    return {
        drives[number].path: Tuned(
            *swept.chosen,
            median(swept.alone[swept.chosen]),
            swept.rate_together if swept.together and not held_up else None,
        )
        for number, swept in results.items()
        if not drives[number].limit
    }


def facts(drives: Sequence[Drive], results: Mapping[int, Swept]) -> dict[str, Any]:
    def points(rates: Rates) -> list[dict[str, Any]]:
        return [{**s._asdict(), "rate": median(r), "samples": r} for s, r in rates.items()]

    return {
        "layers": sum(swept.finished_last for swept in results.values()),
        "drives": [
            {
                "path": str(drives[number].path),
                "limit": drives[number].limit,
                **swept.chosen._asdict(),
                "rate": median(swept.alone[swept.chosen]),
                "rate_together": swept.rate_together,
                "finished_last": swept.finished_last,
                "alone": points(swept.alone),
                "together": points(swept.together),
            }
            for number, swept in results.items()
        ],
    }


def lines(drives: Sequence[Drive], results: Mapping[int, Swept]) -> list[str]:
    text = []
    for number, swept in results.items():
        limited = ", under its limit=" if drives[number].limit else ""
        text += [f"{drives[number].path} alone{limited}", *_grid(swept.alone, swept.best_alone), ""]
    for number, swept in results.items():
        if swept.together:
            title = f"All drives together, as {drives[number].path} varies"
            text += [title, *_grid(swept.together, swept.chosen), ""]
    layers = sum(swept.finished_last for swept in results.values())
    rows = [["Drive", "Readers", "Read size", "Alone", "Together", "Finished last"]]
    for number, swept in results.items():
        rows.append(
            [
                str(drives[number].path),
                str(swept.chosen.readers),
                format_read_size(swept.chosen.read_size),
                _rate(median(swept.alone[swept.chosen])),
                _rate(swept.rate_together),
                f"{swept.finished_last / max(1, layers):.0%} of {layers:,} layers",
            ]
        )
    return text + _table(rows if len(results) > 1 else [row[:4] for row in rows])


def _grid(rates: Rates, chosen: Setting) -> list[str]:
    def cell(setting: Setting) -> str:
        if setting not in rates:
            return "- "
        return _rate(median(rates[setting])) + ("*" if setting == chosen else " ")

    sizes = sorted({s.read_size for s in rates}, key=lambda size: (size is not None, -(size or 0)))
    rows = [["Readers", *(f"{format_read_size(size)} " for size in sizes)]]
    for count in sorted({setting.readers for setting in rates}):
        rows.append([str(count), *(cell(Setting(count, size)) for size in sizes)])
    return [f"  {line}" for line in _table(rows)]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([first.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for first, *cells in rows
    ]


def _rate(rate: float) -> str:
    return f"{format_size(rate)}/s"
