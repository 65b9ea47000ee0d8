"""Downloading a model straight into stores: placing, with the Hub as the source.

Pieces arrive in the stores' order, not the shards', so hashes are checked afterwards, from the
stores. Until then the manifests list the shards as unchecked, and the model does not open.
"""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from fnmatch import fnmatch

from deltafin_pipe.checkpoint import hub, identity
from deltafin_pipe.checkpoint.finding import StoreSet, find_stores
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.formats import shards
from deltafin_pipe.readers.formats.headers import parse_header
from deltafin_pipe.readers.placement import Holdings, Placement
from deltafin_pipe.readers.store.layer_file import file_prefix
from deltafin_pipe.readers.store.manifest import SMALL_FILES, Identity
from deltafin_pipe.stores.hashes import shard_hashes
from deltafin_pipe.stores.migration import Migration, PlaceResult
from deltafin_pipe.stores.origin import (
    CONFIG,
    Origin,
    describe,
    header_path,
    is_small_file,
    origin_among,
    parse_config,
    settle_identity,
)
from deltafin_pipe.stores.placing import check_targets, choose_targets, preparing
from deltafin_pipe.stores.planning import PlaceOptions, make_plan
from deltafin_pipe.stores.remote import Repository
from deltafin_pipe.stores.sources import Source
from deltafin_pipe.util.errors import InputError, ModelError
from deltafin_pipe.util.logs import log
from deltafin_pipe.util.progress import OnProgress, Stage, no_stages


def pull(
    repo: str,
    drives: Sequence[Drive] = (),
    options: PlaceOptions | None = None,
    *,
    revision: str | None = None,
    dry_run: bool = False,
    check_share: bool = True,
    stage: Stage = no_stages,
) -> PlaceResult:
    """Download `repo` into stores. Without `revision`, existing stores keep their commit.

    Checking the hashes of one rank's share means downloading the other ranks' experts too. With
    `check_share` off, a share is not checked.
    """
    if not hub.is_hub_id(repo):
        raise InputError(
            f"{repo} is not a Hugging Face id such as {hub.DEMO_MODEL}: for a folder, use "
            "`deltafin-pipe place`"
        )
    named, options = [drive.path for drive in drives], options or PlaceOptions()
    check_targets(named)
    found = find_stores(repo, named)
    targets = choose_targets(found, drives, (), ())
    with preparing(found, targets, (), options, dry_run):
        found = find_stores(repo, named)  # as they are under the lock
        if revision is None and found.stores and found.is_named(repo):
            revision = found.newest.identity.revision
        with closing(Repository(repo, revision)) as repository:

            def resolve(found: StoreSet) -> Origin:
                origin = remote_origin(repository, found)
                if not dry_run:
                    _require_published(origin, repository, stage)
                return origin

            origin = origin_among(found, targets, resolve)
            migration = Migration(origin, make_plan(origin, targets, options), remember=True)
            if dry_run:
                return migration.outcome
            layers = layers_by_shard(origin, repository)
            unchecked = _to_check(origin, migration, layers, check_share)
            migration.begin(unchecked)
            with stage("Downloading") as report:
                migration.write(report)
            if unchecked:
                with stage("Checking hashes") as report:
                    _check_download(origin, migration, layers, unchecked, report)
        migration.finish()
        return migration.outcome


def remote_origin(repository: Repository, found: StoreSet) -> Origin:
    repo, names = repository.repo, list(filter(is_small_file, repository.files))
    if "config.json" not in names:
        raise ModelError(f"{repo} has no config.json: check the name")
    files = _shard_names(repository)
    with ThreadPoolExecutor(6) as pool:
        try:
            contents = list(pool.map(repository.small_file, names))
            texts = dict(zip(files, pool.map(repository.header, files), strict=True))
            hashes = dict(zip(files, pool.map(repository.sha256, files), strict=True))
        except BaseException:
            repository.stop()
            raise
    small = {f"{SMALL_FILES}/{name}": data for name, data in zip(names, contents, strict=True)}
    small |= {header_path(name): text for name, text in texts.items()}
    headers = {name: parse_header(text, f"{name} of {repo}") for name, text in texts.items()}
    origin = describe(repo, small, headers, found)
    origin.remote, layout = repository, origin.layout
    held = repository.holdings = Holdings()

    files = [name for name in files if header_path(name) in origin.small_files]
    for name in files:
        number = held.add_file(name)
        for index, size, offset in shards.locate(headers[name], layout, f"{name} of {repo}"):
            held.add(index, 0, size, number, offset)
    placement = Placement(layout, [held])
    if missing := placement.missing():
        raise ModelError(
            f"no shard of {repo} holds {layout.describe(missing[0]).tensors[0].name}, which its "
            "config.json calls for: check the revision"
        )

    def read(index: int, start: int, stop: int) -> bytes:
        extent = placement.extents(index)[0]
        return repository.read(held.files[extent.file], extent.offset + start, stop - start)

    ours = Identity(
        identity.config_digest(parse_config(small[CONFIG], repo)),
        identity.probe(layout, identity.few_probes(layout), read),
        repository.commit,
        {name: digest for name in files if (digest := hashes[name])},
    )
    theirs = [store.manifest.identity for store in found.stores]
    for store, other in zip(found.stores, theirs, strict=True):
        # Within one revision, a probe that differs can only have been damaged in transit.
        if other.revision != ours.revision:
            identity.require_same(other, store.drive, ours, repo)
    settle_identity(origin, [*theirs, ours])
    return origin


