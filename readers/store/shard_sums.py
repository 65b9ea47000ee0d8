"""Page sums for weights that we did not write, and so keep in the data folder.

    head | the sum of each page | the digest of all that

The head says which file was read. Sums of a file that its owner has since changed are not used.
A file in the Hub's cache is named by its hash, so it may never change.
"""

import os
import struct
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from deltafin_pipe.readers.formats.hub_cache import cached_sha256
from deltafin_pipe.util.durable import write_atomically
from deltafin_pipe.util.home import VARIABLE, home

HEAD = struct.Struct("<8sqqQq")
_MAGIC = b"DFPSUMS1"


class SumsHeader(NamedTuple):
    magic: bytes
    size: int
    modified_ns: int
    inode: int
    damaged_ns: int  # the ctime at which the file failed its published hash, and got no sums; or 0


def sums_path(path: str | Path, stat: os.stat_result) -> str:
    """Named by the file's real path.

    Where each expert is a file, readers ask for every read, and their threads take turns with the
    GIL. So the folders are resolved only once.
    """
    folder, name = os.path.split(os.path.realpath(path) if os.path.islink(path) else path)
    real = os.path.join(_real_folder(folder, stat.st_dev), name)
    return f"{_sums_folder(os.environ.get(VARIABLE))}/{xxh3_64_hexdigest(os.fsencode(real))}"


def read_head(path: str | Path, stat: os.stat_result) -> SumsHeader | None:
    """The head of the file's sums, if it has any that apply to it as it is now."""
    with suppress(OSError, struct.error), open(sums_path(path, stat), "rb", buffering=0) as file:
        head = SumsHeader(*HEAD.unpack(file.read(HEAD.size)))
        now = _head(stat, damaged=bool(head.damaged_ns))
        if head == now or (not head.damaged_ns and head[:2] == now[:2] and cached_sha256(path)):
            return head
    return None


def save(path: str | Path, stat: os.stat_result, sums: bytes | None) -> None:
    """Keep the sums of a file that had that `stat` when it was read. None marks it as damaged."""
    _real_folder.cache_clear()  # a link may lead elsewhere by now, and another file's sums would go
    data = HEAD.pack(*_head(stat, damaged=sums is None)) + (sums or b"")
    write_atomically(Path(sums_path(path, stat)), data + xxh3_64_digest(data), shared=True)


def load(path: str | Path, stat: os.stat_result) -> bytes | None:
    """All of a file's sums, if it has any that apply."""
    head = read_head(path, stat)
    return read_intact(Path(sums_path(path, stat))) if head and not head.damaged_ns else None


def read_intact(sums: Path) -> bytes | None:
    """The sums in a file of sums. A damaged one is deleted, to be made again."""
    with suppress(OSError):
        data = sums.read_bytes()
        if xxh3_64_digest(data[:-8]) == data[-8:]:
            return data[HEAD.size : -8]
        sums.unlink()
    return None


def _head(stat: os.stat_result, damaged: bool) -> SumsHeader:
    return SumsHeader(
        _MAGIC, stat.st_size, stat.st_mtime_ns, stat.st_ino, stat.st_ctime_ns * damaged
    )


@lru_cache
def _real_folder(folder: str, device: int) -> str:
    return os.path.realpath(folder)


@lru_cache
def _sums_folder(chosen_home: str | None) -> str:
    return str(home() / "page-sums")
