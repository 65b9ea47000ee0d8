"""Choosing each drive's share from its speed and its room."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from deltafin_pipe.checkpoint.finding import StoreSet, same_path
from deltafin_pipe.checkpoint.usage import read_usage
from deltafin_pipe.planning.measuring.scratch import device_of, read_rates
from deltafin_pipe.planning.shares import divide
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.layout import Layout
from deltafin_pipe.readers.store.checksums import SUM_BYTES
from deltafin_pipe.readers.store.layer_file import LayerFile, file_prefix
from deltafin_pipe.readers.store.manifest import WHOLE, Member, Plan, find_store
from deltafin_pipe.stores.origin import Origin
from deltafin_pipe.stores.striping import layers_of, placed_experts, stripe_layer
from deltafin_pipe.util.durable import PARTIAL, free_bytes
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.units import PAGE, format_size, page_ceil


@dataclass(frozen=True)
class PlaceOptions:
    """An option that is None keeps the stores' present value, or else takes its default.

    experts  one rank's share: the experts of each layer to place, beside the whole trunk; or a
             function that chooses them, given the requested plan
    spare    the most bytes that each drive gives to extra copies of the hottest experts
    replan   measure the drives and read the usage record again
    """

    copies: int | None = None
    whole_experts: bool | None = None
    experts: Sequence[int] | Callable[[Origin, Plan], Sequence[int]] | None = None
    spare: int | None = None
    replan: bool = False


class Schedule(NamedTuple):
    """A plan, and for each layer the file that it gives each of its drives."""

    plan: Plan
    layers: list[list[LayerFile]]


def schedule(origin: Origin, plan: Plan) -> Schedule:
    layout = origin.layout
    return Schedule(plan, [stripe_layer(layout, plan, origin.model, n) for n in layers_of(layout)])


def make_plan(
    origin: Origin, drives: Sequence[Drive], options: PlaceOptions, retire: Sequence[Path] = ()
) -> Schedule:
    """Plan the placement. The stores' own plan is kept if it fits the request, so work resumes."""
    rewritten = tuple(filter(None, (origin.found.on(drive.path) for drive in drives)))
    before = StoreSet(rewritten).newest.plan if rewritten else Plan(())
    asked = Plan(
        tuple(_members(drives, origin.found, before, options.replan)),
        options.copies or before.copies,
        before.whole_experts if options.whole_experts is None else options.whole_experts,
        before.experts,
        before.spare_bytes if options.spare is None else options.spare,
    )
    if options.experts is None and asked.experts is not None:
        for store in (*rewritten, *filter(None, map(origin.found.on, retire))):
            if not set(placed_experts(origin.layout, store.manifest.plan)) <= set(asked.experts):
                raise InputError(
                    f"drive {store.drive} holds experts that the other drives' share leaves "
                    "out, and they would be deleted: leave that drive out, or name the share"
                )
    if asked.copies > len(drives):
        raise InputError(
            f"{asked.copies} copies need as many drives, and there are {len(drives)}: add a "
            "drive or lower --copies"
        )
    if options.experts is not None:
        chosen = options.experts(origin, asked) if callable(options.experts) else options.experts
        asked = replace(asked, experts=_subset(origin.layout, chosen))
    if not options.replan and _request_key(asked) == _request_key(before):
        paths = {member.id: member.path for member in asked.members}
        members = tuple(replace(member, path=paths[member.id]) for member in before.members)
        kept = schedule(origin, replace(before, members=members))
        if not _shortage(origin, kept):
            return kept
    fresh = schedule(origin, _assign_shares(origin, asked))
    if shortage := _shortage(origin, fresh):
        raise InputError(shortage)
    return fresh


def capacity(origin: Origin, plan: Plan) -> tuple[float, int]:
    """The drives' speed together, and about how many experts of each layer they have room for."""
    paths = [Path(member.path) for member in plan.members]
    none, one = (_layer_sizes(origin.layout, replace(plan, experts=some)) for some in ((), (0,)))
    whole = sum(_layer_sizes(origin.layout, replace(plan, experts=None)))
    rates = _rates(paths, [member.rate for member in plan.members], whole, even_alone=True)
    room = 0.99 * sum(_rooms(paths, rates)) / plan.copies - len(paths) * origin.small_bytes()
    each = (sum(one) - sum(none)) * (1 + 1 / len(origin.layout.experts.layers))
    return sum(rates), max(0, int((room - sum(none) - max(none)) / each))


def _request_key(plan: Plan) -> object:
    rates = {member.id: member.rate for member in plan.members}
    return rates, plan.copies, plan.whole_experts, plan.experts, plan.spare_bytes


def _subset(layout: Layout, experts: Sequence[int]) -> tuple[int, ...] | None:
    chosen, count = tuple(sorted(set(experts))), layout.experts.per_layer
    if not chosen or chosen[0] < 0 or chosen[-1] >= count:
        raise InputError(f"a share must be some of the experts 0 to {count - 1}")
    return None if len(chosen) == count else chosen


def _members(drives: Sequence[Drive], found: StoreSet, before: Plan, replan: bool) -> list[Member]:
    """The plan's members for `drives`. A rate of 0 means that the drive is yet to be measured.

    A blank drive takes the id of the absent drive that had its path. Only speeds that were measured
    together can be compared, so if one drive must be measured, so are all without a `limit=`.
    """
    members: list[Member] = []
    earlier = {} if replan else {member.id: member for member in before.members}
    present = {store.manifest.drive for store in found.stores}
    for drive in drives:
        if store := found.on(drive.path):
            name = store.manifest.drive
        else:
            gone = (m for m in before.members if m.id not in present)
            name = next((m.id for m in gone if same_path(m.path, drive.path)), "")
        if not name or any(member.id == name for member in members):  # or a copy of a store
            name = os.urandom(8).hex()
        old = earlier.get(name, Member(name, "", 0))
        rate, stated = (drive.limit, True) if drive.limit else (old.rate, old.stated)
        members.append(Member(name, str(drive.path), float(rate), stated=stated))
    if all(member.rate for member in members):
        return members
    return [member if member.stated else replace(member, rate=0.0) for member in members]


