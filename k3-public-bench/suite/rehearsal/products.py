"""Times products on a CUDA card, beside a plain copy. It takes a model, and settings as JSON.

The matrices are those of one layer of the commonest kind. Each sample takes all of them several
times, so no cache holds the weights, and the arms take turns.
"""

import ctypes
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import mlx.core as mx
import numpy as np

from deltafin_pipe.checkpoint.model import open_model
from deltafin_pipe.compute.backends.base import Tile
from deltafin_pipe.compute.backends.mlx.cuda.driver import Driver
from deltafin_pipe.compute.backends.mlx.gpu import GpuBackend
from deltafin_pipe.compute.backends.mlx.matrix import MlxMatrix
from deltafin_pipe.compute.products import trunk_products
from deltafin_pipe.readers.ipc.ring import private_ring
from deltafin_pipe.readers.tensors import Form, from_floats
from deltafin_pipe.util.stopwatch import seconds_each
from suite.config import Table

_TILE, _LAYER, _COPIED = 32, 1, 1 << 30


def main(model: Path, settings: Table) -> None:
    launches = settings["launches"]
    one_sample = partial(seconds_each, sample_s=0, count=launches, best_of=1)
    parts = [part for own in trunk_products(open_model(model).family).values() for part in own]
    forms = [part.form for part in parts if part.layer == _LAYER]
    weights = _TILE * max(form.cols for form in forms)
    ring, random = private_ring(1, 2 * weights), np.random.default_rng(0)
    ring.slot(0)[:] = from_floats(random.normal(0, 0.02, len(ring.slot(0)) // 2), "BF16").tobytes()
    ops, driver, buffer = GpuBackend(ring, "bfloat16"), Driver(), ctypes.c_uint64()
    driver.call("cuMemAlloc_v2", ctypes.byref(buffer), ctypes.c_size_t(2 * _COPIED))

    def tiles(form: Form) -> list[list[Tile]]:
        return [[Tile(0, (0,), n, min(_TILE, form.rows - n)) for n in range(0, form.rows, _TILE)]]

    def copy(count: int) -> None:
        for _ in range(count):
            target = ctypes.c_uint64(buffer.value + _COPIED)
            driver.call("cuMemcpyDtoD_v2", target, buffer, ctypes.c_size_t(_COPIED))
        driver.call("cuCtxSynchronize")

    def multiply(linear: Callable[..., mx.array], matrices: list[MlxMatrix], rows: int) -> float:
        """Only the evaluation is timed, as the engine's graphs are compiled."""
        inputs = [ops.activations(random.normal(size=(rows, form.cols))) for form in forms]
        mx.eval(inputs)
        results = [list(map(linear, inputs, matrices)) for _ in range(launches)]
        return one_sample(lambda _: mx.eval(results))

    plain = [ops.gather(form, tiles(form)) for form in forms]
    packed = [ops.gather_packed(form, tiles(form)) for form in forms]
    arms = {"copy": partial(one_sample, copy)}
    for rows in settings["rows"]:
        arms[f"packed {rows}"] = partial(multiply, ops.linear, packed, rows)
        arms[f"plain {rows}"] = partial(multiply, ops.linear, plain, rows)
        arms[f"stock {rows}"] = partial(multiply, lambda x, w: w.apply(x), plain, rows)
    # The layer's first product is its largest, and no cache holds even a tenth of it.
    arms["largest 1"] = partial(multiply, ops.linear, packed[:1], 1)
    arms["largest 4"] = partial(multiply, ops.linear, packed[:1], 4)
    for arm in arms.values():  # compiles its kernels
        arm()
    rounds = [{name: arm() for name, arm in arms.items()} for _ in range(settings["repeats"])]
    facts = {
        "shapes": [form[:2] for form in forms],
        "bytes": {"copy": 2 * _COPIED, "largest": packed[0].nbytes}
        | {"packed": sum(m.nbytes for m in packed), "plain": sum(m.nbytes for m in plain)},
        "seconds": {name: median(each[name] for each in rounds) for name in arms},
    }
    print(json.dumps(facts))


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
