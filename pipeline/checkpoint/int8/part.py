"""One file of the int8 trunk: a layer's matrices, or the head.

Its safetensors metadata holds the format's version, a fingerprint of the weights it was made from,
a checksum of its data, and the modification time that it was given. A file that still has that
time has not been written since, so it is used without being read in full.

Reads are checked against page sums, which are kept in a separate file. The sums are computed only
from data that has just matched the checksum, whether the part is new, copied, or lacks its sums.
After the sums come the stamps of the source files that are known to give this data. Under any other
stamp, the source is converted again in memory, and the checksums are compared.
"""

import errno
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from deltafin_pipe.checkpoint.int8.quantize import quantize
from deltafin_pipe.checkpoint.stamps import weights_stamp
from deltafin_pipe.checkpoint.tensorfiles import encode_header, run_jobs, uncached_writer
from deltafin_pipe.readers import direct
from deltafin_pipe.readers.layout import Weight
from deltafin_pipe.readers.placement import Placement
from deltafin_pipe.readers.store.checksums import SUM_BYTES, page_sums, sums_file, sums_places
from deltafin_pipe.readers.tensors import ITEM_BYTES, Bytes, decode
from deltafin_pipe.util.durable import preallocate, replacing, write_atomically
from deltafin_pipe.util.errors import ModelError
from deltafin_pipe.util.logs import log
from deltafin_pipe.util.units import PAGE, page_ceil

VERSION = 1
_BLOCK_VALUES = 1 << 19  # converted at a time; changing it changes the checksum, and so VERSION
_BLOCKS_PER_JOB = 32
_SAMPLE = 4096
_STAMPS_KEPT = 8  # a model may be run from several sets of drives
_CHUNK = 2**24
_HEADER_START = re.compile(rb'\{"__metadata__":\{"version":"\d+","source":"[0-9a-f]{32}"')

_Rows = tuple[Weight, range]  # some rows of a matrix
_OpenWriter = Callable[[], AbstractContextManager[Callable[[int, Bytes], None]]]


class DamagedPartError(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EIO, "a file does not match its checksum")


def is_free(path: Path) -> bool:
    """Whether a part may be written at `path` without replacing a file of the user's."""
    return is_ours(path) or not any(map(os.path.lexists, (path, path.with_suffix(".sums"))))


def may_write(folder: Path) -> bool:
    if any(name.startswith("models--") for name in folder.resolve().parts):
        return False  # the Hub's cache belongs to its client
    nearest = folder if folder.exists() else folder.parent
    # Root may write anywhere, but should respect a folder that was made read-only.
    return nearest.is_dir() and os.access(nearest, os.W_OK) and bool(nearest.stat().st_mode & 0o222)


def is_ours(path: Path) -> bool:
    """Whether deltafin-pipe wrote `path`, which is a part or a part's file of sums.

    Either file of the pair is proof enough, since the other may be damaged.
    """
    part = path.with_suffix(".safetensors")
    with suppress(OSError), open(part, "rb") as file:
        if _HEADER_START.match(file.read(PAGE), 8):
            return True
    return bool(_read_sums(part))


