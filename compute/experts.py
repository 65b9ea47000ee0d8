"""One layer's mixture of experts: route, borrow each chosen expert once, run them and add up."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from deltafin_pipe.compute.backends.base import Array, Backend, Download, Expert, Ids
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.layers.experts import StoredExpert
from deltafin_pipe.compute.layers.feed_forward import Gate
from deltafin_pipe.compute.previews import Finish, Previews, gate_scores
from deltafin_pipe.compute.slabs import SlabClient
from deltafin_pipe.compute.trunk import StreamingTrunk
from deltafin_pipe.readers.ipc.messages import SCORED_ROWS, Place
from deltafin_pipe.readers.tensors import Floats

Waves = Iterator[Sequence[Expert]]
PredictedBy = Literal["none", "gate", "preview"]
"""What predicts the next layer's experts: nothing, its gate on this layer's input, or a preview."""
_LAST_ROWS = 32  # of a prompt, whose experts the cache counts as used
_ROUTING_THREADS = 3  # routing a block can take the host longer than the block takes a GPU
_Offsets = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]


class StreamingExperts:
    """`owned`, `agree`, `picks`, `mixture` and `total` differ where ranks share the experts."""

    def __init__(
        self,
        family: Family,
        ops: Backend,
        trunk: StreamingTrunk,
        slabs: SlabClient,
        predicts: bool,
        preview: str,
    ) -> None:
        self.previews = Previews(family, trunk, slabs, preview if predicts else "off")
        self.family, self.ops, self.trunk = family, ops, trunk
        self.slabs = slabs
        pairs = pairwise(family.layout.experts.layers) if predicts else ()
        self._next_gates = {n: gate for n, later in pairs if not (gate := family.gate(later)).table}
        self._offsets = {layer: _PlaneOffsets(own) for layer, own in family.experts.items()}
        self._hash_layers = [layer for layer in family.experts if family.gate(layer).table]
        self._own_picks = list(np.arange(family.top_k)[:, None])  # of each expert, for one row
        self.routing = ThreadPoolExecutor(_ROUTING_THREADS, "routing")
        self.owned: NDArray[np.bool_] = np.ones(family.layout.experts.per_layer, bool)

    def hash_routed(self, layer: int, ids: Ids) -> Ids | None:
        """[T, K], if that layer takes its experts from a table by token."""
        table = self.family.gate(layer).table
        return self.trunk.host_vectors[table][ids].astype(np.intp) if table else None

    def next_gate(self, layer: int) -> Gate | None:
        """The gate to try on that layer's input, as a guess at the next layer's experts."""
        gate = None if self.slabs.all_pinned else self._next_gates.get(layer)
        return gate if gate and self.trunk.keeps(gate.matrix) else None

    def announce_hash_routed(self, ids: Ids, from_layer: int) -> None:
        """Tell the router of the experts that follow from the tokens alone."""
        first, slabs = self.family.layout.first_expert, {}
        for layer in self._hash_layers:
            if layer >= from_layer and (hash_routed := self.hash_routed(layer, ids)) is not None:
                slabs[layer] = (first(layer) + np.unique(hash_routed)).tolist()
        if slabs:
            self.slabs.announce_hash_routed(slabs)

    def agree(self, chosen: Ids, weights: Floats) -> tuple[Ids, Floats]:
        return chosen, weights

    def picks(self, chosen: Ids, weights: Floats, first_slab: int) -> dict[int, Ids]:
        """Each expert's places in `chosen`, in the order of reading: the most weight first.

        Those experts tell a preview the most, and in a prefill their work hides the most reading.
        """
        if chosen.shape[0] > 1:
            return _picks_by_slab(chosen, weights, first_slab)
        (ids,), (shares,), own = chosen.tolist(), weights.tolist(), self._own_picks
        order = sorted(range(len(ids)), key=shares.__getitem__, reverse=True)
        return {first_slab + ids[k]: own[k] for k in order}

    def as_experts(
        self, layer: int, waves: Iterable[Sequence[Place]], picks: dict[int, Ids]
    ) -> Waves:
        offsets, copied = self._offsets[layer], self.slabs.were_prefetched
        return (
            [
                Expert(s, slot, *offsets[at], picks[s], frame, s in copied)
                for s, slot, at, _, frame in wave
            ]
            for wave in waves
        )

    def mixture(self, layer: int, x: Array, chosen: Ids, weights: Floats, waves: Waves) -> Array:
        return self.ops.mixture(x, weights, self.family.experts[layer].form, waves)

    def total(self, outputs: Array, own_sum: Array, chosen: Ids, weights: Floats) -> Array:
        """The layer's result, given those of `Backend.add_experts`."""
        return own_sum

    def copy_early(self) -> None:
        """Start copying to a card the experts that the next layer is predicted to need."""
        if not self.slabs.is_open and (prefetched := self.slabs.take_prefetched()):
            picks = dict.fromkeys((place.slab for place in prefetched), self._own_picks[0])
            experts = self.family.layout.experts
            layer = experts.layers[prefetched[0].slab // experts.per_layer]
            (wave,) = self.as_experts(layer, [prefetched], picks)
            self.ops.copy_early(self.family.experts[layer].form, wave)


class LayerExperts:
    """One layer's experts in one pass: `route` each block of rows in turn, then `run` them all."""

    chosen: Ids  # [T, K], after `run`

    def __init__(
        self, experts: StreamingExperts, layer: int, predicted_by: PredictedBy, ids: Ids
    ) -> None:
        """`ids` are the pass's tokens."""
        self._experts, self._layer, self._predicted_by = experts, layer, predicted_by
        self._gate = gate = experts.family.gate(layer)
        self._bias = experts.trunk.host_vectors[gate.bias] if gate.bias else None
        self._next_gate = None if predicted_by == "none" else experts.next_gate(layer)
        self._hash_routed = experts.hash_routed(layer, ids)
        decodes = experts.slabs.account == "decode"
        self._copies_early = decodes and experts.ops.copies_early and not experts.trunk.streams
        self._download: Download | None = None
        self._selecting: list[Future[tuple[Ids, Floats]]] = []  # by block
        self._routed = 0  # their rows
        self._guess: list[Floats] = []  # the next gate's logits, if it was run
        self._waves: Iterator[Sequence[Place]] | None = None

    def route(self, x: Array, last: bool) -> None:
        """Run the gate on a block, and after the last block start the reads."""
        experts, ops, rows = self._experts, self._experts.ops, x.shape[0]
        wanted = [experts.trunk.linear(x, self._gate.matrix, precise=True)]
        if last and self._next_gate:
            if rows > SCORED_ROWS:
                x = ops.take(x, np.arange(SCORED_ROWS) * rows // SCORED_ROWS)
            wanted.append(experts.trunk.linear(x, self._next_gate.matrix, precise=True))
        before = self._download and self._download()[0]
        self._download = ops.start_download(*wanted)
        if before is not None:
            ops.start(*wanted)  # the device works on this block while the host routes the last
            if len(self._selecting) >= _ROUTING_THREADS:
                self._selecting[-_ROUTING_THREADS].result()  # so that logits do not pile up
            self._selecting.append(experts.routing.submit(self._select, before, self._routed))
            self._routed += len(before)
        # A lazy backend launches the shared expert while the device still works towards the gate.
        # Any other would compute it first, so the reads must be asked for now.
        if last and not ops.lazy:
            self._choose(self._download)

    def run(self, x: Array, finish: Finish) -> Array:
        """The weighted sum of the experts' outputs, for the rows of all the blocks."""
        if self._download:
            self._choose(self._download)
        waves = self._experts.as_experts(self._layer, self._waves or self._borrow(), self._picks)
        if self._predicted_by == "preview" and self._experts.slabs.is_open:
            return self._run_with_preview(x, waves, finish)
        return self._experts.mixture(self._layer, x, self.chosen, self._weights, waves)

    def _select(self, logits: Floats, start: int) -> tuple[Ids, Floats]:
        """For the block that begins at that row."""
        family = self._experts.family
        if self._hash_routed is None:
            return family.select(logits, self._bias)
        return family.weigh(logits, self._hash_routed[start : start + len(logits)])

    def _run_with_preview(self, x: Array, waves: Waves, finish: Finish) -> Array:
        experts, previews = self._experts, self._experts.previews
        form = experts.family.experts[self._layer].form
        add = partial(experts.ops.add_experts, x, self._weights, form)
        outputs, routed = add(previews.until_due(waves))
        if experts.slabs.is_open:
            previews.run(self._layer + 1, finish, routed)
            outputs, routed = add(waves, outputs)
        if self._copies_early:
            experts.copy_early()
        return experts.total(outputs, routed, self.chosen, self._weights)

    def _choose(self, download: Download) -> None:
        experts, self._download = self._experts, None
        while self._copies_early:
            experts.copy_early()
            if not experts.ops.is_downloading():
                break
        logits, *self._guess = download()
        chosen, weights = last = self._select(logits, self._routed)
        if selected := [future.result() for future in self._selecting]:
            chosen, weights = map(np.concatenate, zip(*selected, last, strict=True))
        self.chosen, self._weights = experts.agree(chosen, weights)
        first = experts.family.layout.first_expert(self._layer)
        self._picks = experts.picks(self.chosen, self._weights, first)
        # A family does other work before it runs the experts. If that work borrows trunk, lent
        # experts could fill the ring and starve it, so they are asked for last. The drives are
        # busy with the trunk meanwhile.
        if self._layer not in experts.trunk.borrows_after_gate:
            self._waves = self._borrow()

    def _borrow(self) -> Iterator[Sequence[Place]]:
        experts, picks, last_rows = self._experts, self._picks, []
        predicts = self._predicted_by != "none"
        if experts.slabs.account == "prefill" and predicts:  # so no stream runs
            slabs = self.chosen[-_LAST_ROWS:] + experts.family.layout.first_expert(self._layer)
            last_rows = [[slab for slab in row if slab in picks] for row in slabs.tolist()]
        ahead = predicts, self._copies_early, last_rows
        waves = experts.slabs.borrow(list(picks), self._layer, len(self.chosen), *ahead)
        if self._next_gate and experts.slabs.is_open:
            scores = gate_scores(experts.family, experts.trunk, self._next_gate, *self._guess)
            experts.slabs.send_scores(scores, previewed=False)
        return waves


class _PlaneOffsets(dict[tuple[int, ...], _Offsets]):
    """Where the planes of gate, up and down lie in a slot, by where the expert's runs lie."""

    def __init__(self, stored: StoredExpert) -> None:
        self._stored = stored

    def __missing__(self, runs: tuple[int, ...]) -> _Offsets:
        gate, up, down = self._stored.offsets(runs)
        self[runs] = gate, up, down
        return self[runs]


def _picks_by_slab(chosen: Ids, weights: Floats, first_slab: int) -> dict[int, Ids]:
    flat = chosen.ravel()
    order = np.argsort(flat.astype(np.uint16), kind="stable")  # NumPy sorts 16 bits by radix
    counts = np.bincount(flat)
    ends, experts = np.cumsum(counts), np.flatnonzero(counts)
    experts = experts[np.argsort(-np.bincount(flat, weights.ravel())[experts], kind="stable")]
    spans = zip(experts.tolist(), (ends - counts)[experts], ends[experts], strict=True)
    return {first_slab + expert: order[start:stop] for expert, start, stop in spans}
