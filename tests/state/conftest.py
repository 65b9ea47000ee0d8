import pytest

from support.checkpoints import make_granite, make_k3


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {"k3": make_k3(root / "k3"), "granite": make_granite(root / "granite")}
