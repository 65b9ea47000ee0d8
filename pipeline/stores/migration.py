"""Carrying out a plan, a layer at a time.

A layer's old files are deleted only when all of its new ones are safely on their drives, and a
file gets its name only when it is whole. So an interruption at any moment loses no weights.
"""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from deltafin_pipe.checkpoint import known
from deltafin_pipe.checkpoint.finding import same_path
from deltafin_pipe.checkpoint.model import explain_missing, missing_ranges
from deltafin_pipe.readers.store import INT8_FOLDER
from deltafin_pipe.readers.store.layer_file import LayerFile, file_prefix, read_layer_file
from deltafin_pipe.readers.store.manifest import (
    COPIES,
    Manifest,
    Member,
    Plan,
    Store,
    find_store,
    read_manifest,
    store_folder,
)
from deltafin_pipe.stores.origin import Origin
from deltafin_pipe.stores.pages import bad_pages
from deltafin_pipe.stores.planning import Schedule
from deltafin_pipe.stores.sources import Source
from deltafin_pipe.stores.writer import Writer, writing_to
from deltafin_pipe.stores.written import int8_files, store_files
from deltafin_pipe.util.durable import write_atomically
from deltafin_pipe.util.errors import InputError, ModelError
from deltafin_pipe.util.logs import log
from deltafin_pipe.util.progress import OnProgress, ProgressCounter


class PlaceResult(NamedTuple):
    name: str
    plan: Plan
    sizes: list[int]  # of each drive's store
    to_write: list[int]  # what each drive lacked at the start


def _is_intact(path: Path, model: str) -> bool:
    """Whether a layer file has its full size and a good header. Its data is not read."""
    try:
        read_layer_file(path, model)
    except ModelError:
        return False
    return True


def _require_utf8(manifest: Manifest) -> None:
    """A path on Linux may hold any bytes, and a manifest's JSON cannot."""
    try:
        msgspec.json.encode(manifest)
    except UnicodeEncodeError as error:
        raise InputError(f"the name {error.object!a} is not UTF-8: rename it") from None


