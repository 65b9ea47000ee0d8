"""Opening a model: finding its folder and drives, and checking that every byte is there."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deltafin_pipe import hub
from deltafin_pipe.compute.families import load_family
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.errors import InputError, ModelError
from deltafin_pipe.readers.formats import deltafin, shards
from deltafin_pipe.readers.layout import Layout
from deltafin_pipe.readers.placement import Holdings, Placement
from deltafin_pipe.readers.textfiles import read_json_object

ModelName = str | os.PathLike[str]


@dataclass(frozen=True)
class Model:
    name: str  # as the user knows it
    folder: Path  # holds config.json and the tokenizer
    config: dict[str, Any]
    family: Family
    drives: tuple[Drive, ...]
    placement: Placement


def open_model(name: ModelName | None, drives: Sequence[Drive] = ()) -> Model:
    """The model's own folder joins `drives` only if they do not hold everything."""
    _check_drives(drives)
    if name is None:
        name = next((d.path for d in drives if _meta_folder(d.path)), hub.DEMO_MODEL)
    name = os.fspath(name)
    if not hub.is_hub_id(name):
        return _open(name, _local_root(name), drives)
    if root := hub.cached(name):
        try:
            return _open(name, root, drives)
        except _IncompleteError:
            pass  # an interrupted download, or one of the config alone
    root = hub.download(name, hub.SMALL_FILES)
    try:
        return _open(name, root, drives)
    except _IncompleteError:
        return _open(name, hub.download(name, ["model*.safetensors"]), drives)


def read_config(name: ModelName) -> dict[str, Any]:
    """The config alone, from a folder, a config.json or the Hub."""
    name = os.fspath(name)
    if hub.is_hub_id(name) and not name.endswith(".json"):
        root = hub.cached(name) or hub.download(name, ["config.json"])
    elif Path(name).is_file():
        return read_json_object(Path(name))
    else:
        root = _local_root(name)
    return read_json_object(_require_meta(root) / "config.json")


class _IncompleteError(ModelError):
    pass


def _local_root(name: str) -> Path:
    root = Path(name).expanduser().absolute()
    if not root.is_dir():
        raise ModelError(f"{name} is not a folder: give a model's folder or its Hugging Face id")
    return root


def _meta_folder(root: Path) -> Path | None:
    return next((f for f in (root, root / deltafin.META) if (f / "config.json").exists()), None)


def _require_meta(root: Path) -> Path:
    if folder := _meta_folder(root):
        return folder
    raise ModelError(f"{root} has no config.json: give the folder that holds the checkpoint")


def _check_drives(drives: Sequence[Drive]) -> None:
    for drive in drives:
        if not drive.path.is_dir():
            raise InputError(f"drive {drive.path} is not a folder: check that it is mounted")


def _open(name: str, root: Path, drives: Sequence[Drive]) -> Model:
    folder = _require_meta(root)
    config = read_json_object(folder / "config.json")
    family = load_family(config, lambda: shards.dtypes(root))
    layout, drives = family.layout, list(drives)
    holdings = [_scan(drive.path, layout) for drive in drives]
    named = any(drive.path.samefile(root) for drive in drives)
    if not drives or (not named and Placement(layout, holdings).missing()):
        own = _scan(root, layout)
        if own.rows or not drives:
            drives.append(Drive(root))
            holdings.append(own)
    placement = Placement(layout, holdings)
    if missing := placement.missing():
        raise _IncompleteError(_explain(root, layout, missing))
    for drive, held in zip(drives, holdings, strict=True):
        if not held.rows:
            raise InputError(
                f"drive {drive.path} holds none of {name}: check that it is mounted, or fill it "
                "with `deltafin-pipe place`"
            )
    placement.check_agreement()
    return Model(name, folder, config, family, tuple(drives), placement)


def _scan(folder: Path, layout: Layout) -> Holdings:
    holdings = Holdings()
    try:
        shards.scan(folder, layout, holdings)
        deltafin.scan(folder, layout, holdings)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}; check it") from None
    return holdings


def _explain(root: Path, layout: Layout, missing: list[int]) -> str:
    span = layout.describe(missing[0])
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
        f"config.json calls for {span.tensors[0].name}, which no file in {root} holds: use the "
        "config that came with these weights, or download the model again"
    )
