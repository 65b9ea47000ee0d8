"""Previews: the next layer's attention and gate, run while this layer waits for its last experts.

A preview finishes this layer with the shared expert and the routed ones that have arrived, and
goes on to the next gate. The router decides from that gate's scores what to read. The preview works
on scratch copies of the sequences' state, and all its results are dropped.

It starts as late as it can, so that few experts are missing, and yet end before the last arrives.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import TypeVar

from deltafin_pipe.compute.backends.base import Array
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.layers.base import Pass, Segment
from deltafin_pipe.compute.layers.feed_forward import Gate
from deltafin_pipe.compute.layers.state import Scratch
from deltafin_pipe.compute.slabs import SlabClient
from deltafin_pipe.compute.trials import AbTest
from deltafin_pipe.compute.trunk import StreamingTrunk
from deltafin_pipe.readers.ipc.messages import SCORED_ROWS
from deltafin_pipe.readers.tensors import Floats

Finish = Callable[[Array], tuple[Sequence[Segment], list[Array]]]
"""Finishes a layer, given the sum of its experts. Returns the sequences and their hidden state."""
_Wave = TypeVar("_Wave")

_SPARE_READS = 2  # are still under way when it ends, so that prefetches follow them without a gap
_ROUND_TRIP_S = 2e-3  # from sending a preview until the drives deliver what it predicts
_MOST_DELAY = 0.5  # of its own time, by which a preview may be expected to outlast the reads
_LEAST_SPARE = 0.5  # of compute's busy time. With less waiting than that, nothing is tried
_FADE = 0.75  # of those times, with each pass
_TIMED = 8  # the latest previews, from which the time of the next is judged


def gate_scores(family: Family, trunk: StreamingTrunk, gate: Gate, logits: Floats) -> Floats:
    return family.scores(logits, trunk.host_vectors[gate.bias] if gate.bias else None)


class Previews:
    def __init__(self, family: Family, trunk: StreamingTrunk, slabs: SlabClient, mode: str) -> None:
        """`mode` is "auto", "on" or "off". "on" previews wherever it can, whatever that costs."""
        self._family, self._trunk, self._slabs, self._mode = family, trunk, slabs, mode
        self._trials = AbTest(family.layers)
        self._seconds: deque[float] = deque(maxlen=_TIMED)
        self._previewed = self._spare = self._busy = 0.0  # seconds: in all, and two that fade
        self._due_at = 0.0
        self._before = 0.0, 0.0  # the last two's totals when this pass began
        pairs = pairwise(family.layout.experts.layers)
        self._layers = {n for n, later in pairs if later == n + 1 and not family.gate(later).table}

    def wanted(self, layer: int, rows: int) -> bool:
        """Whether to preview the layer after this one. Ask at each layer of a decode pass."""
        # A preview would need the streamed matrices too, and those leave the drives no idle time.
        if self._mode == "off" or self._trunk.streams or rows > SCORED_ROWS:
            return False
        if self._mode == "on":
            return layer in self._layers
        if not layer:
            self._begin_pass()
        if self._spare <= _LEAST_SPARE * self._busy:
            return False
        return self._trials.is_on(layer, time.monotonic()) and layer in self._layers

    def _begin_pass(self) -> None:
        """Note how the last pass was spent. The time of its previews counts as spare."""
        totals = self._slabs.stopwatch.read()
        spare = totals.get("decode.wait_experts_s", 0) + self._previewed
        busy = totals.get("decode.compute_s", 0) - self._previewed
        self._spare = self._spare * _FADE + spare - self._before[0]
        self._busy = self._busy * _FADE + busy - self._before[1]
        self._before = spare, busy
        if self._seconds:  # or a few slow ones could rule previews out for good
            self._seconds.popleft()

    def until_due(self, waves: Iterator[_Wave]) -> Iterator[_Wave]:
        """The waves that come before it is time to preview: all, if that time never comes."""
        slabs, timed = self._slabs, len(self._seconds) >= _TIMED // 2
        cost = median(self._seconds) if timed else 0
        least = cost * (1 - _MOST_DELAY) if self._mode == "auto" else 0
        for wave in waves:
            yield wave
            left = slabs.being_read() * slabs.read_seconds
            if least < left <= cost + _ROUND_TRIP_S + _SPARE_READS * slabs.read_seconds:
                self._due_at = time.monotonic()  # starting the arrived experts is part of its cost
                return

    def run(self, layer: int, finish: Finish, routed: Array) -> None:
        """Send the router that layer's scores. `routed` is the sum so far in the layer before."""
        began, family, trunk = time.monotonic(), self._family, self._trunk
        segments, hidden = finish(routed)
        scratch = [Segment(Scratch(state), rows) for state, rows in segments]
        x, _ = family.layer(layer).first_half(Pass(trunk.ops, trunk, scratch), hidden)
        gate = family.gate(layer)
        (logits,) = trunk.ops.to_host(trunk.linear(x, gate.matrix, precise=True))
        self._slabs.send_scores(gate_scores(family, trunk, gate, logits), previewed=True)
        self._seconds.append(time.monotonic() - self._due_at)
        self._previewed += time.monotonic() - began
