"""How much memory and how many cores this process may really use."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil


def available_memory(root: Path = Path("/")) -> int:
    """What can be taken without paging, within every container limit above us."""
    room = [psutil.virtual_memory().available]
    if sys.platform == "darwin":
        # macOS compresses or drops idle pages on demand and does not call them available.
        room = [max(room[0], psutil.virtual_memory().total * 7 // 8 - _wired())]
    for group in _control_groups(root, "memory"):
        used = _number(group / "memory.current") or _number(group / "memory.usage_in_bytes") or 0
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := _number(group / name)) is not None:
                room.append(limit - max(0, used - _reclaimable(group)))
    return max(0, min(room))


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores: a second thread on a core adds nothing to a kernel that fills it."""
    cores = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        cores.append(len(os.sched_getaffinity(0)))
    for group in _control_groups(root, "cpu"):
        quota, _, period = _text(group / "cpu.max").partition(" ")
        if quota.isdecimal() and period.isdecimal():
            cores.append(-(-int(quota) // int(period)))
    return max(1, min(cores))


def _wired() -> int:
    return int(getattr(psutil.virtual_memory(), "wired", 0))


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Our own group's folder and those above it, in either version of the hierarchy."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                yield root / "sys/fs/cgroup" / controllers / group


def _reclaimable(group: Path) -> int:
    stats = dict(line.split()[:2] for line in _text(group / "memory.stat").splitlines())
    return sum(int(stats.get(key, 0)) for key in ("inactive_file", "active_file"))


def _number(path: Path) -> int | None:
    text = _text(path)
    return int(text) if text.isdecimal() else None


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
