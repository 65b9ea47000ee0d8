"""The reader process: one drive's files, and a pool of threads that read them into the ring.

Reads are served in the order given. A read larger than the drive's `read_size` is split among the
threads. The router sets priorities, chooses drives and cancels reads, and so it keeps the queue
here short. This process imports neither NumPy nor MLX.
"""

import itertools
import os
import threading
import time
from collections.abc import Sequence
from queue import SimpleQueue
from typing import NamedTuple

from deltafin_pipe.readers import direct
from deltafin_pipe.readers.ipc.channel import Channel
from deltafin_pipe.readers.ipc.child import child_main
from deltafin_pipe.readers.ipc.messages import (
    Done,
    DriveProblem,
    FileStamp,
    Read,
    ReaderSetup,
    ReadSpan,
    Resize,
    Reuse,
    Started,
)
from deltafin_pipe.readers.ipc.ring import Ring
from deltafin_pipe.readers.store.checksums import ChecksumError, Checksums, open_checksums
from deltafin_pipe.util.units import page_ceil, page_floor

_WATCH_S, _LONGEST_RETRY_S = 1.0, 30.0
_WATCHED_AT_ONCE = 256  # a Deltafin installation has a file for each expert


class Pacer:
    """Limits the read rate as a real drive would: requests queue, and idle time earns no credit."""

    def __init__(self, rate: float | None) -> None:
        self._rate, self._busy_until = rate, 0.0

    def finish_time(self, nbytes: int, now: float) -> float:
        if self._rate is None:
            return now
        self._busy_until = max(now, self._busy_until) + nbytes / self._rate
        return self._busy_until


def parts_of(pieces: Sequence[ReadSpan], read_size: int | None) -> list[Sequence[ReadSpan]]:
    """Split a read into parts for the threads. A piece is cut evenly, so its parts end together."""
    if read_size is None:
        return [pieces]
    parts: list[Sequence[ReadSpan]] = []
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
        """Record that a part has ended, and return whether it was the last."""
        with self._lock:
            self.nbytes += nbytes
            self._left -= 1
            return not self._left


_Queue = SimpleQueue[tuple[_Job, Sequence[ReadSpan]] | None]  # None ends the thread that takes it


class _OpenFile:
    """One thread's open file. Keeping just one open stays far below any limit on descriptors."""

    direct = True  # shared by all threads, and cleared once the drive refuses direct I/O

    def __init__(self, verify: bool) -> None:
        self._verify = verify
        self._open: tuple[FileStamp, bool] | None = None
        self._fd = -1
        self._sums: Checksums | None = None
        self._look_for_sums_at = 0.0
        self.checking_s = 0.0  # time spent checking the last read's sums

    def read(self, file: FileStamp, offset: int, size: int, buffer: memoryview) -> int:
        """Read at least `size` bytes into `buffer`, which is whole pages. Returns the count."""
        was_direct = _OpenFile.direct
        try:
            return self._attempt(file, offset, size, buffer, was_direct)
        except OSError as error:
            if was_direct and error.errno in direct.REFUSALS:
                _OpenFile.direct = False
            elif self._is_stale():
                self.close()
            else:
                raise
        return self._attempt(file, offset, size, buffer, _OpenFile.direct)

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._open, self._fd = None, -1

    def _is_stale(self) -> bool:
        """Whether the open file's path now leads elsewhere, as after a repair or a remount."""
        if not self._open:
            return False
        try:
            return not os.path.samestat(os.fstat(self._fd), os.stat(self._open[0].path))
        except OSError:
            return True

    def _attempt(
        self, file: FileStamp, offset: int, size: int, buffer: memoryview, bypass: bool
    ) -> int:
        if self._open != (file, bypass):
            self._reopen(file, bypass)
        wanted = min(len(buffer), file.size - offset)
        count = direct.read_into(self._fd, buffer, offset, wanted)
        if count < max(size, wanted):
            raise OSError("it was cut short after the model was opened")
        if not bypass:
            direct.drop_cached(self._fd, offset, count)
        arrived = time.monotonic()
        if self._verify and not self._sums and arrived > self._look_for_sums_at:
            self._sums = open_checksums(file.path, self._fd)  # a plain shard may have gained some
            self._look_for_sums_at = arrived + _WATCH_S
        if self._sums:
            self._sums.check(offset, buffer[:count])
        self.checking_s = time.monotonic() - arrived
        return count

    def _reopen(self, file: FileStamp, bypass: bool) -> None:
        """Open `file`. If it has changed, it must have the same content id, and is verified."""
        self.close()
        self._fd = direct.open_direct(file.path) if bypass else os.open(file.path, os.O_RDONLY)
        found = os.fstat(self._fd)
        if found.st_size < file.size:
            raise OSError("it was cut short after the model was opened")
        changed = (found.st_size, found.st_mtime_ns) != (file.size, file.modified_ns)
        self._sums = open_checksums(file.path, self._fd) if self._verify or changed else None
        if changed and not (self._sums and self._sums.content_id() == file.content_id):
            raise OSError("it was changed or replaced after the model was opened")
        self._open = (file, bypass)


class _Failure(NamedTuple):
    offset: int
    size: int
    problem: str


