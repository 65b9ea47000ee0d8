"""Plain shards get page sums, and what is made from a shard follows it."""

import hashlib
import os
import shutil
import time

import pytest

from deltafin_pipe import DeltafinError, Engine
from deltafin_pipe.checkpoint import source_changes
from deltafin_pipe.checkpoint.model import open_model
from deltafin_pipe.checkpoint.summing import lacks_sums
from deltafin_pipe.engine import idle
from deltafin_pipe.engine.engine import core_of
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.store import shard_sums
from deltafin_pipe.stores.placing import place
from deltafin_pipe.stores.removing import remove
from deltafin_pipe.stores.verifying import verify
from deltafin_pipe.util.errors import InputError, ModelError
from support.conversions import to_deltafin
from support.faults import wait_until
from support.mock_hub import REPO
from support.stores import contents, drives_in, flip, flip_unsampled_bit, snapshot

PROMPT = list(range(5, 69))
MATRIX = "model.layers.0.self_attn.v_proj"


@pytest.fixture(autouse=True)
def soon_idle(monkeypatch):
    monkeypatch.setattr(idle, "_IDLE_S", 0.05)


@pytest.fixture
def own(granite, tmp_path):
    return shutil.copytree(granite, tmp_path / "own")


@pytest.fixture
def downloaded(own):
    """As in the Hub's cache: a link to a link named by its SHA-256, to a file with a Xet hash."""
    shard, shared = own / "model.safetensors", own.parent / "blobs" / "ff" / ("f" * 64)
    shared.parent.mkdir(parents=True)
    blob = own.parent / "blobs" / hashlib.sha256(shard.read_bytes()).hexdigest()
    blob.symlink_to(shard.rename(shared))
    shard.symlink_to(blob)
    return own


def start(model, drives=(), **settings):
    return Engine(model, drives, backend="native", threads=1, cache=0, **settings)


def digest(engine):
    return engine.generate(PROMPT, max_new=2, ignore_eos=True).logits_sha256


def has_sums(model):
    return not lacks_sums(model / "model.safetensors")


def read_all(model):
    return contents(open_model(model).placement)


def test_an_idle_engine_makes_sums_and_then_checks_its_own_reads(own):
    with start(own) as engine:
        digest(engine)
        wait_until(lambda: has_sums(own))
        time.sleep(1)  # for which a reader may go on without looking for sums
        placement = core_of(engine).model.placement
        for index in range(placement.layout.expert_ranges):
            flip(own / "model.safetensors", placement.extents(index)[0].offset, keep_time=True)
        with pytest.raises(DeltafinError, match="bad checksum"):
            digest(engine)


def test_none_are_made_while_the_engine_is_busy(own):
    summer = idle.IdleSummer([str(own / "model.safetensors")], pytest.fail)
    summer.set_busy(True)
    summer.start()
    time.sleep(0.3)
    assert not has_sums(own)
    summer.set_busy(False)
    wait_until(lambda: has_sums(own))


def test_a_download_has_sums_at_once(hub, granite):
    hub.publish("2" * 40, granite)
    root = open_model(REPO).folder
    flip_unsampled_bit(root, MATRIX).touch()  # whatever its time, it cannot have been edited
    with pytest.raises(DeltafinError, match="bad checksum"), start(REPO) as engine:
        digest(engine)
    (finding,) = verify(REPO).findings
    assert f"hf download {REPO} model.safetensors" in finding.problem


def test_a_shard_that_fails_its_hash_stops_the_engine_until_it_is_mended(downloaded, granite):
    flip_unsampled_bit(downloaded, MATRIX)
    with start(downloaded) as engine:
        engine.load()
        wait_until(lambda: core_of(engine).failure)
        assert "hf download" in core_of(engine).failure
    with pytest.raises(ModelError, match="SHA-256"):
        read_all(downloaded)
    shutil.copy2(granite / "model.safetensors", downloaded / "model.safetensors")
    assert read_all(downloaded) == read_all(granite)


def test_a_shard_that_fails_its_hash_is_not_placed(downloaded, tmp_path):
    flip_unsampled_bit(downloaded, MATRIX)
    (drive,) = drives_in(tmp_path, 1)
    with pytest.raises(ModelError, match="does not match the Hub's SHA-256"):
        place(downloaded, [drive])
    assert not snapshot(drive.path)


