import pytest

from deltafin_pipe.text import load_codec
from support.vocabularies import ALL_CONTROLS, write_k3_tokenizer, write_template_tokenizer


@pytest.fixture(scope="session")
def codecs(tmp_path_factory):
    """A small codec of each style."""
    root = tmp_path_factory.mktemp("codecs")
    write_k3_tokenizer(root / "k3")
    made = {"k3": load_codec(root / "k3", {"model_type": "kimi_k3"})}
    for style in ALL_CONTROLS.keys() - made.keys():
        (write_k3_tokenizer if style == "k2" else write_template_tokenizer)(root / style, style)
        made[style] = load_codec(root / style, {})
    return made
