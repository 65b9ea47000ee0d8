import pytest

from support.checkpoints import make_granite
from support.server import Server


def pytest_configure(config):
    # The client calls /v1/completions deprecated.
    config.addinivalue_line("filterwarnings", "ignore:deprecated:DeprecationWarning:support.server")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_granite(tmp_path_factory.mktemp("server") / "small-granite")


@pytest.fixture(scope="session")
def server(model):
    with Server(model, "--context", 512, "--sequences", 4) as running:
        yield running
