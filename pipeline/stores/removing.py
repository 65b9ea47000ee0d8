"""Deleting what we wrote for a model. Files go by name, so whatever else is there stays."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from deltafin_pipe.checkpoint import hub, known, locks
from deltafin_pipe.checkpoint.finding import StoreSet, find_stores, same_path, store_named
from deltafin_pipe.checkpoint.identity import config_digest
from deltafin_pipe.checkpoint.int8.trunk import int8_folders
from deltafin_pipe.checkpoint.model import checkpoint_root, meta_folder
from deltafin_pipe.checkpoint.usage import usage_files
from deltafin_pipe.readers.store.checksums import sums_places
from deltafin_pipe.readers.store.manifest import COPIES, HEADERS, SMALL_FILES, Store
from deltafin_pipe.readers.util.durable import PARTIAL
from deltafin_pipe.readers.util.errors import InputError, ModelError
from deltafin_pipe.readers.util.textfiles import read_json_object

_LAYER_FILE = re.compile(r"(outer|layer-\d+)-[0-9a-f]{16}\.safetensors")
_INT8_FILE = re.compile(r"(head|layer-\d+)\.(safetensors|sums(\.[0-9a-f]{8})?)|\.lock")


class Item(NamedTuple):
    """Files of ours, in the order in which they are deleted."""

    kind: str
    path: Path  # the folder that has them, or the first of them
    files: list[Path]

    @property
    def size(self) -> int:
        size = 0
        for file in self.files:
            with suppress(OSError):  # a running command may have moved it
                size += file.lstat().st_size
        return size

    def delete(self) -> None:
        """Folders go too, if nothing else is in them."""
        for file in self.files:
            file.unlink(missing_ok=True)
        for folder in (self.path / SMALL_FILES, self.path / HEADERS, self.path):
            with suppress(OSError):
                if os.listdir(folder) == [".DS_Store"]:  # Finder leaves one wherever it has looked
                    (folder / ".DS_Store").unlink()
                folder.rmdir()


class Removal(NamedTuple):
    name: str
    items: list[Item]
    absent: tuple[str, ...]  # drives whose stores are out of reach
    checkpoint: Path | None  # which is not ours, and stays


def store_item(store: Store) -> Item:
    """The manifest goes last, so that what an interruption leaves is still known to be ours."""
    names = (*store.manifest.small_files, *COPIES)
    small = (store.folder / f"{name}{end}" for name in names for end in (PARTIAL, ""))
    files = [*_matching(store.folder, _LAYER_FILE), *filter(os.path.lexists, small)]
    return Item("store", store.folder, files)


def int8_item(folder: Path) -> Item:
    files = _matching(folder, _INT8_FILE)
    private = (sums_places(file)[1] for file in files if file.suffix == ".safetensors")
    return Item("int8 trunk", folder, [*filter(Path.exists, private), *files])


def _matching(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [p for p in sorted(folder.glob("*")) if pattern.fullmatch(p.name.removesuffix(PARTIAL))]


def remove(name: str, drives: Sequence[Path], confirm: Callable[[Removal], bool]) -> Removal | None:
    """None if `confirm` declined. `drives` are for stores that are not where they were placed."""
    found = _find(name, drives)
    model = found.newest.name if found.stores and store_named(name) else name
    record = known.recall(model)
    places = [store.drive for store in found.stores]
    int8 = list(filter(Path.is_dir, int8_folders(model, places)))
    with locks.changing([*(store.folder for store in found.stores), *int8]):
        found = _find(name, drives)  # as they are under the lock
        absent = _out_of_reach(found, record)
        items = [*map(int8_item, int8), *map(store_item, found.stores)]
        root = checkpoint_root(model)
        if not absent:
            items += _records(found, root, record)
        removal = Removal(model, [item for item in items if item.files], absent, root)
        if not removal.items:
            raise InputError(_nothing_to_remove(removal))
        if not confirm(removal):
            return None
        for item in removal.items:
            try:
                item.delete()
            except OSError as error:
                raise InputError(
                    f"cannot delete {error.filename} ({error.strerror}): check the drive, and run "
                    "this again"
                ) from None
        if record and absent:
            known.remember(known.Known(record.name, record.model, list(absent)))
    return removal


def _find(name: str, drives: Sequence[Path]) -> StoreSet:
    found = find_stores(name, drives)
    if found.stores and not store_named(name) and not found.is_named(name):
        raise ModelError(
            f"drive {found.stores[0].drive} holds another model, {found.newest.name}, and not "
            f"{name}: give that name, or leave the drive out"
        )
    return found


def _out_of_reach(found: StoreSet, record: known.Known | None) -> tuple[str, ...]:
    """The manifests still name drives that an earlier removal has emptied. The record does not."""
    if not record:
        return found.absent
    return tuple(path for path in record.drives if path in found.absent or not found.stores)


def _records(found: StoreSet, root: Path | None, own: known.Known | None) -> Iterable[Item]:
    """Those in the data folder. Models with one config, such as fine-tunes, share their usage."""
    config = found.newest.identity.config if found.stores else None
    if not config and root and (meta := meta_folder(root)):
        config = config_digest(read_json_object(meta / "config.json"))
    for record in known.everything():
        drives = (any(same_path(d, store.drive) for store in found.stores) for d in record.drives)
        if record == own or (found.stores and record.model == found.newest.model and all(drives)):
            path = known.record_file(record.name)
            yield Item("record of drives", path, [path])
            continue
        with suppress(ModelError):
            other = find_stores(record.name, ())
            if other.stores and other.newest.identity.config == config:
                config = None
    if config and (files := list(filter(Path.exists, usage_files(config)))):
        yield Item("usage record", files[0], files)


def _nothing_to_remove(removal: Removal) -> str:
    if removal.absent:
        return (
            f"{removal.name} is on {' and '.join(removal.absent)}, and no store is there: mount "
            f"them, or drop the record with `deltafin-pipe place {removal.name} --forget`"
        )
    if removal.checkpoint:
        return f"deltafin-pipe has written nothing for {removal.name}: {about_checkpoint(removal)}"
    return f"no model is known as {removal.name}: `deltafin-pipe models` lists them"


def about_checkpoint(removal: Removal) -> str:
    if hub.is_hub_id(removal.name):
        return (
            "its checkpoint is in the Hub's cache, which other programs share; "
            f"`hf cache rm model/{removal.name}` deletes it"
        )
    return f"its checkpoint in {removal.checkpoint} is yours, and is never deleted"
