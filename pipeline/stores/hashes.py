"""The SHA-256 of each published shard, computed from stores without rebuilding the shard."""

import hashlib
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor

from deltafin_pipe.readers.direct import aligned_buffer
from deltafin_pipe.readers.formats import shards
from deltafin_pipe.readers.formats.headers import Header
from deltafin_pipe.stores.origin import Origin, header_path, stored_headers
from deltafin_pipe.stores.sources import RangeRead, Source
from deltafin_pipe.util.errors import ModelError
from deltafin_pipe.util.progress import OnProgress, ProgressCounter
from deltafin_pipe.util.units import PAGE

_CHUNK = 2**24
_THREADS = 4


def shard_hashes(
    origin: Origin, names: Collection[str] | None, report: OnProgress
) -> Iterator[tuple[str, str]]:
    """Yields the name and SHA-256 of each shard in `names`, or of every shard if that is None.

    One rank's stores lack the other ranks' experts. Those are downloaded, hashed and dropped.
    """
    headers = stored_headers(origin.small_files)
    headers = {name: h for name, h in headers.items() if names is None or name in names}
    source = Source(origin, stores_only=origin.found.newest.plan.experts is None)
    progress = ProgressCounter(report, sum(header.file_size for header in headers.values()))

    def compute(name: str, header: Header) -> tuple[str, str]:
        text = origin.small_files[header_path(name)]
        digest = hashlib.sha256(len(text).to_bytes(8, "little") + text)
        buffer, scratch = aligned_buffer(_CHUNK), aligned_buffer(_CHUNK + PAGE)
        ranges = sorted(shards.locate(header, origin.layout, name), key=lambda found: found[2])
        if sum(size for _, size, _ in ranges) != header.file_size - header.data_start:
            raise ModelError(f"stores cannot hold all of {name}: use the published checkpoint")
        for wants, size in _batches(ranges, buffer):
            if progress.stopped:
                return name, ""
            source.read(wants, scratch)
            digest.update(buffer[:size])
            progress.add(size)
        return name, digest.hexdigest()

    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            yield from pool.map(compute, headers, headers.values())
        except (Exception, KeyboardInterrupt):
            source.stop()
            raise
        finally:
            progress.stopped = True


def _batches(
    ranges: list[tuple[int, int, int]], buffer: memoryview
) -> Iterator[tuple[list[RangeRead], int]]:
    """Split `ranges` into batches that fit `buffer`. Yields each batch's reads and its size."""
    wants, used = [], 0
    for index, size, _ in ranges:
        start = 0
        while start < size:
            part = buffer[used : used + size - start]
            wants.append(RangeRead(index, start, part))
            start, used = start + len(part), used + len(part)
            if used == len(buffer):
                yield wants, used
                wants, used = [], 0
    if wants:
        yield wants, used
