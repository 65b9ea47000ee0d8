"""Ctrl-C, and other requests to end, in the main process of a command."""

import _thread
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

STATUS = 128 + signal.SIGINT
_RETRY_S, _MOST_RETRIES = 0.05, 100


def defer_during_imports() -> None:
    """Raise KeyboardInterrupt only once an import is over, or has taken five more seconds.

    During an import, extension modules turn KeyboardInterrupt into an ImportError, and the import
    system's callbacks print it and go on.
    """
    retries = 0

    def on_interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal retries
        if _is_importing(frame) and retries < _MOST_RETRIES:
            retries += 1
            _thread.start_new_thread(_interrupt_again, ())  # `threading` may be half imported
        else:
            retries = 0
            raise KeyboardInterrupt

    _handle_with(on_interrupt)


def exit_at_once() -> None:
    """Make Ctrl-C exit at once. During shutdown, KeyboardInterrupt would print a traceback."""
    _handle_with(lambda number, frame: os._exit(STATUS))


@contextmanager
def unwinding() -> Iterator[None]:
    """Within the block, SIGHUP and SIGTERM raise SystemExit, so that `finally` clauses run.

    A signal that already has a handler keeps it. Outside the main thread, this does nothing.
    """
    with ExitStack() as stack:
        in_main_thread = threading.current_thread() is threading.main_thread()
        for ending in (signal.SIGHUP, signal.SIGTERM):
            if in_main_thread and signal.getsignal(ending) == signal.SIG_DFL:
                stack.callback(signal.signal, ending, signal.SIG_DFL)
                signal.signal(ending, lambda number, frame: sys.exit(128 + number))
        yield


def _handle_with(handler: "signal._HANDLER") -> None:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # a background job keeps ignoring it
        signal.signal(signal.SIGINT, handler)


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib."):
        frame = frame.f_back
    return frame is not None


def _interrupt_again() -> None:
    time.sleep(_RETRY_S)
    os.kill(os.getpid(), signal.SIGINT)