class Migration:
    """The work of turning what the drives hold now into what a plan gives them."""

    def __init__(self, origin: Origin, planned: Schedule, remember: bool) -> None:
        self._origin, self._plan, self._remember = origin, planned.plan, remember
        found, members = origin.found, planned.plan.members
        self.stores: list[Store] = []
        self.layers: list[list[LayerFile]] = [[] for _ in planned.layers]
        digests = {name: xxh3_64_hexdigest(data) for name, data in origin.small_files.items()}
        staying = {member.id for member in members}
        leaving = tuple(
            Member(store.manifest.drive, str(store.drive), 0)
            for store in found.stores
            if store.manifest.drive not in staying
        )
        for number, member in enumerate(members):
            old = found.on(Path(member.path))
            model = old.manifest.model if old else origin.model
            files = [layer[number]._replace(model=model) for layer in planned.layers]
            for layer, file in zip(self.layers, files, strict=True):
                layer.append(file)
            manifest = Manifest(
                model=model,
                name=origin.name,
                identity=origin.identity,
                stamp=origin.stamp,
                dtypes=origin.dtypes,
                small_files=digests,
                plan=planned.plan,
                serial=found.newest.serial + 1 if found.stores else 1,
                drive=member.id,
                files=tuple(file.name for file in files if len(file.pieces)),
                complete=False,
                leaving=leaving,
            )
            _require_utf8(manifest)
            self.stores.append(Store(Path(member.path), manifest))

        self._lacking = [
            [
                (number, file)
                for number, (store, file) in enumerate(zip(self.stores, layer, strict=True))
                if len(file.pieces) and not _is_intact(store.folder / file.name, file.model)
            ]
            for layer in self.layers
        ]
        sizes, to_write = [origin.small_bytes()] * len(members), [0] * len(members)
        for layer, lacking in zip(self.layers, self._lacking, strict=True):
            for number, file in enumerate(layer):
                sizes[number] += file.size if len(file.pieces) else 0
            for number, file in lacking:
                to_write[number] += file.size
        self.outcome = PlaceResult(origin.name, planned.plan, sizes, to_write)

        self._source = Source(origin)
        if any(to_write) and (
            missing := missing_ranges(self._source.placement, self._plan.experts)
        ):
            raise ModelError(explain_missing(origin.root, found, origin.layout, missing))

    def unwritten_layers(self) -> set[int | None]:
        return {file.layer for lacking in self._lacking for _, file in lacking}

    def begin(self, unchecked: Sequence[str] = ()) -> None:
        """Give every drive its small files and the plan."""
        for store in self.stores:
            with writing_to(store.folder):
                for path in store.abandoned_files():
                    path.unlink()
                for name, data in self._origin.small_files.items():
                    if store.small_file(name) is None:
                        write_atomically(store.folder / name, data)
        self.update(unchecked=tuple(unchecked))
        self._record([*self._plan.members, *self.stores[0].manifest.leaving])

    def update(self, **changes: object) -> None:
        """Change every manifest."""
        self.stores = [s._replace(manifest=replace(s.manifest, **changes)) for s in self.stores]
        for store in self.stores:
            with writing_to(store.folder):
                store.save()

    def write(self, report: OnProgress, retiring: bool = False) -> None:
        """Write each layer's missing files, and then delete its old ones.

        If a layer is about to lose files or a drive, the files that stay are checked first, and any
        damaged one is written again while the other copy still exists.
        """
        steps = []
        for layer, lacking in zip(self.layers, self._lacking, strict=True):
            old, new = self._old_files(layer[0].layer), {number for number, _ in lacking}
            kept = [(n, file) for n, file in enumerate(layer) if len(file.pieces) and n not in new]
            steps.append((lacking, kept if old or retiring else [], old))
        to_check = sum(file.size for _, kept, _ in steps for _, file in kept)
        progress = ProgressCounter(report, sum(self.outcome.to_write) + to_check)
        with Writer(self._source) as writer:
            for lacking, kept, old in steps:
                bad = [(n, file) for n, file in kept if not self._matches_sums(n, file, progress)]
                progress.total += sum(file.size for _, file in bad)
                if files := [(self.stores[n].folder, file) for n, file in (*lacking, *bad)]:
                    writer.write(files, progress.add)
                    log.info("layer written", layer=files[0][1].layer, done=progress.done)
                for path in old:
                    with writing_to(path):
                        path.unlink()

    def _old_files(self, layer: int | None) -> list[Path]:
        return [
            path
            for store in self.stores
            for path in store.layer_files()
            if path.name.startswith(file_prefix(layer)) and path.name not in store.manifest.files
        ]

    def _matches_sums(self, drive: int, file: LayerFile, progress: ProgressCounter) -> bool:
        try:
            return not bad_pages(self.stores[drive].folder / file.name, progress)
        except OSError:
            return False

    def finish(self, retire: Sequence[Path] = ()) -> None:
        self.update(complete=True, leaving=())
        self._record(self._plan.members, retire)
        for path in retire:
            _delete_store(path)

    def _record(self, members: Sequence[Member], retire: Sequence[Path] = ()) -> None:
        if not self._remember:
            return
        paths, before = [member.path for member in members], known.find(self._origin.name)
        known.remember(known.DriveRecord(self._origin.name, self._origin.model, paths))
        if before and self._plan.experts is None:  # ranks on one machine share the record
            _warn_of_unused(before, [*paths, *retire])


def _warn_of_unused(before: known.DriveRecord, accounted_for: Sequence[Path | str]) -> None:
    """Warn of stores that left the record: they take up room, and `models` omits them."""
    for path in before.drives:
        if any(same_path(path, other) for other in accounted_for):
            continue
        manifest = read_manifest(store_folder(Path(path)) / COPIES[0])
        if manifest and manifest.model == before.model:
            log.warning(
                f"the store on {path} is no longer used, and is left as it was: once this command "
                f"has finished, `deltafin-pipe remove {shlex.quote(path)}` deletes it"
            )


def _delete_store(drive: Path) -> None:
    folder = store_folder(drive)
    try:
        if store := find_store(drive):
            int8_files(drive / INT8_FOLDER).delete()
            store_files(store).delete()
        else:
            log.warning(f"drive {drive} has no store, so nothing was deleted there")
    except (OSError, ModelError) as error:
        log.warning(
            f"{folder} is no longer used, but was not deleted ({error}): "
            f"`deltafin-pipe remove {shlex.quote(str(drive))}` does"
        )
