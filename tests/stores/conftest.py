import os

import pytest
from huggingface_hub import constants

from support.checkpoints import make_granite, make_k3
from support.mock_hub import MockHub, hub_constants, hub_environment


@pytest.fixture(scope="session")
def k3(tmp_path_factory):
    return make_k3(tmp_path_factory.mktemp("k3"))


@pytest.fixture(scope="session")
def fine_tune(tmp_path_factory):
    """The config and headers of `k3`, with other weights."""
    return make_k3(tmp_path_factory.mktemp("fine-tune"), seed=1)


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    """Each expert is two ranges of several pages, which end inside a page."""
    return make_granite(tmp_path_factory.mktemp("granite"), intermediate_size=352)


@pytest.fixture(autouse=True)
def no_flushing(monkeypatch):
    """Waiting for the disk would be most of these tests' time. The commands' own runs do."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)


@pytest.fixture
def hub(k3, tmp_path, monkeypatch):
    server = MockHub(k3)
    server.constants = hub_constants(server.url, tmp_path / "hf")
    for key, value in hub_environment(server.url, tmp_path / "hf").items():
        monkeypatch.setenv(key, value)
    for key, value in server.constants.items():
        monkeypatch.setattr(constants, key, value)
    yield server
    server.close()
