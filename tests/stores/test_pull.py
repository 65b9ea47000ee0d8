import itertools
import json
import os
import random

import pytest

from deltafin_pipe.checkpoint.model import open_model
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.util.errors import InputError, ModelError
from deltafin_pipe.stores import remote
from deltafin_pipe.stores.placing import place
from deltafin_pipe.stores.planning import Options
from deltafin_pipe.stores.pulling import pull
from deltafin_pipe.stores.verifying import verify
from support.cli import run_cli
from support.mock_hub import COMMIT, REPO
from support.stores import assert_holds, drives_in, flip, layer_paths, snapshot


def shard(hub, number):
    return next(name for name in hub.files if name.startswith(f"model-{number:05}"))


def data_start(hub, name):
    return 8 + int.from_bytes(hub.files[name][:8], "little")


def shard_bytes(hub):
    return sum(len(data) for name, data in hub.files.items() if name.endswith(".safetensors"))


def test_the_command_uses_the_token_and_fetches_each_byte_once(hub, k3, tmp_path):
    hub.token, drives = "hf_secret", drives_in(tmp_path, 2)
    hub.files.update({"surprise.json": b"[]", "modeling.py": b"", "assets/logo.json": b"{}"})
    with pytest.raises(ModelError, match=r"HTTP 401.*HF_TOKEN"):
        pull(REPO, drives)
    flags = [part for drive in drives for part in ("--drive", drive.path)]
    done = run_cli("pull", REPO, *flags, "--copies", 2, env=os.environ | {"HF_TOKEN": hub.token})
    assert (done.returncode, done.stderr) == (0, "")
    assert hub.weight_bytes() < 1.02 * shard_bytes(hub)
    assert not hub.tokens_at_cdn
    assert sum(map(len, snapshot(tmp_path / "hf").values())) < 10000

    hub.requests.clear()
    assert_holds([], k3, name=REPO)
    hashes = verify(REPO, hashes=True).hashes
    assert hashes
    assert all(digests["sha256"] == digests["published"] for digests in hashes.values())
    assert not hub.requests


def test_vision_shards_are_skipped(hub, k3, tmp_path):
    entry = {"dtype": "U8", "shape": [99999], "data_offsets": [0, 99999]}
    header = json.dumps({"vision_tower.encoder.layers.0.weight": entry}).encode()
    name = shard(hub, 1).replace("00001", "00099")
    hub.files[name] = len(header).to_bytes(8, "little") + header + bytes(99999)
    pull(REPO, drives_in(tmp_path))
    assert 0 < sum(size for file, _, size in hub.requests if file == name) < 1000
    assert_holds([], k3, name=REPO)


@pytest.mark.parametrize("faults", [["drop"], ["whole"], [429, 503], [429, "drop", "whole", 503]])
def test_an_unreliable_hub(hub, k3, tmp_path, faults):
    chance, listing = random.Random(0), iter([503])

    def fault(name, start):
        if name == "listing":
            return next(listing, None)
        return chance.choice(faults) if chance.random() < 0.2 else None

    hub.fault = fault
    pull(REPO, drives_in(tmp_path))
    assert_holds([], k3, name=REPO)
    if "whole" not in faults:
        assert hub.weight_bytes() < 1.02 * shard_bytes(hub)


def test_a_hub_that_ignores_every_range(hub, granite, tmp_path):
    hub.publish("2" * 40, granite)
    hub.fault = lambda name, start: None if name == "listing" else "whole"
    pull(REPO, drives_in(tmp_path))
    assert_holds([], granite, name=REPO)


def test_an_address_that_expires_is_asked_for_again(hub, k3, tmp_path):
    count = itertools.count()
    hub.fault = lambda name, start: 403 if start > 100 and next(count) % 5 == 0 else None
    pull(REPO, drives_in(tmp_path))
    assert_holds([], k3, name=REPO)


