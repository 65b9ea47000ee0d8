"""A Hugging Face checkpoint, whole or some of its shards, read in place."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from deltafin_pipe.readers.formats.headers import Header, read_header
from deltafin_pipe.readers.layout import Layout, Range
from deltafin_pipe.readers.placement import Holdings
from deltafin_pipe.readers.tensors import Tensor
from deltafin_pipe.util.errors import ModelError
from deltafin_pipe.util.textfiles import read_json_object

INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_NUMBERED = re.compile(r"model-(\d{1,6})-of-(\d{1,6})\.safetensors")
_LAYER = re.compile(r"layers\.(\d+)\.")
_SMALL_INDEX = 16_000_000


def shard_files(folder: Path) -> list[Path]:
    """The shards that are present. Other files, such as a downloader's leftovers, are ignored."""
    return [folder / name for name in _shard_names(folder) if (folder / name).exists()]


def _shard_names(folder: Path) -> list[str]:
    """The shards that a whole checkpoint would have.

    K3's index is 60 MB and says nothing that the file names do not, so a large one is skipped.
    """
    index = folder / INDEX
    series = defaultdict[str, list[str]](list)  # the numbers of the shards, by their total
    for path in folder.glob("model-*"):
        if match := _NUMBERED.fullmatch(path.name):
            series[match[2]].append(match[1])
    if index.exists() and (len(series) != 1 or index.stat().st_size < _SMALL_INDEX):
        names = sorted(set(_weight_map(index).values()))
        # Converters often copy the index of the checkpoint that they started from.
        if any((folder / name).exists() for name in names):
            return names
    if (folder / _SINGLE).exists() or not series:
        return [_SINGLE]
    if len(series) > 1:
        raise ModelError(f"{folder} mixes the shards of two checkpoints: remove one set")
    total, numbers = series.popitem()
    # Kimi K2's numbers are not padded, and gpt-oss counts from 0.
    width = max((len(number) for number in numbers if number[0] == "0"), default=1)
    first = min(1, *map(int, numbers))
    return [f"model-{n:0{width}}-of-{total}.safetensors" for n in range(first, int(total) + 1)]


def _weight_map(index: Path) -> dict[str, str]:
    weights = read_json_object(index).get("weight_map")
    if not isinstance(weights, dict) or not all(isinstance(n, str) for n in weights.values()):
        raise ModelError(f"{index} has no valid weight_map: download it again")
    for name in set(weights.values()):
        if Path(name).name != name or name in ("", "..") or "\0" in name:
            raise ModelError(f"{index} names {name!r}, outside its folder: download it again")
    return weights


def scan(folder: Path, layout: Layout, holdings: Holdings) -> None:
    for path in shard_files(folder):
        header = read_header(path)
        file = holdings.add_file(path)
        for index, size, offset in locate(header, layout, str(path)):
            holdings.add(index, 0, size, file, offset)


def locate(header: Header, layout: Layout, origin: str) -> Iterator[tuple[int, int, int]]:
    """The number, size and file offset of each range that a shard holds."""
    for index, span in layout.trunk_ranges():
        if span.tensors[0].name in header.tensors:
            yield index, span.size, _offset(header, span.tensors, origin, [span.tensors[0].name])
    for tensor in (tensor for weight in layout.tower for tensor in weight.tensors):
        if header.holds(tensor):  # a tower in another form is left out, and text still runs
            offset = _offset(header, [tensor], origin, [tensor.name])
            yield layout.range_of(tensor), tensor.nbytes, offset
    named = set(map(int, set(_LAYER.findall(" ".join(header.tensors)))))
    for layer in sorted(named.intersection(layout.experts.layers)):
        yield from _locate_experts(header, layout, layer, origin)


def _locate_experts(
    header: Header, layout: Layout, layer: int, origin: str
) -> Iterator[tuple[int, int, int]]:
    """`locate` for one layer's experts.

    `Layout.layer_ranges` is too slow for this: K3 has half a million expert tensors.
    """
    runs = [
        (run, run.size, [t.name.replace("{layer}", str(layer)) for t in run.tensors])
        for run in layout.experts.runs[layer]
    ]
    first = layout.first_expert(layer)
    for expert in range(layout.experts.per_layer):
        number = str(expert)
        for index, (run, size, patterns) in enumerate(runs, layout.first_range(first + expert)):
            names = [pattern.replace("{expert}", number) for pattern in patterns]
            if names[0] in header.tensors:
                offset = _offset(header, run.tensors, origin, names)
                yield index, size, offset + (expert * size if run.stacked else 0)


def _offset(header: Header, tensors: Sequence[Tensor], origin: str, names: Sequence[str]) -> int:
    """Where adjacent tensors begin in the file; `names` are theirs, with the numbers filled in."""
    start = end = header.tensors[names[0]].data_offsets[0]
    for name, (_, dtype, shape) in zip(names, tensors, strict=True):
        entry = header.tensors.get(name)
        if entry and (entry.dtype != dtype or entry.shape != shape):
            raise ModelError(
                f"{origin} has {name} as {entry.dtype} {list(entry.shape)}, but config.json "
                f"implies {dtype} {list(shape)}: use the config that came with these weights"
            )
        if not entry or entry.data_offsets[0] != end:
            raise ModelError(
                f"{origin} does not keep {name} beside the rest of its expert, as the published "
                "checkpoint does: download the published one"
            )
        end = entry.data_offsets[1]
    return header.data_start + start


def missing_file(folder: Path, span: Range) -> str | None:
    """The absent shard that should hold a range, if that can be told."""
    absent = [name for name in _shard_names(folder) if not (folder / name).exists()]
    if absent and (folder / INDEX).exists():
        return _weight_map(folder / INDEX).get(span.tensors[0].name)
    return absent[0] if absent else None


class ShardDtypes(Mapping[str, str]):
    """The dtype of each tensor in the folders' shards. A lookup reads headers until it succeeds."""

    def __init__(self, *folders: Path) -> None:
        self._folders = dict.fromkeys(folders)
        self._unread = (path for folder in self._folders for path in shard_files(folder))
        self._known: dict[str, str] = {}

    def _read_until(self, name: str | None) -> dict[str, str]:
        while name not in self._known and (path := next(self._unread, None)):
            self._known |= {key: entry.dtype for key, entry in read_header(path).tensors.items()}
        return self._known

    def __getitem__(self, name: str) -> str:
        return self._read_until(name)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read_until(None))

    def __len__(self) -> int:
        return len(self._read_until(None))

    def __bool__(self) -> bool:
        """Without reading any header."""
        return any(map(shard_files, self._folders))
