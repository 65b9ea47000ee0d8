"""Experts that the CPU computes in their slots, for a pass of a few rows.

The CPU multiplies. The activation between its products runs on the card, as the two sides round
an exponential differently.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from deltafin_pipe.compute.backends.base import Expert, ExpertForm
from deltafin_pipe.compute.backends.mlx import fused
from deltafin_pipe.compute.backends.mlx.cuda.card import Card
from deltafin_pipe.compute.backends.mlx.cuda.relay import CpuRelay, Job, ticket_words
from deltafin_pipe.compute.backends.mlx.cuda.split import ExpertSplit
from deltafin_pipe.compute.backends.mlx.kernels.jobs import PickOutputs, launches, through_experts
from deltafin_pipe.compute.kernels import Order
from deltafin_pipe.readers.ipc.ring import Ring
from deltafin_pipe.readers.tensors import Form

Waves = Iterable[Sequence[Expert]]


class _Launch(NamedTuple):
    orders: Sequence[Order]  # for each of `jobs.launches`
    outputs: mx.array
    nbytes: int
    at: float


class CpuExperts:
    def __init__(self, ring: Ring, card: Card, relay: CpuRelay, split: ExpertSplit) -> None:
        self._ring, self._card, self._relay, self._split = ring, card, relay, split
        self._launches: list[_Launch] = []  # that may not have ended
        self._dealt: tuple[ExpertForm, Sequence[Expert], PickOutputs] | None = None

    def would_help(self, form: ExpertForm, picks: int) -> bool:
        return self._split.pays and _suits(self._relay, form, picks)

    def share(self, form: ExpertForm, waves: Waves, outputs: PickOutputs | None) -> Waves:
        """The waves, less the experts that the CPU adds to `outputs`. With None it only watches."""
        helps = outputs is not None and self.would_help(form, outputs.picks.size)
        return self._share(form, waves, outputs if helps else None)

    def _share(
        self, form: ExpertForm, waves: Waves, outputs: PickOutputs | None
    ) -> Iterator[Sequence[Expert]]:
        nbytes, self._dealt = _expert_bytes(form), None  # a failed pass may have left one
        self._split.begin_layer(time.monotonic())
        for wave in waves:
            crossing = [e for e in wave if not (e.copied or (e.frame and e.frame.filled))]
            # One that is to be kept on the card must be copied there.
            free = [e for e in crossing if not e.frame] if outputs else []
            free.sort(key=lambda expert: len(expert.picks))
            rows = [len(expert.picks) for expert in free]
            taken = self._split.deal(time.monotonic(), nbytes, len(crossing) - len(free), rows)
            if outputs and taken:
                self._dealt = form, free[:taken], outputs
                gone = {expert.slab for expert in free[:taken]}
                yield [expert for expert in wave if expert.slab not in gone]
                self.start()
            else:
                yield wave

    def start(self) -> None:
        """Launch the CPU's share of the last wave. That takes a while, so the copies go first.

        Call it before any kernel that waits for those copies, which would hold the CPU up.
        """
        if dealt := self._dealt:
            self._dealt = None
            self._launch(*dealt)

    def settle(self) -> None:
        """Wait until the CPU reads no slot."""
        if self._launches:
            mx.eval([launch.outputs for launch in self._launches])
            self.have_ended()

    def have_ended(self) -> None:
        """Call it when every kernel that was launched has ended."""
        ended, self._launches = self._launches, []
        if ended:
            seconds = sum(order.seconds for launch in ended for order in launch.orders)
            delay_s = max(0.0, ended[0].orders[0].began - ended[0].at)
            self._split.observe(sum(launch.nbytes for launch in ended), seconds, delay_s)

    def _launch(self, form: ExpertForm, experts: Sequence[Expert], outputs: PickOutputs) -> None:
        count, top_k = outputs.picks.size, outputs.top_k
        by_part: list[list[Job]] = [[], [], []]  # gate, up and down
        flags = [0] * count
        for expert in experts:
            slot = self._ring.slot(expert.slot)
            gate, up = _planes(slot, form.gate, expert.gate), _planes(slot, form.up, expert.up)
            down = _planes(slot, form.down, expert.down)
            for pick in expert.picks.tolist():
                flags[pick] = 1
                by_part[0].append((gate, pick // top_k, pick))
                by_part[1].append((up, pick // top_k, pick + count * (form.gate == form.up)))
                by_part[2].append((down, pick, pick))
        orders, words = [], []
        for first, end in launches(form):
            orders.append(self._relay.order(form[:3][first], 1, [*chain(*by_part[first:end])]))
            words += [*ticket_words(orders[-1]), *flags * (end - first)]
        tickets = self._card.upload(np.array(words, np.int32))
        outputs.values = _compiled(self._relay, form)(tickets, outputs.x, outputs.values)
        nbytes = sum(flags) * _expert_bytes(form)
        self._launches.append(_Launch(orders, outputs.values, nbytes, time.monotonic()))
        mx.async_eval(outputs.values)


def _planes(slot: memoryview, form: Form, offsets: Sequence[int]) -> list[memoryview]:
    return [slot[at : at + size] for at, size in zip(offsets, form.plane_bytes, strict=True)]


@cache
def _expert_bytes(form: ExpertForm) -> int:
    return form.gate.nbytes + form.up.nbytes * (not form.interleaved) + form.down.nbytes


@cache
def _suits(relay: CpuRelay, form: ExpertForm, picks: int) -> bool:
    parts = ((form[:3][first], end - first) for first, end in launches(form))
    return all(not part.rows % 4 and relay.can_multiply(part, n * picks) for part, n in parts)


@cache
def _compiled(relay: CpuRelay, form: ExpertForm) -> Callable[..., mx.array]:
    def run(tickets: mx.array, x: mx.array, before: mx.array) -> mx.array:
        picks, used = before.shape[0], 0

        def apply(first: int, end: int, x: mx.array) -> mx.array:
            nonlocal used
            rows = (end - first) * picks
            ticket, used = tickets[used : used + 2 + rows], used + 2 + rows
            return relay.multiply(ticket, x, (rows, form[:3][first].rows), x.dtype, by_job=True)

        return before + through_experts(form, apply, x)

    return fused.compiled(run)
