"""How a child process exits: when its parent dies or asks it to, or at a signal.

macOS is reported to keep a killed process's wired memory until a restart, so the compute process
must unwire its memory on every exit that it can detect. The main thread should do that, because it
owns MLX's stream. Exits therefore go through a signal, which reaches that thread even in a wait.
"""

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import NoReturn

_SIGNALS = signal.SIGHUP, signal.SIGINT, signal.SIGTERM
_MAIN_THREAD_S = 5  # how long the main thread gets to return from a kernel or a collective
_REPEAT_S = 0.1
_CLEAN_UP_S = 30

_clean_up: Callable[[], None] | None = None
_exiting = threading.Lock()


def install() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent reports it, in one line
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def before_exit(clean_up: Callable[[], None]) -> None:
    """Have `clean_up` called once, however this process ends, short of SIGKILL or a crash."""
    global _clean_up
    _clean_up = clean_up
    for number in _SIGNALS:
        signal.signal(number, _on_signal)


def exit_now(by_signal: int | None = None) -> NoReturn:
    if _clean_up and threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:  # a second request must not interrupt the first
            signal.signal(number, lambda number, frame: None)
    try:
        if _clean_up and _exiting.acquire(timeout=_CLEAN_UP_S):
            _clean_up()
    finally:
        if by_signal:  # die by that signal, so that the parent can name it
            signal.signal(by_signal, signal.SIG_DFL)
            signal.raise_signal(by_signal)
        os._exit(0)


def _on_signal(number: int, frame: object) -> None:
    exit_now(None if number == signal.SIGHUP else number)


def _exit_with_parent() -> NoReturn:
    while os.read(0, 1):
        pass
    if _clean_up and (main_thread := threading.main_thread().ident):
        # Python overlooks a signal that comes just as a wait begins, so one is not enough.
        for _ in range(round(_MAIN_THREAD_S / _REPEAT_S)):
            if not _exiting.locked():
                signal.pthread_kill(main_thread, signal.SIGHUP)
            time.sleep(_REPEAT_S)
    exit_now()