def _shard_names(repository: Repository) -> list[str]:
    names = sorted(n for n in repository.files if fnmatch(n, "model*.safetensors") and "/" not in n)
    series = {re.sub(r"\d+-of", "", name) for name in names}
    if len(series) != 1 and shards.INDEX in repository.files:  # only if needed: K3's is 60 MB
        index = parse_config(repository.small_file(shards.INDEX), shards.INDEX).get("weight_map")
        listed = set(map(str, index.values())) if isinstance(index, dict) else set()
        names = sorted(n for n in repository.files if n in listed and "/" not in n)
    elif "model.safetensors" in names:
        names = ["model.safetensors"]
    if not names:
        raise ModelError(f"{repository.repo} has no safetensors weights: check the name")
    return names


def layers_by_shard(origin: Origin, repository: Repository) -> dict[str, set[int | None]]:
    layout, held = origin.layout, repository.holdings
    layer_of = {index: span.layer for index, span in layout.tensor_ranges()}
    layers: dict[str, set[int | None]] = {name: set() for name in held.files}
    for index, _, _, file, _ in held.rows:
        layer = layer_of[index] if index in layer_of else layout.expert_of(index)[0]
        layers[held.files[file]].add(layer)
    return layers


def _require_published(origin: Origin, repository: Repository, stage: Stage) -> None:
    """Refuse stores that were placed from a folder, unless they match the Hub's hashes."""
    stores, held = origin.found.stores, repository.holdings
    names = set(origin.identity.hashes).difference(*(s.manifest.identity.hashes for s in stores))
    if not stores or not names:
        return
    missing = set(Source(origin, stores_only=True).placement.missing())
    names -= {held.files[file] for index, _, _, file, _ in held.rows if index in missing}
    with stage("Checking hashes") as report:
        for name, digest in shard_hashes(origin, names, report):
            if digest != origin.identity.hashes[name]:
                raise identity.OtherModelError(
                    f"{stores[0].drive} holds another model or revision than {repository.repo} "
                    f"({name} differs): keep each on drives or in folders of its own"
                )


def _to_check(
    origin: Origin, migration: Migration, layers: dict[str, set[int | None]], check_share: bool
) -> list[str]:
    unwritten = migration.unwritten_layers()
    names = {name for name, held in layers.items() if held & unwritten}
    names.update(name for store in origin.found.stores for name in store.manifest.unchecked)
    if names and migration.outcome.plan.experts is not None and not check_share:
        log.warning("this share is not checked against the Hub's hashes: `verify --hashes` can")
        return []
    if unknown := sorted(names - origin.identity.hashes.keys()):
        log.warning(f"the Hub gives no hash for {unknown[0]}, so its download is not checked")
    return sorted(names.intersection(origin.identity.hashes))


def _check_download(
    origin: Origin,
    migration: Migration,
    layers: dict[str, set[int | None]],
    unchecked: list[str],
    report: OnProgress,
) -> None:
    written = replace(origin, found=StoreSet(tuple(migration.stores)))
    left = list(unchecked)
    for name, digest in shard_hashes(written, unchecked, report):
        if digest == origin.identity.hashes[name]:
            left.remove(name)
            migration.update(unchecked=tuple(left))
    if not left:
        return
    prefixes = tuple(file_prefix(layer) for name in left for layer in layers[name])
    for store in (*migration.stores, *(s for s in origin.found.stores if s.manifest.unchecked)):
        for path in store.layer_files():
            if path.name.startswith(prefixes):
                path.unlink()
    raise ModelError(
        f"{', '.join(left)} did not match the Hub's SHA-256, and was discarded: run this again "
        "to fetch that part anew"
    )