class Int8Part:
    def __init__(self, name: str, weights: Sequence[Weight], source: Placement) -> None:
        """`weights` are in their int8 form, and `source` holds the exact ones."""
        self.name, self._weights, self._source = name, weights, source
        tensors = [tensor for weight in weights for tensor in weight.tensors]
        self._tensors = sorted(tensors, key=lambda tensor: -ITEM_BYTES[tensor.dtype])
        self._start = len(self._header(0, 0))
        *offsets, self.size = accumulate((t.nbytes for t in self._tensors), initial=self._start)
        self.offsets = dict(zip(self._tensors, offsets, strict=True))
        self.data_bytes = self.size - self._start
        ranges = (source.layout.range_of(source.layout.trunk[w.name].tensors[0]) for w in weights)
        paths = (source.files[e.drive][e.file] for index in ranges for e in source.extents(index))
        self._stamp = bytes.fromhex(weights_stamp(paths))  # before the source is read

    def is_at(self, path: Path) -> bool:
        """Whether the file at `path` is this part, whole and made from these weights.

        If so, and its page sums are missing or out of date, they are written.
        """
        try:
            with open(path, "rb") as file:
                checksum, mtime = self._read_header(file)
                sources = self._sources(path, self._header(checksum, mtime))
                if os.fstat(file.fileno()).st_mtime == mtime and self._stamp in sources:
                    return True
                sums = self._checked_sums(file)
            if not self._gives(checksum, sources):
                return False
            _save_sums(path, sums, [*sources, self._stamp])
        except OSError:
            return False
        with suppress(OSError):  # restore the time, so that a copy is read in full only once
            os.utime(path, (mtime, mtime))
        return True

    def is_intact(self, path: Path) -> bool:
        """Read the whole file, and check it against its checksum, its source and any page sums."""
        try:
            with open(path, "rb") as file:
                direct.drop_cached(file.fileno())
                sums, (checksum, mtime) = self._checked_sums(file), self._read_header(file)
            if sums_file(path).exists() and not _read_sums(path).startswith(sums):
                return False
            return self._gives(checksum, self._sources(path, self._header(checksum, mtime)))
        except OSError:
            return False

    def write(self, path: Path, advance: Callable[[int], None]) -> None:
        with replacing(path) as temporary:
            with open(temporary, "wb") as file:
                preallocate(file.fileno(), self.size)
                file.truncate(self.size)
            checksum = self._convert(partial(uncached_writer, temporary), advance)
            mtime = int(time.time()) // 2 * 2 - 2  # in the past; even, as FAT requires
            with open(temporary, "r+b") as file:
                file.write(self._header(checksum, mtime))
            self._finish(temporary, path)

    def copy(self, source: Path, path: Path) -> None:
        """Copy `source` to `path`. Raises DamagedPartError if the copy is not this part."""
        with replacing(path) as temporary:
            shutil.copyfile(source, temporary)
            self._finish(temporary, path)

    def _finish(self, temporary: Path, path: Path) -> None:
        with open(temporary, "rb") as file:
            _, mtime = self._read_header(file)
            _save_sums(path, self._checked_sums(file), [self._stamp])
        os.utime(temporary, (mtime, mtime))

    def _read_header(self, file: BinaryIO) -> tuple[int, int]:
        """The checksum and modification time that the file's header records.

        Raises DamagedPartError if the file's size or the rest of its header is not this part's.
        """
        header = os.pread(file.fileno(), self._start, 0)
        try:
            metadata = json.loads(header[8:])["__metadata__"]
            found = int(metadata["checksum"], 16), int(metadata["modified"])
        except (ValueError, KeyError, TypeError):
            raise DamagedPartError from None
        if os.fstat(file.fileno()).st_size != self.size or header != self._header(*found):
            raise DamagedPartError
        return found

    def _checked_sums(self, file: BinaryIO) -> bytes:
        """Verify the checksum, and return the sum of each page."""
        if self._read_header(file)[0] != self._checksum(file):
            raise DamagedPartError
        chunks = (os.pread(file.fileno(), _CHUNK, at) for at in range(0, self.size, _CHUNK))
        sums = b"".join(page_sums(memoryview(chunk)) for chunk in chunks)
        direct.drop_cached(file.fileno())
        return sums

    def _sources(self, path: Path, header: bytes) -> list[bytes]:
        """The stamps that are stored with the page sums, if those belong to this header's file.

        Comparing the header's own sums is enough, since the header holds the data's checksum.
        """
        stored, start = _read_sums(path), page_ceil(self.size) // PAGE * SUM_BYTES
        if not stored.startswith(page_sums(memoryview(header))):
            return []
        return [stored[at : at + SUM_BYTES] for at in range(start, len(stored), SUM_BYTES)]

    def _gives(self, checksum: int, sources: Sequence[bytes]) -> bool:
        """Whether the source, as it is now, gives data with that checksum."""
        return self._stamp in sources or checksum == self._fresh_checksum

    @cached_property
    def _fresh_checksum(self) -> int:
        log.info("comparing the int8 trunk with its source", file=self.name)
        return self._convert(lambda: nullcontext(lambda offset, data: None), lambda size: None)

    def _header(self, checksum: int, mtime: int) -> bytes:
        metadata = {
            "version": str(VERSION),
            "source": self.fingerprint,
            "checksum": f"{checksum:016x}",
            "modified": f"{mtime:012}",
        }
        return encode_header(self._tensors, metadata, align=PAGE)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the start, middle and end of each source matrix.

        Samples tell models apart, because training changes all of a matrix.
        """
        digest, layout = xxhash.xxh3_128(), self._source.layout
        for weight in self._weights:
            (tensor,) = layout.trunk[weight.name].tensors
            size = min(_SAMPLE, tensor.nbytes)
            for start in (0, (tensor.nbytes - size) // 2, tensor.nbytes - size):
                digest.update(self._source.read(layout.range_of(tensor), start, start + size))
        return digest.hexdigest()

    def _blocks(self) -> Iterator[_Rows]:
        for weight in self._weights:
            rows, step = range(weight.form.rows), max(1, _BLOCK_VALUES // weight.form.cols)
            yield from ((weight, rows[first : first + step]) for first in rows[::step])

    def _spans(self, weight: Weight, rows: range) -> Iterator[tuple[int, int]]:
        """The offset and size of those rows in each plane."""
        for tensor, row in zip(weight.tensors, weight.form.row_bytes, strict=True):
            yield self.offsets[tensor] + rows.start * row, len(rows) * row

    def _convert(self, writer: _OpenWriter, advance: Callable[[int], None]) -> int:
        """Quantize the source, and return the checksum."""
        blocks, digests = list(self._blocks()), list[int]()
        jobs = (
            partial(self._convert_blocks, writer, blocks[first : first + _BLOCKS_PER_JOB], digests)
            for first in range(0, len(blocks), _BLOCKS_PER_JOB)
        )
        run_jobs(jobs, advance)
        return sum(digests) % 2**64

    def _convert_blocks(
        self, writer: _OpenWriter, blocks: Sequence[_Rows], digests: list[int]
    ) -> int:
        done = 0
        with writer() as write:
            for weight, rows in blocks:
                exact = self._source.layout.trunk[weight.name]
                planes = self._source.planes(exact, rows.start, len(rows))
                values = decode(exact.form.encoding, exact.form.cols, planes)
                if not np.isfinite(values).all():
                    raise ModelError(
                        f"{exact.tensors[0].name} holds values that are not finite, so the "
                        "checkpoint is damaged: download it again"
                    )
                spans = self._spans(weight, rows)
                for (offset, size), plane in zip(spans, quantize(values), strict=True):
                    write(offset, plane)
                    digests.append(xxhash.xxh3_64_intdigest(plane.data, offset))
                    done += size
        return done

    def _checksum(self, file: BinaryIO) -> int:
        spans = (span for block in self._blocks() for span in self._spans(*block))
        digests = (xxhash.xxh3_64_intdigest(os.pread(file.fileno(), n, at), at) for at, n in spans)
        return sum(digests) % 2**64


def _read_sums(path: Path) -> bytes:
    """The page sums and source stamps of the part at `path`. Empty if absent or damaged."""
    try:
        stored = sums_file(path).read_bytes()
    except OSError:
        return b""
    sums, digest = stored[:-SUM_BYTES], stored[-SUM_BYTES:]
    return sums if digest == xxhash.xxh3_64_digest(sums) else b""


def _save_sums(path: Path, sums: bytes, sources: Sequence[bytes]) -> None:
    sums += b"".join([*dict.fromkeys(sources)][-_STAMPS_KEPT:])
    sums += xxhash.xxh3_64_digest(sums)
    beside, private = sums_places(path)
    if may_write(path.parent):
        write_atomically(beside, sums, shared=True)
        private.unlink(missing_ok=True)
    else:
        write_atomically(private, sums, shared=True)
