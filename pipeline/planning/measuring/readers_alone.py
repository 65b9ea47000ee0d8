"""The router and readers with no compute: the one way in which drives are timed."""

import os
import random
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import NamedTuple

from deltafin_pipe.checkpoint.model import Model
from deltafin_pipe.compute.slabs import SlabClient
from deltafin_pipe.planning.memory.plan import busy_slots
from deltafin_pipe.readers.ipc.channel import channel_pair
from deltafin_pipe.readers.ipc.ring import create_ring
from deltafin_pipe.router.launch import RouterSetup, start_router
from deltafin_pipe.util.errors import EngineError


class ReadTiming(NamedTuple):
    seconds: float
    nbytes: int  # of the experts asked for
    drive_bytes: list[int]  # by the readers' own counts
    finished_last: list[int]  # for each drive, the number of layers in which it finished last

    @property
    def rate(self) -> float:
        return self.nbytes / self.seconds

    @property
    def delivered(self) -> float:
        """The rate of bytes really read. Unlike `rate`, it suits a drive with partial experts."""
        return sum(self.drive_bytes) / self.seconds


class ReadersAlone:
    def __init__(self, model: Model, slabs: SlabClient) -> None:
        self._layout, self._slabs, self._drives = model.family.layout, slabs, len(model.drives)
        self._top_k, experts = model.family.top_k, self._layout.experts
        self._held = dict.fromkeys(experts.layers, model.experts or range(experts.per_layer))

    def measure(
        self, seconds: float, at_once: int = 0, among: Mapping[int, Sequence[int]] | None = None
    ) -> ReadTiming:
        """Read random experts of each layer in turn, after a warm-up.

        at_once  experts of each layer; by default one token's, as in decode
        among    the experts to draw from, by layer; by default all that the drives hold
        """
        layers = (
            (layer, random.sample(experts, min(at_once or self._top_k, len(experts))))
            for layer, experts in cycle((among or self._held).items())
        )
        self.read(layers, seconds / 10)
        return self.read(layers, seconds)

    def read(self, layers: Iterable[tuple[int, Sequence[int]]], seconds: float = 1e9) -> ReadTiming:
        """Read each (layer, distinct experts) in turn, as a pass would, for `seconds` at most."""
        before, began, count = self._slabs.counters().totals, time.monotonic(), 0
        for layer, experts in layers:
            first = self._layout.first_expert(layer)
            for wave in self._slabs.borrow([first + int(e) for e in experts], layer, 1):
                count += len(wave)
            if time.monotonic() - began >= seconds:
                break
        elapsed, after = time.monotonic() - began, self._slabs.counters().totals

        def by_drive(name: str) -> list[int]:
            keys = [f"drive.{drive}.{name}" for drive in range(self._drives)]
            return [int(after.get(key, 0) - before.get(key, 0)) for key in keys]

        nbytes = count * self._layout.expert_bytes
        return ReadTiming(elapsed, nbytes, by_drive("bytes_read"), by_drive("finished_last"))


@contextmanager
def readers_alone(model: Model, verify: bool = False) -> Iterator[ReadersAlone]:
    """Nothing is cached or predicted. The first reading includes the readers' start-up."""
    with ExitStack() as stack:
        ring = create_ring(busy_slots(model.family), model.family.layout.slot_bytes)
        stack.callback(os.close, ring.fd)
        ours, theirs = channel_pair()
        stack.callback(ours.close)
        with theirs.socket:
            setup = RouterSetup(
                model.family, model.placement, model.drives, ring, theirs.fileno(), verify=verify
            )
            router = start_router(setup)
        stack.callback(router.stop)
        slabs = SlabClient(ours, wave=1)
        slabs.account = "decode"
        try:
            yield ReadersAlone(model, slabs)
        except EOFError:
            try:
                raise EngineError(router.channel.receive().reason) from None
            except EOFError:
                raise EngineError(f"{router.describe_exit()}: run again") from None
