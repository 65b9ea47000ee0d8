import pytest

from support.checkpoints import make_granite


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    return make_granite(tmp_path_factory.mktemp("granite"))
