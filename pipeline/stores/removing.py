"""Deleting what deltafin-pipe wrote for a model, file by file, so that other files stay."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from deltafin_pipe.checkpoint import hub, known, locks
from deltafin_pipe.checkpoint.finding import (
    StoreSet,
    find_stores,
    record_with_drive,
    same_path,
    store_named,
)
from deltafin_pipe.checkpoint.identity import config_digest, difference
from deltafin_pipe.checkpoint.int8.trunk import int8_folders
from deltafin_pipe.checkpoint.model import check_source, checkpoint_root, meta_folder, open_model
from deltafin_pipe.checkpoint.usage import usage_files
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.formats import deltafin
from deltafin_pipe.readers.formats.shards import shard_files
from deltafin_pipe.readers.store.manifest import Store
from deltafin_pipe.readers.store.shard_sums import sums_path
from deltafin_pipe.stores.written import FileGroup, int8_files, store_files
from deltafin_pipe.util.errors import DeltafinError, InputError, ModelError
from deltafin_pipe.util.textfiles import read_json_object


class Removal(NamedTuple):
    name: str
    items: list[FileGroup]
    found: StoreSet  # the stores among the items
    absent: tuple[str, ...]  # drives whose stores are out of reach
    checkpoint: Path | None  # the user's own, which is never deleted
    unused: bool = False  # the items are only stores that the model no longer uses

    def other_copy(self) -> str | None:
        """Where all of the same weights can be read afterwards, in words. None if nowhere."""
        if self.unused and self._other_stores_are_whole():
            return "the stores on the other drives where it was last placed"
        return _about_checkpoint(self) if self._checkpoint_is_whole() else None

    def _other_stores_are_whole(self) -> bool:
        ours, used = self.found.newest, find_stores(self.name, ())
        drives = [Drive(store.drive) for store in used.stores if not self.found.on(store.drive)]
        with suppress(DeltafinError):
            if drives and not difference(ours.identity, used.newest.identity):
                open_model(None, drives, share=ours.plan.experts == used.newest.plan.experts)
                return True
        return False

    def _checkpoint_is_whole(self) -> bool:
        if not (root := self.checkpoint) or not self.found.stores:
            return bool(root)
        with suppress(DeltafinError):
            check_source(root, open_model(root, [Drive(root)]).family.layout, self.found)
            return True
        return False


def remove(name: str, drives: Sequence[Path], confirm: Callable[[Removal], bool]) -> Removal | None:
    """Delete a model's files, and return what was deleted, or None if `confirm` declined.

    `drives` are any that the model's record does not name. If this is killed, the same call
    finishes the work.
    """
    if not name:  # as a path, an empty name would mean the current folder
        raise InputError("MODEL is empty: `deltafin-pipe models` lists the names")
    folders = [item.path for item in _plan(name, drives).items if item.path.is_dir()]
    with locks.changing(folders):
        removal = _plan(name, drives)  # as things are under the lock
        if not removal.items:
            raise InputError(_nothing_to_remove(removal))
        if not confirm(removal):
            return None
        for item in removal.items:
            try:
                item.delete(partial(_record_as_emptied, removal, item.path))
            except OSError as error:
                raise InputError(
                    f"cannot delete {error.filename} ({error.strerror}): check the drive, and run "
                    "this again"
                ) from None
        if removal.absent and (record := known.find(removal.name)):
            known.remember(known.DriveRecord(record.name, record.model, list(removal.absent)))
    return removal


def _record_as_emptied(removal: Removal, folder: Path) -> None:
    """Without its manifests, an emptied drive could not be told from one that is not mounted."""
    if not removal.unused:
        record = known.find(removal.name) or _new_record(removal.found)
        manifest = next(s.manifest for s in removal.found.stores if s.folder == folder)
        record.emptied += [str(folder.parent), manifest.last_path]
        known.remember(record)


def _new_record(found: StoreSet) -> known.DriveRecord:
    drives = [*(str(store.drive) for store in found.stores), *found.absent]
    return known.DriveRecord(found.newest.name, found.newest.model, drives)


def _plan(name: str, drives: Sequence[Path]) -> Removal:
    if not (named := store_named(name)) and (unfinished := record_with_drive(name, emptied=True)):
        name = unfinished.name
    found = _find(name, drives)
    model = found.newest.name if named else name
    record, root = known.find(model), checkpoint_root(model)
    if named and (unused := _unused(found, record)).on(named.drive):
        # The named drive goes last, since only its manifest leads to the others.
        unused = StoreSet(tuple(sorted(unused.stores, key=lambda store: store == named)))
        return Removal(model, _weights(None, unused, ()), unused, (), root, unused=True)
    items = _weights(model, found, drives if root or found.stores else ())
    if not (absent := _absent_drives(found, record)):
        record = record or (_new_record(found) if found.stores else None)
        items += [*_page_sums([root, *drives] if root else []), *_usage(found, root, record)]
        items.sort(key=lambda item: item.kind == "store")  # their manifests lead to the others
        items += _records(found, record)
    return Removal(model, items, found, absent, root)


def _weights(name: str | None, found: StoreSet, drives: Sequence[Path]) -> list[FileGroup]:
    int8 = int8_folders(name, [*(store.drive for store in found.stores), *drives])
    distinct = {os.path.realpath(folder): folder for folder in int8}.values()
    items = [*map(int8_files, distinct), *map(store_files, found.stores)]
    return [item for item in items if item.files]


def _unused(found: StoreSet, record: known.DriveRecord | None) -> StoreSet:
    """The stores that the model does not run from: copies, or those of an earlier placement."""
    used = find_stores(record.name, ()) if record else found
    if record and not used.stores:  # its drives may be these, mounted under new names
        paths = (store.manifest.last_path for store in found.stores)
        moved = record.model == found.newest.model and set(paths) <= set(record.drives)
        return StoreSet() if moved else found
    members = {member.id for member in (*used.newest.plan.members, *used.newest.leaving)}
    places = {store.manifest.drive: store.drive for store in reversed(used.stores)}

    def is_used(store: Store) -> bool:
        drive = store.manifest.drive
        return drive in members and same_path(store.drive, places.get(drive, store.drive))

    return StoreSet(tuple(store for store in found.stores if not is_used(store)))


def _find(name: str, drives: Sequence[Path]) -> StoreSet:
    found = find_stores(name, drives)
    if found.stores and not store_named(name) and not found.is_named(name):
        raise found.not_named(name, "give that name, or leave the drive out")
    return found


def _absent_drives(found: StoreSet, record: known.DriveRecord | None) -> tuple[str, ...]:
    """The model's drives that are absent.

    The record is preferred to the manifests, which still name drives that an earlier removal
    emptied.
    """
    if not record:
        return found.absent
    absent = (path for path in record.drives if path in found.absent or not found.stores)
    return tuple(path for path in absent if path not in record.emptied)


def _is_record_of(found: StoreSet, record: known.DriveRecord) -> bool:
    drives = (any(same_path(d, store.drive) for store in found.stores) for d in record.drives)
    return bool(found.stores) and record.model == found.newest.model and all(drives)


def _records(found: StoreSet, own: known.DriveRecord | None) -> Iterable[FileGroup]:
    """The records of the model's drives, under any of its names."""
    aliases = [record for record in known.all_records() if _is_record_of(found, record)]
    for name in dict.fromkeys(record.name for record in (*aliases, own) if record):
        path = known.record_file(name)
        yield FileGroup("record of drives", path, [path])


