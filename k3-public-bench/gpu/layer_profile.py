"""Where a decoded layer's time goes, from the last layers of a trace: `layer_profile.py TRACE`."""

import json
import sys
from bisect import bisect_left
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import mean

LAYERS = 500
STEPS = (
    "Choosing the experts, and asking for them",
    "Building the graph up to the next gate",
    "Waiting for the last expert to land in the ring",
    "Starting its copy, and launching the layer",
    "Building and launching the shared expert",
    "Waiting for the GPU to reach the gate",
)


def profile(path: Path) -> dict[str, float]:
    """Mean milliseconds of each step, from one gate's logits to the next one's."""
    lines = path.read_text().splitlines()[1:]
    spans: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for event in (json.loads(line.rstrip(",")) for line in lines if '"dur"' in line):
        spans[event["name"]].append((event["ts"], event["ts"] + event["dur"]))
    starts, gates, waits = (sorted(spans[name]) for name in ("start_download", "download", "wait"))
    layers = []
    for began, _ in sorted(spans["mixture"])[-LAYERS:]:
        after = bisect_left(gates, (began,))
        launch = starts[bisect_left(starts, (began,))]
        own = waits[bisect_left(waits, (launch[0],)) : bisect_left(waits, (launch[1],))]
        landed = own[-1][1] if own else launch[0]
        edges = (gates[after - 1][1], began, launch[0], landed, launch[1], *gates[after])
        layers.append([(stop - start) / 1000 for start, stop in pairwise(edges)])
    return dict(zip(STEPS, map(mean, zip(*layers, strict=True)), strict=True))


if __name__ == "__main__":
    for step, milliseconds in profile(Path(sys.argv[1])).items():
        print(f"{milliseconds:7.3f}  {step}")
