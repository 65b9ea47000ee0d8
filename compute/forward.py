"""The forward pass: layer by layer, over packed rows that may belong to several sequences."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from deltafin_pipe.compute.backends.base import Backend, Ids
from deltafin_pipe.compute.experts import StreamingExperts
from deltafin_pipe.compute.families.base import Family, Pass, Segment
from deltafin_pipe.compute.layers.state import Fork, State
from deltafin_pipe.compute.slabs import SlabClient
from deltafin_pipe.compute.trunk import StreamingTrunk
from deltafin_pipe.readers.ipc.messages import Account
from deltafin_pipe.readers.tensors import Floats


class Runtime(NamedTuple):
    """A loaded model."""

    family: Family
    ops: Backend
    slabs: SlabClient
    trunk: StreamingTrunk
    experts: StreamingExperts


class Feed(NamedTuple):
    """One sequence's part in a pass: its next tokens, and how many of the last get logits."""

    state: State
    ids: Sequence[int]
    logits: int
    fork: int = 0  # also wanted: the state after this many of `ids`


class Forward:
    """One pass. It can be left between layers, and taken up again by calling `layers` anew.

    The states are whole only before it and after `finish`.
    """

    def __init__(self, runtime: Runtime, feeds: Sequence[Feed], account: Account) -> None:
        self._runtime, self.feeds, self.account = runtime, feeds, account
        edges = accumulate((len(feed.ids) for feed in feeds), initial=0)
        self.rows = [slice(*pair) for pair in pairwise(edges)]
        self.forks: dict[int, Fork] = {}  # by feed; whole after `finish`, until the next pass
        segments = []
        for place, (feed, rows) in enumerate(zip(feeds, self.rows, strict=True)):
            middle = rows.start + feed.fork if feed.fork else rows.stop
            segments.append(Segment(feed.state, slice(rows.start, middle)))
            if feed.fork:
                self.forks[place] = Fork(feed.state, feed.fork)
                segments.append(Segment(self.forks[place], slice(middle, rows.stop)))
        self._pass = Pass(runtime.ops, runtime.trunk, runtime.experts, segments)
        self.routes: list[Ids] = []  # [T, K] for each layer with experts
        self.layers_done = 0
        runtime.slabs.account = account
        ids = np.array([token for feed in feeds for token in feed.ids], np.intp)
        self._hidden = runtime.family.embed(self._pass, ids)

    @property
    def nbytes(self) -> int:
        """What it holds between layers, beside the feeds' states."""
        forked = [array for fork in self.forks.values() for array in fork.recurrent_arrays.values()]
        return sum(array.nbytes for array in (*self._hidden, *self.routes, *forked))

    def layers(self) -> Iterator[int]:
        """Run the layers that are left, yielding the number done after each."""
        family, _, slabs, trunk, experts = self._runtime
        slabs.account, experts.routes = self.account, self.routes
        trunk.expect_pass(self.layers_done)
        while self.layers_done < family.layers:
            self._hidden = family.layer(self._pass, self.layers_done, self._hidden)
            self.layers_done += 1
            yield self.layers_done

    def finish(self) -> list[Floats]:
        """Each feed's logits."""
        family, ops = self._runtime.family, self._runtime.ops
        for fork in self.forks.values():
            fork.swap()
        wanted: list[int] = []
        for feed, rows in zip(self.feeds, self.rows, strict=True):
            feed.state.end_pass(len(feed.ids))
            wanted += range(rows.stop - feed.logits, rows.stop)
        logits = np.empty((0, family.vocab_size), np.float32)
        if wanted:
            hidden = [ops.take(h, np.array(wanted, np.intp)) for h in self._hidden]
            (logits,) = ops.to_host(family.head(self._pass, hidden))
        ends = accumulate((feed.logits for feed in self.feeds), initial=0)
        return [logits[start:stop] for start, stop in pairwise(ends)]
