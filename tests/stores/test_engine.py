"""However a model lies on its drives, the logits are those of its checkpoint."""

import shutil
from contextlib import contextmanager

import pytest

from deltafin_pipe.engine.engine import Engine
from deltafin_pipe.stores.placing import place
from support.stores import drives_in, layer_paths


def digest(model, **settings):
    with Engine(model, backend="native", threads=1, **settings) as engine:
        return engine.generate(list(range(5, 45)), max_new=4).logits_sha256


@contextmanager
def stop_halfway(label):
    def report(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    yield report


def test_stores_and_half_moved_stores(k3, tmp_path):
    source = shutil.copytree(k3, tmp_path / "source")
    expected, drives = digest(source), drives_in(tmp_path, 4)
    with pytest.raises(KeyboardInterrupt):
        place(source, drives[:3], stage=stop_halfway)
    assert digest(source) == expected

    place(source, drives[:3])
    shutil.rmtree(source)

    old = {path: path.read_bytes() for path in layer_paths(drives[1], "layer-001")}
    with pytest.raises(KeyboardInterrupt):
        place(source, add=drives[3:], retire=[drives[0].path], stage=stop_halfway)
    assert 0 < len(layer_paths(drives[3])) < len(layer_paths(drives[0]))
    for path, data in old.items():  # as if it had died just before deleting this
        assert not path.exists()
        path.write_bytes(data)
    assert digest(source, cache=0) == expected
