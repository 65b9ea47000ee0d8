"""The ring: one shared-memory object that drives write into and kernels read from.

    | slot 0 | slot 1 | ... | slot n-1 |        each aligned to 16 KiB

The router's scheduler owns the slot table. A slot goes

    free -> being read (a reader writes) -> lent (compute reads) -> cached, or free

and changes hands only by a message on a socket. That kernel call orders the payload before the
hand-over on any CPU; nothing in the ring is a flag. A read owns its slot until it returns, even
when nobody wants it any more.

The ring shrinks from its end, and grows back. Its size and its mappings never change, which macOS
would not allow: the router stops using the last slots, and hands their pages to the system.

The object has no name: it is unlinked at once and passed on by descriptor, so a crash leaks
nothing.
"""

import ctypes
import mmap
import os
import secrets
import sys
from contextlib import suppress
from typing import NamedTuple

from deltafin_pipe.readers.ipc.huge_pages import HUGE_PAGE, HugePages, advise, map_aligned
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.units import format_size

# macOS takes reusable pages when it wants them, with no write to swap, unless they are wired.
_MADV_REMOVE, _MADV_FREE_REUSABLE, _MADV_FREE_REUSE = 9, 7, 8
_MFD_CLOEXEC = 1


class RingSpec(NamedTuple):
    """What a process needs to map the ring. macOS rounds sizes, so fstat cannot give them."""

    fd: int
    slots: int
    slot_bytes: int

    @property
    def nbytes(self) -> int:
        return self.slots * self.slot_bytes


class Ring:
    """One process's mapping of the ring."""

    def __init__(self, spec: RingSpec) -> None:
        self.slots, self.slot_bytes = spec.slots, spec.slot_bytes
        self._huge_pages: HugePages | None = None
        if sys.platform == "linux":
            self.memory = map_aligned(spec.fd, spec.nbytes)
            self._huge_pages = HugePages(self.memory)
        else:
            self.memory = memoryview(mmap.mmap(spec.fd, spec.nbytes))

    def slot(self, index: int) -> memoryview:
        return self.memory[index * self.slot_bytes : (index + 1) * self.slot_bytes]

    def for_writing(self, start: int, size: int) -> memoryview:
        """Those bytes of the ring, in huge pages where the system has them."""
        if self._huge_pages:
            self._huge_pages.prepare(start, start + size)
        return self.memory[start : start + size]

    def discard(self, slots: range) -> None:
        """Free the memory of these slots, in every process. No GPU may have it wired or pinned."""
        advise(self._span(slots), _MADV_REMOVE if sys.platform == "linux" else _MADV_FREE_REUSABLE)

    def reuse(self, slots: range) -> None:
        """Each process that writes must call this before discarded slots are written again."""
        if self._huge_pages:
            self._huge_pages.forget(slots.start * self.slot_bytes)
        else:
            advise(self._span(slots), _MADV_FREE_REUSE)

    def _span(self, slots: range) -> memoryview:
        return self.memory[slots.start * self.slot_bytes : slots.stop * self.slot_bytes]


def create_ring(slots: int, slot_bytes: int, fd: int | None = None) -> RingSpec:
    """Set the size of `fd`, or of a new object. The caller closes the descriptor.

    macOS allows a shared-memory object to be sized only once.
    """
    spec = RingSpec(shared_memory() if fd is None else fd, slots, slot_bytes)
    try:
        os.ftruncate(spec.fd, spec.nbytes + HUGE_PAGE)  # the room to align a mapping
    except OSError as error:
        if fd is None:
            os.close(spec.fd)
        raise InputError(
            f"cannot make a ring of {format_size(spec.nbytes)} in shared memory "
            f"({error.strerror}): lower --cache or --memory"
        ) from None
    return spec


def private_ring(slots: int, slot_bytes: int) -> Ring:
    """A ring that no other process maps, for trying a backend without readers."""
    spec = create_ring(slots, slot_bytes)
    try:
        return Ring(spec)
    finally:
        os.close(spec.fd)


def free_ring(fd: int) -> None:
    """Free the ring's memory now, and close `fd`. All that map the ring must have been killed.

    Left alone, the memory is freed as the last such process exits. For a large ring that takes
    seconds, during which the next engine would plan with less memory. macOS refuses to resize the
    object, so there `fd` is only closed.
    """
    with suppress(OSError):
        os.ftruncate(fd, 0)
    os.close(fd)


def shared_memory() -> int:
    """An empty, nameless object, which a child can inherit before its size is known."""
    try:
        if sys.platform == "linux":
            return memfd()
        return posix_shared_memory()
    except OSError as error:
        raise InputError(
            f"cannot make shared memory ({error}): run outside the sandbox that forbids it"
        ) from None


def memfd() -> int:
    """The same kind of object as shm_open's, but outside the quota of /dev/shm.

    That quota is 64 MB in Docker, is shared with other programs, and is enforced by SIGBUS.
    """
    # A Python that was built against an old glibc, as conda's is, has no `os.memfd_create`.
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"deltafin-pipe-ring", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def posix_shared_memory() -> int:
    import posix_ipc  # a dependency only where there is no memfd

    name = f"/dfp-{secrets.token_hex(8)}"  # macOS allows 31 bytes
    try:
        memory = posix_ipc.SharedMemory(name, posix_ipc.O_CREX)
        memory.unlink()
    except posix_ipc.Error as error:
        raise OSError(str(error)) from None
    return int(memory.fd)
