"""The drives on which each model was placed, so that a run needs no flags."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec
from xxhash import xxh3_64_hexdigest

from deltafin_pipe.checkpoint import hub
from deltafin_pipe.util.durable import write_atomically
from deltafin_pipe.util.home import home
from deltafin_pipe.util.logs import log


class DriveRecord(msgspec.Struct):
    name: str
    model: str  # as in the manifests
    drives: list[str]
    version: int = 1
    emptied: list[str] = []  # drives whose stores an unfinished `remove` has deleted


def full_name(name: str) -> str:
    """The canonical name of a model: a Hub id unchanged, or a folder's real path."""
    return name if hub.is_hub_id(name) else os.path.realpath(os.path.expanduser(name))


def find(name: str) -> DriveRecord | None:
    with suppress(FileNotFoundError):  # the working folder is gone
        # A relative path to a folder that is gone looks like a Hub id.
        return _read(record_file(full_name(name))) or _read(record_file(os.path.realpath(name)))
    return None


def all_records() -> list[DriveRecord]:
    return list(filter(None, map(_read, sorted(_folder().glob("*.json")))))


def remember(known: DriveRecord) -> None:
    try:
        write_atomically(record_file(known.name), msgspec.json.encode(known), shared=True)
    except OSError as error:
        log.warning(f"cannot write {error.filename} ({error.strerror}): runs will need --drive")
    except UnicodeEncodeError as error:
        log.warning(f"the name {error.object!a} is not UTF-8, so it is not recorded")


def forget(name: str) -> bool:
    if known := find(name):
        record_file(known.name).unlink(missing_ok=True)
    return known is not None


def record_file(name: str) -> Path:
    return _folder() / f"{xxh3_64_hexdigest(os.fsencode(name))}.json"


def _folder() -> Path:
    return home() / "models"


def _read(path: Path) -> DriveRecord | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=DriveRecord)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        log.warning(f"ignoring {path} ({error}): `deltafin-pipe place` writes it again")
        return None
