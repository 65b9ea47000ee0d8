"""Finding or making a model's int8 trunk, and putting it in the exact one's place."""

import copy
import dataclasses
import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from deltafin_pipe.checkpoint.int8.part import Part
from deltafin_pipe.checkpoint.int8.quantize import int8_layout
from deltafin_pipe.checkpoint.model import Model
from deltafin_pipe.checkpoint.tensorfiles import Report
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.layout import Layout, Weight
from deltafin_pipe.readers.placement import Holdings, Placement
from deltafin_pipe.readers.util.durable import PARTIAL, free_bytes
from deltafin_pipe.readers.util.errors import InputError
from deltafin_pipe.readers.util.home import home
from deltafin_pipe.readers.util.logs import log
from deltafin_pipe.readers.util.units import format_size

FOLDER = "trunk-int8"


def with_int8_trunk(model: Model, report: Report = lambda done, total: None) -> Model:
    """`report` counts bytes written, and is called only if some of the trunk has to be made."""
    layout = int8_layout(model.family.layout)
    parts = _parts(model.placement, layout)
    if not parts:
        return model
    private = home() / FOLDER / xxhash.xxh3_64_hexdigest(os.fsencode(model.folder.resolve()))
    folders = [*(drive.path / FOLDER for drive in model.drives), private]
    copies = {part: [f for f in folders if part.is_at(f / part.name)] for part in parts}
    if missing := [part for part in parts if not copies[part]]:
        folder = _choose_folder(folders, missing)
        _make(folder, missing, report)
        copies |= {part: [folder] for part in missing}

    drives, holdings = list(model.drives), model.placement.holdings(layout)
    owners = {folder: number for number, folder in enumerate(folders)}
    if any(private in found for found in copies.values()):
        disk = private.stat().st_dev
        same = [n for n, drive in enumerate(drives) if drive.path.stat().st_dev == disk]
        if same:
            owners[private] = same[0]
        else:
            drives.append(Drive(private))
            holdings.append(Holdings())
    for part, found in copies.items():
        for folder in found:
            held = holdings[owners[folder]]
            file = held.add_file(folder / part.name)
            for tensor, offset in part.offsets.items():
                held.add(layout.range_of(tensor), 0, tensor.nbytes, file, offset)
    family = copy.copy(model.family)
    family.layout = layout
    placement = Placement(layout, holdings)
    return dataclasses.replace(model, family=family, drives=tuple(drives), placement=placement)


def _parts(source: Placement, layout: Layout) -> list[Part]:
    files: dict[str, list[Weight]] = {}
    for weight in layout.trunk.values():
        if weight != source.layout.trunk[weight.name]:
            stem = "head" if weight.layer is None else f"layer-{weight.layer:03}"
            files.setdefault(f"{stem}.safetensors", []).append(weight)
    return [Part(name, weights, source) for name, weights in files.items()]


def _choose_folder(folders: Sequence[Path], missing: Sequence[Part]) -> Path:
    """Where the work began, or else the first drive with room, or else the last of `folders`."""
    needed = sum(part.size for part in missing)
    usable = [*filter(_may_write, folders[:-1]), folders[-1]]
    room = {folder: free_bytes(folder) + _outdated_bytes(folder, missing) for folder in usable}
    for folder in sorted(usable, key=lambda folder: not folder.is_dir()):
        if room[folder] >= needed:
            return folder
    most = max(room, key=room.__getitem__)
    raise InputError(
        f"the int8 trunk needs {format_size(needed)}, and the most room is "
        f"{format_size(room[most])}, in {most}: free some space, or use --trunk exact"
    )


def _may_write(folder: Path) -> bool:
    if any(name.startswith("models--") for name in folder.resolve().parts):
        return False  # the Hub's cache belongs to its client
    nearest = folder if folder.exists() else folder.parent
    # Root may write anywhere, but should respect a folder that was made read-only.
    return nearest.is_dir() and os.access(nearest, os.W_OK) and bool(nearest.stat().st_mode & 0o222)


def _outdated_bytes(folder: Path, missing: Sequence[Part]) -> int:
    paths = [*(folder / part.name for part in missing), *folder.glob(f"*{PARTIAL}")]
    return sum(path.stat().st_size for path in paths if path.is_file())


def _make(folder: Path, parts: Sequence[Part], report: Report) -> None:
    done, total = 0, sum(part.data_bytes for part in parts)

    def advance(size: int) -> None:
        nonlocal done
        done += size
        report(done, total)

    log.info("making the int8 trunk", folder=str(folder), bytes=total)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _alone_in(folder):
            for part in parts:
                path = folder / part.name
                if part.is_at(path):  # another process made it while this one waited
                    advance(part.data_bytes)
                else:
                    path.unlink(missing_ok=True)
                    part.write(path, advance)
    except OSError as error:
        raise InputError(
            f"cannot write the int8 trunk to {folder} ({error.strerror}): check that disk and run "
            "again, which keeps the finished layers, or use --trunk exact"
        ) from None


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    with open(folder / ".lock", "ab") as lock:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
