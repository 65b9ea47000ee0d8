"""The live status, which the terminal, the log, `/status` and the web page all show.

Rates are in bytes a second, and shares from 0 to 1. A figure is None while nothing measures it.
"""

import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

from deltafin_pipe.compute.messages import Phase
from deltafin_pipe.engine.monitor import DriveSpeed, Monitor, RequestProgress
from deltafin_pipe.engine.stats import memory_of, ratio
from deltafin_pipe.planning.memory.plan import MemoryPlan
from deltafin_pipe.util.units import format_rate

ACTIVITIES = ("compute", "wait_experts", "wait_trunk")  # as compute's stopwatch names them

_WINDOW_S = 3.0  # short, so that a change shows within five seconds
_LONG_WINDOW_S = 10.0  # for hits and recall, which vary from layer to layer
_SLOW = 0.5  # of a drive's best speed
_SLOW_ALONE = 0.3  # for a lone drive, where a change in the work looks like a slower drive
_HUB_SNAPSHOT = re.compile(r"/models--[^/]+/snapshots/[^/]+$")  # it ends in a commit's hash


@dataclass(frozen=True, kw_only=True)
class DriveStatus:
    name: str  # the part of its path that tells it from the others
    path: str
    health: Literal["ok", "slow", "failing", "absent"]
    problem: str | None
    readers: int
    rate: float
    busy: float  # the share of the time with a read in flight
    speed: float | None  # its rate while busy
    best_speed: float | None
    latency_s: float | None  # of one read
    finished_last: float | None  # the share of the layers in which its read was the last to end


@dataclass(frozen=True, kw_only=True)
class RequestStatus:
    id: int
    phase: Phase
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    max_tokens: int
    progress: float  # of the prefill, or in decode towards `max_tokens`
    tokens_per_second: float | None
    seconds: float  # since it was submitted
    seconds_left: float | None  # until `progress` is 1


@dataclass(frozen=True, kw_only=True)
class TimeShares:
    """Where the time of the recent passes went."""

    compute: float
    experts: float  # waiting for the drives
    trunk: float  # the same, for a trunk that streams


@dataclass(frozen=True, kw_only=True)
class Status:
    bottleneck: str
    tokens_per_second: float | None
    cache_hits: float | None
    recall: float | None
    time: TimeShares | None
    memory: dict[str, int]
    drives: list[DriveStatus]
    requests: list[RequestStatus]


def read_status(monitor: Monitor, plan: MemoryPlan) -> Status:
    with monitor.lock:
        now = time.monotonic()
        drives = _drives(monitor, monitor.router.rates(now, _WINDOW_S))
        requests = [_request(number, seen, now) for number, seen in monitor.requests.items()]
        shares = _time_shares(monitor.compute.rates(now, _WINDOW_S))
        experts = Counter(monitor.router.rates(now, _LONG_WINDOW_S))
        experts.update(monitor.compute.rates(now, _LONG_WINDOW_S))
    speeds = [request.tokens_per_second for request in requests if request.tokens_per_second]
    return Status(
        bottleneck=bottleneck(shares, drives),
        tokens_per_second=sum(speeds) or None,
        cache_hits=ratio(experts["decode.cache_hits"], experts["decode.experts_needed"]),
        recall=ratio(experts["prediction.found"], experts["prediction.sought"]),
        time=shares,
        memory={**memory_of(plan), **monitor.memory},
        drives=drives,
        requests=requests,
    )


