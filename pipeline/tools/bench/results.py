"""Reading a log: each arm's medians, their spread, and its floors."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any, NamedTuple

from deltafin_pipe.tools.bench.log import Record

PHASE_SECONDS = {"prefill": "ttft_s", "decode": "decode_s"}


class Spread(NamedTuple):
    median: float
    low: float
    high: float


class Floors(NamedTuple):
    """In seconds, for a whole phase."""

    reads: float | None
    compute: float | None
    in_memory: bool  # compute was timed in a run of its own, and not as this run's busy time

    @property
    def larger(self) -> float | None:
        return max(self.reads or 0, self.compute or 0) or None


class Measured:
    """One arm. Only runs that passed the gate count."""

    def __init__(self, arm: Record, records: Sequence[Record]) -> None:
        self.name: str = arm["name"]
        self.job: Record = arm["job"]
        self.facts: Record = arm["facts"]
        self.readers: str | None = arm["readers"]
        self.in_memory: str | None = arm["in_memory"]
        own = [record for record in records if record.get("arm") == self.name]
        runs = [record for record in own if record["type"] == "run"]
        self.runs = [run for run in runs if run["logits"] != "differs"]
        self.problems: list[str] = [r["reason"] for r in own if r["type"] == "failure"]
        if wrong := len(runs) - len(self.runs):
            self.problems.append(
                f"the logits of {wrong} of its runs differ from the reference, so they do not "
                "count: run `deltafin-pipe verify`, and report it if the weights are sound"
            )

    def spread(self, *path: str) -> Spread | None:
        """Of the figure at that path of keys."""
        values = [value for run in self.runs if (value := _follow(run, path)) is not None]
        return Spread(median(values), min(values), max(values)) if values else None

    def median(self, *path: str) -> float | None:
        spread = self.spread(*path)
        return spread.median if spread else None


class Results:
    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        self._arms = {r["name"]: Measured(r, records) for r in records if r["type"] == "arm"}

    def __iter__(self) -> Iterator[Measured]:
        return iter(self._arms.values())

    def __getitem__(self, name: str | None) -> Measured:
        """An arm that the log lacks has no runs."""
        blank: Record = {"name": name, "job": {}, "facts": {}, "readers": None, "in_memory": None}
        return self._arms.get(name or "") or Measured(blank, [])

    def of_type(self, kind: str) -> list[Record]:
        return [record for record in self.records if record["type"] == kind]

    def problems(self) -> list[str]:
        return [f"{arm.name}: {problem}" for arm in self for problem in arm.problems]

    def floors(self, arm: Measured, phase: str) -> Floors:
        rate = self[arm.readers].median(f"{phase}_rate")
        compute = self[arm.in_memory].median(PHASE_SECONDS[phase])
        reads = ratio(arm.median(f"{phase}_useful_bytes"), rate)
        return Floors(reads, compute or arm.median(f"{phase}_busy_s"), compute is not None)


def ratio(part: float | None, whole: float | None) -> float | None:
    return None if part is None or not whole else part / whole


def _follow(value: Any, path: Sequence[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
