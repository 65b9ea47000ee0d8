"""What is downloaded for a model that is named by its Hugging Face id."""

import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import huggingface_hub
import pytest

from deltafin_pipe import Drive, Engine, ModelError
from deltafin_pipe.checkpoint.model import open_model, read_config
from support.faults import copies

REPO = "someone/model"


@pytest.fixture
def published(small_k3, tmp_path):
    return shutil.copytree(small_k3, tmp_path / "published")


@pytest.fixture
def fetched(published, tmp_path, monkeypatch):
    """The client's download is a copy into a private cache. This lists the files copied."""
    names, repo = [], tmp_path / "hub/models--someone--model"
    snapshot = repo / "snapshots" / ("1" * 40)
    snapshot.mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(snapshot.name)

    def download(name, allow_patterns, dry_run=False, revision=None):
        if "*.json" in allow_patterns and any(snapshot.glob("*.safetensors")):
            assert revision == snapshot.name  # main may have moved since the weights came
        files = [f for f in published.iterdir() if any(fnmatch(f.name, p) for p in allow_patterns)]
        files = [file for file in files if not (snapshot / file.name).exists()]
        if dry_run:
            return [SimpleNamespace(file_size=f.stat().st_size, will_download=True) for f in files]
        for file in files:
            shutil.copy(file, snapshot)
            names.append(file.name)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return names


def weights(names):
    return [name for name in names if name.endswith(".safetensors")]


def test_it_is_downloaded_once_and_then_needs_no_network(fetched, small_k3, monkeypatch):
    ids = Engine(REPO).encode("hello")
    assert len(weights(fetched)) == len(list(small_k3.glob("*.safetensors")))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *a, **k: pytest.fail("asked"))
    assert Engine(REPO).encode("hello") == ids


def test_a_config_left_by_planning_does_not_pass_for_the_tokenizer_too(fetched, small_k3):
    read_config(REPO)
    assert fetched == ["config.json"]
    assert Engine(REPO, [small_k3]).encode("hello") == Engine(small_k3).encode("hello")
    assert not weights(fetched)


def test_a_shard_that_the_drives_lack_is_named_and_no_weights_are_downloaded(
    fetched, small_k3, tmp_path
):
    (drive,) = copies(small_k3, tmp_path, 1)
    (shard := sorted(drive.glob("*.safetensors"))[2]).unlink()
    with pytest.raises(ModelError, match=f"{shard.name} is missing"):
        open_model(REPO, [Drive(drive)])
    assert not weights(fetched)


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "generation_config.json", "tokenizer_config.json"]
)
def test_a_small_file_that_a_stopped_download_left_out_is_fetched(
    fetched, published, tmp_path, name
):
    (published / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (published / "generation_config.json").write_text("{}")
    (snapshot,) = tmp_path.glob("hub/*/snapshots/*")
    shutil.copytree(published, snapshot, dirs_exist_ok=True)
    (snapshot / name).unlink()
    assert open_model(REPO).folder == snapshot
    assert fetched == [name]


def test_offline_a_snapshot_opens_with_what_it_has(fetched, published, tmp_path, monkeypatch):
    (snapshot,) = tmp_path.glob("hub/*/snapshots/*")
    shutil.copytree(published, snapshot, dirs_exist_ok=True)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *a, **k: 1 / 0)
    assert open_model(REPO).folder == snapshot
