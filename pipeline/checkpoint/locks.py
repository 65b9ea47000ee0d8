"""Keeping commands that use the same stores out of each other's way.

The locks are `flock`s on folders. They put nothing on a drive, work on one that is read-only, and
end with the process that holds them. A store has two:

                        the store's folder    the drive's folder
    an engine           shared
    verify                                    shared
    verify --repair                           exclusive
    place, pull, remove exclusive             exclusive

So a repair, which replaces files by equal ones, may run beside an engine. A folder of the int8
trunk is locked as a store's folder is.

A lock cannot say who holds it, so each holder also leaves a note in the data folder, and locks
the note. An unlocked note was left by a process that has died, and is deleted.
"""

import fcntl
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from deltafin_pipe.readers.store import FOLDER
from deltafin_pipe.readers.store.checksums import is_our_format
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.home import home

_WAIT_S = 0.5  # another command may hold a lock for a moment, only to see if it is free


class _Lock(NamedTuple):
    folder: str  # with links resolved
    exclusive: bool


class _Note(NamedTuple):
    command: str
    locks: list[_Lock]


def this_command() -> str:
    """This command as other commands' errors name it. Options are left out: one may be a key."""
    program = Path(sys.argv[0] if sys.argv else "")
    words = [program.name or "python"]
    if program.name == "deltafin-pipe" or program.parent == Path(__file__).parents[1]:
        words = ["deltafin-pipe", *sys.argv[1:2]]
    return f"`{' '.join(words)}` (pid {os.getpid()})"


def reading(files: Iterable[str], command: str = "") -> AbstractContextManager[None]:
    """Lock the folders of `files` while weights are read from them.

    Only stores and int8 trunks are locked, since no command moves or deletes other weights.
    """
    folders = {os.path.dirname(path) for path in files if is_our_format(path)}
    return keeping(sorted(folders), command)


def keeping(folders: Iterable[Path | str], command: str = "") -> AbstractContextManager[None]:
    """Take shared locks, so that no other command changes these stores."""
    return _holding([_lock(folder, False) for folder in folders], command)


def verifying(folders: Iterable[Path], repair: bool) -> AbstractContextManager[None]:
    return _holding([_lock(_drive_folder(folder), repair) for folder in folders])


def changing(folders: Sequence[Path]) -> AbstractContextManager[None]:
    """Take exclusive locks, to move or delete files of these stores or int8 trunk folders."""
    return _holding(_both_locks(folders))


def require_settled(folders: Iterable[Path]) -> None:
    """Refuse stores that another command is changing."""
    with ExitStack() as held:
        for folder in folders:
            _acquire(_lock(folder, False), held)


def users(folders: Sequence[Path]) -> list[str]:
    """The commands that have any lock on these stores."""
    return _holders(_both_locks(folders))


def _both_locks(folders: Sequence[Path]) -> list[_Lock]:
    return [_lock(folder, True) for folder in (*map(_drive_folder, folders), *folders)]


def _drive_folder(folder: Path) -> Path:
    """The drive's folder, on which a store's second lock is taken.

    An int8 trunk in the data folder is locked itself, because several models share its parent.
    """
    return folder if folder.parent.parent == home() else folder.parent


def _lock(folder: Path | str, exclusive: bool) -> _Lock:
    return _Lock(os.path.realpath(folder), exclusive)


@contextmanager
def _holding(locks: Sequence[_Lock], command: str = "") -> Iterator[None]:
    with ExitStack() as held:
        for lock in dict.fromkeys(locks):
            _acquire(lock, held)
        if locks:
            with suppress(OSError):  # the locks work without a note
                _leave_note(_Note(command or this_command(), list(locks)), held)
        yield


def _acquire(lock: _Lock, held: ExitStack) -> None:
    deadline = time.monotonic() + _WAIT_S
    with suppress(OSError):  # the folder is gone, or its file system has no locks
        fd = os.open(lock.folder, os.O_RDONLY)
        held.callback(os.close, fd)
        while not _try_lock(fd, lock.exclusive):
            if time.monotonic() > deadline:
                who = " and ".join(_holders([lock])) or "another command"
                raise InputError(
                    f"{lock.folder.removesuffix(os.sep + FOLDER)} is in use by {who}: wait for "
                    "that to end, or stop it"
                )
            time.sleep(0.02)


def _try_lock(fd: int, exclusive: bool) -> bool:
    try:
        fcntl.flock(fd, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _notes_folder() -> Path:
    return home() / "running"


def _leave_note(note: _Note, held: ExitStack) -> None:
    _notes_folder().mkdir(parents=True, exist_ok=True)
    list(_live_notes())  # deletes the notes of dead processes
    fd, temporary = tempfile.mkstemp(dir=_notes_folder())
    held.callback(os.close, fd)
    fcntl.flock(fd, fcntl.LOCK_EX)
    os.write(fd, json.dumps(note).encode())
    # The note gets its name only once it is locked, or another command would delete it as dead.
    path = Path(temporary).rename(f"{temporary}.note")
    held.callback(path.unlink, missing_ok=True)


def _live_notes() -> Iterator[_Note]:
    for path in sorted(_notes_folder().glob("*.note")):
        with suppress(OSError, ValueError), open(path, "rb") as file:
            if _try_lock(file.fileno(), False):
                path.unlink()
            else:
                command, locks = json.load(file)
                yield _Note(command, [_Lock(*lock) for lock in locks])


def _holders(wanted: Sequence[_Lock]) -> list[str]:
    """The commands whose locks conflict with any of these."""
    commands = (
        note.command
        for note in _live_notes()
        for theirs in note.locks
        for ours in wanted
        if theirs.folder == ours.folder and (theirs.exclusive or ours.exclusive)
    )
    return list(dict.fromkeys(commands))