def _assign_shares(origin: Origin, plan: Plan) -> Plan:
    layout, paths = origin.layout, [Path(member.path) for member in plan.members]
    sizes = _layer_sizes(layout, plan)
    total = sum(sizes)
    rates = _rates(paths, [member.rate for member in plan.members], total)
    # A drive holds one layer twice while it is rewritten or repaired. Headers, rounding and the
    # file system take a little of every file.
    slack = origin.small_bytes() + len(sizes) * 16 * PAGE + total // 1000
    slack += len(sizes) * max(_expert_sizes(layout).values()) if plan.whole_experts else 0
    rooms = [room - slack for room in _rooms(paths, rates)]
    needs = total + max(sizes)
    shares = divide(rates, [room / needs for room in rooms], plan.copies)
    if shares is None:
        usable = sum(max(0, min(room, needs)) for room in rooms)
        raise InputError(
            f"{'one copy' if plan.copies == 1 else f'{plan.copies} copies'} of the model will "
            f"take {format_size(plan.copies * needs)} while being written, and the drives have "
            f"room for {format_size(usable)}: free some space or add a drive"
        )

    experts, members = placed_experts(layout, plan), []
    each = max(_expert_sizes(layout).values()) * (1 + 2 * SUM_BYTES / PAGE)
    count = len(experts) * len(layout.experts.layers)
    for member, rate, share, room in zip(plan.members, rates, shares, rooms, strict=True):
        left = min(plan.spare_bytes, room - total * share / WHOLE - max(sizes))
        cost = each if plan.whole_experts else each * (1 - share / WHOLE)
        spare = min(count, int(left // cost)) if left > 0 and share < WHOLE else 0
        members.append(replace(member, rate=rate, share=share, spare=spare))
    hottest: list[tuple[int, int]] = []
    if most := max(member.spare for member in members):
        uses = read_usage(origin.identity.config)
        candidates = ((layer, expert) for expert in experts for layer in layout.experts.layers)
        hottest = sorted(candidates, key=lambda key: -uses[key])[:most]
    return replace(plan, members=tuple(members), hottest=tuple(hottest))


def _expert_sizes(layout: Layout) -> dict[int, int]:
    """What one expert takes in a store, by layer."""
    return {n: sum(page_ceil(run.size) for run in runs) for n, runs in layout.experts.runs.items()}


def _layer_sizes(layout: Layout, plan: Plan) -> list[int]:
    sizes: Counter[int | None] = Counter()
    for _, span in layout.tensor_ranges():
        sizes[span.layer] += page_ceil(span.size)
    for layer, expert in _expert_sizes(layout).items():
        sizes[layer] += expert * len(placed_experts(layout, plan))
    return [size + size // PAGE * SUM_BYTES for size in sizes.values()]


def _rates(
    paths: list[Path], given: list[float], total: int, even_alone: bool = False
) -> list[float]:
    """Each drive's rate, given or measured."""
    unknown = [path for path, rate in zip(paths, given, strict=True) if not rate]
    if not unknown or (len(paths) == 1 and not even_alone):
        return given
    known = [path for path in paths if path not in unknown]
    measured = iter(read_rates(unknown, known, total))
    return [rate or float(round(next(measured))) for rate in given]


def _file_sizes(path: Path) -> dict[str, int]:
    """The sizes of the files of the store on a drive, if it has one."""
    files = store.own_files() if (store := find_store(path)) else []
    return {file.name: file.lstat().st_size for file in files}


def _rooms(paths: list[Path], rates: list[float]) -> list[int]:
    """The size that each store may grow to. Folders on one device split its room by speed."""
    weights, rooms = [rate or 1 for rate in rates], []
    for path, weight in zip(paths, weights, strict=True):
        peers = [n for n, other in enumerate(paths) if device_of(other) == device_of(path)]
        room = free_bytes(path) + sum(sum(_file_sizes(paths[n]).values()) for n in peers)
        rooms.append(int(room * weight / sum(weights[n] for n in peers)))
    return rooms


def _shortage(origin: Origin, planned: Schedule) -> str | None:
    """An error message if a device would run out of room while the plan is carried out.

    The writing is simulated layer by layer: old files are deleted once the new ones are written.
    """
    paths = [Path(member.path) for member in planned.plan.members]
    for device in dict.fromkeys(map(device_of, paths)):
        held = {n: _file_sizes(path) for n, path in enumerate(paths) if device_of(path) == device}
        peak = used = sum(
            (0 if origin.found.on(paths[n]) else origin.small_bytes())
            - sum(size for name, size in files.items() if name.endswith(PARTIAL))
            for n, files in held.items()
        )
        for layer in planned.layers:
            names = {n: layer[n].name for n in held}
            used += sum(layer[n].size for n in held if names[n] not in held[n])
            peak = max(peak, used)
            used -= sum(
                size
                for n, files in held.items()
                for name, size in files.items()
                if name.startswith(file_prefix(layer[n].layer))
                and name.endswith(".safetensors")
                and name != names[n]
            )
        path = paths[next(iter(held))]
        if peak > (free := free_bytes(path)):
            return (
                f"drive {path} needs {format_size(peak)} more and has {format_size(free)} free: "
                "free some space or add a drive"
            )
    return None
