"""Timing drives that do not hold the model yet: each gets a scratch file of made-up experts."""

import fcntl
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from deltafin_pipe.checkpoint.model import Model
from deltafin_pipe.compute.families import load_family
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.planning.measuring.readers_alone import readers_alone
from deltafin_pipe.readers import direct
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.placement import Holdings, Placement
from deltafin_pipe.util import durable, interrupts
from deltafin_pipe.util.errors import InputError

_SCRATCH = 2**28
_SECONDS_PER_GIB = 4.0
_PREFIX = ".deltafin-pipe-scratch-"
# A token reads 16 experts of 4.3 MB in each layer, as from one of four drives that hold K3.
_HIDDEN, _INTERMEDIATE, _EXPERTS, _FEWEST_EXPERTS = 1024, 704, 16, 4


def read_rates(paths: Sequence[Path], beside: Sequence[Path] = (), most: int = 0) -> list[float]:
    """Each path's read rate in bytes a second, from a scratch file of `most` bytes at most.

    Folders on one device, including those `beside` the paths, split that device's rate.
    """
    folders = {device_of(path): _existing(path) for path in paths}
    size = min(_SCRATCH, most or _SCRATCH, *(durable.free_bytes(path) // 2 for path in paths))
    rates = dict(zip(folders, measure(list(folders.values()), size), strict=True))
    sharing = Counter(map(device_of, (*paths, *beside)))
    return [rates[device] / sharing[device] for device in map(device_of, paths)]


def device_of(path: Path) -> int:
    """The device that holds a folder, or would hold it."""
    return _existing(path).stat().st_dev


def _existing(path: Path) -> Path:
    return path if path.exists() else path.parent


def measure(folders: Sequence[Path], size: int) -> list[float]:
    """Each folder's read rate, on about `size` bytes. All read at once: drives may share a hub.

    Each has its own router, so that a fast drive never waits for a slow one.
    """
    family, seconds = _family_of(size), _SECONDS_PER_GIB * size / 2**30
    with interrupts.unwinding(), ThreadPoolExecutor(len(folders)) as pool, ExitStack() as stack:
        try:
            files = [stack.enter_context(_scratch_file(folder)) for folder in folders]
            models = list(pool.map(lambda file: _write_experts(file, family), files))
        except OSError as error:
            raise InputError(
                f"cannot measure {' or '.join(map(str, folders))} ({error.strerror}): check that "
                "each is writable and has room, or give its speed with limit="
            ) from None
        drives = [stack.enter_context(readers_alone(model)) for model in models]
        for readers in drives:
            readers.measure(0)  # waits for it to start
        return list(pool.map(lambda readers: readers.measure(seconds).delivered, drives))


def _family_of(size: int) -> Family:
    """A model whose experts take about `size` bytes. Nothing else of it is written or read."""
    count = max(_FEWEST_EXPERTS, size // (3 * _HIDDEN * _INTERMEDIATE * 2))
    experts = min(count, _EXPERTS)
    return load_family(
        {
            "model_type": "granitemoe",
            "vocab_size": 1,
            "max_position_embeddings": 1,
            "rms_norm_eps": 1e-6,
            "num_attention_heads": 1,
            "hidden_size": _HIDDEN,
            "intermediate_size": _INTERMEDIATE,
            "num_hidden_layers": count // experts,
            "num_local_experts": experts,
            "num_experts_per_tok": experts,
        }
    )


@contextmanager
def _scratch_file(folder: Path) -> Iterator[Path]:
    """A file is locked while in use. An unlocked one was left by a killed command: delete it."""
    for left in folder.glob(f"{_PREFIX}*"):
        with suppress(OSError), open(left, "rb") as other:
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            left.unlink()
    with tempfile.NamedTemporaryFile(dir=folder, prefix=_PREFIX) as file:
        with suppress(OSError):  # some file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield Path(file.name)


def _write_experts(file: Path, family: Family) -> Model:
    layout, held, offset = family.layout, Holdings(), 0
    number, noise = held.add_file(file), direct.aligned_buffer(layout.expert_bytes)
    noise[:] = os.urandom(len(noise))  # zeros could be compressed away
    with open(direct.open_uncached(file, os.O_WRONLY), "wb") as out:
        for index, size in enumerate(layout.range_sizes()[: layout.expert_ranges]):
            direct.write_all(out.fileno(), noise[:size], offset)
            held.add(index, 0, size, number, offset)
            offset += size
        durable.sync(out.fileno())
        direct.drop_cached(out.fileno())
    drive = Drive(file.parent)
    return Model(file.name, drive.path, {}, family, (drive,), Placement(layout, [held]))
