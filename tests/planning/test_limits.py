"""The limits of a container, in both versions of Linux's control groups."""

import os
from types import SimpleNamespace

import psutil
import pytest

from deltafin_pipe.planning import limits

MIB = 1 << 20
UNLIMITED = 2**63 - 4096


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Writes a process's groups under a root, on a host with 64 GiB and 16 cores."""
    host = SimpleNamespace(available=64 << 30, total=64 << 30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)

    def write(membership, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in {**files, "proc/self/cgroup": membership}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return write


def stat(**sizes):
    return "\n".join(f"{key} {size * MIB}" for key, size in sizes.items())


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        pytest.param(
            "4:memory:/pod/app",
            {
                "memory/pod/memory.limit_in_bytes": 2048 * MIB,
                "memory/pod/memory.usage_in_bytes": 2000 * MIB,
                "memory/pod/memory.stat": stat(
                    inactive_file=0, active_file=0, total_inactive_file=1500, total_active_file=400
                ),
                "memory/pod/app/memory.limit_in_bytes": UNLIMITED,
            },
            id="version 1, with the limit on a parent",
        ),
        pytest.param(
            "4:memory:/pod/app",
            {
                "memory/memory.limit_in_bytes": UNLIMITED,
                "memory/memory.usage_in_bytes": 2000 * MIB,
                "memory/memory.stat": stat(
                    inactive_file=1900, total_inactive_file=1900, hierarchical_memory_limit=2048
                ),
            },
            id="version 1, with that parent out of sight",
        ),
        pytest.param(
            "0::/pod/app",
            {
                "pod/memory.max": 2048 * MIB,
                "pod/memory.current": 2000 * MIB,
                "pod/memory.stat": stat(inactive_file=1500, active_file=400),
            },
            id="version 2",
        ),
    ],
)
def test_a_groups_file_cache_counts_as_free(container, membership, files):
    assert limits.available_memory(container(membership, files)) == 1948 * MIB


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("3:cpu,cpuacct:/a", quota("cpu,cpuacct/a", 100_000), 1),
        ("3:cpuacct,cpu:/docker/x", quota("cpu", 250_000), 3),
        ("3:cpu:/a/b", quota("cpu/a", 100_000) | quota("cpu/a/b", -1), 1),
        ("3:cpu:/a\n0::/a", quota("cpu/a", -1), 16),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1),
    ],
)
def test_a_quota_of_cpu_time_limits_the_cores(container, membership, files, cores):
    assert limits.usable_cores(container(membership, files)) == cores
