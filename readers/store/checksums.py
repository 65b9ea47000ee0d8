"""The checksum of each page of a layer file. Reader processes import this, so it has no NumPy."""

import errno
import json
import os
import struct
from collections.abc import Callable
from functools import lru_cache

from xxhash import xxh3_64_intdigest

from deltafin_pipe.readers.direct import aligned_buffer, read_all
from deltafin_pipe.readers.store import FOLDER
from deltafin_pipe.readers.util.units import PAGE

SUM_BYTES = 8
_SUMS_PER_PAGE = PAGE // SUM_BYTES


class ChecksumError(OSError):
    """The page at `offset` is not what was written."""

    def __init__(self, path: str, offset: int) -> None:
        super().__init__(
            errno.EIO,
            f"bad checksum at byte {offset:,} of {path} (run `deltafin-pipe verify --repair`)",
        )
        self.offset = offset


def page_sums(data: memoryview) -> bytes:
    """As they are stored."""
    sums = [xxh3_64_intdigest(data[at : at + PAGE]) for at in range(0, len(data), PAGE)]
    return struct.pack(f"<{len(sums)}Q", *sums)


def is_layer_file(path: str) -> bool:
    return path.endswith(".safetensors") and os.path.basename(os.path.dirname(path)) == FOLDER


def checker(path: str, fd: int) -> Callable[[int, memoryview], None] | None:
    """A function that checks pages read from a page's offset, or None outside a store.

    It raises OSError, and may be called from several threads for as long as `fd` is open.
    """
    return Checksums(path, fd).check if is_layer_file(path) else None


class Checksums:
    """Sums are read as they are needed: K3's come to 760 MB, and one page of them covers 32 MiB."""

    def __init__(self, path: str, fd: int) -> None:
        self._path, self._fd = path, fd
        self._start: int | None = None
        self._sums_page = lru_cache(maxsize=16)(self._read_sums_page)

    def check(self, offset: int, data: memoryview) -> None:
        if bad := self.bad_pages(offset, data):
            raise ChecksumError(self._path, bad[0])

    def bad_pages(self, offset: int, data: memoryview) -> list[int]:
        """Their offsets in the file. The sums' own pages are passed over."""
        found = page_sums(data[: max(0, self.covered() - offset)])
        stored = self._stored(offset // PAGE, len(found) // SUM_BYTES)
        if found == stored:
            return []
        return [
            offset + at // SUM_BYTES * PAGE
            for at in range(0, len(found), SUM_BYTES)
            if found[at : at + SUM_BYTES] != stored[at : at + SUM_BYTES]
        ]

    def covered(self) -> int:
        """Where the sums begin. They cover all that comes before."""
        if self._start is None:
            length = int.from_bytes(self._read(0, PAGE)[:8], "little")
            size = os.fstat(self._fd).st_size
            try:
                header = json.loads(self._read(0, min(8 + length, size, 2**24))[8:])
                start, stop = (8 + length + at for at in header["checksums"]["data_offsets"])
            except (ValueError, LookupError, TypeError):
                raise ChecksumError(self._path, 0) from None
            if start % PAGE or stop - start != start // PAGE * SUM_BYTES:
                raise ChecksumError(self._path, 0)
            self._start = start
        return self._start

    def _stored(self, first: int, count: int) -> bytes:
        page, skip = divmod(first, _SUMS_PER_PAGE)
        pages = range(page, -(-(first + count) // _SUMS_PER_PAGE))
        return b"".join(map(self._sums_page, pages))[skip * SUM_BYTES : (skip + count) * SUM_BYTES]

    def _read_sums_page(self, page: int) -> bytes:
        return self._read(self.covered() + page * PAGE, PAGE)

    def _read(self, offset: int, size: int) -> bytes:
        buffer = aligned_buffer(size)  # the descriptor may be direct
        return bytes(buffer[: min(size, read_all(self._fd, buffer, offset))])
