"""How long one of K3's layers takes on this machine. `doctor` measures it, and `plan` reads it."""

import platform
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from xxhash import xxh3_64_hexdigest

from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.planning import limits
from deltafin_pipe.util.durable import write_atomically
from deltafin_pipe.util.home import home

_Positive = Annotated[float, msgspec.Meta(gt=0)]


class LayerTime(msgspec.Struct, frozen=True):
    """One layer at K3's true widths, timed with all its weights in memory.

    `bandwidth` and `flops` are the two times as rates, which carry over to other shapes.
    """

    decode_s: _Positive  # for one row
    prefill_s: _Positive  # for `rows` rows
    rows: int
    bandwidth: _Positive  # the published size of a decode step's weights, over `decode_s`
    flops: _Positive  # of the prefill's matrix products
    cores: int | None = None  # that it could use
    version: Literal[1] = 1


def load(hardware: Hardware, packed: bool = False) -> LayerTime | None:
    """The time with a packed or a plain trunk, or None if `doctor` has not measured it here.

    A CPU's time holds only for the same number of cores, which a container's quota may change.
    """
    try:
        saved = msgspec.json.decode(_path(hardware, packed).read_bytes(), type=LayerTime)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    return saved if hardware.profile.gpu or saved.cores in (None, limits.usable_cores()) else None


def save(hardware: Hardware, packed: bool, measured: LayerTime) -> None:
    write_atomically(_path(hardware, packed), msgspec.json.encode(measured), shared=True)


def _path(hardware: Hardware, packed: bool) -> Path:
    return file_for(hardware, "-packed" if packed else "")


def file_for(hardware: Hardware, suffix: str) -> Path:
    """Where a measurement of that hardware on this machine is kept."""
    # Machines may share a home folder. A Mac's host name changes with its network, so is left out.
    machine = f"{platform.machine()} {'' if platform.system() == 'Darwin' else platform.node()}"
    name = f"{hardware.backend}-{hardware.device}-{hardware.dtype}{suffix}"
    return home() / "layer-time" / xxh3_64_hexdigest(machine.encode()) / f"{name}.json"
