"""How much memory and how many cores this process may really use."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.util.stand_ins import replaceable

_INHERITED_LIMIT = "hierarchical_memory_limit"


@replaceable("available_memory")
def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can take without paging or passing a container's limit."""
    room = [psutil.virtual_memory().available]
    if sys.platform == "darwin":
        # macOS compresses or drops idle pages on demand and does not call them available.
        room = [max(room[0], psutil.virtual_memory().total * 7 // 8 - wired_memory())]
    for group in _control_groups(root, "memory"):
        used = _number(group / "memory.current") or _number(group / "memory.usage_in_bytes") or 0
        stats = _memory_stats(group)
        held = max(0, used - _file_cache(stats))
        files = "memory.max", "memory.high", "memory.limit_in_bytes"
        # In cgroups v1, a limit on a parent that the container cannot see shows only in the stats.
        ceilings = [*(_number(group / file) for file in files), stats.get(_INHERITED_LIMIT)]
        room += [ceiling - held for ceiling in ceilings if ceiling is not None]
    return max(0, min(room))


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, within affinity and quotas. Hyper-threads do not speed up the kernels."""
    cores = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        cores.append(len(os.sched_getaffinity(0)))
    for group in _control_groups(root, "cpu"):
        version_1 = f"{_text(group / 'cpu.cfs_quota_us')} {_text(group / 'cpu.cfs_period_us')}"
        quota, _, period = (_text(group / "cpu.max") or version_1).partition(" ")
        if quota.isdecimal() and period.isdecimal():  # no quota is "max", or -1
            cores.append(-(-int(quota) // int(period)))
    return max(1, min(cores))


def polling_seconds(hardware: Hardware, cores: int) -> float:
    """For how long compute and the router poll for a message before they sleep.

    Every layer would otherwise wake each of them several times. Polling takes two cores, which a
    CPU needs for its kernels. On a Mac it would draw on the GPU's power, for an unmeasured gain.
    """
    return 0.01 if hardware.profile.polls and cores >= 8 else 0.0


def wired_memory() -> int:
    """The bytes that macOS cannot page out. Elsewhere, 0."""
    return int(getattr(psutil.virtual_memory(), "wired", 0))


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Our own group's folder and those above it, in either version of the hierarchy."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            # Version 1 mounts "cpu,cpuacct" under either order of names, and links "cpu" to it.
            for mount in {controllers, controllers and controller}:
                yield from (root / "sys/fs/cgroup" / mount / group for group in (own, *own.parents))


def _memory_stats(group: Path) -> dict[str, int]:
    lines = map(str.split, _text(group / "memory.stat").splitlines())
    return {words[0]: int(words[1]) for words in lines}


def _file_cache(stats: dict[str, int]) -> int:
    """The page cache that the kernel can reclaim. In v1, only `total_*` includes child groups."""
    kinds = "inactive_file", "active_file"
    return sum(stats.get(f"total_{kind}", stats.get(kind, 0)) for kind in kinds)


def _number(path: Path) -> int | None:
    text = _text(path)
    return int(text) if text.isdecimal() else None


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
