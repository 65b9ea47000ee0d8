"""Where a decoded layer's time goes, from the last layers of a trace: `layer_profile.py TRACE`."""

import json
import sys
from bisect import bisect_left
from collections import defaultdict
from pathlib import Path
from statistics import mean

LAYERS = 500


def profile(path: Path) -> dict[str, float]:
    """Mean milliseconds of each step, from one gate's logits to the next one's."""
    lines = path.read_text().splitlines()[1:]
    spans: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for event in (json.loads(line.rstrip(",")) for line in lines if '"dur"' in line):
        spans[event["name"]].append((event["ts"], event["ts"] + event["dur"]))
    for times in spans.values():
        times.sort()
    steps: dict[str, list[float]] = defaultdict(list)
    gates, waits = spans["to_host"], spans["wait"]
    for began, ended in spans["mixture"][-LAYERS:]:
        after = bisect_left(gates, (began,))
        own = waits[bisect_left(waits, (began,)) : bisect_left(waits, (ended,))]
        landed = own[-1][1] if own else began
        edges = (gates[after - 1][1], began, landed, ended, *gates[after])
        names = (
            "Choosing experts, asking for them, and launching the shared expert",
            "Until the last expert has landed in the ring",
            "Starting its copy, and launching the experts",
            "Building the next layer's graph",
            "Launching it, and waiting for its gate",
        )
        for name, start, stop in zip(names, edges, edges[1:], strict=False):
            steps[name].append((stop - start) / 1000)
    return {name: mean(times) for name, times in steps.items()}


if __name__ == "__main__":
    for step, milliseconds in profile(Path(sys.argv[1])).items():
        print(f"{milliseconds:7.3f}  {step}")
