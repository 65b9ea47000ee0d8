"""The SHA-256 of each published shard, computed from stores without rebuilding the shard."""

import hashlib
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor

from deltafin_pipe.readers.direct import aligned_buffer
from deltafin_pipe.readers.formats import shards
from deltafin_pipe.readers.formats.headers import Header
from deltafin_pipe.readers.util.errors import ModelError
from deltafin_pipe.readers.util.units import PAGE
from deltafin_pipe.stores.progress import Report, Tally
from deltafin_pipe.stores.sources import Origin, Source, Want, header_path, stored_headers

_CHUNK = 2**24
_THREADS = 4


def shard_hashes(
    origin: Origin, names: Collection[str] | None, report: Report
) -> Iterator[tuple[str, str]]:
    """Of the shards with those names, or of all whose headers the stores have."""
    headers = stored_headers(origin.small_files)
    headers = {name: h for name, h in headers.items() if names is None or name in names}
    source = Source(origin, stores_only=True)
    tally = Tally(report, sum(header.file_size for header in headers.values()))

    def compute(name: str, header: Header) -> tuple[str, str]:
        text = origin.small_files[header_path(name)]
        digest = hashlib.sha256(len(text).to_bytes(8, "little") + text)
        buffer, scratch = aligned_buffer(_CHUNK), aligned_buffer(_CHUNK + PAGE)
        ranges = sorted(shards.locate(header, origin.layout, name), key=lambda found: found[2])
        if sum(size for _, size, _ in ranges) != header.file_size - header.data_start:
            raise ModelError(f"stores cannot hold all of {name}: use the published checkpoint")
        for index, size, _ in ranges:
            for start in range(0, size, _CHUNK):
                if tally.stopped:
                    return name, ""
                part = buffer[: size - start]
                source.read([Want(index, start, part)], scratch)
                digest.update(part)
                tally.add(len(part))
        return name, digest.hexdigest()

    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            yield from pool.map(compute, headers, headers.values())
        finally:
            tally.stopped = True
