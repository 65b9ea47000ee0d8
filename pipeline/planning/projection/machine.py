"""The machine to plan for: this one as it is, or one that the user describes."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from deltafin_pipe.checkpoint.local_model import open_local_model
from deltafin_pipe.checkpoint.model import Model
from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.planning import limits, tuning_file
from deltafin_pipe.planning.memory import default_budget, usable_memory
from deltafin_pipe.planning.meter import Meter
from deltafin_pipe.planning.probe import probe
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.util.durable import free_bytes
from deltafin_pipe.readers.util.errors import DeltafinError, InputError
from deltafin_pipe.stores import speed

WORKING_SET = 0.81
"""The share of a Mac's memory that Metal may use by default, as reported for one of 64 GB."""

_SCRATCH = 1 << 28
_SECONDS = 1.0


class Speed(NamedTuple):
    drive: Drive
    rate: float
    source: str  # "given", "tuned" or "measured"


def choose_target(
    device: str, backend: str, dtype: str, ram: int | None, gpu_memory: int | None
) -> Hardware:
    """What the engine would choose on `device`; with "auto", what it does choose here."""
    if device == "auto":
        hardware = probe(backend, dtype).hardware
    else:
        if backend == "auto":
            backend = "native" if device == "cpu" and dtype != "bfloat16" else "mlx"
        if backend == "native" and dtype == "bfloat16":
            raise InputError("the native backend computes in float32: drop --dtype, or use mlx")
        if backend == "native" and device != "cpu":
            raise InputError(f"the native backend does not run on {device}: use --backend mlx")
        if dtype == "auto":
            dtype = "float32" if device == "cpu" else "bfloat16"
        hardware = Hardware(backend, dtype, device)
    if gpu_memory is not None:
        if not gpu_memory:
            raise InputError("--gpu-memory is 0: give a size, like 24GiB")
        if hardware.device == "cpu":
            raise InputError("--gpu-memory needs a GPU: add --device metal or --device cuda")
        return hardware._replace(device_bytes=gpu_memory)
    if hardware.device == "cuda" and hardware.device_bytes is None:
        raise InputError("--device cuda needs the card's memory: add it, like --gpu-memory 24GiB")
    if hardware.device == "metal" and ram is not None:
        return hardware._replace(device_bytes=int(ram * WORKING_SET))
    return hardware


def choose_budget(hardware: Hardware, memory: int | None, ram: int | None) -> int:
    """`memory` as it is, however large; or else the default of a machine with that much `ram`."""
    if memory is not None:
        if ram is not None and memory > ram:
            raise InputError("--memory is more than --ram: lower it, or give only one of the two")
        return memory
    available = limits.available_memory() if ram is None else ram * 7 // 8
    return default_budget(usable_memory(available, hardware))


def drive_speeds(name: str, drives: Sequence[Drive]) -> list[Speed]:
    """By `limit=`, or else as tuned, or else measured now.

    Without `drives`, those that a run would use, if the weights are on this machine.
    """
    if drives and all(drive.limit for drive in drives):
        return [Speed(drive, drive.limit or 0, "given") for drive in drives]
    named = [tuning_file.drive_key(drive.path) for drive in drives if not drive.limit]
    if twice := [path for path in named if named.count(path) > 1]:
        raise InputError(f"drive {twice[0]} is given twice: give it once")
    model = None
    with suppress(DeltafinError):  # a plan needs no weights
        model = open_local_model(name, drives)
    drives = drives or (model.drives if model else ())
    tuned = tuning_file.load()
    known: dict[Drive, Speed] = {}
    for drive in drives:
        entry = tuned.get(tuning_file.drive_key(drive.path), tuning_file.Tuned())
        if drive.limit:
            known[drive] = Speed(drive, drive.limit, "given")
        elif rate := (entry.rate_together if len(drives) > 1 else None) or entry.rate:
            known[drive] = Speed(drive, rate, "tuned")
        elif not drive.path.is_dir():
            raise InputError(
                f"drive {drive.path} is not a folder: mount it, or give its speed, like "
                f"--drive {drive.path.name},limit=7GB/s"
            )
    if unknown := [drive for drive in drives if drive not in known]:
        if model and model.drives == tuple(unknown):
            rates = _read_experts(model)
        else:
            rates = _read_scratch([drive.path for drive in unknown])
        known |= {d: Speed(d, rate, "measured") for d, rate in zip(unknown, rates, strict=True)}
    return [known[drive] for drive in drives]


def _read_experts(model: Model) -> list[float]:
    """This writes nothing, and shows how well the model is placed too."""
    reading = Meter(tuning_file.with_tuning(model), _SECONDS).together({})
    return [nbytes / reading.seconds for nbytes in reading.drive_bytes]


def _read_scratch(paths: Sequence[Path]) -> list[float]:
    """Folders on one device are measured once, and split its speed."""
    devices = [os.stat(path).st_dev for path in paths]
    folders = dict(zip(devices, paths, strict=True))
    size = min(_SCRATCH, *(free_bytes(path) // 2 for path in paths))
    rates = dict(zip(folders, speed.measure(list(folders.values()), size), strict=True))
    sharing = Counter(devices)
    return [rates[device] / sharing[device] for device in devices]
