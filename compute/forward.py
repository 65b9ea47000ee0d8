"""The forward pass: layer by layer, over packed rows that may belong to several sequences."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from deltafin_pipe.compute.backends.base import Backend, Ids
from deltafin_pipe.compute.experts import StreamingExperts
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.layers.base import Experts, Pass, Segment
from deltafin_pipe.compute.layers.state import Fork, State
from deltafin_pipe.compute.slabs import SlabClient
from deltafin_pipe.compute.trunk import StreamingTrunk
from deltafin_pipe.readers.ipc.messages import Account
from deltafin_pipe.readers.tensors import Floats

_FEWEST_SCORED_ROWS = 16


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
    forks: Sequence[int] = ()  # also wanted: the state after this many of `ids`, in rising order
    decodes: bool = False


class Output(NamedTuple):
    """What a pass gives for one feed."""

    rows: slice  # its place among the pass's rows
    logits: Floats
    forks: Sequence[State]  # the states that it asked for; they hold until its next pass


class Forward:
    """One pass. It can be left between layers, and taken up again by calling `layers` anew.

    Between the first layer and `finish`, the feeds' states are only partly updated.
    """

    def __init__(self, runtime: Runtime, feeds: Sequence[Feed]) -> None:
        self._runtime, self.feeds = runtime, feeds
        edges = accumulate((len(feed.ids) for feed in feeds), initial=0)
        self._rows = [slice(*pair) for pair in pairwise(edges)]
        self.account: Account = "decode" if all(feed.decodes for feed in feeds) else "prefill"
        self.decoding: list[int] = []  # the rows of the feeds that decode
        self._forks: list[list[Fork]] = []  # by feed
        self._segments: list[Segment] = []
        for feed, rows in zip(feeds, self._rows, strict=True):
            self._add(feed, rows)
        self.routes: list[Ids] = []  # [T, K] for each layer with experts
        self.layers_done = 0
        ids = np.array([token for feed in feeds for token in feed.ids], np.intp)
        runtime.slabs.begin(self.account)
        self._pass = Pass(runtime.ops, runtime.trunk, self._experts(), self._segments)
        self._hidden = runtime.family.embed(self._pass, ids)
        if self.account == "prefill":
            runtime.slabs.announce_prefill(len(ids))

    def _add(self, feed: Feed, rows: slice) -> None:
        state, forks = feed.state, []
        for start, stop in pairwise([0, *feed.forks, len(feed.ids)]):
            self._segments.append(Segment(state, slice(rows.start + start, rows.start + stop)))
            if stop < len(feed.ids):
                forks.append(state := Fork(state, stop - start))
        self._forks.append(forks)
        if feed.decodes:
            self.decoding += range(rows.start, rows.stop)

    def _experts(self) -> Experts:
        mixed = self.decoding if self.account == "prefill" else ()
        return self._runtime.experts.for_pass(self.account, self.routes, mixed)

    @property
    def nbytes(self) -> int:
        """What it holds between layers, beside the feeds' states."""
        forked = [a for forks in self._forks for f in forks for a in f.recurrent_arrays.values()]
        return sum(array.nbytes for array in (*self._hidden, *self.routes, *forked))

    def layers(self) -> Iterator[int]:
        """Run the layers that are left, yielding the number done after each."""
        family = self._runtime.family
        trunk = self._runtime.trunk.for_pass(self.account, self.layers_done)
        self._pass = self._pass._replace(trunk=trunk, experts=self._experts())
        while self.layers_done < family.layers:
            self._hidden = family.layer(self._pass, self.layers_done, self._hidden)
            self.layers_done += 1
            yield self.layers_done

    def finish(self) -> list[Output]:
        """Complete the states, and run the head on the rows that want logits."""
        wanted: list[int] = []
        for feed, rows, forks in zip(self.feeds, self._rows, self._forks, strict=True):
            for fork in reversed(forks):
                fork.swap()
            feed.state.end_pass(len(feed.ids))
            wanted += range(rows.stop - feed.logits, rows.stop)
        logits = np.empty((0, self._runtime.family.vocab_size), np.float32)
        if wanted:
            logits = self._head(self._pass, wanted)
        ends = accumulate((feed.logits for feed in self.feeds), initial=0)
        parts = [logits[start:stop] for start, stop in pairwise(ends)]
        return list(map(Output, self._rows, parts, self._forks))

    def logits_in_blocks(self, rows: slice) -> Iterator[Floats]:
        """After `finish`: the logits of all those rows, without ever holding them all.

        A head that streams is read again for each block, so blocks should be large. Each fills the
        working space that the layers no longer need.
        """
        family, hidden = self._runtime.family, self._hidden[0]
        working = hidden.shape[0] * family.row_bytes(hidden.itemsize)
        step = max(_FEWEST_SCORED_ROWS, working // (3 * 4 * family.vocab_size))  # 3 float32 copies
        for start in range(rows.start, rows.stop, step):
            trunk = self._runtime.trunk.for_pass(self.account, family.layers)
            block = range(start, min(start + step, rows.stop))
            yield self._head(self._pass._replace(trunk=trunk), block)

    def _head(self, p: Pass, rows: Sequence[int]) -> Floats:
        hidden = self._hidden
        if len(rows) < hidden[0].shape[0]:
            hidden = [p.ops.take(h, np.array(rows, np.intp)) for h in hidden]
        return p.ops.to_host(self._runtime.family.head(p, hidden))[0]
