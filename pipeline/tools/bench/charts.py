"""Bar charts, as SVG or PNG. The same log always gives the same file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from textwrap import wrap
from typing import Any, NamedTuple

from deltafin_pipe.tools.bench.results import Spread
from deltafin_pipe.tools.bench.tables import number

_STYLE: Any = {
    "svg.hashsalt": "bench",
    "svg.fonttype": "none",
    "font.size": 9,
    "text.parse_math": False,
}
_COLOURS = ("#2b6cb0", "#a0aec0", "#dd8a2e", "#38a169", "#4a5568")


class Chart(NamedTuple):
    """Bars: for each series, a value for each label."""

    unit: str
    labels: Sequence[str]
    series: Mapping[str, Sequence[Spread | float | None]]


def draw(chart: Chart, note: str, path: Path) -> None:
    """Whiskers run from the lowest run to the highest."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    count, lines = len(chart.series), wrap(note, 110)
    inches = 1 + 0.15 * len(lines) + len(chart.labels) * (0.12 + 0.2 * count)
    with rc_context(_STYLE):
        figure = Figure((7, inches), layout="constrained")
        axes, height = figure.subplots(), 0.8 / count
        for index, (name, values) in enumerate(chart.series.items()):
            found = {
                row + index * height: value if isinstance(value, Spread) else Spread(*[value] * 3)
                for row, value in enumerate(values)
                if value is not None
            }
            if not found:
                continue
            medians = [value.median for value in found.values()]
            whiskers = [[abs(v[end] - v.median) for v in found.values()] for end in (1, 2)]
            colour = _COLOURS[index % len(_COLOURS)]
            bars = axes.barh(list(found), medians, height, xerr=whiskers, color=colour, label=name)
            axes.bar_label(bars, list(map(number, medians)), padding=3)
        middles = [row + (count - 1) * height / 2 for row in range(len(chart.labels))]
        axes.set_yticks(middles, chart.labels)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.set_xlabel(chart.unit)
        axes.spines[["top", "right"]].set_visible(False)
        figure.suptitle("\n".join(lines), fontsize=8, color=_COLOURS[-1])
        if count > 1 and axes.containers:
            figure.legend(loc="outside lower center", ncols=count, frameon=False)
        figure.savefig(path, dpi=150, metadata={"Date": None, "Creator": None})
