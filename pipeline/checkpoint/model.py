"""Opening a model: finding its folder and drives, and checking that every byte is there."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from deltafin_pipe.checkpoint import hub, identity
from deltafin_pipe.checkpoint.finding import (
    StoreSet,
    gather,
    record_with_drive,
    remembered_stores,
    store_named,
)
from deltafin_pipe.checkpoint.source_changes import (
    SourceChangedError,
    changed_since_placing,
    placing_time,
    require_unchanged,
)
from deltafin_pipe.checkpoint.summing import in_parallel, make_sums, unconfirmed
from deltafin_pipe.compute.families import load_family
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.formats import deltafin, shards
from deltafin_pipe.readers.layout import Layout
from deltafin_pipe.readers.placement import Holdings, Placement
from deltafin_pipe.readers.store import layer_file
from deltafin_pipe.readers.store.manifest import Identity
from deltafin_pipe.util.errors import InputError, ModelError
from deltafin_pipe.util.home import user_path
from deltafin_pipe.util.logs import log
from deltafin_pipe.util.progress import ignore_progress
from deltafin_pipe.util.textfiles import read_json_object

_MODELOPT = "hf_quant_config.json"
ModelName = str | os.PathLike[str]
_OTHER_FORMATS = {"*.gguf": "GGUF", "pytorch_model*.bin": "PyTorch's pickled"}


@dataclass(frozen=True)
class Model:
    name: str  # as the user knows it
    folder: Path  # holds config.json and the tokenizer
    config: dict[str, Any]
    family: Family
    drives: tuple[Drive, ...]
    placement: Placement
    experts: tuple[int, ...] | None = None  # a rank's share of each layer's experts; None is all


def open_model(name: ModelName | None, drives: Sequence[Drive] = (), share: bool = False) -> Model:
    """Open a model on `drives`, or else on the drives of its last `place` or `pull`.

    A drive may be absent if the others hold everything. The model's own folder is read too, but
    only if the drives do not. With `share`, stores that were placed with a subset of the experts
    need hold only that subset.
    """
    for count, drive in enumerate(drives):
        if any(drive.path == other.path for other in drives[:count]):
            raise InputError(f"drive {drive.path} is given twice: for more reads, raise readers=")
    name = None if name is None else os.fspath(name)
    if name and not store_named(name) and not checkpoint_root(name):
        name = record.name if (record := record_with_drive(name)) else name  # an absent drive
    lost = {drive: problem for drive in drives if (problem := _problem_of(drive.path))}
    if not lost:
        return _find_and_open(name, drives, share)
    if present := [drive for drive in drives if drive not in lost]:
        with suppress(_IncompleteError):
            model = _find_and_open(name, present, share)
            reported = gather([drive.path for drive in present]).absent
            for drive in (drive for drive in lost if str(drive.path) not in reported):
                log.warning(f"{lost[drive]}: running without it")
            return model
    raise InputError(f"{next(iter(lost.values()))}: check that it is mounted")


def _problem_of(drive: Path) -> str | None:
    """Why a drive cannot be used at all. On Linux, one that was unplugged may stay mounted."""
    try:
        with os.scandir(drive) as entries:
            next(entries, None)
    except (FileNotFoundError, NotADirectoryError):
        return f"drive {drive} is not a folder"
    except OSError as error:
        return f"drive {drive} cannot be read ({error.strerror})"
    return None


def _find_and_open(name: str | None, drives: Sequence[Drive], share: bool) -> Model:
    named = bool(drives)
    if name is not None and (not named or store_named(name)):
        found = remembered_stores(name, [drive.path for drive in drives])
        others = (s.drive for s in found.stores if not any(s.drive == d.path for d in drives))
        drives = [*drives, *map(Drive, others)]
    else:
        found = gather([drive.path for drive in drives])
    if found.stores:
        try:
            return _open_stores(name, found, drives, share)
        except identity.OtherModelError as error:
            if named:
                raise
            raise ModelError(f"{error}, or stop using them with `place {name} --forget`") from None
    if name is None:
        if drives and not any(meta_folder(d.path) or has_weights(d.path) for d in drives):
            raise InputError(
                f"drive {drives[0].path} holds no model: check that it is mounted, or name the "
                "MODEL"
            )
        name = os.fspath(next((d.path for d in drives if meta_folder(d.path)), hub.DEMO_MODEL))
    if found.absent:
        if root := checkpoint_root(name):
            with suppress(_IncompleteError):
                return _open(name, root, drives, found)
        raise ModelError(
            f"{_explain_absent(found)}, or drop the record with `place {name} --forget`"
        )
    if not hub.is_hub_id(name):
        return _open(name, _local_root(name), drives, found)
    if root := hub.cached(name):
        root = hub.with_small_files(name, root)
        with suppress(_IncompleteError):  # an interrupted download, or one of the config alone
            return _open(name, root, drives, found)
    root = hub.download(name, hub.SMALL_FILE_PATTERNS)
    try:
        return _open(name, root, drives, found)
    except _IncompleteError:
        if drives:  # do not download every shard because the drives lack one
            raise
    root = hub.download(name, ["model*.safetensors"])
    in_parallel(make_sums, unconfirmed(shards.shard_files(root)), ignore_progress)
    return _open(name, root, drives, found)


def read_config(name: ModelName) -> dict[str, Any]:
    """The config alone, from a folder, a config.json, stores or the Hub."""
    name = os.fspath(name)
    _refuse_other_formats(user_path(name))
    if Path(name).is_file():
        return _described_config(Path(name))
    if not meta_folder(user_path(name)) and (found := remembered_stores(name)).stores:
        root = found.small_folder()
    elif hub.is_hub_id(name) and not name.endswith(".json"):
        root = hub.cached(name) or hub.download(name, ["config.json", _MODELOPT])
    else:
        root = _local_root(name)
    return _described_config(_require_meta(root) / "config.json")


def _described_config(path: Path) -> dict[str, Any]:
    """NVIDIA's Model Optimizer may name its quantisation only in a file beside the config."""
    config, beside = read_json_object(path), path.with_name(_MODELOPT)
    if path.name == "config.json" and beside.exists() and not config.get("quantization_config"):
        named = read_json_object(beside).get("quantization")
        if isinstance(named, dict) and named.get("quant_algo"):
            config["quantization_config"] = {"quant_method": f"modelopt, as {named['quant_algo']}"}
    return config


