"""Reading and writing past the page cache: O_DIRECT on Linux, F_NOCACHE on macOS."""

import errno
import fcntl
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from deltafin_pipe.util.stand_ins import replaceable
from deltafin_pipe.util.units import PAGE, page_ceil, page_floor

REFUSALS = (errno.EINVAL, errno.EFAULT, errno.ENOTSUP, errno.ENOTTY)
"""The errors with which a file system refuses direct I/O, at the open or at a read."""

_F_RDAHEAD, _F_NOCACHE = 45, 48
_DIRECT: int = getattr(os, "O_DIRECT", 0)


def aligned_buffer(size: int) -> memoryview:
    """A page-aligned buffer of zeros, rounded up to whole pages."""
    return memoryview(mmap.mmap(-1, page_ceil(size) or PAGE, flags=mmap.MAP_PRIVATE))


def open_direct(path: str | os.PathLike[str]) -> int:
    """Open a file for direct reads.

    Offsets, sizes and buffers must then be aligned. macOS silently caches a transfer that is not.
    """
    if sys.platform != "darwin":
        return os.open(path, os.O_RDONLY | os.O_DIRECT)
    fd = os.open(path, os.O_RDONLY)
    try:
        _make_direct(fd)
    except OSError:
        os.close(fd)
        raise
    return fd


def open_uncached(path: str | os.PathLike[str], flags: int = os.O_RDONLY) -> int:
    """Open a file for `read_all` and `write_all`, with direct I/O where that is allowed."""
    fd = os.open(path, flags, 0o666)
    bypass_cache(fd)
    return fd


def bypass_cache(fd: int) -> None:
    with suppress(OSError):
        _make_direct(fd)


def _make_direct(fd: int) -> None:
    if sys.platform == "darwin":
        fcntl.fcntl(fd, _F_NOCACHE, 1)
        fcntl.fcntl(fd, _F_RDAHEAD, 0)
    else:
        fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | _DIRECT)


@replaceable("read")
def read_into(fd: int, buffer: memoryview, offset: int, needed: int) -> int:
    """Read until `needed` bytes are in or the file ends, and return how many are."""
    start = done = 0
    while done < needed:
        count = os.preadv(fd, [buffer[start:]], offset + start)
        if not count:
            break
        done = start + count
        # After a short read, resume at a page boundary, unless that would repeat the same read.
        start = page_floor(done) if page_floor(done) > start else done
    return done


def read_all(fd: int, buffer: memoryview, offset: int) -> int:
    """Fill `buffer`, unless the file ends first. Returns the number of bytes."""
    needed = min(len(buffer), os.fstat(fd).st_size - offset)
    return _or_buffered(fd, partial(read_into, fd, buffer, offset, needed))


def write_all(fd: int, data: memoryview, offset: int) -> None:
    done = 0
    while done < len(data):
        done += _or_buffered(fd, partial(os.pwrite, fd, data[done:], offset + done))


def _or_buffered(fd: int, transfer: Callable[[], int]) -> int:
    """Run `transfer`, and if direct I/O is refused, run it again through the page cache.

    Some file systems accept direct I/O at the open, and refuse it in use.
    """
    try:
        return transfer()
    except OSError as error:
        if error.errno not in REFUSALS:
            raise
    fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) & ~_DIRECT)
    return transfer()


def drop_cached(fd: int, offset: int = 0, size: int = 0) -> None:
    """Ask the page cache to forget a range, by default the whole file. macOS cannot."""
    if sys.platform != "darwin":
        os.posix_fadvise(fd, offset, size, os.POSIX_FADV_DONTNEED)
