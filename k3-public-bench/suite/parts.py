"""What an experiment is, and the parts of the sections that it writes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from deltafin_pipe.tools.bench import tables
from deltafin_pipe.tools.bench.log import Log
from deltafin_pipe.tools.bench.results import Results, Spread
from suite.config import Table
from suite.rig import Rig

Page = Literal["PREFILL", "DECODE", "SCALING"]
OURS, LLAMA = "deltafin-pipe", "llama.cpp"


class Target(NamedTuple):
    what: str
    found: float | None
    least: float | None = None
    most: float | None = None
    show: Callable[[float | None], str] = tables.times

    @property
    def wanted(self) -> str:
        bounds = (("≥", self.least), ("≤", self.most))
        return ", ".join(
            f"{sign} {self.show(bound)}" for sign, bound in bounds if bound is not None
        )

    @property
    def verdict(self) -> str:
        if self.found is None:
            return "not measured"
        low = self.least is not None and self.found < self.least
        high = self.most is not None and self.found > self.most
        return "**missed**" if low or high else "met"


class Chart(NamedTuple):
    """Bars: for each series, a value for each label."""

    unit: str
    labels: Sequence[str]
    series: Mapping[str, Sequence[Spread | float | None]]


class Section(NamedTuple):
    page: Page
    title: str
    paragraphs: Sequence[str]
    targets: Sequence[Target] = ()
    chart: Chart | None = None
    basis: Sequence[str] | None = None  # what was real; by default, as the engine's runs say


class Logged(NamedTuple):
    """An experiment's log, the settings that it was made with, and the other experiments' logs."""

    results: Results
    settings: Table
    others: Mapping[str, Results]

    @property
    def folders(self) -> str:
        return "in memory" if self.settings["in_memory"] else "on one disk"


class Experiment(NamedTuple):
    name: str  # also of its table in record.toml, and of its log
    summary: str
    page: Page  # that lists it while it has no log
    run: Callable[[Rig, Table, Log], None]
    report: Callable[[Logged], Sequence[Section]]
    needs: Sequence[Callable[[Rig], object]] = ()  # prepared before anything is timed
    by_default: bool = True


def granite(rig: Rig) -> object:
    return rig.granite


def arms_chart(results: Results, names: Sequence[str], key: str, unit: str) -> Chart:
    return Chart(unit, names, {"": [results[name].spread(key) for name in names]})