def _page_sums(folders: Sequence[Path]) -> Iterable[FileGroup]:
    """The sums that the data folder has for the weights in a checkpoint and its mirrors."""
    weights = (p for f in folders for p in (*shard_files(f), *deltafin.weight_files(f)))
    with suppress(ModelError):  # a damaged checkpoint must not stop the removal
        if files := [*filter(Path.exists, {Path(sums_path(p, p.stat())) for p in weights})]:
            yield FileGroup("page sums", files[0], files)


def _usage(
    found: StoreSet, root: Path | None, own: known.DriveRecord | None
) -> Iterable[FileGroup]:
    """The usage record, unless another model has the same config, as a fine-tune does."""
    config = found.newest.identity.config if found.stores else None
    if not config and root and (meta := meta_folder(root)):
        config = config_digest(read_json_object(meta / "config.json"))
    for record in known.all_records():
        if record != own and not _is_record_of(found, record):
            with suppress(ModelError):
                other = find_stores(record.name, ())
                if other.stores and other.newest.identity.config == config:
                    return
    if config and (files := list(filter(Path.exists, usage_files(config)))):
        yield FileGroup("usage record", files[0], files)


def _nothing_to_remove(removal: Removal) -> str:
    if removal.absent:
        return (
            f"{removal.name} is on {' and '.join(removal.absent)}, and no store is there: mount "
            f"them, or drop the record with `deltafin-pipe place {removal.name} --forget`"
        )
    if removal.checkpoint:
        return f"deltafin-pipe has written nothing for {removal.name}: {_about_checkpoint(removal)}"
    return f"no model is known as {removal.name}: `deltafin-pipe models` lists them"


def _about_checkpoint(removal: Removal) -> str:
    if hub.is_hub_id(removal.name):
        return (
            "its checkpoint is in the Hub's cache, which other programs share; "
            f"`hf cache rm model/{removal.name}` deletes it"
        )
    return f"its checkpoint in {removal.checkpoint} is yours, and is never deleted"
