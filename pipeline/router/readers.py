"""The router's reader processes: started, reaped, and started again when one is lost."""

import os
from collections.abc import Sequence

from deltafin_pipe.readers.drives import DEFAULT_READERS, Drive
from deltafin_pipe.readers.ipc.child import Child
from deltafin_pipe.readers.ipc.messages import File, ReaderSetup
from deltafin_pipe.readers.ipc.ring import RingSpec
from deltafin_pipe.readers.util.errors import ModelError
from deltafin_pipe.readers.util.logs import log


class Reader:
    """One drive's reader. `child` is None from its reaping until its restart."""

    def __init__(self, drive: Drive, paths: Sequence[str], ring: RingSpec, verify: bool) -> None:
        self.drive = drive
        self.threads = drive.readers or DEFAULT_READERS
        self.direct = True
        self.child: Child | None = None
        self.dying = False
        files = list(map(_stamp, paths))
        self._setup = ReaderSetup(ring, files, self.threads, drive.limit, drive.read_size, verify)

    def start(self) -> Child:
        name, module = f"reader of {self.drive.path}", "deltafin_pipe.readers.process"
        # It stays in the router's process group, so that whoever ends the router ends it too.
        self.child = Child(name, module, [self._setup.ring.fd], own_group=False)
        self.child.channel.socket.setblocking(False)
        self.child.channel.post(self._setup)
        return self.child

    def kill(self) -> None:
        if self.child and not self.dying:
            self.dying = True
            self.child.kill()

    def reap(self, seconds: float = 0) -> str | None:
        """How it ended, if it was killed and is now gone. Until then it may write to the ring."""
        if not (self.child and self.dying and self.child.wait(seconds)):
            return None
        obituary = self.child.obituary()
        self.child.channel.close()
        self.child, self.dying = None, False
        return obituary

    def saw_buffered_read(self) -> None:
        if self.direct:
            self.direct = False
            log.warning(
                f"{self.drive.path} refuses direct I/O, so it is read through the page cache, "
                "which is slower"
            )


def _stamp(path: str) -> File:
    try:
        found = os.stat(path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}; check the drive") from None
    return File(path, found.st_size, found.st_mtime_ns)
