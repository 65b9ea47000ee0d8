"""`place`: choosing the drives for a model, locking them, and moving the model onto them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from deltafin_pipe.checkpoint import locks
from deltafin_pipe.checkpoint.finding import StoreSet, find_stores, same_path
from deltafin_pipe.checkpoint.identity import OtherModelError
from deltafin_pipe.checkpoint.model import ModelName, meta_folder
from deltafin_pipe.checkpoint.summing import in_parallel, make_sums, unconfirmed
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.store.manifest import find_store, store_folder
from deltafin_pipe.stores.migration import Migration, PlaceResult
from deltafin_pipe.stores.origin import Origin, origin_among, resolve_origin
from deltafin_pipe.stores.planning import PlaceOptions, make_plan
from deltafin_pipe.stores.volumes import volume_problem
from deltafin_pipe.stores.writer import writing_to
from deltafin_pipe.util.awake import staying_awake
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.logs import log
from deltafin_pipe.util.progress import Stage, no_stages


def place(
    name: ModelName | None,
    drives: Sequence[Drive] = (),
    options: PlaceOptions | None = None,
    *,
    add: Sequence[Drive] = (),
    retire: Sequence[Path] = (),
    sources: Sequence[Path] = (),
    dry_run: bool = False,
    remember: bool = True,
    stage: Stage = no_stages,
) -> PlaceResult:
    """Stripe a model over `drives` (by default its present ones), plus `add`, less `retire`.

    `sources` are more folders to read from. With `remember` off, runs will need the drives named.
    """
    name, options = None if name is None else os.fspath(name), options or PlaceOptions()
    named = [drive.path for drive in (*drives, *add)]
    check_targets(named)
    for path in sources:
        if not path.is_dir():
            raise InputError(f"{path} is not a folder: check that it is mounted")
    found = find_stores(name, [*named, *retire, *sources])
    targets = choose_targets(found, drives, add, retire)
    with preparing(found, targets, retire, options, dry_run):
        found = find_stores(name, [*named, *retire, *sources])  # as they are under the lock
        origin = origin_among(found, targets, partial(resolve_origin, name, sources))
        origin.found.require_downloaded()
        for path in retire:
            if found.on(path) and not origin.found.on(path):
                raise OtherModelError(f"drive {path} holds another model: omit --retire")
        migration = Migration(origin, make_plan(origin, targets, options, retire), remember)
        if not dry_run:
            _confirm_source(origin, stage)
            migration.begin()
            with stage("Placing") as report:
                migration.write(report, retiring=any(map(found.on, retire)))
            migration.finish(retire)
        return migration.outcome


def _confirm_source(origin: Origin, stage: Stage) -> None:
    """Compare shards with their published hashes first, or a bad bit would get a good page sum."""
    files = [] if origin.found.stores else [path for held in origin.in_place for path in held.files]
    if paths := unconfirmed(files):
        with stage("Checking hashes") as report:
            in_parallel(make_sums, paths, report)


def check_targets(paths: Sequence[Path]) -> None:
    for number, path in enumerate(paths):
        if not (path.is_dir() or (not path.exists() and path.parent.is_dir())):
            raise InputError(f"drive {path} is not a folder: check that it is mounted")
        if any(same_path(path, other) for other in paths[:number]):
            raise InputError(f"drive {path} is given twice: give it once")
        if meta_folder(path):
            raise InputError(
                f"drive {path} is a checkpoint's own folder, which is never changed: give "
                "another folder on that drive"
            )
        find_store(path)  # raises if the manifest is damaged: the store may be another model's


def choose_targets(
    found: StoreSet, drives: Sequence[Drive], add: Sequence[Drive], retire: Sequence[Path]
) -> list[Drive]:
    def among(path: Path | str, others: Sequence[Path]) -> bool:
        return any(same_path(path, other) for other in others)

    for drive in add:
        if among(drive.path, retire):
            raise InputError(f"drive {drive.path} is both added and retired: choose one")
    if not drives and found.stores:
        places = {store.manifest.drive: store.drive for store in found.stores}
        kept = []
        for member in found.newest.plan.members:
            path = places.get(member.id, Path(member.path))
            if among(path, [*retire, *(drive.path for drive in add)]):
                continue
            if member.id not in places:  # writing to an empty mount point fills the system disk
                raise InputError(
                    f"drive {path} is absent or empty: mount it, name every drive with --drive "
                    "to fill it again, or give it up with --retire"
                )
            kept.append(Drive(path))
        drives = kept
    targets = [drive for drive in (*drives, *add) if not among(drive.path, retire)]
    if not targets:
        raise InputError("there is no drive to hold the model: give one or more with --drive")
    return targets


@contextmanager
def preparing(
    found: StoreSet,
    targets: Sequence[Drive],
    retire: Sequence[Path],
    options: PlaceOptions,
    dry_run: bool,
) -> Iterator[None]:
    """Warn of unsuitable volumes, and keep other commands off the drives.

    Stores that are `found` on other drives may be read, so they must not be moved or removed.
    A rank does not lock those stores, because another rank on this machine may be placing its own
    share in them. What a rank cannot read from them, it reads from the source.
    """
    for drive in targets:
        if problem := volume_problem(drive.path):
            log.warning(": ".join(problem))
    folders = [] if dry_run else [store_folder(drive.path) for drive in targets]
    for folder in folders:
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
    retiring = [] if dry_run else list(map(store_folder, retire))
    changed = [*folders, *retiring]
    others = found.stores if options.experts is None else ()
    read = [s.folder for s in others if not any(same_path(s.drive, f) for f in changed)]
    with locks.changing(changed), locks.keeping(read), staying_awake():
        try:
            yield
        finally:
            for folder in folders:
                with suppress(OSError):
                    folder.rmdir()  # if nothing was written
