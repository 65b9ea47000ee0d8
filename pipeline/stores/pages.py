"""Reading a whole layer file against its checksums."""

from pathlib import Path

from deltafin_pipe.readers import direct
from deltafin_pipe.readers.store.checksums import LayerChecksums
from deltafin_pipe.readers.store.layer_file import read_layer_file
from deltafin_pipe.readers.store.manifest import Store
from deltafin_pipe.stores.faults import Fault
from deltafin_pipe.util.errors import ModelError
from deltafin_pipe.util.progress import ProgressCounter

_CHUNK = 2**24


def bad_pages(path: Path, progress: ProgressCounter) -> list[int]:
    """The offsets of the pages that do not match their sums. Raises OSError."""
    buffer, bad = direct.aligned_buffer(_CHUNK), []
    with open(direct.open_uncached(path), "rb", buffering=0) as file:
        sums = LayerChecksums(file.fileno())
        for offset in range(0, sums.covered, _CHUNK):
            if progress.stopped:
                break
            count = direct.read_all(file.fileno(), buffer, offset)
            bad += sums.bad_pages(offset, buffer[:count])
            progress.add(count)
    return bad


def examine_file(path: Path, store: Store, progress: ProgressCounter) -> Fault | None:
    try:
        file, _ = read_layer_file(path, store.manifest.model)
    except ModelError as error:
        return Fault(str(store.drive), path.name, str(error).removeprefix(f"{path} "))
    try:
        bad = bad_pages(path, progress)
    except OSError as error:
        return Fault(str(store.drive), path.name, f"cannot be read ({error.strerror})")
    if not bad:
        return None
    pages = "a bad page at" if len(bad) == 1 else f"{len(bad):,} bad pages from"
    tensors = dict.fromkeys(filter(None, map(file.tensor_at, bad[:: len(bad) // 1000 + 1])))
    return Fault(str(store.drive), path.name, f"has {pages} byte {bad[0]:,}", list(tensors))
