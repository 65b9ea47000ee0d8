"""Timing a drive that does not hold the model."""

import os
import resource
import signal
import subprocess
import sys

import pytest

from deltafin_pipe.planning.measuring import scratch
from deltafin_pipe.readers import direct
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.units import PAGE


def read_from_disk(who):
    return resource.getrusage(who).ru_inblock * 512


def test_a_drive_is_measured_past_the_page_cache(tmp_path):
    """What was just written is still in memory, unless it went past the cache or was dropped."""
    (tmp_path / "probe").write_bytes(os.urandom(PAGE))
    start = read_from_disk(resource.RUSAGE_SELF)
    with open(direct.open_uncached(tmp_path / "probe"), "rb") as file:
        direct.read_all(file.fileno(), direct.aligned_buffer(PAGE), 0)
    if read_from_disk(resource.RUSAGE_SELF) - start < PAGE:
        pytest.skip("the temporary folder is not on a disk that counts its reads")
    start, size = read_from_disk(resource.RUSAGE_CHILDREN), 2**24
    (rate,) = scratch.measure([tmp_path], size)
    least = rate * scratch._SECONDS_PER_GIB * size / 2**30
    assert read_from_disk(resource.RUSAGE_CHILDREN) - start >= least > 0


def test_only_a_killed_commands_scratch_file_is_deleted(tmp_path):
    (tmp_path / f"{scratch._PREFIX}left").touch()
    with scratch._scratch_file(tmp_path) as in_use:
        assert all(scratch.measure([tmp_path, tmp_path], 1))
        assert list(tmp_path.iterdir()) == [in_use]
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot measure .*gone .* limit="):
        scratch.measure([tmp_path, tmp_path / "gone"], 1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGTERM])
def test_a_closed_terminal_or_a_request_to_end_leaves_no_scratch_file(tmp_path, ending):
    code = f"""
import pathlib, signal
from deltafin_pipe.planning.measuring import scratch
signal.signal({ending:d}, signal.SIG_DFL)
scratch.readers_alone = lambda model: signal.raise_signal({ending:d})
scratch.measure([pathlib.Path({str(tmp_path)!r})], 1)
"""
    status = subprocess.run([sys.executable, "-c", code]).returncode
    assert not list(tmp_path.iterdir()) and status == 128 + ending
