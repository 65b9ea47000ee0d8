import errno
import fcntl
import hashlib
import os
import resource
import shutil
import struct
import subprocess
import sys

import pytest
from safetensors import safe_open

from deltafin_pipe.checkpoint.model import open_model, read_config
from deltafin_pipe.checkpoint.usage import read_usage, record_usage
from deltafin_pipe.planning.measuring import scratch
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.store import FOLDER
from deltafin_pipe.readers.store.manifest import WHOLE
from deltafin_pipe.stores import planning
from deltafin_pipe.stores.placing import place
from deltafin_pipe.stores.planning import PlaceOptions
from deltafin_pipe.stores.verifying import verify
from deltafin_pipe.util import durable
from deltafin_pipe.util.errors import InputError, ModelError
from deltafin_pipe.util.units import PAGE
from support.checkpoints import make_qwen
from support.cli import refusal, run_cli, run_json
from support.conversions import to_deltafin
from support.stores import assert_holds, drives_in, flip, layer_paths, snapshot


def flags(drives):
    return [part for d in drives for part in ("--drive", f"{d.path},limit={d.limit:.0f}")]


@pytest.mark.parametrize("kind", ["k3", "granite", "qwen"])
def test_stores_give_every_byte_and_the_shards_hashes(kind, request, tmp_path):
    source = make_qwen(tmp_path / "qwen") if kind == "qwen" else request.getfixturevalue(kind)
    before, drives = snapshot(source), drives_in(tmp_path)
    place(source, drives)
    assert snapshot(source) == before
    placement = assert_holds(drives, source).placement
    extents = [e for index in range(placement.layout.ranges) for e in placement.extents(index)]
    assert {(e.offset % PAGE, e.phase) for e in extents} == {(0, 0)}
    hashes = verify(source, hashes=True).hashes
    assert hashes
    for shard, digests in hashes.items():
        assert digests["sha256"] == hashlib.sha256(before[source / shard]).hexdigest()
    with safe_open(layer_paths(drives[0], "layer-001")[0], "np") as file:
        assert file.get_tensor("data").size > 0


def test_from_a_deltafin_installation(k3, tmp_path):
    to_deltafin(k3, tmp_path / "deltafin")
    drives = drives_in(tmp_path)
    place(tmp_path / "deltafin", drives)
    assert_holds(drives, k3, name=k3)
    with pytest.raises(InputError, match="not placed from shards"):
        verify(None, drives, hashes=True)


def test_from_shards_in_two_folders(k3, tmp_path):
    first, second = shutil.copytree(k3, tmp_path / "first"), tmp_path / "second"
    second.mkdir()
    shard = next(first.glob("model-00002-*"))
    shard.rename(second / shard.name)
    drives = drives_in(tmp_path)
    with pytest.raises(ModelError, match=f"{shard.name} is missing"):
        place(first, drives)
    place(first, drives, sources=[second])
    assert_holds(drives, k3)


def test_from_stores_which_stay_as_they_were(granite, tmp_path):
    old, new = drives_in(tmp_path, 2), [Drive(tmp_path / "new, 模型")]
    place(granite, old)
    before = [snapshot(drive.path) for drive in old]
    place(old[0].path, new)
    assert [snapshot(drive.path) for drive in old] == before
    assert_holds(new, granite)


def test_any_drive_of_two_copies_may_go(granite, tmp_path, capfd):
    drives = drives_in(tmp_path, 4)
    place(granite, drives, PlaceOptions(copies=2))
    for gone in drives:
        assert_holds([drive for drive in drives if drive != gone], granite)
        assert f"drive {gone.path} is absent" in capfd.readouterr().err


