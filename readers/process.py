"""The reader process: one drive's files, and a pool of threads that read them into the ring.

It serves reads in the order given, and its threads share one that is larger than the drive's
`read_size`. Priorities, the choice of drives and cancelling are the router's, which keeps the queue
here short. It imports neither NumPy nor MLX.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from deltafin_pipe.readers import direct
from deltafin_pipe.readers.ipc.channel import Channel
from deltafin_pipe.readers.ipc.child import child_main
from deltafin_pipe.readers.ipc.messages import Done, File, Piece, Read, ReaderSetup, Started
from deltafin_pipe.readers.ipc.ring import Ring
from deltafin_pipe.readers.util.units import page_ceil, page_floor


class Pacer:
    """Paces as a drive does: requests queue, and idle time earns no credit."""

    def __init__(self, rate: float | None) -> None:
        self._rate, self._busy_until = rate, 0.0

    def finish_time(self, nbytes: int, now: float) -> float:
        if self._rate is None:
            return now
        self._busy_until = max(now, self._busy_until) + nbytes / self._rate
        return self._busy_until


def parts_of(pieces: Sequence[Piece], read_size: int | None) -> list[Sequence[Piece]]:
    """What each thread takes. A piece is cut evenly, so that its parts end together."""
    if read_size is None:
        return [pieces]
    parts: list[Sequence[Piece]] = []
    for file, offset, target, size in pieces:
        count = -(-size // page_floor(read_size))
        step = page_ceil(-(-size // count))
        for done in range(0, size, step):
            parts.append([(file, offset + done, target + done, min(step, size - done))])
    return parts


class _Job:
    """One read. It is answered once, when none of its parts can write to the ring any more."""

    def __init__(self, ticket: int, parts: int, finish: float) -> None:
        self.ticket, self.finish = ticket, finish
        self.nbytes = 0
        self.problem: str | None = None
        self._left, self._lock = parts, threading.Lock()

    def part_ended(self, nbytes: int) -> bool:
        """Whether that was the last."""
        with self._lock:
            self.nbytes += nbytes
            self._left -= 1
            return not self._left


_Queue = SimpleQueue[tuple[_Job, Sequence[Piece]]]


class _Worker:
    """One thread. It keeps one file open, so that no limit on open files is ever near."""

    direct = True  # for the whole drive, until it is refused

    def __init__(self, setup: ReaderSetup, ring: Ring) -> None:
        self._setup, self._ring = setup, ring
        self._open: tuple[File, bool] | None = None
        self._fd = -1
        self._check: Callable[[int, memoryview], None] | None = None

    def run(self, number: int, queue: _Queue, router: Channel) -> None:
        while True:
            job, pieces = queue.get()
            began, nbytes = time.monotonic(), 0
            for piece in pieces:
                if job.problem:
                    break
                try:
                    nbytes += self._read(piece)
                except OSError as error:
                    self._close()
                    job.problem = f"{self._setup.files[piece[0]].path}: {error.strerror or error}"
            if not job.part_ended(nbytes):
                continue
            if (early := job.finish - time.monotonic()) > 0 and not job.problem:
                time.sleep(early)
            times = began, time.monotonic()
            router.send(Done(job.ticket, job.problem, job.nbytes, *times, number, _Worker.direct))

    def _read(self, piece: Piece) -> int:
        was_direct = _Worker.direct
        try:
            return self._attempt(piece, was_direct)
        except OSError as error:
            if not was_direct or error.errno not in direct.REFUSALS:
                raise
        _Worker.direct = False
        return self._attempt(piece, False)

    def _attempt(self, piece: Piece, bypass: bool) -> int:
        number, offset, target, size = piece
        file = self._setup.files[number]
        if self._open != (file, bypass):
            self._reopen(file, bypass)
        buffer = self._ring.memory[target : target + page_ceil(size)]
        wanted = min(len(buffer), file.size - offset)
        count = direct.read_into(self._fd, buffer, offset, wanted)
        if count < max(size, wanted):
            raise OSError("it was cut short after the model was opened")
        if not bypass:
            direct.drop_cached(self._fd, offset, count)
        if self._check:
            self._check(offset, buffer[:count])
        return count

    def _reopen(self, file: File, bypass: bool) -> None:
        self._close()
        self._fd = direct.open_direct(file.path) if bypass else os.open(file.path, os.O_RDONLY)
        found = os.fstat(self._fd)
        if found.st_size < file.size:
            raise OSError("it was cut short after the model was opened")
        if (found.st_size, found.st_mtime_ns) != (file.size, file.modified_ns):
            raise OSError("it was changed or replaced after the model was opened")
        if self._setup.verify:
            from deltafin_pipe.readers.store.checksums import checker

            self._check = checker(file.path, self._fd)
        self._open = (file, bypass)

    def _close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._open, self._fd = None, -1


def serve(router: Channel) -> None:
    setup: ReaderSetup = router.receive()
    ring, pacer = Ring(setup.ring), Pacer(setup.limit)
    queue = _Queue()
    for number in range(setup.threads):
        worker = _Worker(setup, ring)
        threading.Thread(target=worker.run, args=(number, queue, router), daemon=True).start()
    router.send(Started())
    while True:
        read: Read = router.receive()
        nbytes = sum(page_ceil(piece[3]) for piece in read.pieces)
        parts = parts_of(read.pieces, setup.read_size)
        job = _Job(read.ticket, len(parts), pacer.finish_time(nbytes, time.monotonic()))
        for part in parts:
            queue.put((job, part))


if __name__ == "__main__":
    child_main(serve)