def read_family(name: ModelName) -> Family:
    """The family of a model, which is found as by `read_config`."""
    return load_family(read_config(name), lambda: stored_dtypes(os.fspath(name)))


def stored_dtypes(name: str) -> Mapping[str, str]:
    """By tensor, from the shards' headers or the stores. Empty if this machine has neither."""
    if root := checkpoint_root(name):
        return shards.ShardDtypes(root)
    found = None if Path(name).is_file() else remembered_stores(name)
    return found.newest.dtypes if found and found.stores else {}


def checkpoint_root(name: str, revision: str | None = None) -> Path | None:
    """The folder of a checkpoint that is on this machine."""
    root = hub.cached(name, revision) if hub.is_hub_id(name) else user_path(name)
    return root if root and meta_folder(root) else None


def meta_folder(root: Path) -> Path | None:
    return next((f for f in (root, root / deltafin.META) if (f / "config.json").exists()), None)


def scan_in_place(folder: Path, layout: Layout) -> Holdings:
    """What a folder holds as shards or as Deltafin's files."""
    holdings = Holdings()
    try:
        shards.scan(folder, layout, holdings)
        deltafin.scan(folder, layout, holdings)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}; check it") from None
    return holdings


def check_source(root: Path, layout: Layout, found: StoreSet) -> None:
    """Refuse a checkpoint that is not what the stores were made from."""
    manifest, folder = found.newest, meta_folder(root)
    config = read_json_object((folder or found.small_folder()) / "config.json")
    require_same = partial(identity.require_same, manifest.identity, found.stores[0].drive)
    require_same(Identity(identity.config_digest(config), {}), root)
    changed = partial(changed_since_placing, placed_ns=placing_time(found))
    same_files = manifest.stamp and manifest.stamp == identity.stamp(root)
    if not same_files or any(map(changed, shards.shard_files(root))):
        held = scan_in_place(root, layout)
        require_same(identity.identify(config, root, Placement(layout, [held])), root)
        require_unchanged(held, layout, found)


def missing_ranges(placement: Placement, experts: Sequence[int] | None) -> list[int]:
    """The ranges of the trunk, and of `experts` in each layer, that are not held in full."""
    layout = placement.layout
    missing = [index for index in placement.missing() if index < layout.text_ranges]
    if experts is None:
        return missing
    wanted = set(experts)
    return [i for i in missing if i >= layout.expert_ranges or layout.expert_of(i)[1] in wanted]


def explain_missing(root: Path | None, found: StoreSet, layout: Layout, missing: list[int]) -> str:
    span = layout.describe(missing[0])
    if found.absent:
        return _explain_absent(found)
    if found.stores and not (root and found.newest.plan.experts is None and has_weights(root)):
        return _explain_stores(found, span.tensors[0].name)
    root = root or Path()
    if (root / deltafin.META).is_dir():
        return (
            f"{root / deltafin.missing_file(layout, missing[0])} is missing ({len(missing):,} "
            "files in all): finish Deltafin's download, or add the --drive that holds them"
        )
    if file := shards.missing_file(root, span):
        return (
            f"{root / file} is missing: download it with `hf download REPO {file}`, or add the "
            "--drive that holds it"
        )
    return (
        f"config.json calls for {span.tensors[0].name}, which no file in {root} holds: either "
        "the config is another model's, or the weights were saved in a form that is not supported"
    )


class _IncompleteError(ModelError):
    pass


def _local_root(name: str) -> Path:
    root = user_path(name)
    _refuse_other_formats(root)
    if not root.is_dir():
        raise ModelError(f"{name} is not a folder: give a model's folder or its Hugging Face id")
    return root


