"""The models on this machine, from their manifests alone: no weights are read."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from deltafin_pipe.checkpoint import hub, known, locks
from deltafin_pipe.checkpoint.finding import StoreSet, find_stores, same_path
from deltafin_pipe.checkpoint.int8.trunk import int8_folders
from deltafin_pipe.checkpoint.local_model import open_local_model
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.formats.shards import shard_files
from deltafin_pipe.stores.written import int8_files, store_files
from deltafin_pipe.util.errors import DeltafinError, InputError

ModelState = Literal["ready", "degraded", "unfinished", "unavailable"]


class FolderUsage(NamedTuple):
    """What one folder has of a model."""

    path: str
    kind: Literal["store", "int8 trunk", "Hub cache"]
    bytes: int | None  # None if the drive is absent


class ListedModel(NamedTuple):
    name: str
    state: ModelState
    detail: str  # why it is not ready
    copies: int | None
    drives: list[FolderUsage]
    used_by: list[str]


def list_models(drives: Sequence[Path] = ()) -> list[ListedModel]:
    """The models that were placed or pulled, any on `drives`, and those in the Hub's cache."""
    listed = []
    for record in known.all_records():
        try:
            listed.append(_placed(record.name, find_stores(record.name, ()), record.drives))
        except DeltafinError as error:
            listed.append(ListedModel(record.name, "unavailable", str(error), None, [], []))
    for drive in drives:
        if not (found := find_stores(None, [drive])).stores:
            raise InputError(f"drive {drive} has no store: check that it is mounted")
        if not any(same_path(drive, held.path) for model in listed for held in model.drives):
            listed.append(_placed(found.newest.name, found, ()))
    by_name = {model.name: model for model in listed}
    for model in _cached():
        if model.name in by_name:
            by_name[model.name].drives.append(model.drives[0])
        else:
            listed.append(model)
    return sorted(listed, key=lambda model: model.name)


def _placed(name: str, found: StoreSet, recorded: Sequence[str]) -> ListedModel:
    absent = found.absent if found.stores else recorded
    drives = [
        FolderUsage(str(store.drive), "store", store_files(store).size) for store in found.stores
    ]
    drives += [FolderUsage(path, "store", None) for path in absent]
    int8 = _int8(name, [store.drive for store in found.stores])
    users = locks.users([*(store.folder for store in found.stores), *(Path(i.path) for i in int8)])
    if not found.stores:
        return ListedModel(name, "unavailable", "its drives are absent", None, drives + int8, users)
    return ListedModel(name, *_state(found), found.newest.plan.copies, drives + int8, users)


def _state(found: StoreSet) -> tuple[ModelState, str]:
    if any(store.manifest.unchecked or not store.manifest.complete for store in found.stores):
        return "unfinished", "the same `pull` or `place` finishes it"
    faults = [f"{path} is absent" for path in found.absent] + [
        f"{store.drive} lacks files (see `deltafin-pipe verify`)"
        for store in found.stores
        if not all((store.folder / name).exists() for name in store.manifest.files)
    ]
    if not faults:
        share = found.newest.plan.experts is not None
        return "ready", "one rank's share" if share else ""
    state: ModelState = "degraded" if len(faults) < found.newest.plan.copies else "unavailable"
    return state, "; ".join(faults)


def _int8(name: str, drives: Sequence[Path]) -> list[FolderUsage]:
    items = map(int8_files, int8_folders(name, drives))
    return [FolderUsage(str(item.path), "int8 trunk", item.size) for item in items if item.files]


def _cached() -> Iterator[ListedModel]:
    """The models in the Hub's cache that deltafin-pipe can open. Other programs use it too."""
    for name in hub.cached_ids():
        with suppress(DeltafinError, OSError):
            if (root := hub.cached(name)) and (shards := shard_files(root)):
                open_local_model(str(root), [Drive(root)])
                size, int8 = sum(path.stat().st_size for path in shards), _int8(name, ())
                users = locks.users([Path(held.path) for held in int8])
                drives = [FolderUsage(str(root), "Hub cache", size), *int8]
                yield ListedModel(name, "ready", "", None, drives, users)
