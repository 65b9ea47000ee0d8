"""File access that goes past the page cache where it can, and writes that survive a crash."""

import fcntl
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from deltafin_pipe.readers import direct
from deltafin_pipe.readers.units import PAGE, page_ceil

PARTIAL = ".partial"
_DIRECT: int = getattr(os, "O_DIRECT", 0)


def aligned_buffer(size: int) -> memoryview:
    """Zeros, in whole pages."""
    return memoryview(mmap.mmap(-1, page_ceil(size) or PAGE, flags=mmap.MAP_PRIVATE))


def open_uncached(path: str | Path, flags: int = os.O_RDONLY) -> int:
    fd = os.open(path, flags, 0o666)
    bypass_cache(fd)
    return fd


def bypass_cache(fd: int) -> None:
    with suppress(OSError):
        if sys.platform == "darwin":
            fcntl.fcntl(fd, fcntl.F_NOCACHE, 1)
        else:
            fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | _DIRECT)


def is_uncached(fd: int) -> bool:
    return sys.platform == "darwin" or bool(fcntl.fcntl(fd, fcntl.F_GETFL) & _DIRECT)


def read_into(fd: int, buffer: memoryview, offset: int) -> int:
    """Fill `buffer`, unless the file ends first. Returns the number of bytes."""
    needed = min(len(buffer), os.fstat(fd).st_size - offset)
    return _or_buffered(fd, partial(direct.read_into, fd, buffer, offset, needed))


def write_all(fd: int, data: memoryview, offset: int) -> None:
    done = 0
    while done < len(data):
        done += _or_buffered(fd, partial(os.pwrite, fd, data[done:], offset + done))


def _or_buffered(fd: int, transfer: Callable[[], int]) -> int:
    """Some file systems accept direct I/O at first, and refuse it in use."""
    try:
        return transfer()
    except OSError as error:
        if error.errno not in direct.REFUSALS:
            raise
    fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) & ~_DIRECT)
    return transfer()


def sync(fd: int) -> None:
    if sys.platform == "darwin":  # there, fsync leaves the data in the drive's own cache
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    os.fsync(fd)


def sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # not every file system can
            sync(fd)
    finally:
        os.close(fd)


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old content or the new. Only one process may write `path` at a time."""
    draft = path.with_name(path.name + PARTIAL)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "wb") as file:
            file.write(data)
            file.flush()
            sync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from None
    sync_folder(path.parent)
