"""One layer's mixture of experts: route, borrow each chosen expert once, run them and add up."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deltafin_pipe.compute.backends.base import Array, Backend, Expert, Ids
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.mailbox import SAMPLE_ROWS, Mailbox, sample_rows
from deltafin_pipe.compute.slabs import SlabClient
from deltafin_pipe.compute.trunk import StreamingTrunk
from deltafin_pipe.readers.ipc.messages import Account, Lent
from deltafin_pipe.readers.tensors import Floats


class PassExperts(NamedTuple):
    route: Callable[[int, Array], Callable[[Array], Array]]


class StreamingExperts:
    """`owned`, `_select`, `_picks` and `_complete` differ where ranks share the experts."""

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
        planes = self._layout.experts.planes
        self._planes = [planes[role] for role in ("gate", "up", "down")]
        self._offsets: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
        self.routes: list[Ids] = []
        self.owned: NDArray[np.bool_] = np.ones(self._layout.experts.per_layer, bool)

    def route(self, layer: int, x: Array) -> Callable[[Array], Array]:
        return self._route(self.routes, (), layer, x)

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
        logits, *sample = ops.to_host(*wanted)
        if self._mailbox:
            self._mailbox.write(layer, sample[0])
        bias = self._trunk.host_vectors[gate.bias] if gate.bias else None
        chosen, weights = self._select(logits, bias)
        routes.append(chosen)
        picks = self._picks(chosen, self._layout.first_expert(layer))

        def borrow() -> Iterator[Sequence[Lent]]:
            return self._slabs.borrow(list(picks), layer, rows)

        # A family does other work before it runs the experts. If that work borrows trunk, lent
        # experts could fill the ring and starve it, so they are asked for last. The drives are
        # busy with the trunk meanwhile.
        waves = None if layer in self._trunk.borrows_after_gate else borrow()

        def run(inputs: Array) -> Array:
            landed = ([self._expert(x, picks[x.slab]) for x in w] for w in waves or borrow())
            outputs = ops.experts(inputs, self._family.top_k, self._family.expert_form, landed)
            return ops.combine(self._complete(outputs, chosen), weights)

        return run

    def _select(self, logits: Floats, bias: Floats | None) -> tuple[Ids, Floats]:
        return self._family.select(logits, bias)

    def _picks(self, chosen: Ids, first_slab: int) -> dict[int, Ids]:
        return _picks_by_slab(chosen, first_slab)

    def _complete(self, outputs: Array, chosen: Ids) -> Array:
        return outputs

    def _expert(self, lent: Lent, picks: Ids) -> Expert:
        if lent.slot < 0:
            return Expert(lent.slab, lent.slot, (), (), (), picks, lent.frame)
        offsets = self._offsets.get(lent.offsets)
        if offsets is None:
            offsets = self._offsets[lent.offsets] = [
                tuple(lent.offsets[run] + offset for run, offset in planes)
                for planes in self._planes
            ]
        return Expert(lent.slab, lent.slot, offsets[0], offsets[1], offsets[2], picks, lent.frame)


def _picks_by_slab(chosen: Ids, first_slab: int) -> dict[int, Ids]:
    """Each expert's places in `chosen`, the busiest expert first: it hides the most reading."""
    flat = chosen.ravel()
    if len(chosen) == 1:
        return dict(zip((flat + first_slab).tolist(), np.arange(len(flat))[:, None], strict=True))
    order = np.argsort(flat, kind="stable")
    experts, starts = np.unique(flat[order], return_index=True)
    groups = zip((experts + first_slab).tolist(), np.split(order, starts[1:]), strict=True)
    return dict(sorted(groups, key=lambda group: -len(group[1])))