def bottleneck(shares: TimeShares | None, drives: Sequence[DriveStatus]) -> str:
    if shares is None:
        return "Idle"
    waiting = shares.experts + shares.trunk
    if waiting < 0.25:
        return f"Compute, which takes {shares.compute:.0%} of the time"
    for drive in drives:
        if drive.health == "failing":
            return f"Drive {drive.name}, which is failing"
        if drive.health == "slow":
            now, best = format_rate(drive.speed or 0), format_rate(drive.best_speed or 0)
            return f"Drive {drive.name}, which has slowed from {best} to {now}"
    if waiting < 0.5:
        return f"Compute, though it waits for the drives {waiting:.0%} of the time"
    if shares.trunk > shares.experts:
        return f"Memory: {shares.trunk:.0%} of the time goes to reading trunk that does not fit"
    verdict = f"The drives: {waiting:.0%} of the time goes to waiting for them"
    measured = sorted((drive for drive in drives if drive.speed), key=lambda d: d.speed or 0)
    if len(measured) < 2:
        return verdict
    *others, busiest = sorted(measured, key=lambda drive: drive.busy)
    if (busiest.finished_last or 0) > 0.6 and others[-1].busy < 0.7 * busiest.busy:
        return f"Drive {busiest.name}, which finishes last in {busiest.finished_last:.0%} of layers"
    if (slowest := measured[0].speed or 0) < _SLOW * (measured[-1].speed or 0):
        return f"The drives, of which {measured[0].name} is the slowest, at {format_rate(slowest)}"
    return verdict


def drive_names(paths: Sequence[str]) -> list[str]:
    """The paths without the folders that all begin with or end with."""
    parts = [PurePath(_HUB_SNAPSHOT.sub("/Hugging Face cache", path)).parts for path in paths]
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while min(map(len, parts)) > 1 and len({each[end] for each in parts}) == 1:
            parts = [each[rest] for each in parts]
    return [str(PurePath(*each)) for each in parts]


def _drives(monitor: Monitor, rates: Mapping[str, float]) -> list[DriveStatus]:
    states, speeds = monitor.drives, monitor.speeds
    layers = sum(rates[f"drive.{index}.finished_last"] for index in range(len(speeds)))
    drives = []
    for index, name in enumerate(drive_names([state.path for state in states])):
        state, key, in_use = states[index], f"drive.{index}.", index < len(speeds)
        speed = speeds[index] if in_use else DriveSpeed()
        usual: Literal["ok", "slow"] = "slow" if _has_slowed(speed, speeds) else "ok"
        status = DriveStatus(
            name=name,
            path=state.path,
            health="absent" if not in_use else "failing" if state.problem else usual,
            problem=state.problem,
            readers=state.readers,
            rate=rates[key + "bytes_read"],
            busy=min(1.0, rates[key + "busy_s"]),
            speed=speed.recent,
            best_speed=speed.best or None,
            latency_s=ratio(rates[key + "latency_s"], rates[key + "reads"]),
            finished_last=ratio(rates[key + "finished_last"], layers),
        )
        drives.append(status)
    return drives


def _has_slowed(drive: DriveSpeed, drives: Sequence[DriveSpeed]) -> bool:
    """Smaller reads and shorter queues slow every drive, so each is judged beside the others."""
    if not drive.best or drive.recent is None:
        return False
    others = [(d.recent or 0) / d.best for d in drives if d is not drive and d.best]
    return drive.recent / drive.best < (_SLOW * min(1.0, max(others)) if others else _SLOW_ALONE)


def _time_shares(rates: Mapping[str, float]) -> TimeShares | None:
    compute, experts, trunk = (
        rates[f"prefill.{name}_s"] + rates[f"decode.{name}_s"] for name in ACTIVITIES
    )
    if not (total := compute + experts + trunk):
        return None
    return TimeShares(compute=compute / total, experts=experts / total, trunk=trunk / total)


def _request(number: int, seen: RequestProgress, now: float) -> RequestStatus:
    prefill = seen.prefill
    progress = prefill.done / prefill.total if prefill else 0.0
    return RequestStatus(
        id=number,
        phase=seen.phase,
        prompt_tokens=seen.prompt_tokens,
        cached_tokens=prefill.cached if prefill else 0,
        generated_tokens=seen.generated,
        max_tokens=seen.max_new,
        progress=seen.generated / max(1, seen.max_new) if seen.phase == "decode" else progress,
        tokens_per_second=seen.tokens_per_second(now),
        seconds=now - seen.submitted,
        seconds_left=seen.seconds_left(now),
    )
