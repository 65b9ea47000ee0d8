import pytest

from deltafin_pipe import Engine
from support.checkpoints import make_granite, make_k3


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {"k3": make_k3(root / "k3"), "granite": make_granite(root / "granite")}


@pytest.fixture(scope="module")
def cold(models):
    """An engine of each model that keeps no state."""
    with (
        Engine(models["k3"], backend="native", threads=1) as k3,
        Engine(models["granite"], backend="native", threads=1) as granite,
    ):
        yield {"k3": k3, "granite": granite}
