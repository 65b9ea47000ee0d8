"""Reading a model's bytes for stores: from other stores, shards, Deltafin's files or the Hub."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from deltafin_pipe.readers import direct
from deltafin_pipe.readers.placement import Extent, Holdings, Placement
from deltafin_pipe.readers.store import layer_file
from deltafin_pipe.readers.store.checksums import open_checksums
from deltafin_pipe.stores.origin import Origin
from deltafin_pipe.util.errors import ModelError
from deltafin_pipe.util.units import page_ceil, page_floor


class RangeRead(NamedTuple):
    """A request for the bytes of a range from `start`, enough to fill `into`."""

    range: int
    start: int
    into: memoryview


class Source:
    """Reads ranges from whichever holder has them intact. Several threads may use it.

    What comes from a store is checked first: a bad page must not get a new, matching sum.
    """

    def __init__(self, origin: Origin, stores_only: bool = False) -> None:
        holdings, self.damage = [Holdings() for _ in origin.found.stores], []
        for store, held in zip(origin.found.stores, holdings, strict=True):
            self.damage += layer_file.scan(store, origin.layout, held)
        holdings += [] if stores_only else origin.in_place
        self._hub_number = len(holdings)  # the Hub counts as the last drive
        self._remote = None if stores_only else origin.remote
        holdings += [self._remote.holdings] if self._remote else []
        self.placement = Placement(origin.layout, holdings or [Holdings()])

    def read(self, wants: Sequence[RangeRead], scratch: memoryview) -> None:
        """Fill the buffers of `wants`. `scratch` is page-aligned, and bounds each file read."""
        remote: dict[str, list[tuple[int, memoryview]]] = {}
        for index, position, into in wants:
            extents = sorted(self.placement.extents(index))  # stores first, the Hub last
            failed: dict[Extent, str] = {}
            while len(into):
                holders = (e for e in extents if e.start <= position < e.stop and e not in failed)
                if not (extent := next(holders, None)):
                    raise self._lost(index, list(failed.values()))
                path = self.placement.files[extent.drive][extent.file]
                offset = extent.offset + position - extent.start
                part = into[: extent.stop - position]
                if extent.drive == self._hub_number:
                    remote.setdefault(path, []).append((offset, part))
                    count, problem = len(part), ""
                else:
                    count, problem = _read_file(path, offset, part, scratch)
                if count:
                    position, into, failed = position + count, into[count:], {}
                if problem:
                    failed[extent] = problem
        if self._remote:
            for shard, parts in remote.items():
                self._remote.fetch(shard, parts)

    def stop(self) -> None:
        if self._remote:
            self._remote.stop()

    def _lost(self, index: int, problems: list[str]) -> ModelError:
        name = self.placement.layout.describe(index).tensors[0].name
        cause = next(iter(problems + self.damage), "no drive holds it all")
        return ModelError(
            f"there is no intact copy of {name} ({cause}): run `deltafin-pipe verify --repair`, "
            "give the checkpoint as MODEL, or add a drive that holds a copy"
        )


def _read_file(path: str, offset: int, into: memoryview, scratch: memoryview) -> tuple[int, str]:
    """Read into `into`. Returns the number of good bytes, and the problem if there was one."""
    first = page_floor(offset)
    skip = offset - first
    pages = scratch[: page_ceil(skip + len(into))]
    wanted, problem = min(len(into), len(pages) - skip), ""
    try:
        fd = direct.open_uncached(path)
        try:
            good = direct.read_all(fd, pages, first)
            if good < skip + wanted:
                problem = f"{path} is cut short"
            sums = open_checksums(path, fd)
            if sums and (bad := sums.bad_pages(first, pages[:good])):
                good, problem = bad[0] - first, f"bad checksum at byte {bad[0]:,} of {path}"
        finally:
            os.close(fd)
    except OSError as error:
        return 0, f"cannot read {path}: {error.strerror}"
    count = max(0, min(wanted, good - skip))
    into[:count] = pages[skip : skip + count]
    return count, problem
