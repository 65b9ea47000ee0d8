"""Reading past the page cache: O_DIRECT on Linux, F_NOCACHE on macOS."""

import errno
import fcntl
import os
import sys

from deltafin_pipe.readers.units import page_floor

REFUSALS = (errno.EINVAL, errno.EFAULT, errno.ENOTSUP, errno.ENOTTY)
"""How a file system turns down direct I/O, at the open or at a read."""

_F_RDAHEAD, _F_NOCACHE = 45, 48


def open_direct(path: str | os.PathLike[str], flags: int = os.O_RDONLY) -> int:
    """Offsets, sizes and buffers must then be aligned; macOS silently caches those that are not."""
    if sys.platform != "darwin":
        return os.open(path, flags | os.O_DIRECT, 0o666)
    fd = os.open(path, flags, 0o666)
    try:
        fcntl.fcntl(fd, _F_NOCACHE, 1)
        fcntl.fcntl(fd, _F_RDAHEAD, 0)
    except OSError:
        os.close(fd)
        raise
    return fd


def read_into(fd: int, buffer: memoryview, offset: int, needed: int) -> int:
    """Read until `needed` bytes are in or the file ends, and return how many are."""
    start = done = 0
    while done < needed:
        count = os.preadv(fd, [buffer[start:]], offset + start)
        if not count:
            break
        done = start + count
        # After a short read, go on from a page where that still makes progress.
        start = page_floor(done) if page_floor(done) > start else done
    return done


def drop_cached(fd: int, offset: int = 0, size: int = 0) -> None:
    """Ask the page cache to forget a range, by default the whole file. macOS cannot."""
    if sys.platform != "darwin":
        os.posix_fadvise(fd, offset, size, os.POSIX_FADV_DONTNEED)
