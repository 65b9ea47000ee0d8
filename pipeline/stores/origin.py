"""A model that is to be placed: its layout, its identity, and the places that hold it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import msgspec
from xxhash import xxh3_64_hexdigest

from deltafin_pipe.checkpoint import hub, identity, known
from deltafin_pipe.checkpoint.finding import StoreSet, store_named
from deltafin_pipe.checkpoint.identity import OtherModelError
from deltafin_pipe.checkpoint.model import checkpoint_root, meta_folder, scan_in_place
from deltafin_pipe.checkpoint.source_changes import require_unchanged
from deltafin_pipe.compute.families import load_family
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.formats import deltafin, shards
from deltafin_pipe.readers.formats.headers import Header, parse_header, read_header
from deltafin_pipe.readers.layout import TOWER, Layout, Weight
from deltafin_pipe.readers.placement import Holdings, Placement
from deltafin_pipe.readers.store import layer_file
from deltafin_pipe.readers.store.manifest import HEADERS, SMALL_FILES, Identity
from deltafin_pipe.readers.tensors import ITEM_BYTES, Encoding, Form, Tensor
from deltafin_pipe.util.errors import InputError, ModelError
from deltafin_pipe.util.textfiles import decode_text, read_json_object

CONFIG = f"{SMALL_FILES}/config.json"
_NOT_KEPT = (shards.INDEX, "tensor_inventory_offsets.json", ".*")
_AS_BYTES = Form(1, 1, Encoding("float", "U8"))


class Remote(Protocol):
    """Shards on the Hub."""

    holdings: Holdings

    def fetch(self, shard: str, parts: list[tuple[int, memoryview]]) -> None:
        """Fill buffers from their offsets."""

    def stop(self) -> None:
        """Make fetches in other threads give up soon."""


@dataclass
class Origin:
    name: str
    layout: Layout  # includes the shards' unused tensors, which checking a hash needs
    identity: Identity
    model: str  # the id in its manifests, which `settle_identity` sets
    dtypes: dict[str, str]
    small_files: dict[str, bytes]  # by their path in a store
    found: StoreSet
    root: Path | None = None
    stamp: str = ""
    in_place: list[Holdings] = field(default_factory=list)
    remote: Remote | None = None

    def small_bytes(self) -> int:
        return sum(map(len, self.small_files.values())) + 2 * len(self.dtypes) * 256


def is_small_file(name: str) -> bool:
    """Whether stores keep a copy of the checkpoint's file with this name."""
    kept = any(fnmatch(name, pattern) for pattern in (*hub.SMALL_FILE_PATTERNS, "LICENSE*"))
    return kept and "/" not in name and not any(fnmatch(name, no) for no in _NOT_KEPT)


def header_path(shard: str) -> str:
    return f"{HEADERS}/{shard}.json"


def stored_headers(small_files: Mapping[str, bytes]) -> dict[str, Header]:
    return {
        Path(name).stem: parse_header(text, name)
        for name, text in small_files.items()
        if name.startswith(HEADERS)
    }