def _status(file: FileStamp) -> tuple[int, int, int] | None:
    """The file's size, mtime and ctime, or None if `stat` fails."""
    try:
        found = os.stat(file.path)
    except OSError:
        return None
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns


class _Watcher:
    """Tells the router when files stop being readable, and when all can be read again.

    The watcher polls the files' status each second, so a loss is noticed even when the engine is
    idle. A failed read is retried when its file changes, and otherwise with exponential backoff.
    """

    def __init__(self, setup: ReaderSetup, router: Channel) -> None:
        self._setup, self._router, self._file = setup, router, _OpenFile(setup.verify)
        self._failures: dict[FileStamp, _Failure] = {}  # the oldest first; it is reported
        self._lock = threading.Lock()
        self._reported: str | None = "" if setup.restarted else None
        self._accepted: dict[FileStamp, object] = {}  # the status of files that were written again

    def failed(self, file: FileStamp, offset: int, size: int, error: OSError) -> str:
        """Record a failed read, and return its message. Any thread may call this."""
        if isinstance(error, ChecksumError):
            offset, size = error.offset, 1
        failure = _Failure(offset, size, f"{file.path}: {error.strerror or error}")
        with self._lock:
            self._failures.setdefault(file, failure)
            self._report()
        return failure.problem

    def run(self) -> None:
        files = self._setup.files
        if self._setup.restarted:
            self._try(files[0], 0, 1)
        turns, pause, retry_at = itertools.cycle(files), _WATCH_S, 0.0
        tried: object = None
        while True:
            time.sleep(_WATCH_S)
            for file in itertools.islice(turns, min(len(files), _WATCHED_AT_ONCE)):
                self._look_at(file)
            with self._lock:
                failures = list(self._failures.items())
            for file, (offset, size, _) in failures:
                if tried != (file, status := _status(file)):
                    tried, pause = (file, status), _WATCH_S
                elif time.monotonic() < retry_at:
                    break
                if not self._try(file, offset, size):
                    retry_at, pause = time.monotonic() + pause, min(2 * pause, _LONGEST_RETRY_S)
                    break

    def _look_at(self, file: FileStamp) -> None:
        status = _status(file)
        unchanged = status and status[:2] == (file.size, file.modified_ns)
        if unchanged or file in self._failures or (status and self._accepted.get(file) == status):
            return
        if self._try(file, 0, 1):
            self._accepted[file] = status

    def _try(self, file: FileStamp, offset: int, size: int) -> bool:
        failure = None
        try:
            self._file.read(file, offset, size, direct.aligned_buffer(size))
        except OSError as error:
            failure = _Failure(offset, size, f"{file.path}: {error.strerror or error}")
        self._file.close()
        with self._lock:
            if failure:
                self._failures[file] = failure
            else:
                self._failures.pop(file, None)
            self._report()
        return not failure

    def _report(self) -> None:
        problem = next((failure.problem for failure in self._failures.values()), None)
        if problem != self._reported:
            self._reported = problem
            self._router.send(DriveProblem(problem))


def _work(
    number: int, setup: ReaderSetup, ring: Ring, queue: _Queue, router: Channel, watcher: _Watcher
) -> None:
    """The loop of one reading thread."""
    opened = _OpenFile(setup.verify)
    for job, pieces in iter(queue.get, None):
        began, nbytes = time.monotonic(), 0
        for index, offset, target, size in pieces:
            if job.problem:
                break
            file, buffer = setup.files[index], ring.for_writing(target, page_ceil(size))
            try:
                nbytes += opened.read(file, offset, size, buffer)
            except OSError as error:
                opened.close()
                job.problem = watcher.failed(file, offset, size, error)
        if not job.part_ended(nbytes):
            continue
        # A real drive's bytes are checked after they arrive, so a limit must not hide that time.
        early = job.finish + opened.checking_s - time.monotonic()
        if setup.limit and early > 0 and not job.problem:
            time.sleep(early)
        times = began, time.monotonic()
        router.send(Done(job.ticket, job.problem, job.nbytes, *times, number, _OpenFile.direct))
    opened.close()


def serve(router: Channel) -> None:
    setup: ReaderSetup = router.receive()
    ring, pacer = Ring(setup.ring), Pacer(setup.limit)
    queue, watcher = _Queue(), _Watcher(setup, router)
    threads, numbers = 0, itertools.count()

    def resize(wanted: int) -> None:
        nonlocal threads
        for _ in range(threads, wanted):
            arguments = (next(numbers), setup, ring, queue, router, watcher)
            threading.Thread(target=_work, args=arguments, daemon=True).start()
        for _ in range(wanted, threads):
            queue.put(None)
        threads = wanted

    resize(setup.threads)
    threading.Thread(target=watcher.run, daemon=True).start()
    router.send(Started())
    while True:
        message: Read | Resize | Reuse = router.receive()
        if isinstance(message, Resize):
            resize(message.threads)
        elif isinstance(message, Reuse):
            ring.reuse(message.slots)
        else:
            nbytes = sum(page_ceil(piece[3]) for piece in message.pieces)
            parts = parts_of(message.pieces, setup.read_size)
            job = _Job(message.ticket, len(parts), pacer.finish_time(nbytes, time.monotonic()))
            for part in parts:
                queue.put((job, part))


if __name__ == "__main__":
    child_main(serve)
