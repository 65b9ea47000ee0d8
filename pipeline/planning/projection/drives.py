"""The drives to plan for: their speeds, how well a model is balanced over them, and its size."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np

from deltafin_pipe.checkpoint.local_model import open_local_model
from deltafin_pipe.checkpoint.model import Model
from deltafin_pipe.planning import tuning_file
from deltafin_pipe.planning.measuring import scratch
from deltafin_pipe.planning.measuring.meter import DriveMeter, ReadSetting
from deltafin_pipe.planning.projection.cost import Balance
from deltafin_pipe.planning.shares import divide
from deltafin_pipe.readers.drives import DEFAULT_READERS, Drive
from deltafin_pipe.readers.layout import Layout
from deltafin_pipe.util.errors import DeltafinError, InputError
from deltafin_pipe.util.logs import log
from deltafin_pipe.util.units import format_size

_SECONDS = 1.0
_SAMPLED_LAYERS = 200
_MOST_DRIVES_COMBINED = 10  # with more drives, not every subset is tried


class Speed(NamedTuple):
    drive: Drive
    rate: float
    source: str  # "given", "tuned", "measured", or "unused" for a drive that holds no experts
    capacity: int | None = None  # if the user gave it


class Drives(NamedTuple):
    speeds: Sequence[Speed]
    balance: Balance | None = None  # None unless the drives hold the model

    def first(self, count: int) -> "Drives":
        """The first `count` drives that have a speed, repeating the last if there are too few.

        Any count but the real one assumes that the model is striped afresh.
        """
        if count == len(self.speeds):
            return self
        used = [found for found in self.speeds if found.rate]
        last = used[-1]
        another = last._replace(drive=Drive(Path(f"another like {last.drive.path.name}")))
        return Drives([*used, *[another] * count][:count])

    def with_capacities(self, capacities: Mapping[Path, int]) -> "Drives":
        """With any capacity, the model is taken to be striped afresh."""
        if not capacities:
            return self
        return Drives([s._replace(capacity=capacities.get(s.drive.path)) for s in self.speeds])

    def rooms(self, layout: Layout, machines: int) -> list[int]:
        """Each one's bytes as `place` would stripe the model: by speed, until a drive is full."""
        rates = [found.rate for found in self.speeds]
        rooms = room_needed(layout, rates, machines)
        total = sum(rooms)
        limits = [total if found.capacity is None else found.capacity for found in self.speeds]
        if all(room <= limit for room, limit in zip(rooms, limits, strict=True)):
            return rooms
        if not (shares := divide(rates, [limit / total for limit in limits], 1)):
            raise InputError(
                f"the model needs {format_size(total)}, and the drives hold "
                f"{format_size(sum(limits))}: add a drive, or raise capacity="
            )
        return [total * share // sum(shares) for share in shares]

    def usable(self, layout: Layout, machines: int) -> Balance:
        """The real placement's balance, or else that of `rooms`."""
        if self.balance or all(found.capacity is None for found in self.speeds):
            return self.balance or Balance()
        rooms, rates = self.rooms(layout, machines), [found.rate for found in self.speeds]
        longest = max(room / rate for room, rate in zip(rooms, rates, strict=True) if rate)
        share = sum(rooms) / sum(rates) / longest
        return Balance(share, share)


def find_drives(name: str, drives: Sequence[Drive]) -> Drives:
    """A drive's speed is its `limit=`, or else its tuned rate, or else is measured now.

    If `drives` is empty and the weights are on this machine, the model's own drives are used.
    """
    named = [tuning_file.drive_key(drive.path) for drive in drives if not drive.limit]
    if twice := [path for path in named if named.count(path) > 1]:
        raise InputError(f"drive {twice[0]} is given twice: give it once")
    model = None
    with suppress(DeltafinError):  # a plan needs no weights
        model = open_local_model(name, drives)
    drives = tuple(drives or (model.drives if model else ()))
    if model and model.drives == drives:
        return measure_holders(model)
    if model:
        log.warning("the projection uses every drive given, as after `deltafin-pipe place`")
    known = {drive: found for drive in drives if (found := _known(drive, len(drives) > 1))}
    unknown = [drive for drive in drives if drive not in known]
    rates = scratch.read_rates([drive.path for drive in unknown]) if unknown else []
    known |= {d: Speed(d, rate, "measured") for d, rate in zip(unknown, rates, strict=True)}
    return Drives([known[drive] for drive in drives])


def _known(drive: Drive, together: bool) -> Speed | None:
    if drive.limit:
        return Speed(drive, drive.limit, "given")
    tuned = tuning_file.load().get(tuning_file.drive_key(drive.path), tuning_file.DriveTuning())
    if rate := (tuned.rate_together if together else None) or tuned.rate:
        return Speed(drive, rate, "tuned")
    if not drive.path.is_dir():
        raise InputError(
            f"drive {drive.path} is not a folder: mount it, or give its speed, like "
            f"--drive {drive.path.name},limit=7GB/s"
        )
    return None


def measure_holders(model: Model) -> Drives:
    """Drives that hold the model are measured on its own files, so nothing is written.

    When all drives read together, each one's rate follows the size of its stripe, which would hide
    a stripe of the wrong size. So each drive is timed alone, and the rates are then scaled down to
    the total that the drives reach together, which a shared hub may limit.
    """
    alone, together = ([_known(drive, both) for drive in model.drives] for both in (False, True))
    delivered = [found.rate if found else 0.0 for found in together]
    if not all(alone):
        tuned = tuning_file.with_tuning(model)
        meter = DriveMeter(tuned, _SECONDS)
        for number, drive in enumerate(tuned.drives):
            if not alone[number] and number in meter.largest_reads():
                setting = ReadSetting(drive.readers or DEFAULT_READERS, drive.read_size)
                rate = meter.alone(number, setting).delivered
                alone[number] = Speed(model.drives[number], rate, "measured")
        delivered = [meter.together({}).delivered if len(alone) > 1 else float("inf")]
    speeds = [
        found or Speed(d, 0.0, "unused") for d, found in zip(model.drives, alone, strict=True)
    ]
    rates = [found.rate for found in speeds]
    balance = measure_balance(model, rates)
    allowed = min(1.0, sum(delivered) / (balance.decode * sum(rates)))
    return Drives([found._replace(rate=found.rate * allowed) for found in speeds], balance)


def measure_balance(model: Model, rates: Sequence[float]) -> Balance:
    """Samples random tokens' experts, and looks up which drives hold their bytes."""
    layout, draw = model.family.layout, random.Random(0)
    held = model.experts or range(layout.experts.per_layer)
    layers = []
    for layer in draw.choices(layout.experts.layers, k=_SAMPLED_LAYERS):
        experts = draw.sample(held, min(model.family.top_k, len(held)))
        layers.append(_bytes_by_holders(model, [layout.first_expert(layer) + e for e in experts]))
    ideal = layers[0].total() / sum(rates)
    return Balance(
        decode=ideal / mean(_least_seconds(layer, rates) for layer in layers),
        prefill=ideal * len(layers) / _least_seconds(sum(layers, Counter()), rates),
    )


def _bytes_by_holders(model: Model, slabs: Sequence[int]) -> Counter[frozenset[int]]:
    found = Counter[frozenset[int]]()
    for window in (w for slab in slabs for w in model.family.layout.windows(slab)):
        extents = model.placement.extents(window.range)
        for start, stop in pairwise(sorted({at for e in extents for at in (e.start, e.stop)})):
            found[frozenset(e.drive for e in extents if e.start <= start < e.stop)] += stop - start
    return found


def _least_seconds(wanted: Counter[frozenset[int]], rates: Sequence[float]) -> float:
    """However reads are shared out, each group of drives must read the bytes that only it holds."""
    count = len(rates)
    holders = np.array([[drive in some for drive in range(count)] for some in wanted])
    if count <= _MOST_DRIVES_COMBINED:
        groups = (np.arange(1, 2**count)[:, None] >> np.arange(count) & 1).astype(bool)
    else:
        groups = np.vstack([holders, np.ones(count, bool)])
    nbytes = ~(~groups @ holders.T) @ np.array(list(wanted.values()), float)
    return float((nbytes / np.maximum(groups @ np.array(rates, float), 1)).max())


def room_needed(layout: Layout, rates: Sequence[float], machines: int = 1) -> list[int]:
    """Each drive's bytes for one copy striped by speed, plus a layer's worth free for repairs."""
    layer = -(-layout.experts.per_layer // machines) * layout.expert_bytes
    total = layout.trunk_bytes + layout.tower_bytes + (len(layout.experts.layers) + 1) * layer
    return [round(1.002 * total * rate / sum(rates)) for rate in rates]  # checksums, headers
