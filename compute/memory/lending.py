"""Who lends memory to the requests, and how much. This is only arithmetic.

Requests first take what the plan left free, then the expert cache, then the prefix cache down to
its floor, and last the trunk. Matrices that are *spilled* stream from the drives meanwhile.

A card that lacks part of the trunk has no expert cache. What the requests leave free there *caches*
matrices that the host keeps, so decode has the use of the room that is set aside for a prefill.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from deltafin_pipe.compute.backends.base import BLOCK_ROWS
from deltafin_pipe.compute.memory.needs import Demand, Needs
from deltafin_pipe.compute.products import Part
from deltafin_pipe.compute.residency import shed, streaming_bytes, streaming_order


class Pools(NamedTuple):
    """The memory that can move, and the expert cache at its full size."""

    device: int  # bytes where kernels work, which the trunk, the caches and the requests share
    host: int  # with a card: bytes of host memory, for the prefix cache and the cache's slots
    cache_slots: int
    frames: int
    prefix_floor: int  # bytes that the prefix cache never lends


class Allotment(NamedTuple):
    """What the requests leave to the expert cache and the trunk."""

    cache_slots: int
    frames: int
    spilled: frozenset[Part]  # kept matrices that give up their memory
    cached: frozenset[Part] = frozenset()  # hosted matrices that are on the card too


class Lender:
    def __init__(
        self,
        needs: Needs,
        pools: Pools,
        kept: Mapping[Part, int],
        streamed: Sequence[Part],
        hosted: Mapping[Part, int],
    ) -> None:
        """`kept` has the size of each matrix on the device, and `streamed` are the others.

        `hosted` has the sizes of those among them that the host keeps beside a card.
        """
        self.needs, self.pools, self.kept, self.streamed = needs, pools, kept, streamed
        self._on_card = needs.hardware.profile.card
        self._floor = 0 if self._on_card else pools.prefix_floor
        self._kept_bytes = sum(kept.values())
        leaving = streaming_order(list(hosted), to_host=True) if hosted else []
        self._cacheable = [(part, hosted[part]) for part in reversed(leaving)]
        # By whether a pass has several blocks: the room with no matrix spilled, and with all.
        self._rooms = {
            rows > BLOCK_ROWS: (
                pools.device - self._kept_bytes - self._copies([], rows),
                pools.device - self._copies(list(kept), rows),
            )
            for rows in (1, BLOCK_ROWS + 1)
        }
        self.capacity = max(self._rooms[False]) - self._floor
        """The most that requests can have."""

    def fits(self, demand: Demand, extra: int = 0) -> bool:
        on_host = self.needs.beside_card(demand)
        if on_host and on_host + self.pools.prefix_floor > self.pools.host:
            return False
        room = max(self._rooms[demand.rows > BLOCK_ROWS])
        return self.needs.total(demand) + extra + self._floor <= room

    def spares_trunk(self, demand: Demand) -> bool:
        return self._free(demand, 0) >= self._floor

    def most_rows(self, demand: Demand) -> int:
        """How many of the demand's rows fit in a pass; one at least."""
        if self.fits(demand):
            return demand.rows
        return max(1, largest(demand.rows, lambda n: self.fits(demand._replace(rows=n))))

    def prefix_room(self, demand: Demand, extra: int = 0) -> int:
        """The most that the prefix cache may hold beside those requests."""
        return max(self._free_on_host(demand, extra), self.pools.prefix_floor)

    def allot(self, demand: Demand, extra: int = 0, prefix: int = 0) -> Allotment:
        """What is left beside those requests, `extra` bytes and a prefix cache of that size."""
        pools, slot = self.pools, self.needs.family.layout.slot_bytes
        on_host = self._free_on_host(demand, extra) - prefix
        free = self._free(demand, extra) if self._on_card else on_host
        return Allotment(
            cache_slots=max(0, min(pools.cache_slots, on_host // slot)),
            frames=max(0, min(pools.frames, free // slot)),
            spilled=frozenset(self._spill(-free, demand.rows) if free < 0 and self.kept else ()),
            cached=frozenset(self._cached(free)),
        )

    def _cached(self, room: int) -> Iterator[Part]:
        """The hosted matrices that fit in `room`, from those that a card would give up last."""
        for part, size in self._cacheable:
            if size <= room:
                room -= size
                yield part

    def _free(self, demand: Demand, extra: int) -> int:
        """The bytes left for the caches on the device, if the whole trunk stays."""
        return self._rooms[demand.rows > BLOCK_ROWS][0] - self.needs.total(demand) - extra

    def _free_on_host(self, demand: Demand, extra: int) -> int:
        if self._on_card:
            return self.pools.host - self.needs.beside_card(demand)
        return self._free(demand, extra)

    def _spill(self, lacking: int, rows: int) -> list[Part]:
        """A pass copies the matrices that stream, and the copies need room too."""
        copies = self._copies([], rows)
        room = self._kept_bytes + copies - lacking
        # A card that lacks matrices goes on in the order in which they left, which keeps the copies
        # small. Those that are gone cost nothing, but the order depends on them.
        gone = dict.fromkeys(self.streamed if self._on_card else (), 0)
        sizes = {**gone, **self.kept}
        while True:
            leaving = shed(list(sizes), room - copies, sizes.__getitem__, to_host=bool(gone))
            spilled = [part for part in leaving if part not in gone]
            if (needed := self._copies(spilled, rows)) <= copies:
                return spilled
            copies = needed

    def _copies(self, spilled: Sequence[Part], rows: int) -> int:
        return streaming_bytes([*self.streamed, *spilled], self.needs.hardware, rows)


def largest(most: int, holds: Callable[[int], bool]) -> int:
    """The largest count up to `most` that `holds`, or 0. Once false, it must stay false."""
    return bisect_left(range(1, most + 1), True, key=lambda count: not holds(count))
