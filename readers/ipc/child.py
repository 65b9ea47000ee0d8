"""Child processes that cannot outlive their parent, nor hang it by being stopped.

A child is a fresh interpreter, never a fork, which Metal does not survive. Its standard input is
a pipe that only the parent holds, and the child exits when the pipe closes. Unlike Linux, macOS
has no signal for a parent's death.

Children are outside the terminal's process group, so Ctrl-C and Ctrl-Z reach the main process
alone. They stay in the main process's session, so that if the main process dies while a child is
stopped, the kernel sends that child SIGHUP and SIGCONT.
"""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from deltafin_pipe.readers.ipc import exiting
from deltafin_pipe.readers.ipc.channel import Channel, channel_from, channel_pair
from deltafin_pipe.readers.ipc.messages import Failed
from deltafin_pipe.util.errors import DeltafinError, EngineError
from deltafin_pipe.util.logs import LogSettings, log

_ANSWER_S = 120
# The kernels have their own threads; NumPy's would only compete with them.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "VECLIB_MAXIMUM_THREADS": "1"}
# A child inherits these blocked. SIGINT would print a traceback until its imports are done, and
# under `stty tostop`, SIGTTOU would stop it at its first log line.
_BLOCKED = {signal.SIGINT, signal.SIGTTOU}
_CHECK_S = 0.5
_WARNING_S = 2


class Child:
    def __init__(
        self, name: str, module: str, fds: Sequence[int] = (), own_group: bool = True
    ) -> None:
        """Runs `module`, which calls `child_main`. `fds` keep their numbers there."""
        self.name, self._own_group = name, own_group
        self.deadline = 30.0  # seconds that a child with its own group may stay stopped
        self.stopped_s: float | None = None  # set if the child was ended for passing that deadline
        self.channel, theirs = channel_pair()
        settings = [log.settings.level, "json" if log.settings.json else "text"]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, name, str(theirs.fileno()), *settings],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *fds],
                env=os.environ | _ENVIRONMENT,
                process_group=0 if own_group else None,
            )
        except BaseException:
            self.channel.close()
            raise
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._who = f"the {name} process (pid {self.process.pid})"
        if own_group:
            threading.Thread(target=self._watch_for_stops, daemon=True).start()

    def ask_to_exit(self) -> None:
        """Ask the child to exit. It first runs its `exiting.before_exit` hook, even if stopped."""
        self._close_input()
        self._signal(signal.SIGHUP)  # a fork of this program may hold the pipe open
        self._signal(signal.SIGCONT)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        self._close_input()

    def stop(self) -> None:
        """Close its channel, give it half a second to exit by itself, and kill it."""
        self.channel.close()
        self._signal(signal.SIGCONT)
        self.wait(0.5)
        self.kill()
        self.wait(2)

    def wait(self, seconds: float) -> bool:
        """Whether the child exited in time. One blocked on a hung drive may outlast SIGKILL."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode is not None

    def describe_exit(self) -> str:
        """A sentence that says how the child ended, for use once its channel has closed."""
        self.wait(0.5)
        status = self.process.returncode
        if self.stopped_s:
            return f"{self._who} was stopped by a signal for {self.stopped_s:g} s"
        if status is None or status >= 0:
            return f"{self._who} exited with status {status}"
        return f"{self._who} was killed by {signal.Signals(-status).name}"

    def _signal(self, number: int) -> None:
        """Signal the child, or its whole process group if it has its own."""
        with suppress(ProcessLookupError, PermissionError):
            if self.process.returncode is None:
                (os.killpg if self._own_group else os.kill)(self.process.pid, number)

    def _close_input(self) -> None:
        if self.process.stdin:
            self.process.stdin.close()

    def _watch_for_stops(self) -> None:
        """End the child if a signal keeps it stopped past the deadline.

        Its channels then close, which wakes any process that waits for it. The kernel says whether
        the child is stopped, so a slow child is never mistaken for a stopped one. Time is counted
        in checks, so none passes while the machine sleeps or this process is stopped.
        """
        import psutil

        stopped_s, used = 0.0, None
        with suppress(psutil.Error):
            process = psutil.Process(self.process.pid)
            while self.process.returncode is None:
                time.sleep(_CHECK_S)
                # A CPU limiter stops a process most of the time, but lets it work in between.
                before, used = used, process.cpu_times()
                stuck = process.status() == psutil.STATUS_STOPPED and used == before
                stopped_s = stopped_s + _CHECK_S if stuck else 0.0
                if stopped_s >= (deadline := max(self.deadline, _WARNING_S)):
                    self.stopped_s = deadline
                    self.ask_to_exit()
                elif stopped_s == _WARNING_S:
                    log.warning(
                        f"{self._who} is stopped: run `kill -CONT {process.pid}` within "
                        f"{deadline - stopped_s:g} s, or it is ended"
                    )


def ask_child(module: str, question: object) -> Any:
    """Starts `module` as a child process, sends it `question`, and returns its answer."""
    child = Child("backend", module)
    try:
        child.channel.send(question)
        if not select.select([child.channel], [], [], _ANSWER_S)[0]:
            raise EngineError(f"the backend did not start in {_ANSWER_S} s: check the GPU")
        answer = child.channel.receive()
    except EOFError:
        raise EngineError(f"{child.describe_exit()}: reinstall deltafin-pipe and MLX") from None
    finally:
        child.stop()
    if isinstance(answer, Failed):
        raise EngineError(answer.reason)
    return answer


def child_main(serve: Callable[[Channel], None]) -> NoReturn:
    name, fd, level, style = sys.argv[1:]
    log.process, log.settings = name, LogSettings(level, style == "json")  # type: ignore[arg-type]
    exiting.install()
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
        # Wait for the parent to close the channel, so that it reports the cause and not this exit.
        with suppress(OSError):
            while parent.socket.recv(1 << 16):
                pass
    exiting.exit_now()


def _explain(name: str, error: BaseException) -> str:
    if isinstance(error, DeltafinError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"the {name} process ran out of memory: lower --memory or --prefill-rows"
    import traceback

    log.debug("".join(traceback.format_exception(error)))
    cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    return f"the {name} process failed ({cause}): please report it, with --log-level debug"