def parse_config(data: bytes, origin: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(decode_text(data, origin), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise ModelError(f"{origin} is not a JSON object ({error}): check the model") from None


def local_origin(name: str, root: Path | None, more: Sequence[Path], found: StoreSet) -> Origin:
    """An origin made of the checkpoint in `root`, if any, the folders in `more`, and stores."""
    folders, small = [*([root] if root else []), *more], {}
    if root and (meta := meta_folder(root)):
        read_json_object(meta / "config.json")  # only to raise if it is not valid
        for path in sorted(meta.iterdir()):
            if path.is_file() and is_small_file(path.name):
                small[f"{SMALL_FILES}/{path.name}"] = path.read_bytes()
    headers = {}
    for path in (path for folder in folders for path in shards.shard_files(folder)):
        headers[path.name] = read_header(path)
        with open(path, "rb") as file:
            small[header_path(path.name)] = file.read(headers[path.name].data_start)[8:]
    origin = describe(name, small, headers, found, folders)

    config = parse_config(origin.small_files[CONFIG], "config.json")
    seen: list[tuple[Identity, object]] = [(s.manifest.identity, s.drive) for s in found.stores]
    for folder in folders:
        origin.in_place.append(scan_in_place(folder, origin.layout))
        held = Placement(origin.layout, origin.in_place[-1:])
        ours = identity.identify(config, folder, held)
        ours.probes.update(identity.tower_probes(held))
        for theirs, place in seen:
            identity.require_same(theirs, place, ours, folder)
        require_unchanged(origin.in_place[-1], origin.layout, found)
        seen.append((ours, folder))
    origin.root, origin.stamp = root, identity.stamp(root) if root else origin.stamp
    settle_identity(origin, [one for one, _ in seen])
    return origin


def describe(
    name: str,
    small: dict[str, bytes],
    headers: dict[str, Header],
    found: StoreSet,
    folders: Sequence[Path] = (),
) -> Origin:
    """An origin made from a source's small files and headers. Stores supply any that it lacks."""
    inherited = found.newest.small_files if found.stores else {}
    carried = {path: found.small_file(path) for path in inherited if path not in small}
    small, headers = small | carried, headers | stored_headers(carried)
    config = parse_config(small[CONFIG], f"the config.json of {name}")
    if found.stores:
        ours = Identity(identity.config_digest(config), {})
        identity.require_same(found.newest.identity, found.stores[0].drive, ours, name)
    dtypes = {n: entry.dtype for header in headers.values() for n, entry in header.tensors.items()}
    layout = load_family(config, lambda: dtypes).layout

    used = {t.name for _, span in layout.trunk_ranges() for t in span.tensors}
    shown = used.copy()
    for layer, runs in layout.experts.runs.items():
        first_expert = islice(layout.layer_ranges(layer), len(runs))
        shown.update(t.name for _, span in first_expert for t in span.tensors)
    tower = layout.tower if _offers_tower(layout, headers, found, folders) else []
    used.update(tensor.name for weight in tower for tensor in weight.tensors)
    for layer in layout.experts.layers:
        used.update(t.name for _, span in layout.layer_ranges(layer) for t in span.tensors)
    unused = []
    for shard, header in sorted(headers.items()):
        if used.isdisjoint(header.tensors):  # such as the shards of a tower that cannot run
            del small[header_path(shard)]
            continue
        for tensor in sorted(header.tensors.keys() - used):
            entry = header.tensors[tensor]
            if entry.dtype in ITEM_BYTES and all(entry.shape):
                planes = (Tensor(tensor, entry.dtype, entry.shape),)
                unused.append(Weight(f"unused {tensor}", "vector", _AS_BYTES, planes, None))
    return Origin(
        name,
        Layout([*layout.trunk.values(), *unused], layout.experts, tower),
        Identity(identity.config_digest(config), {}),
        "",
        {tensor: dtypes[tensor] for tensor in sorted(shown) if tensor in dtypes},
        dict(sorted(small.items())),
        found,
        stamp=found.newest.stamp if found.stores else "",
    )


def _offers_tower(
    layout: Layout, headers: Mapping[str, Header], found: StoreSet, folders: Sequence[Path]
) -> bool:
    """Whether there is a whole vision tower to place. Without one, the stores take only text."""
    placed = (name for store in found.stores for name in store.manifest.files)
    return any(name.startswith(layer_file.file_prefix(TOWER)) for name in placed) or all(
        any(header.holds(tensor) for header in headers.values())
        or any(deltafin.holds(folder, tensor) for folder in folders)
        for weight in layout.tower
        for tensor in weight.tensors
    )


def settle_identity(origin: Origin, identities: list[Identity]) -> None:
    """Set the origin's identity and model id.

    A new id depends only on the probes that every kind of source gives, so that all agree on it.
    """
    origin.identity = identity.merge(identities)
    if origin.found.stores:
        origin.model = origin.found.newest.model
        return
    spans = map(origin.layout.describe, identity.few_probes(origin.layout))
    probes = [origin.identity.probes.get(span.tensors[0].name, "") for span in spans]
    origin.model = xxh3_64_hexdigest("".join([origin.identity.config, *probes]).encode())


def origin_among(
    found: StoreSet, targets: Sequence[Drive], resolve: Callable[[StoreSet], Origin]
) -> Origin:
    """Resolve the origin, ignoring stores of another revision unless they are on `targets`."""
    try:
        return resolve(found)
    except OtherModelError:
        if not found.stores or any(found.on(drive.path) for drive in targets):
            raise
    return resolve(StoreSet())


def resolve_origin(name: str | None, sources: Sequence[Path], found: StoreSet) -> Origin:
    if name is None or store_named(name):
        if not found.stores:
            raise InputError("none of the drives has a store: name the MODEL to place")
        return local_origin(found.newest.name, None, sources, found)
    named = bool(found.stores) and found.is_named(name)
    root = checkpoint_root(name, found.newest.identity.revision if named else None)
    if not root and not named:
        if found.stores:
            raise found.not_named(name, "keep each on drives or in folders of its own")
        if hub.is_hub_id(name):
            raise ModelError(
                f"{name} is not a folder, and not in the Hub's cache: download it to the drives "
                f"with `deltafin-pipe pull {name} --drive ...`"
            )
        raise ModelError(f"{name} has no config.json: give the folder that holds the checkpoint")
    if root and hub.is_hub_id(name) and not found.stores:
        root = hub.with_small_files(name, root)
    record = known.find(name)
    return local_origin(record.name if record else known.full_name(name), root, sources, found)