def test_drives_are_found_without_flags_and_without_the_source(k3, tmp_path):
    source, drives = shutil.copytree(k3, tmp_path / "source"), drives_in(tmp_path)
    place(source, drives)
    assert [d.path for d in open_model(source).drives] == [d.path for d in drives]
    os.truncate(next(source.glob("model-00002-*")), 100)
    assert_holds([], k3, name=source)
    shutil.rmtree(source)
    drives[0].path.rename(tmp_path / "swap")
    drives[1].path.rename(drives[0].path)
    (tmp_path / "swap").rename(drives[1].path)
    model = assert_holds([], k3, name=source)
    assert (model.folder / "tiktoken.model").read_bytes() == (k3 / "tiktoken.model").read_bytes()
    assert read_config(source) == model.config

    moved = drives[2].path.rename(tmp_path / "elsewhere")
    with pytest.raises(ModelError, match=f"drive {drives[2].path}, which is absent"):
        open_model(source)
    assert_holds([*drives[:2], Drive(moved)], k3)
    assert not any(place(None, [Drive(d.path) for d in drives[:2]] + [Drive(moved)]).to_write)
    assert_holds([], k3, name=source)


def test_the_source_stands_in_for_absent_drives_until_they_are_forgotten(k3, tmp_path, capfd):
    drives = drives_in(tmp_path, 2)
    place(k3, drives)
    for drive in drives:
        shutil.rmtree(drive.path)
        assert open_model(k3).drives[-1].path == k3
        assert f"drive {drive.path} is absent" in capfd.readouterr().err
    assert run_cli("place", k3, "--forget").returncode == 0
    open_model(k3)
    assert not capfd.readouterr().err


def test_other_models_are_refused(k3, fine_tune, granite, tmp_path):
    ours, theirs = drives_in(tmp_path, 2), [Drive(tmp_path / n, limit=1) for n in "xy"]
    place(k3, ours)
    place(fine_tune, theirs)
    before = snapshot(tmp_path)
    for attempt in (
        lambda: open_model(fine_tune, ours),
        lambda: open_model(granite, ours),
        lambda: open_model("someone/else", ours),
        lambda: open_model(None, [ours[0], theirs[1]]),
        lambda: open_model(None, [*ours, Drive(fine_tune)]),
        lambda: place(fine_tune, ours),
        lambda: place(granite, ours),
        lambda: place(k3, retire=[theirs[0].path]),
        lambda: verify(fine_tune, ours),
    ):
        with pytest.raises(ModelError, match="another model"):
            attempt()
    assert snapshot(tmp_path) == before


def test_a_source_that_changed_since_is_noticed(k3, fine_tune, tmp_path):
    source = shutil.copytree(k3, tmp_path / "source")
    place(source, drives_in(tmp_path))
    shutil.copy(next(fine_tune.glob("model-00003-*")), source)
    with pytest.raises(ModelError, match=r"another model or revision .*layers\.2\."):
        open_model(source)
    place(source, [Drive(tmp_path / "new")])
    assert_holds([], source, name=source)


def test_new_drives_do_not_inherit_options(granite, tmp_path):
    drives = drives_in(tmp_path, 4)
    place(granite, drives[:2], PlaceOptions(copies=2, whole_experts=True))
    plan = place(granite, drives[2:]).plan
    assert (plan.copies, plan.whole_experts) == (1, False)


def test_add_and_retire_need_no_source(granite, tmp_path):
    source, drives = shutil.copytree(granite, tmp_path / "source"), drives_in(tmp_path, 4)
    place(source, drives[:3], PlaceOptions(copies=2))
    shutil.rmtree(source)
    place(source, add=drives[3:])
    outcome = place(source, retire=[drives[0].path])
    assert list(drives[0].path.iterdir()) == []
    model = assert_holds([], granite, name=source)
    layout = model.family.layout
    assert sum(model.placement.bytes_by_drive()) == 2 * sum(layout.range_sizes())
    assert [member.rate for member in outcome.plan.members] == [d.limit for d in drives[1:]]

    shutil.rmtree(drives[1].path)  # it died
    with pytest.raises(InputError, match=f"drive {drives[1].path} is absent"):
        place(source)
    written = place(source, drives[1:]).to_write
    assert [size > 0 for size in written] == [True, False, False]
    shutil.rmtree(drives[1].path)
    place(source, retire=[drives[1].path])
    assert_holds(drives[2:3], granite)


