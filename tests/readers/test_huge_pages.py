"""The ring's huge pages, on Linux."""

import os
import platform
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from deltafin_pipe.readers.ipc.huge_pages import HUGE_PAGE
from deltafin_pipe.readers.ipc.ring import Ring, create_ring
from deltafin_pipe.util.units import PAGE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has them")
SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")


@pytest.fixture
def spec():
    spec = create_ring(5, HUGE_PAGE + 3 * PAGE)
    yield spec
    os.close(spec.fd)


def address(ring):
    return np.frombuffer(ring.memory, np.uint8).ctypes.data


def test_every_mapping_is_aligned_and_sees_what_the_others_wrote(spec):
    rings, rng, expected = [Ring(spec), Ring(spec)], random.Random(0), bytearray(spec.nbytes)
    assert [address(ring) % HUGE_PAGE for ring in rings] == [0, 0]
    rings[0].memory[:] = expected[:] = rng.randbytes(spec.nbytes)
    for start in [*rng.sample(range(spec.nbytes), 20), spec.nbytes - 1]:
        data = rng.randbytes(min(HUGE_PAGE // 4, spec.nbytes - start))
        rng.choice(rings).for_writing(start, len(data))[:] = data
        expected[start : start + len(data)] = data
    assert [bytes(ring.memory) == expected for ring in rings] == [True, True]


def huge_pages_allowed():
    if "THP_enabled:\t1" not in Path("/proc/self/status").read_text() or not SETTINGS.exists():
        return False
    size, policy = ((SETTINGS / name).read_text() for name in ("hpage_pmd_size", "shmem_enabled"))
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    return version >= (6, 1) and int(size) == HUGE_PAGE and "[deny]" not in policy


def failed_allocations():
    return re.search(r"thp_collapse_alloc_failed (\d+)", Path("/proc/vmstat").read_text())[1]


def test_only_the_pages_that_are_about_to_be_written_take_memory(spec):
    if not huge_pages_allowed():
        pytest.skip("this kernel gives shared memory no huge pages of 2 MiB")
    failures = failed_allocations()
    for _ in range(3):  # the kernel passes over a page that is briefly busy
        Ring(spec).for_writing(2 * HUGE_PAGE - PAGE, 2 * PAGE)
    if failed_allocations() != failures:
        pytest.skip("this machine's memory is too fragmented")
    assert os.fstat(spec.fd).st_blocks * 512 == 2 * HUGE_PAGE


def test_discarded_slots_free_their_memory_and_spare_the_others(spec):
    ring, writer, data = Ring(spec), Ring(spec), random.Random(0).randbytes(spec.nbytes)
    writer.for_writing(0, spec.nbytes)[:] = data
    ring.discard(range(2, 5))
    assert os.fstat(spec.fd).st_blocks * 512 == 2 * spec.slot_bytes
    assert bytes(writer.slot(0)) + bytes(writer.slot(1)) == data[: 2 * spec.slot_bytes]
    writer.reuse(range(2, 5))
    writer.for_writing(4 * spec.slot_bytes, 3)[:] = b"new"
    assert bytes(ring.slot(4)[:4]) == b"new\0"


def test_a_ring_that_is_dropped_is_unmapped(spec):
    before = Path("/proc/self/maps").read_text().count("deltafin-pipe-ring")
    Ring(spec).for_writing(0, PAGE)
    assert Path("/proc/self/maps").read_text().count("deltafin-pipe-ring") <= before
