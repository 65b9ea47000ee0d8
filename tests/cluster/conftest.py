from functools import cache

import pytest

from deltafin_pipe import Engine
from support.ranks import PROMPT


@pytest.fixture(scope="session")
def alone():
    """The digest that one machine gives."""

    @cache
    def digest(model, new=4, **settings):
        with Engine(model, **{"threads": 1, "dtype": "float32", **settings}) as engine:
            return engine.generate(PROMPT, max_new=new, ignore_eos=True).logits_sha256

    return digest
