"""One layer's mixture of experts: route, borrow each chosen expert once, run them and add up."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deltafin_pipe.compute.backends.base import Array, Backend, Download, Expert, Ids
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.mailbox import SAMPLE_ROWS, Mailbox, sample_rows
from deltafin_pipe.compute.slabs import SlabClient
from deltafin_pipe.compute.trunk import StreamingTrunk
from deltafin_pipe.readers.ipc.messages import Account, Lent
from deltafin_pipe.readers.layout import ExpertLayout
from deltafin_pipe.readers.tensors import Floats

Waves = Iterable[Sequence[Expert]]
_Offsets = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]


class PassExperts(NamedTuple):
    route: Callable[[int, Array], Callable[[Array], Array]]


class StreamingExperts:
    """`owned`, `_select`, `_picks` and `_mixture` differ where ranks share the experts."""

    def __init__(
        self,
        family: Family,
        ops: Backend,
        trunk: StreamingTrunk,
        slabs: SlabClient,
        mailbox: Mailbox | None,
    ) -> None:
        self._family, self._layout, self._ops = family, family.layout, ops
        self._trunk, self._slabs, self._mailbox = trunk, slabs, mailbox
        self._offsets = _PlaneOffsets(self._layout.experts)
        self._own_picks = list(np.arange(family.top_k)[:, None])  # of each expert, for one row
        self.owned: NDArray[np.bool_] = np.ones(self._layout.experts.per_layer, bool)

    def for_pass(
        self, account: Account, routes: list[Ids], decoding: Sequence[int] = ()
    ) -> PassExperts:
        """Each layer's choices, [T, K], are added to `routes`.

        `decoding` are the rows that decode in a pass that also prefills.
        """
        self._slabs.begin(account)
        return PassExperts(partial(self._route, routes, decoding))

    def _route(
        self, routes: list[Ids], decoding: Sequence[int], layer: int, x: Array
    ) -> Callable[[Array], Array]:
        ops, gate, rows = self._ops, self._family.gate(layer), x.shape[0]
        wanted = [self._trunk.linear(x, gate.matrix, precise=True)]
        if self._mailbox:
            wanted.append(ops.take(x, sample_rows(rows)) if rows > SAMPLE_ROWS else x)
        bias = self._trunk.host_vectors[gate.bias] if gate.bias else None
        ask = partial(self._ask, routes, decoding, layer, bias, ops.start_download(*wanted))
        # A lazy backend launches the shared expert while the device still works towards the gate.
        # Any other would compute it first, so the reads must be asked for now.
        return (lambda inputs: ask()(inputs)) if ops.lazy else ask()

    def _ask(
        self,
        routes: list[Ids],
        decoding: Sequence[int],
        layer: int,
        bias: Floats | None,
        download: Download,
    ) -> Callable[[Array], Array]:
        """Choose the experts and ask for them. Returns what runs them."""
        logits, *sample = download()
        if self._mailbox:
            self._mailbox.write(layer, sample[0])
        chosen, weights = self._select(logits, bias)
        rows = chosen.shape[0]
        routes.append(chosen)
        first = self._layout.first_expert(layer)
        picks = self._picks(chosen, first)
        decoded = np.unique(chosen[list(decoding)] + first).tolist() if decoding else ()

        def borrow() -> Iterator[Sequence[Lent]]:
            return self._slabs.borrow(list(picks), layer, rows, [s for s in decoded if s in picks])

        # A family does other work before it runs the experts. If that work borrows trunk, lent
        # experts could fill the ring and starve it, so they are asked for last. The drives are
        # busy with the trunk meanwhile.
        waves = None if layer in self._trunk.borrows_after_gate else borrow()

        def run(inputs: Array) -> Array:
            offsets = self._offsets
            landed = (
                [Expert(s, slot, *offsets[at], picks[s], frame) for s, slot, at, _, frame in wave]
                for wave in waves or borrow()
            )
            self._trunk.unpack_after(layer)
            return self._mixture(inputs, chosen, weights, landed)

        return run

    def _select(self, logits: Floats, bias: Floats | None) -> tuple[Ids, Floats]:
        return self._family.select(logits, bias)

    def _picks(self, chosen: Ids, first_slab: int) -> dict[int, Ids]:
        if chosen.shape[0] == 1:
            return dict(zip((chosen[0] + first_slab).tolist(), self._own_picks, strict=True))
        return _picks_by_slab(chosen, first_slab)

    def _mixture(self, x: Array, chosen: Ids, weights: Floats, waves: Waves) -> Array:
        return self._ops.mixture(x, weights, self._family.expert_form, waves)


class _PlaneOffsets(dict[tuple[int, ...], _Offsets]):
    """Where the planes of gate, up and down lie in a slot, by where the expert's runs lie."""

    def __init__(self, layout: ExpertLayout) -> None:
        super().__init__({(): ((), (), ())})  # for an expert that is already on the GPU
        self._planes = [layout.planes[role] for role in ("gate", "up", "down")]

    def __missing__(self, runs: tuple[int, ...]) -> _Offsets:
        gate, up, down = (tuple(runs[run] + at for run, at in p) for p in self._planes)
        self[runs] = gate, up, down
        return self[runs]


def _picks_by_slab(chosen: Ids, first_slab: int) -> dict[int, Ids]:
    """Each expert's places in `chosen`, the busiest expert first: it hides the most reading."""
    flat = chosen.ravel()
    order = np.argsort(flat, kind="stable")
    experts, starts = np.unique(flat[order], return_index=True)
    groups = zip((experts + first_slab).tolist(), np.split(order, starts[1:]), strict=True)
    return dict(sorted(groups, key=lambda group: -len(group[1])))
