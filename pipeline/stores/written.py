"""The files that deltafin-pipe wrote in a folder, told from any that the user keeps there."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from deltafin_pipe.checkpoint.int8.part import is_ours
from deltafin_pipe.readers.store.checksums import sums_places
from deltafin_pipe.readers.store.manifest import COPIES, HEADERS, SMALL_FILES, Store
from deltafin_pipe.util.durable import PARTIAL

_INT8_FILE = re.compile(r"(head|layer-\d{3,})\.(safetensors|sums(\.[0-9a-f]{8})?)")


class FileGroup(NamedTuple):
    """Files that deltafin-pipe wrote, in the order in which they are deleted."""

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

    def delete(self, emptied: Callable[[], None] = lambda: None) -> None:
        """Delete the files, and then the folders that they leave empty.

        A store's manifests go last, so that a half-deleted store is still recognized. `emptied` is
        called just before.
        """
        manifests = [file for file in self.files if file in map(self.path.joinpath, COPIES)]
        for file in self.files:
            if file not in manifests:
                file.unlink(missing_ok=True)
        if manifests:
            _remove_if_empty(self.path / SMALL_FILES)
            _remove_if_empty(self.path / HEADERS)
            emptied()
        for file in manifests:
            file.unlink(missing_ok=True)
        _remove_if_empty(self.path)


def store_files(store: Store) -> FileGroup:
    return FileGroup("store", store.folder, store.own_files())


def int8_files(folder: Path) -> FileGroup:
    """The int8 trunk's files in `folder`, recognized by their content as well as their names.

    Names are not enough, because the folder may be inside a checkpoint, or a link to any folder.
    """
    paths = (path for path in sorted(folder.glob("*")) if not path.is_dir())
    named = (path for path in paths if _INT8_FILE.fullmatch(path.name.removesuffix(PARTIAL)))
    files = [path for path in named if path.suffix == PARTIAL or is_ours(path)]
    private = (sums_places(file)[1] for file in files if file.suffix == ".safetensors")
    lock = [path for path in [folder / ".lock"] if path.is_file() and not path.stat().st_size]
    return FileGroup("int8 trunk", folder, [*filter(Path.exists, private), *files, *lock])


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        # Finder leaves one wherever it has looked.
        if not folder.is_symlink() and os.listdir(folder) == [".DS_Store"]:
            (folder / ".DS_Store").unlink()
        folder.rmdir()
