"""Where the compute process spent its time, from a trace."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path


def profile(trace: Path, phases: Mapping[str, tuple[float, float]]) -> dict[str, dict[str, float]]:
    """For each phase, given by its start and end, the seconds in each operation, longest first.

    An operation's time leaves out the waits and operations inside it. "other" is the time outside
    every operation: routing, sampling, and NumPy's additions.
    """
    events = json.loads(trace.read_text())
    spans = sorted(
        (event["ts"] / 1e6, -event["dur"] / 1e6, event["name"])
        for event in events
        if event.get("cat") in ("kernel", "wait")
    )
    profiles = {}
    for phase, (began, ended) in phases.items():
        seconds = Counter[str]()
        inside = [(ended, "other")]
        seconds["other"] = ended - began  # type: ignore[assignment]
        for start, negated, name in spans:
            if began <= start < ended:
                while len(inside) > 1 and inside[-1][0] <= start - negated / 2:
                    inside.pop()
                seconds[inside[-1][1]] += negated
                seconds[name] -= negated
                inside.append((start - negated, name))
        profiles[phase] = {name: float(value) for name, value in seconds.most_common()}
    return profiles
