"""`verify --repair`: writing a store's damaged files again."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress

from msgspec.structs import replace

from deltafin_pipe.checkpoint import hub
from deltafin_pipe.checkpoint.finding import StoreSet, store_named
from deltafin_pipe.checkpoint.model import checkpoint_root
from deltafin_pipe.readers.store.layer_file import file_prefix
from deltafin_pipe.readers.store.manifest import COPIES, Store
from deltafin_pipe.stores.faults import Fault, Verification
from deltafin_pipe.stores.hashes import shard_hashes
from deltafin_pipe.stores.origin import Origin, local_origin
from deltafin_pipe.stores.pages import examine_file
from deltafin_pipe.stores.sources import Source
from deltafin_pipe.stores.striping import layers_of, stripe_layer
from deltafin_pipe.stores.writer import Writer, writing_to
from deltafin_pipe.util import durable
from deltafin_pipe.util.errors import ModelError
from deltafin_pipe.util.progress import OnProgress, ProgressCounter, Stage


def repair_stores(name: str | None, found: StoreSet, result: Verification, stage: Stage) -> None:
    """Rewrite damaged files: from the other stores, or else the checkpoint, or else the Hub."""
    manifest, note = found.newest, ""
    if name is None or store_named(name):
        name = manifest.name
    with stage("Repairing") as report:
        for root in dict.fromkeys([None, checkpoint_root(name, manifest.identity.revision)]):
            with suppress(ModelError):
                if _damaged(found, result):
                    _repair_from(local_origin(manifest.name, root, (), found), result, report)
    if _damaged(found, result) and hub.is_hub_id(manifest.name) and manifest.identity.revision:
        try:
            _download(found, result, stage)
        except ModelError as error:
            note = f"; {error}"
    for _, fault in _damaged(found, result):
        fault.problem += f", and no intact copy was found{note}"


def _damaged(found: StoreSet, result: Verification) -> list[tuple[Store, Fault]]:
    stores = {str(store.drive): store for store in found.stores}
    left = (fault for fault in result.findings if fault.file and not fault.repaired)
    return [(stores[fault.drive], fault) for fault in left if fault.drive in stores]


def _repair_from(origin: Origin, result: Verification, report: OnProgress) -> None:
    with Writer(Source(origin)) as writer:
        for store, fault in _damaged(origin.found, result):
            with suppress(ModelError):
                fault.repaired = _rewrite(origin, writer, store, str(fault.file), report)


@contextmanager
def on_the_hub(found: StoreSet) -> Iterator[tuple[Origin, dict[str, set[int | None]]]]:
    """The stores' revision on the Hub as an origin, and the layers that each shard holds."""
    from deltafin_pipe.stores.pulling import layers_by_shard, remote_origin
    from deltafin_pipe.stores.remote import Repository

    with closing(Repository(found.newest.name, found.newest.identity.revision)) as repository:
        origin = remote_origin(repository, found)
        yield origin, layers_by_shard(origin, repository)


def _download(found: StoreSet, result: Verification, stage: Stage) -> None:
    """Repair from the Hub, and check the shards that were used against their published hashes.

    Downloaded bytes get fresh page sums even if they are wrong, so the manifests list those shards
    as unchecked meanwhile, which keeps the model from opening.
    """
    damaged = _damaged(found, result)
    with on_the_hub(found) as (origin, layers_of_shard):
        published = origin.identity.hashes
        shards = {
            shard: files
            for shard, layers in layers_of_shard.items()
            if shard in published
            and (prefixes := tuple(map(file_prefix, layers)))
            and (files := [(s, f) for s, f in damaged if str(f.file).startswith(prefixes)])
        }
        origin.found = StoreSet(tuple(_save_manifest(store, shards) for store in found.stores))
        with stage("Downloading") as report:
            _repair_from(origin, result, report)
        fetched = [shard for shard, files in shards.items() if any(f.repaired for _, f in files)]
        with stage("Checking hashes") as report:
            digests = dict(shard_hashes(origin, fetched, report))
    wrong = [shard for shard in fetched if digests[shard] != published[shard]]
    for store, fault in (file for shard in wrong for file in shards[shard]):
        if fault.repaired:
            (store.folder / str(fault.file)).unlink()
            fault.repaired = False
    for store in found.stores:
        _save_manifest(store)
    if wrong:
        raise ModelError(f"what came of {wrong[0]} did not match the Hub's SHA-256")


def _save_manifest(store: Store, unchecked: Iterable[str] = ()) -> Store:
    shards = tuple(sorted({*store.manifest.unchecked, *unchecked}))
    store = store._replace(manifest=replace(store.manifest, unchecked=shards))
    with writing_to(store.folder):
        store.save()
    return store


def _rewrite(origin: Origin, writer: Writer, store: Store, name: str, report: OnProgress) -> bool:
    manifest = store.manifest
    with writing_to(store.folder):
        if name in COPIES:
            store.save()
            return True
        if name in origin.small_files:
            durable.write_atomically(store.folder / name, origin.small_files[name])
            return store.small_file(name) is not None
    number = [member.id for member in manifest.plan.members].index(manifest.drive)
    for layer in layers_of(origin.layout):
        if name.startswith(file_prefix(layer)):
            file = stripe_layer(origin.layout, manifest.plan, manifest.model, layer)[number]
            if file.name == name:
                writer.write([(store.folder, file)], ProgressCounter(report, file.size).add)
                checking = ProgressCounter(report, file.size)
                return not examine_file(store.folder / name, store, checking)
    return False
