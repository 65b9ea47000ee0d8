"""A layer file: one drive's pieces of one layer, as safetensors.

    header | pieces | padding | data | checksums

Pieces name their bytes by tensor, so a file means the same under any layout.
"""

import os
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from deltafin_pipe.readers.layout import TOWER, Layout
from deltafin_pipe.readers.placement import Holdings
from deltafin_pipe.readers.store import FORMAT, VERSION
from deltafin_pipe.readers.store.checksums import (
    LONGEST_HEADER,
    SUM_BYTES,
    ChecksumError,
    LayerChecksums,
)
from deltafin_pipe.readers.store.manifest import Store
from deltafin_pipe.readers.tensors import Tensor
from deltafin_pipe.util.errors import ModelError
from deltafin_pipe.util.units import PAGE, page_ceil

Table = NDArray[np.int64]
TRUNK = -1
"""Stands in for the expert's number in a piece of the trunk."""


class StoredRun(msgspec.Struct, frozen=True):
    """Tensors whose bytes follow each other. An expert's have `{expert}` in their names.

    If it is `stacked`, the run is one expert's slice along the tensor's first axis.
    """

    tensors: tuple[Tensor, ...]
    stacked: bool = False


class LayerFile(NamedTuple):
    model: str
    layer: int | None  # None for the trunk outside the layers, or TOWER
    runs: tuple[StoredRun, ...]
    pieces: Table  # sorted rows of expert, run, start, stop; the data is in the same order

    @property
    def name(self) -> str:
        """Derived from the content, so a file with the right name need not be written again."""
        return f"{file_prefix(self.layer)}{xxh3_64_hexdigest(self.front())}.safetensors"

    def offsets(self) -> Table:
        """Where in the file each piece begins, and then where the checksums do."""
        start = page_ceil(len(self._header())) + page_ceil(self.pieces.nbytes)
        return np.cumsum(np.concatenate([[start], self._padded_sizes()]))

    @property
    def size(self) -> int:
        covered = int(self.offsets()[-1])
        return covered + covered // PAGE * SUM_BYTES

    def front(self) -> bytes:
        """All that comes before the data."""
        table = self.pieces.astype("<i8").tobytes()
        return self._header() + table.ljust(page_ceil(len(table)), b"\0")

    def tensor_at(self, offset: int) -> str | None:
        """What a page of the data belongs to, in words."""
        offsets = self.offsets()
        if not offsets[0] <= offset < offsets[-1]:
            return None
        row = int(np.searchsorted(offsets, offset, "right")) - 1
        expert, run, start, _ = self.pieces[row].tolist()
        tensors, position = self.runs[run].tensors, start + offset - int(offsets[row])
        if self.runs[run].stacked:
            return f"{tensors[0].name}[{expert}]"
        names, end = [], 0
        for tensor in tensors:
            begin, end = end, end + tensor.nbytes
            if begin < position + PAGE and position < end:
                names.append(tensor.name.replace("{expert}", str(expert)))
        return " or ".join(names)

    def _padded_sizes(self) -> Table:
        sizes: Table = -(-(self.pieces[:, 3] - self.pieces[:, 2]) // PAGE) * PAGE
        return sizes

    def _header(self) -> bytes:
        table, data = self.pieces.nbytes, int(self._padded_sizes().sum())
        start = page_ceil(table)
        end, length = start + data, PAGE
        metadata = {
            "format": FORMAT,
            "version": str(VERSION),
            "model": self.model,
            "layer": "" if self.layer is None else str(self.layer),
            "runs": msgspec.json.encode(self.runs).decode(),
        }
        while True:  # the header holds the number of sums, which depends on the header's length
            pages = (length + end) // PAGE
            text = msgspec.json.encode(
                {
                    "__metadata__": metadata,
                    "pieces": _entry("I64", [len(self.pieces), 4], 0, table),
                    "padding": _entry("U8", [start - table], table, start),
                    "data": _entry("U8", [data], start, end),
                    "checksums": _entry("U64", [pages], end, end + pages * SUM_BYTES),
                }
            )
            if 8 + len(text) <= length:
                return (length - 8).to_bytes(8, "little") + text.ljust(length - 8)
            length += PAGE


def _entry(dtype: str, shape: list[int], start: int, stop: int) -> dict[str, Any]:
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def file_prefix(layer: int | None) -> str:
    return {None: "outer-", TOWER: "tower-"}.get(layer) or f"layer-{layer:03}-"


def expert_runs(layout: Layout, layer: int | None) -> list[StoredRun]:
    if layer is None or layer not in layout.experts.runs:
        return []
    return [
        StoredRun(
            tuple(t._replace(name=t.name.replace("{layer}", str(layer))) for t in run.tensors),
            run.stacked,
        )
        for run in layout.experts.runs[layer]
    ]


def read_layer_file(path: Path, model: str) -> tuple[LayerFile, Table]:
    """A layer file's description and offsets, checked against its sums. The data is not read."""
    try:
        with open(path, "rb", buffering=0) as file:
            fd = file.fileno()
            length = 8 + int.from_bytes(os.pread(fd, 8, 0), "little")
            text = os.pread(fd, min(length, LONGEST_HEADER), 0)
            header = msgspec.json.decode(text[8:])
            size, whole = os.fstat(fd).st_size, length + header["checksums"]["data_offsets"][1]
            if size != whole:
                raise ModelError(f"{path} has {size:,} bytes, not {whole:,}")
            sums = LayerChecksums(fd)
            sums.check(0, memoryview(text))
            table = os.pread(fd, header["data"]["data_offsets"][0], length)
            sums.check(length, memoryview(table))
        metadata = header["__metadata__"]
        found = LayerFile(
            metadata["model"],
            int(metadata["layer"]) if metadata["layer"] else None,
            msgspec.json.decode(metadata["runs"], type=tuple[StoredRun, ...]),
            np.frombuffer(table, "<i8", header["pieces"]["shape"][0] * 4).reshape(-1, 4),
        )
    except (OSError, ValueError, LookupError, TypeError, msgspec.DecodeError) as error:
        if isinstance(error, OSError) and not isinstance(error, ChecksumError):
            raise ModelError(f"{path} cannot be read ({error.strerror})") from None
        raise ModelError(f"{path} has a damaged header") from None
    if found.model != model:
        raise ModelError(f"{path} belongs to another model")
    return found, np.cumsum(np.concatenate([[length + len(table)], found._padded_sizes()]))


class RangeFinder:
    """Finds the number of the layout's range that each piece belongs to."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._trunk = {StoredRun(span.tensors): index for index, span in layout.tensor_ranges()}

    def ranges(self, file: LayerFile) -> Table:
        """The range number of each piece, or -1 where the layout has no such range."""
        ours = expert_runs(self._layout, file.layer)
        first = 0
        if ours and file.layer is not None:
            first = self._layout.first_range(self._layout.first_expert(file.layer))
        bases = np.array(
            [
                first + ours.index(run) if run in ours else self._trunk.get(run, -1)
                for run in file.runs
            ],
            np.int64,
        )[file.pieces[:, 1]]
        return np.where(bases < 0, -1, bases + np.maximum(file.pieces[:, 0], 0) * len(ours))


def scan(store: Store, layout: Layout, holdings: Holdings) -> list[str]:
    """Add what a store holds. Returns what is wrong with the files that had to be left out."""
    finder, problems = RangeFinder(layout), []
    for path in store.layer_files():
        try:
            file, offsets = read_layer_file(path, store.manifest.model)
        except ModelError as error:
            problems.append(str(error))
            continue
        ranges = finder.ranges(file)
        number = np.full(len(ranges), holdings.add_file(path))
        columns = (ranges, file.pieces[:, 2], file.pieces[:, 3], number, offsets[:-1])
        holdings.rows.extend(zip(*(c[ranges >= 0].tolist() for c in columns), strict=True))
    return problems
