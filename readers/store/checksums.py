"""The checksum of each page of a file of weights. Readers import this, so it has no NumPy.

A store's layer file ends with its sums. A file of the int8 trunk has them in a file beside it. Any
other file may have them in the data folder.
"""

import errno
import json
import os
import re
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from deltafin_pipe.readers.direct import aligned_buffer, read_all
from deltafin_pipe.readers.store import FOLDER, INT8_FOLDER, LAYER_FILE, shard_sums
from deltafin_pipe.readers.store._page_sums import whole_page_sums
from deltafin_pipe.util.home import home
from deltafin_pipe.util.units import PAGE, page_floor

SUM_BYTES = 8
_SUMS_PER_PAGE = PAGE // SUM_BYTES
LONGEST_HEADER = 2**24
_LAYER_FILE = re.compile(rf"(^|/){re.escape(FOLDER)}/{LAYER_FILE.pattern}$")
_INT8_FILE = re.compile(rf"/{INT8_FOLDER}/([0-9a-f]{{16}}/)?(head|layer-\d+)\.safetensors$")


class ChecksumError(OSError):
    """The page at `offset` is not what was written."""

    def __init__(self, offset: int) -> None:
        super().__init__(
            errno.EIO, f"bad checksum at byte {offset:,} (run `deltafin-pipe verify --repair`)"
        )
        self.offset = offset


def page_sums(data: memoryview) -> bytes:
    """The sum of each page of `data`, in the stored form. The last page may be short."""
    sums = whole_page_sums(data)
    if short := data[page_floor(len(data)) :]:
        sums += xxh3_64_intdigest(short).to_bytes(SUM_BYTES, "little")
    return sums


def is_our_format(path: str) -> bool:
    """Whether this is a store's layer file or a file of the int8 trunk, which always have sums."""
    return bool(_LAYER_FILE.search(path) or _INT8_FILE.search(path))


def open_checksums(path: str, fd: int) -> "Checksums | None":
    """The file's checksums, if it has any. `fd` may use direct I/O, and must stay open."""
    if _LAYER_FILE.search(path):
        return LayerChecksums(fd)
    if _INT8_FILE.search(path):
        return Int8Checksums(path, fd)
    if not (head := shard_sums.read_head(path, stat := os.fstat(fd))):
        return None
    if head.damaged_ns:
        raise OSError(errno.EIO, "it does not match the Hub's SHA-256 (run `deltafin-pipe verify`)")
    return ShardChecksums(shard_sums.sums_path(path, stat), fd)


class Checksums:
    """The checksums of one open file, for use by one thread. The methods raise OSError."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.covered = os.fstat(fd).st_size  # how many leading bytes have sums

    def check(self, offset: int, data: memoryview) -> None:
        if bad := self.bad_pages(offset, data):
            raise ChecksumError(bad[0])

    def bad_pages(self, offset: int, data: memoryview) -> list[int]:
        """The file offsets of the bad pages in `data`: whole pages, read from `offset`."""
        found = page_sums(data[: max(0, self.covered - offset)])
        stored = self._stored(offset // PAGE, len(found) // SUM_BYTES)
        if found == stored:
            return []
        return [
            offset + at // SUM_BYTES * PAGE
            for at in range(0, len(found), SUM_BYTES)
            if found[at : at + SUM_BYTES] != stored[at : at + SUM_BYTES]
        ]

    def content_id(self) -> str:
        """An id that is equal for files written with the same weights at the same offsets."""
        length = 8 + int.from_bytes(self._read(0, PAGE)[:8], "little")
        try:
            return self._content_id(self._read(0, min(length, LONGEST_HEADER)))
        except (ValueError, LookupError, TypeError):
            raise ChecksumError(0) from None

    def _content_id(self, header: bytes) -> str:
        raise NotImplementedError

    def _stored(self, first: int, count: int) -> bytes:
        raise NotImplementedError

    def _read(self, offset: int, size: int) -> bytes:
        buffer = aligned_buffer(size)
        return bytes(buffer[: min(size, read_all(self._fd, buffer, offset))])


class LayerChecksums(Checksums):
    """Sums are read as they are needed: K3's come to 760 MB, and one page of them covers 32 MiB."""

    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        pages, rest = divmod(self.covered, PAGE + SUM_BYTES)
        if rest:
            raise OSError(errno.EIO, "it has the wrong size (run `deltafin-pipe verify --repair`)")
        self.covered = pages * PAGE
        self._last = (range(0), b"")  # the pages of sums that were read last, and their bytes

    def _content_id(self, header: bytes) -> str:
        table = json.loads(header[8:])["data"]["data_offsets"][0]
        return xxh3_64_hexdigest(self._read(0, min(len(header) + table, LONGEST_HEADER)))

    def _stored(self, first: int, count: int) -> bytes:
        page, skip = divmod(first, _SUMS_PER_PAGE)
        pages = range(page, -(-(first + count) // _SUMS_PER_PAGE))
        if self._last[0] != pages:
            self._last = pages, self._read(self.covered + page * PAGE, len(pages) * PAGE)
        return self._last[1][skip * SUM_BYTES : (skip + count) * SUM_BYTES]


class Int8Checksums(Checksums):
    def __init__(self, path: str, fd: int) -> None:
        super().__init__(fd)
        self._path = sums_file(Path(path))

    def _content_id(self, header: bytes) -> str:
        return str(json.loads(header[8:])["__metadata__"]["checksum"])

    def _stored(self, first: int, count: int) -> bytes:
        return _read_sums(self._path, first * SUM_BYTES, count)


class ShardChecksums(Checksums):
    """The loss of these sums, or damage to them, must not fail the reads of a good file."""

    def __init__(self, sums: str, fd: int) -> None:
        super().__init__(fd)
        self._path = sums

    def bad_pages(self, offset: int, data: memoryview) -> list[int]:
        bad = super().bad_pages(offset, data)
        return bad if bad and shard_sums.read_intact(Path(self._path)) else []

    def content_id(self) -> str:
        """Empty, which matches no file: no small part of a shard proves it to be the same."""
        return ""

    def _stored(self, first: int, count: int) -> bytes:
        with suppress(OSError):
            return _read_sums(self._path, shard_sums.HEAD.size + first * SUM_BYTES, count)
        return b""


def _read_sums(path: str | Path, offset: int, count: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), count * SUM_BYTES, offset)


def sums_places(path: Path) -> tuple[Path, Path]:
    """Where an int8 file's sums go: beside it, or in the data folder if its own is read-only."""
    name = xxh3_64_hexdigest(os.fsencode(os.path.realpath(path)))
    return path.with_suffix(".sums"), home() / INT8_FOLDER / f"{name}.sums"


def sums_file(path: Path) -> Path:
    """The file of sums in use. One in the data folder overrides a read-only one beside `path`."""
    beside, private = sums_places(path)
    return private if private.exists() else beside
