"""Keeps the threads that stand in for drives off the engine's cores.

A drive moves its bytes without a CPU, but a folder in memory takes a core for every 2 to 4 GB/s.
Left alone, Linux often queues one such thread behind another, or behind the engine, for
milliseconds. So each has a core of its own.
"""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psutil

from deltafin_pipe import Drive

_SLOWEST_THREAD = 1.5e9


def reader_counts(rates: Sequence[float], kept: int) -> list[int]:
    """Share the cores that are not `kept` among the drives, by their rates."""
    counts = [1] * len(rates)
    useful = sum(math.ceil(rate / _SLOWEST_THREAD) for rate in rates)
    while sum(counts) < min(useful, len(os.sched_getaffinity(0)) - kept):
        counts[max(range(len(rates)), key=lambda n: rates[n] / (counts[n] + 0.5))] += 1
    return counts


@contextmanager
def only(kept: int) -> Iterator[None]:
    """Meanwhile this process, and any that it starts, has just the engine's cores."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:kept])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def pin(drives: Sequence[Drive], kept: int, cpu_multiplies: bool) -> None:
    """Place the threads of this process's children, unless there are too few cores.

    The main threads of compute and the router get a core each, unless the CPU's products need all.
    """
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < kept + sum(drive.readers or 0 for drive in drives):
        return
    ours, spare = cores[:kept], iter(cores[kept:])
    theirs = {f"reader of {d.path}": [next(spare) for _ in range(d.readers or 0)] for d in drives}
    others = ours if cpu_multiplies else ours[2:] or ours[-1:]
    for child in psutil.Process().children(recursive=True):
        name = child.cmdline()[4]
        threads = [int(thread) for thread in os.listdir(f"/proc/{child.pid}/task")]  # oldest first
        for thread in threads:
            os.sched_setaffinity(thread, theirs.get(name, others))
        if name in theirs:
            # The newest thread watches the files, and those before it read.
            for thread, core in zip(reversed(threads[:-1]), theirs[name], strict=False):
                os.sched_setaffinity(thread, [core])
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        elif name in ("compute", "router") and not cpu_multiplies:
            os.sched_setaffinity(child.pid, ours[:1] if name == "compute" else ours[:2][-1:])