def test_a_download_resumes_at_its_own_revision(hub, k3, fine_tune, tmp_path, monkeypatch):
    drives, last = drives_in(tmp_path), shard(hub, 5)
    monkeypatch.setattr(remote, "_ATTEMPTS", 2)
    hub.fault = lambda name, start: (
        503 if name == last and layer_paths(drives[0], "layer-003") else None
    )
    with pytest.raises(ModelError, match=rf"{last}.*HTTP 503.*to resume"):
        pull(REPO, drives)
    for attempt in (open_model, place):
        with pytest.raises(ModelError, match=r"download .* is not finished"):
            attempt(REPO)

    hub.publish("2" * 40, fine_tune)
    hub.fault = lambda name, start: None
    hub.requests.clear()
    pull(REPO)
    assert hub.weight_bytes() < shard_bytes(hub) / 2
    assert_holds([], k3, name=REPO)
    with pytest.raises(ModelError, match=r"another model or revision .*revision 1111"):
        pull(REPO, drives, revision="main")
    assert not any(pull(REPO, revision=COMMIT).to_write)
    pull(REPO, [Drive(tmp_path / "new")], revision="main")
    assert_holds([], fine_tune, name=REPO)


def test_a_wrong_hash_discards_that_shard(hub, k3, tmp_path):
    drives, bad = drives_in(tmp_path), shard(hub, 3)
    hub.fault = lambda name, start: (
        "flip" if name == bad and start >= data_start(hub, bad) else None
    )
    with pytest.raises(ModelError, match=f"{bad} did not match"):
        pull(REPO, drives)
    with pytest.raises(ModelError, match="not finished"):
        open_model(None, drives)
    hub.fault = lambda name, start: None
    hub.requests.clear()
    pull(REPO, drives)
    assert hub.weight_bytes() < shard_bytes(hub) / 2
    assert_holds(drives, k3)


def test_a_damaged_small_file_is_refused(hub, tmp_path):
    hub.fault = lambda name, start: "flip" if name == "tiktoken.model" else None
    with pytest.raises(ModelError, match=r"tiktoken\.model .* does not match"):
        pull(REPO, drives_in(tmp_path))


def test_stores_placed_from_a_folder_need_no_download(hub, k3, fine_tune, tmp_path):
    drives = drives_in(tmp_path)
    place(k3, drives[:2])
    assert not any(pull(REPO, drives[:2]).to_write)
    place(fine_tune, drives[2:])
    with pytest.raises(ModelError, match="another model"):
        pull(REPO, drives[2:])


def test_repair_fetches_only_what_no_drive_has(hub, k3, tmp_path):
    drives = drives_in(tmp_path)
    pull(REPO, drives)
    flip(layer_paths(drives[1], "layer-002")[0], 4 * 16384)
    hub.requests.clear()
    verdict = verify(REPO, repair=True)
    assert [finding.repaired for finding in verdict.findings] == [True]
    assert hub.weight_bytes() < shard_bytes(hub) / 4
    assert_holds(drives, k3)


def test_a_share_fetches_only_its_experts(hub, tmp_path, capfd):
    pull(REPO, drives_in(tmp_path), Options(experts=range(4)))
    model = open_model(REPO, share=True)
    layout = model.family.layout
    assert hub.weight_bytes() < shard_bytes(hub) - 40 * layout.expert_bytes
    assert "cannot be checked" in capfd.readouterr().err


def test_nothing_is_written_without_room_or_a_model(hub, tmp_path, monkeypatch):
    drives = drives_in(tmp_path)
    with pytest.raises(ModelError, match=r"HTTP 404.*check the name"):
        pull("someone/typo", drives)
    with pytest.raises(InputError, match="use `deltafin-pipe place`"):
        pull(str(tmp_path), drives)
    monkeypatch.setattr("deltafin_pipe.stores.planning.free_bytes", lambda path: 10**6)
    with pytest.raises(InputError, match="free some space"):
        pull(REPO, drives)
    assert not any(snapshot(drive.path) for drive in drives)
    assert hub.weight_bytes() < shard_bytes(hub) / 4