def test_stores_record_the_sha256_of_a_shared_blob(downloaded, tmp_path):
    place(downloaded, drives_in(tmp_path, 1))
    (digests,) = verify(downloaded, hashes=True).hashes.values()
    assert digests["sha256"] == digests["published"]


def test_a_mirror_stands_in_for_a_bad_page(downloaded, granite, tmp_path):
    assert verify(downloaded).ok
    flip_unsampled_bit(downloaded, MATRIX)
    model = open_model(None, [Drive(downloaded), Drive(granite)])
    assert contents(model.placement) == read_all(granite)


@pytest.mark.parametrize("kind", ["shards", "Deltafin installation"])
def test_weights_with_no_hash_may_be_edited_but_may_not_decay(k3, tmp_path, private_home, kind):
    model = (shutil.copytree if kind == "shards" else to_deltafin)(k3, tmp_path / "model")
    with pytest.raises(InputError, match="has page sums now"):
        verify(model)
    assert verify(model).ok
    path = flip_unsampled_bit(model, "lm_head")
    assert [finding.place for finding in verify(model).findings] == [str(path)]
    with pytest.raises(ModelError, match="bad checksum"):
        read_all(model)
    os.utime(path)
    assert read_all(model) != read_all(k3)
    remove(str(model), (), bool)
    assert not snapshot(private_home)


@pytest.mark.parametrize("harm", [os.unlink, lambda path: flip(path, 100)])
def test_harm_to_the_sums_does_not_fail_a_good_shard(downloaded, granite, private_home, harm):
    assert verify(downloaded).ok
    harm(next(private_home.glob("page-sums/*")))
    assert read_all(downloaded) == read_all(granite)
    assert not has_sums(downloaded)


def test_stores_made_from_a_damaged_shard_are_refused_once_it_is_restored(own, granite, tmp_path):
    flip_unsampled_bit(own, MATRIX)
    place(own, drives := drives_in(tmp_path, 2))
    shutil.copytree(granite, own, dirs_exist_ok=True)  # with the old times
    for attempt in (open_model, place):
        with pytest.raises(ModelError, match="has changed since it was placed"):
            attempt(own, drives)
    assert "has changed since it was placed" in verify(own).findings[0].problem
    assert open_model(drives[0].path)


def test_a_shard_that_was_only_touched_is_compared_once(own, tmp_path, monkeypatch):
    place(own, drives_in(tmp_path, 2))
    (own / "model.safetensors").touch()
    open_model(own)
    monkeypatch.delattr(source_changes, "run_jobs")
    open_model(own)


def test_finding_the_sums_of_many_files_resolves_their_folder_once(tmp_path, monkeypatch):
    """Readers do it for every read, where each expert is a file."""
    (tmp_path / "real").mkdir()
    (tmp_path / "linked").symlink_to("real")
    files = [tmp_path / "linked" / f"expert-{number}" for number in range(5)]
    for file in files:
        file.touch()
    (link := tmp_path / "link").symlink_to(files[0])
    resolved, realpath = [], os.path.realpath
    monkeypatch.setattr(os.path, "realpath", lambda path: resolved.append(path) or realpath(path))
    found = [shard_sums.sums_path(str(file), file.stat()) for file in files]
    assert len(set(found)) == 5 and resolved == [str(tmp_path / "linked")]
    for same in (link, tmp_path / "real" / "expert-0"):
        assert shard_sums.sums_path(same, same.stat()) == found[0]


def test_sums_are_saved_for_the_folder_that_a_link_leads_to_now(tmp_path):
    link, files = tmp_path / "current", [tmp_path / name / "shard" for name in ("old", "new")]
    for file in files:
        file.parent.mkdir()
        file.touch()
        link.unlink(missing_ok=True)
        link.symlink_to(file.parent)
        assert shard_sums.load(link / "shard", file.stat()) is None
        shard_sums.save(link / "shard", file.stat(), file.parent.name.encode())
    assert [shard_sums.load(file, file.stat()) for file in files] == [b"old", b"new"]
