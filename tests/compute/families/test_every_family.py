"""What the engine gives K3, it gives the others."""

import bisect
import contextlib

import numpy as np
import pytest

from deltafin_pipe import Engine, InputError
from deltafin_pipe.checkpoint.model import open_model
from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.planning.memory import Workload, plan_memory
from deltafin_pipe.stores.placing import place
from support.checkpoints import LONG_PROMPT, PUBLISHED, make_k31, make_published
from support.stores import drives_in

NAMES = [
    "k3.1",
    "deepseek-v3",
    "deepseek-v32",
    "glm-5",
    "glm-5.3-flash",
    "gpt-oss",
    "qwen-fp8-yarn",
]


@pytest.fixture(params=NAMES)
def folder(request, published, tmp_path):
    return make_k31(tmp_path / "k31") if request.param == "k3.1" else published(request.param)


def generate(engine, ids=LONG_PROMPT):
    return engine.generate(ids, max_new=6, ignore_eos=True)


def test_stores_cache_prediction_and_saved_state_change_no_bit(folder, tmp_path):
    with Engine(folder, backend="native", cache=0, predict=False, state_memory=0) as engine:
        first = generate(engine)
        longer = [*LONG_PROMPT, *first.ids, 7, 8, 9]
        second = generate(engine, longer)
    drives = drives_in(tmp_path, 2)
    place(folder, drives)
    paths = [drive.path for drive in drives]
    settings = {"backend": "native", "cache": "20MB", "state_dir": tmp_path / "state"}
    with Engine(None, paths, **settings) as engine:
        placed = generate(engine)
    with Engine(None, paths, **settings) as engine:
        resumed = generate(engine, longer)
    assert placed.logits_sha256 == first.logits_sha256
    assert placed.stats["decode"]["cache_hits"] and placed.stats["prediction"]["recall"]
    assert resumed.logits_sha256 == second.logits_sha256
    assert resumed.stats["prefill"]["cached_tokens"] >= len(LONG_PROMPT)


@pytest.mark.parametrize("name", ["glm-5", "glm-5.3-flash", "gpt-oss"])
def test_mlx_in_bfloat16_is_close_and_keeps_its_bits(published, in_process, name):
    """Where MLX has a GPU, this runs each encoding and operation of these families on it."""
    found = []
    for settings in ({"cache": 0, "ring": 0, "predict": False}, {"cache": "20MB"}):
        with Engine(published(name), backend="mlx", dtype="bfloat16", **settings) as engine:
            found.append(engine._record(LONG_PROMPT[:20], max_new=4).logits)
    np.testing.assert_array_equal(*found)
    wanted = in_process(published(name)).logits(LONG_PROMPT[:20])
    errors = np.linalg.norm(found[0][:20] - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    assert np.median(errors) < 0.1  # the median, since a changed expert moves a row far


@pytest.mark.parametrize("backend", ["native", "mlx"])
def test_an_fp8_trunk_streams_in_tiles(tmp_path, backend):
    config = PUBLISHED["deepseek-v32"] | {"intermediate_size": 1000, "moe_intermediate_size": 32}
    folder = make_published(tmp_path / "model", config)
    family, work = open_model(folder).family, {"context": 64, "prefill_rows": 45, "ring": 0}
    assert len(family.layout.tiles("model.layers.0.mlp.up_proj")) > 1
    with Engine(folder, backend=backend, dtype="float32", **work) as engine:
        whole = generate(engine)
    memory = smallest_budget(family, Hardware(backend, "float32", "cpu"), Workload(**work))
    with Engine(folder, backend=backend, dtype="float32", memory=memory, **work) as engine:
        streamed = generate(engine)
    assert streamed.stats["memory"]["trunk_streamed"] > 0
    assert streamed.logits_sha256 == whole.logits_sha256


def smallest_budget(family, hardware, work):
    def fits(budget):
        with contextlib.suppress(InputError):
            return bool(plan_memory(family, hardware, budget, work))
        return False

    return bisect.bisect(range(10**10), False, key=fits)
