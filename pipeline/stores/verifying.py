"""`verify`: checking every byte of a model's files."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from deltafin_pipe.checkpoint import hub, locks
from deltafin_pipe.checkpoint.finding import StoreSet, find_stores, store_named
from deltafin_pipe.checkpoint.int8.trunk import check_int8_trunk, int8_folders
from deltafin_pipe.checkpoint.local_model import open_local_model
from deltafin_pipe.checkpoint.model import ModelName, check_source, checkpoint_root
from deltafin_pipe.checkpoint.source_changes import SourceChangedError
from deltafin_pipe.compute.families import load_family
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.store.manifest import COPIES, Store, find_store, read_manifest
from deltafin_pipe.stores.faults import Fault, Verification
from deltafin_pipe.stores.hashes import shard_hashes
from deltafin_pipe.stores.origin import local_origin, resolve_origin
from deltafin_pipe.stores.pages import examine_file
from deltafin_pipe.stores.plain_shards import NoHashesError, shard_folders, verify_shards
from deltafin_pipe.stores.repairing import on_the_hub, repair_stores
from deltafin_pipe.util.awake import staying_awake
from deltafin_pipe.util.errors import InputError, ModelError
from deltafin_pipe.util.logs import log
from deltafin_pipe.util.progress import OnProgress, ProgressCounter, Stage, no_stages
from deltafin_pipe.util.textfiles import read_json_object

_THREADS_PER_DRIVE = 2


def verify(
    name: ModelName | None,
    drives: Sequence[Drive] = (),
    *,
    repair: bool = False,
    hashes: bool = False,
    stage: Stage = no_stages,
) -> Verification:
    """Check a model's stores and int8 trunk. A model with no stores is checked as plain shards."""
    name = os.fspath(name) if name else None
    paths = [drive.path for drive in drives]
    plain = [path for path in paths if not find_store(path)]
    found = find_stores(name, paths)
    if name is None and not found.stores and not drives:
        raise InputError("there is nothing to verify: give the MODEL, or its drives with --drive")
    if found.stores and name is not None and not store_named(name) and not found.is_named(name):
        resolve_origin(name, (), found)  # refuses another model
    if len(plain) == len(drives) > 0:  # the named drives replace any remembered stores
        found = StoreSet()
    shards = shard_folders(None if found.stores else name, plain)

    with locks.verifying([store.folder for store in found.stores], repair), staying_awake():
        result = Verification(name or str(paths[0]), [], 0, [], {})
        if found.stores:
            found = find_stores(name, [store.drive for store in found.stores])  # under the lock
            if not found.stores:
                raise InputError(
                    f"{result.model} has just been removed: there is nothing to verify"
                )
            result = _verify_stores(name, found, repair, hashes, stage)
        result.drives += map(str, shards)
        has_int8 = any(map(Path.is_dir, int8_folders(name, list(map(Path, result.drives)))))
        repo = found.newest.name if found.stores else name
        for folder in shards:
            try:
                with stage("Checking hashes") as report:
                    verify_shards(repo, folder, result, report)
            except NoHashesError as error:
                if not (has_int8 or found.stores):  # then nothing at all can be checked
                    raise
                log.warning(str(error))
                result.unchecked.append(str(folder))
        if has_int8 and result.ok:  # a damaged model may not open
            _verify_int8(name, result, repair, stage)
    return result


def _verify_stores(
    name: str | None, found: StoreSet, repair: bool, hashes: bool, stage: Stage
) -> Verification:
    with stage("Verifying") as report:
        findings, size = _examine(found, report)
    paths = [str(store.drive) for store in found.stores]
    result = Verification(found.newest.name, paths, size, findings, {})
    result.findings += _examine_source(name, found)
    if repair:
        repair_stores(name, found, result, stage)
    if hashes and result.ok:
        with stage("Checking hashes") as report:
            _compare_hashes(found, result, report)
    return result


def _verify_int8(name: str | None, result: Verification, repair: bool, stage: Stage) -> None:
    model = open_local_model(name, [Drive(Path(path)) for path in result.drives])
    assert model, "the drives were just read"
    with stage("Verifying the int8 trunk") as report:
        for path, repaired in check_int8_trunk(model, repair, report):
            drive, problem = str(path.parent), "does not match its checksum or its source"
            result.findings.append(Fault(drive, path.name, problem, [], repaired, "int8"))


def _examine(found: StoreSet, report: OnProgress) -> tuple[list[Fault], int]:
    findings = [
        Fault(path, None, "is absent or empty: mount it, or `place --retire` it")
        for path in found.absent
    ]
    newest = found.newest
    findings += [
        Fault(str(store.drive), None, "has missed a later `place`: run that again")
        for store in found.stores
        if store.manifest.serial < newest.serial
        and any(member.id == store.manifest.drive for member in newest.plan.members)
    ]
    files = [(path, store) for store in found.stores for path in store.layer_files()]
    files.sort(key=lambda file: file[0].name)  # so that all drives are busy
    progress = ProgressCounter(report, sum(path.stat().st_size for path, _ in files))
    for store in found.stores:
        findings += _examine_small_files(store)
    with ThreadPoolExecutor(_THREADS_PER_DRIVE * len(found.stores)) as pool:
        try:
            jobs = [pool.submit(examine_file, path, store, progress) for path, store in files]
            findings += filter(None, (job.result() for job in jobs))
        finally:
            progress.stopped = True
    return findings, progress.total


def _examine_source(name: str | None, found: StoreSet) -> Iterator[Fault]:
    """Stores can match their own sums, and not the checkpoint as it is now."""
    if name and not store_named(name) and (root := checkpoint_root(name)):
        try:
            config = read_json_object(found.small_folder() / "config.json")
            check_source(root, load_family(config, lambda: found.newest.dtypes).layout, found)
        except SourceChangedError as error:
            yield Fault(None, error.path, error.problem)
        except ModelError:  # the stores are of another revision, or other findings explain it
            return


def _examine_small_files(store: Store) -> Iterator[Fault]:
    drive, manifest = str(store.drive), store.manifest
    for name in COPIES:
        if not read_manifest(store.folder / name):
            yield Fault(drive, name, "is damaged or missing")
    for name in manifest.small_files:
        if store.small_file(name) is None:
            yield Fault(drive, name, "is damaged or missing")
    if not manifest.complete or manifest.unchecked:
        yield Fault(drive, None, "is not finished: run the same `place` or `pull` again")
        return
    for name in manifest.files:
        if not (store.folder / name).exists():
            yield Fault(drive, name, "is missing")


def _compare_hashes(found: StoreSet, result: Verification, report: OnProgress) -> None:
    manifest = found.newest
    with ExitStack() as stack:
        if manifest.plan.experts is None:
            origin = local_origin(manifest.name, None, (), found)
        elif hub.is_hub_id(manifest.name) and manifest.identity.revision:
            origin = stack.enter_context(on_the_hub(found))[0]
        else:
            raise InputError(
                "the shards' hashes need the other ranks' experts, and this model is not from the "
                "Hub: omit --hashes"
            )
        digests = list(shard_hashes(origin, None, report))
    for shard, digest in digests:
        published = manifest.identity.hashes.get(shard)
        result.hashes[shard] = {"sha256": digest, "published": published}
        if published not in (None, digest):
            problem = "does not match the Hub's SHA-256: place or pull it again on empty drives"
            result.findings.append(Fault(None, shard, problem))
    if not result.hashes:
        raise InputError(
            f"{manifest.name} was not placed from shards, so it has no hashes: omit --hashes"
        )