def _refuse_other_formats(path: Path) -> None:
    """Refuse a file in an unsupported format, or a folder whose only weights are in one."""
    for pattern, kind in _OTHER_FORMATS.items():
        if (next(path.glob(pattern), None) and not has_weights(path)) or (
            fnmatch(path.name, pattern) and not path.is_dir()
        ):
            raise ModelError(
                f"{path} is in {kind} format, which is not supported: use the model's safetensors "
                "checkpoint"
            )


def _require_meta(root: Path) -> Path:
    if folder := meta_folder(root):
        return folder
    raise ModelError(f"{root} has no config.json: give the folder that holds the checkpoint")


def has_weights(root: Path) -> bool:
    return bool(shards.shard_files(root)) or (root / deltafin.META).is_dir()


def _open(name: str, root: Path, drives: Sequence[Drive], found: StoreSet) -> Model:
    folder = _require_meta(root)
    config = read_json_object(folder / "config.json")
    family = load_family(
        config, lambda: shards.ShardDtypes(root, *(drive.path for drive in drives))
    )
    return Model(
        name, folder, config, family, *_scan_drives(name, root, family.layout, drives, found)
    )


def _open_stores(name: str | None, found: StoreSet, drives: Sequence[Drive], share: bool) -> Model:
    manifest, root, named = found.newest, None, True
    found.require_checked()
    if name is None or store_named(name):
        name = manifest.name
    else:
        named = found.is_named(name)
        root = checkpoint_root(name, manifest.identity.revision if named else None)
        if not named and not (root and (has_weights(root) or not hub.is_hub_id(name))):
            raise found.not_named(name, "give that name, or none")
    folder = found.small_folder()
    config = read_json_object(folder / "config.json")
    family = load_family(config, lambda: manifest.dtypes)
    for path in {root, *(drive.path for drive in drives)}:
        if path and (meta_folder(path) or has_weights(path)):
            try:
                check_source(path, family.layout, found)
            except ModelError as error:  # a damaged source does not harm the stores made from it
                if not named or isinstance(error, identity.OtherModelError | SourceChangedError):
                    raise
    if root and not hub.is_hub_id(name):
        folder = _require_meta(root)  # its owner may have mended the chat template since
    experts = manifest.plan.experts if share else None
    drives, placement = _scan_drives(name, root, family.layout, drives, found, experts)
    return Model(name, folder, config, family, drives, placement, experts)


def _scan_drives(
    name: str,
    root: Path | None,
    layout: Layout,
    drives: Sequence[Drive],
    found: StoreSet,
    experts: Sequence[int] | None = None,
) -> tuple[tuple[Drive, ...], Placement]:
    """The drives that hold something, and what they hold."""
    held = [(drive, scan_in_place(drive.path, layout)) for drive in drives]
    in_place, damage = any(holdings.rows for _, holdings in held), []
    for drive, holdings in held:
        if store := found.on(drive.path):
            damage += layer_file.scan(store, layout, holdings)
    empty = [d.path for d, holdings in held if not holdings.rows and not found.on(d.path)]
    held = [(drive, holdings) for drive, holdings in held if holdings.rows]

    placement = Placement(layout, [holdings for _, holdings in held] or [Holdings()])
    missing = missing_ranges(placement, experts)
    if missing and root and not any(drive.path.samefile(root) for drive in drives):
        held.append((Drive(root), scan_in_place(root, layout)))
        placement, in_place = Placement(layout, [holdings for _, holdings in held]), True
        missing = missing_ranges(placement, experts)
    if missing and damage and not found.absent:
        raise ModelError(f"{damage[0]}: run `deltafin-pipe verify --repair`")
    if missing:
        raise _IncompleteError(explain_missing(root, found, layout, missing))
    if empty and len(empty) == len(drives):
        raise InputError(
            f"drive {empty[0]} holds none of {name}: check that it is mounted, or fill it "
            "with `deltafin-pipe place`"
        )
    if in_place:
        placement.check_agreement()
    for path in dict.fromkeys([*map(str, empty), *found.absent]):
        log.warning(f"drive {path} is absent or holds none of {name}: running without it")
    for problem in damage:
        log.warning(f"{problem}: running without it; run `deltafin-pipe verify --repair`")
    return tuple(drive for drive, _ in held), placement


def _explain_absent(found: StoreSet) -> str:
    return (
        f"part of the model is on drive {' and '.join(found.absent)}, which is absent or empty: "
        "mount it, or give each drive's present path with --drive"
    )


def _explain_stores(found: StoreSet, tensor: str) -> str:
    for store in found.stores:
        if not store.manifest.complete:
            return (
                f"the store on {store.drive} is not finished: run the same `deltafin-pipe place` "
                "or `pull` again"
            )
        for name in store.manifest.files:
            if not (store.folder / name).exists():
                return f"{store.folder / name} is missing: run `deltafin-pipe verify --repair`"
    if found.newest.plan.experts is not None:
        return (
            f"{found.stores[0].drive} holds one rank's share of the experts: run it with the "
            "other ranks, or place the whole model"
        )
    return f"no drive holds all of {tensor}: run `deltafin-pipe place` again"
