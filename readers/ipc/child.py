"""Child processes that cannot outlive their parent.

A child is a fresh interpreter, never a fork, which Metal does not survive. Its standard input is
a pipe that only the parent holds, and it exits when that closes: macOS has no other portable way.
Children are outside the terminal's process group, so Ctrl-C reaches the main process alone.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from deltafin_pipe.readers.ipc.channel import Channel, channel_from, channel_pair
from deltafin_pipe.readers.ipc.messages import Failed
from deltafin_pipe.readers.util.errors import DeltafinError
from deltafin_pipe.readers.util.logs import LogSettings, log

# The kernels have their own threads; NumPy's would only compete with them.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "VECLIB_MAXIMUM_THREADS": "1"}


class Child:
    def __init__(
        self,
        name: str,
        module: str,
        fds: Sequence[int] = (),
        environment: Mapping[str, str] | None = None,
        own_group: bool = True,
    ) -> None:
        """Runs `module`, which calls `child_main`. `fds` keep their numbers there."""
        self.name, self._own_group = name, own_group
        self.channel, theirs = channel_pair()
        settings = [log.settings.level, "json" if log.settings.json else "text"]
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, name, str(theirs.fileno()), *settings],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *fds],
                env={**os.environ, **_ENVIRONMENT, **(environment or {})},
                start_new_session=own_group,
            )
        except BaseException:
            self.channel.close()
            raise
        finally:
            theirs.close()

    def kill(self) -> None:
        """Children hold nothing that needs saving. Its group, if it has one, goes with it."""
        with suppress(ProcessLookupError, PermissionError):
            if self._own_group and self.process.returncode is None:
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
        if self.process.stdin:
            self.process.stdin.close()

    def stop(self) -> None:
        """Close its channel, give it a moment to reap its own children, and end it."""
        self.channel.close()
        self.wait(0.5)
        self.kill()
        self.wait(2)

    def wait(self, seconds: float) -> bool:
        """Whether it is gone. One that waits on a hung drive may outlast even SIGKILL."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode is not None

    def obituary(self) -> str:
        """Why its channel closed."""
        self.wait(0.5)
        status = self.process.returncode
        who = f"the {self.name} process (pid {self.process.pid})"
        if status is None or status >= 0:
            return f"{who} exited with status {status}"
        return f"{who} was killed by {signal.Signals(-status).name}"


def child_main(serve: Callable[[Channel], None]) -> NoReturn:
    name, fd, level, style = sys.argv[1:]
    log.process, log.settings = name, LogSettings(level, style == "json")  # type: ignore[arg-type]
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    parent = channel_from(int(fd))

    def report(error: BaseException) -> None:
        parent.socket.setblocking(True)
        if not isinstance(error, EOFError):  # a peer is gone, and its parent will say which
            with suppress(EOFError):
                parent.send(Failed(_explain(name, error)))

    threading.excepthook = lambda args: report(args.exc_value or RuntimeError())
    try:
        serve(parent)
    except Exception as error:
        report(error)
        # It stays until its channel is closed, or its exit could be blamed for a peer's death.
        with suppress(OSError):
            while parent.socket.recv(1 << 16):
                pass
    os._exit(0)


def _explain(name: str, error: BaseException) -> str:
    if isinstance(error, DeltafinError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"the {name} process ran out of memory: lower --memory or --prefill-rows"
    import traceback

    log.debug("".join(traceback.format_exception(error)))
    cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    return f"the {name} process failed ({cause}): please report it, with --log-level debug"


def _exit_with_parent() -> NoReturn:
    while os.read(0, 1):
        pass
    os._exit(0)