def test_a_bad_page_is_not_moved_as_if_it_were_good(granite, tmp_path):
    drives = drives_in(tmp_path)
    place(granite, drives[:2])
    flip(layer_paths(drives[0], "layer-002")[0], 5 * PAGE)
    with pytest.raises(ModelError, match=r"no intact copy .*bad checksum"):
        place(None, drives)
    place(granite, drives)
    assert_holds(drives, granite)


def test_room_bounds_a_share(granite, tmp_path, monkeypatch):
    drives, total = drives_in(tmp_path), (granite / "model.safetensors").stat().st_size
    free = dict(zip((d.path for d in drives), (total // 2, 9 * total, 9 * total), strict=True))
    monkeypatch.setattr(planning, "free_bytes", free.get)
    monkeypatch.setattr(planning, "device_of", hash)
    outcome = place(granite, drives)
    first, second, third = (member.share / WHOLE for member in outcome.plan.members)
    assert 0 < first < 0.4
    assert second / third == pytest.approx(71 / 71, rel=0.001)
    assert sum(map(len, snapshot(drives[0].path).values())) < total // 2
    assert_holds(drives, granite)

    free.update(dict.fromkeys(free, total // 10))
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=r"2 copies .* free some space or add a drive"):
        place(granite, drives, PlaceOptions(copies=2))
    assert snapshot(tmp_path) == before


def test_spare_room_goes_to_the_experts_most_used(granite, tmp_path, private_home):
    model, drives = open_model(granite), drives_in(tmp_path, 2)
    layout = model.family.layout
    hot = [layout.first_expert(2) + 7, layout.first_expert(0) + 3]
    record_usage(model, {hot[0]: 5, hot[1]: 4, 1: 6})
    record_usage(model, {hot[0]: 5, hot[1]: 4})
    assert read_usage(next((private_home / "usage").glob("*.json")).stem)[2, 7] == 10
    outcome = place(granite, drives, PlaceOptions(spare=int(1.6 * layout.expert_bytes)))
    assert outcome.plan.hottest[:3] == ((2, 7), (0, 3), (0, 1))
    placement = assert_holds(drives, granite).placement
    twice = [
        slab
        for slab in range(layout.expert_slabs)
        if sum(e.stop - e.start for w in layout.windows(slab) for e in placement.extents(w.range))
        == 2 * layout.expert_bytes
    ]
    assert twice == sorted(hot)


def test_a_usage_record_that_cannot_be_written_is_passed_over(granite, private_home):
    (private_home / "usage").write_text("in the way")
    record_usage(open_model(granite), {0: 1})
    assert (private_home / "usage").read_text() == "in the way"


def test_a_share_of_the_experts(granite, tmp_path):
    drives = drives_in(tmp_path, 2)
    place(granite, drives, PlaceOptions(experts=[4, 1]))
    with pytest.raises(ModelError, match="one rank's share"):
        open_model(None, drives)
    model = open_model(granite, share=True)
    layout = model.family.layout
    assert model.experts == (1, 4)
    assert sum(model.placement.bytes_by_drive()) == layout.trunk_bytes + 8 * layout.expert_bytes


def test_where_direct_writes_are_refused(granite, tmp_path, monkeypatch):
    write = os.pwrite

    def refuse(fd, data, offset):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "Invalid argument")
        return write(fd, data[:50000], offset)

    monkeypatch.setattr(os, "pwrite", refuse)
    place(granite, drives_in(tmp_path))
    assert_holds(drives_in(tmp_path), granite)


def test_the_command_plans_survives_a_full_disk_and_finishes(granite, tmp_path):
    drives = drives_in(tmp_path, 2)
    plan = run_json("place", granite, *flags(drives), "--dry-run")
    assert [d["share"] for d in plan["drives"]] == pytest.approx([136 / 207, 71 / 207], abs=1e-5)
    assert list(tmp_path.iterdir()) == []

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40 * PAGE, 40 * PAGE))

    line = refusal("place", granite, *flags(drives), preexec_fn=small_disk)
    assert f"{FOLDER}/layer-000" in line
    assert "make room" in line
    assert not list(tmp_path.rglob("*.partial"))
    with pytest.raises(ModelError, match="is not finished"):
        open_model(None, drives)
    assert open_model(granite).drives[-1].path == granite

    done = run_cli("place", granite, *flags(drives))
    assert "65.7%" in done.stdout
    assert_holds(drives, granite)
    assert [d["bytes"] for d in plan["drives"]] == pytest.approx(
        [sum(map(len, snapshot(drive.path).values())) for drive in drives], rel=0.02
    )


def test_requests_that_cannot_be_met(k3, tmp_path):
    drives = drives_in(tmp_path, 2)
    for message, attempt in {
        "one or more with --drive": lambda: place(k3),
        "name the MODEL": lambda: place(None, drives),
        "3 copies need": lambda: place(k3, drives, PlaceOptions(copies=3)),
        "given twice": lambda: place(k3, [drives[0], drives[0]]),
        "is mounted": lambda: place(k3, [Drive(tmp_path / "no" / "such")]),
        "own folder": lambda: place(k3, [Drive(k3)]),
        "experts 0 to 15": lambda: place(k3, drives, PlaceOptions(experts=[16])),
    }.items():
        with pytest.raises(InputError, match=message):
            attempt()
    assert not snapshot(tmp_path)
    drives[0].path.mkdir(exist_ok=True)
    with pytest.raises(InputError, match="holds no model"):
        open_model(None, drives[:1])


def test_old_and_new_drives_are_measured_alike(k3, tmp_path, monkeypatch):
    drives, speeds = [Drive(tmp_path / name) for name in "abcd"], iter([3e9, 1e9])
    monkeypatch.setattr(scratch, "measure", lambda *_: [next(speeds)])
    place(k3, drives[:3])
    members = place(k3, add=drives[3:]).plan.members
    assert [member.rate for member in members] == [0.25e9] * 4
    assert not any(place(k3).to_write)


def test_a_stated_speed_outlasts_the_measuring_of_a_new_drive(k3, tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "measure", lambda *_: [2e9])
    place(k3, drives_in(tmp_path, 1))
    members = place(k3, add=[Drive(tmp_path / "new")]).plan.members
    assert [member.rate for member in members] == [136e6, 1e9]


@pytest.mark.skipif(sys.platform != "linux", reason="it is about glibc")
def test_without_fallocate_no_bytes_are_written_in_its_place(k3, tmp_path):
    """The call fails as it does on such a file system, and glibc's emulation of it aborts."""
    (tmp_path / "lacking.c").write_text(
        "#include <errno.h>\n#include <stdlib.h>\n"
        "int fallocate() { errno = EOPNOTSUPP; return -1; }\n"
        "int posix_fallocate() { abort(); }\nint posix_fallocate64() { abort(); }\n"
    )
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "lacking.c", "-olacking.so"], cwd=tmp_path, check=True
    )
    done = run_cli(
        "place",
        k3,
        "--drive",
        tmp_path / "a",
        env=os.environ | {"LD_PRELOAD": str(tmp_path / "lacking.so")},
    )
    assert done.returncode == 0, done.stderr
    assert_holds([Drive(tmp_path / "a")], k3)


def test_on_a_mac_room_is_reserved_by_fcntl(tmp_path, monkeypatch):
    calls = []
    with open(tmp_path / "file", "wb") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr("fcntl.fcntl", lambda fd, *call: calls.append(call))
        durable.preallocate(file.fileno(), 5 * 2**20)
    # F_PREALLOCATE, with an fstore_t that asks for all of it from the end of the file
    assert calls == [(42, struct.pack("<IiQQQ", 4, 3, 0, 5 * 2**20, 0))]
    assert (tmp_path / "file").stat().st_size == 5 * 2**20
