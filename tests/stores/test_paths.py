"""Drives that go away, and the folders through which they were named."""

import os
import shutil
import sys

import pytest

from deltafin_pipe.checkpoint import known
from deltafin_pipe.checkpoint.model import open_model
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.stores.placing import place
from deltafin_pipe.stores.planning import PlaceOptions
from deltafin_pipe.stores.pulling import pull
from deltafin_pipe.stores.removing import remove
from deltafin_pipe.stores.verifying import verify
from deltafin_pipe.util.errors import InputError
from support.cli import run_cli
from support.faults import wait_until
from support.mock_hub import REPO
from support.server import Server, compute_process
from support.stores import assert_holds, drives_in

NOT_UTF8 = os.fsdecode(b"caf\xe9")
needs_any_name = pytest.mark.skipif(sys.platform != "linux", reason="macOS allows only UTF-8 names")


def test_a_server_restarts_without_a_drive_that_has_a_copy(granite, tmp_path):
    a, b = drives = drives_in(tmp_path, 2)
    place(granite, drives, PlaceOptions(copies=2))
    with Server("--drive", a.path, "--drive", b.path) as server:
        before = server.complete("Hello").choices[0].text
        shutil.rmtree(a.path)
        compute_process(server.process.pid).kill()
        wait_until(lambda: server.metric("engine_restarts_total"))
        assert server.complete("Hello").choices[0].text == before
        assert f"drive {a.path} is absent" in server.log


@pytest.mark.parametrize("copies", [1, 2])
def test_a_named_drive_may_be_absent_if_the_others_hold_everything(granite, tmp_path, copies):
    source, drives = shutil.copytree(granite, tmp_path / "source"), drives_in(tmp_path, 2)
    place(source, drives, PlaceOptions(copies=copies))
    shutil.rmtree(source)
    shutil.rmtree(drives[0].path)
    for name, named in ((None, drives), (source, drives), (drives[0].path, [])):
        if copies == 2:
            assert_holds(named, granite, name)
        elif named:
            with pytest.raises(InputError, match=f"{drives[0].path} is not a folder"):
                open_model(name, named)


def test_a_mirror_of_plain_shards_may_be_absent_or_give_errors(granite, tmp_path, capfd):
    mirror = Drive(shutil.copytree(granite, tmp_path / "mirror"))
    (failing := tmp_path / "failing").symlink_to("x" * 300)  # too long, so every access fails
    assert_holds([Drive(tmp_path / "gone"), Drive(failing), mirror], granite)
    assert capfd.readouterr().err.count("running without it") == 2


@needs_any_name
@pytest.mark.parametrize("named", ["source", "drive"])
def test_a_path_that_is_not_utf8_is_refused_before_anything_is_written(granite, tmp_path, named):
    odd = tmp_path / NOT_UTF8
    source = shutil.copytree(granite, odd) if named == "source" else granite
    (drive := odd if named == "drive" else tmp_path / "drive").mkdir()
    with pytest.raises(InputError, match=r"caf\\udce9' is not UTF-8"):
        place(source, [Drive(drive)])
    assert not list(drive.iterdir())


@needs_any_name
def test_a_store_that_was_moved_to_such_a_path_can_be_removed(granite, tmp_path):
    place(granite, drives := drives_in(tmp_path, 1))
    moved = drives[0].path.rename(tmp_path / NOT_UTF8)
    remove(str(moved), [], lambda removal: True)
    assert not list(moved.iterdir())


def test_an_empty_name_is_not_the_working_folder(granite, monkeypatch):
    monkeypatch.chdir(granite)
    with pytest.raises(InputError, match="nothing to verify"):
        verify("")


def test_drives_outlive_the_working_folder(hub, k3, tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    (tmp_path / "y").mkdir()
    (work / "link").symlink_to(tmp_path / "y")
    monkeypatch.chdir(work)
    pull(REPO, [Drive.parse(path) for path in ("../x", "link", f"{work}/../z")])
    shutil.rmtree(work)
    done = run_cli("run", REPO, "--prompt", "Hello", "--max-new", 1)
    assert done.returncode == 0, done.stderr

    record = known.find(REPO)  # as earlier releases wrote it
    record.drives[0] = f"{work}/../x"
    known.remember(record)
    assert_holds([], k3, REPO)
