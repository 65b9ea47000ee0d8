"""How fast the backend multiplies bare bfloat16 matrices, and copies them out of the ring.

It takes a few seconds. Until `doctor` has timed a whole layer, projections use it instead.
"""

import time
from contextlib import suppress
from itertools import cycle, islice
from typing import Annotated

import msgspec
import numpy as np

from deltafin_pipe.compute.backends.base import Tile
from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.planning import limits
from deltafin_pipe.planning.measuring import layer_time
from deltafin_pipe.readers.ipc.channel import Channel
from deltafin_pipe.readers.ipc.child import ask_child, child_main
from deltafin_pipe.readers.ipc.ring import private_ring
from deltafin_pipe.readers.tensors import Encoding, Form, from_floats
from deltafin_pipe.util.durable import write_atomically
from deltafin_pipe.util.stopwatch import seconds_each

_TILE = Form(256, 7168, Encoding("float", "BF16"))  # as wide as K3's trunk
# The weights must be several times a processor's caches, which grow with its cores.
_POOL_BYTES, _POOL_BYTES_A_CORE, _MOST_POOL_BYTES = 512 << 20, 192 << 20, 4 << 30
_KEPT_S = 600  # a saved measurement expires, in case other programs were slowing the machine


class ProductRates(msgspec.Struct, frozen=True):
    bandwidth: Annotated[float, msgspec.Meta(gt=0)]  # bytes of weights a second, for one row
    flops: Annotated[float, msgspec.Meta(gt=0)]  # for many rows
    copy_rate: Annotated[float, msgspec.Meta(gt=0)]  # bytes a second from the ring into a matrix


def product_rates(hardware: Hardware) -> ProductRates:
    """The rates are saved for a while, so that successive plans differ only by their options."""
    cores = limits.usable_cores()
    file = layer_time.file_for(hardware, f"-products-{cores}")
    with suppress(OSError, ValueError, msgspec.DecodeError):
        if 0 <= time.time() - file.stat().st_mtime < _KEPT_S:
            return msgspec.json.decode(file.read_bytes(), type=ProductRates)
    wanted = max(_POOL_BYTES, 0 if hardware.profile.gpu else cores * _POOL_BYTES_A_CORE)
    pool_bytes = min(wanted, _MOST_POOL_BYTES, limits.available_memory() // 4)
    measured = ProductRates(*ask_child(__name__, (hardware, cores, pool_bytes)))
    with suppress(OSError):  # a home folder that cannot be written must not stop a plan
        write_atomically(file, msgspec.json.encode(measured), shared=True)
    return measured


def _measure(hardware: Hardware, threads: int, pool_bytes: int) -> tuple[float, float, float]:
    from deltafin_pipe.compute.backends.choose import make_backend

    # With less than a tile for each thread, the time to start a product would hide its speed.
    tiles = max(2, min(threads, pool_bytes // (8 * _TILE.nbytes)))
    tiles, many_rows = (48, 512) if hardware.profile.gpu else (tiles, 64)
    form, random = _TILE._replace(rows=tiles * _TILE.rows), np.random.default_rng(0)
    ring = private_ring(1, _TILE.nbytes)
    values = random.standard_normal(_TILE.rows * _TILE.cols, np.float32)
    ring.slot(0)[: _TILE.nbytes] = from_floats(values, "BF16").tobytes()
    backend = make_backend(hardware, ring, threads)
    wave = [Tile(0, (0,), n * _TILE.rows, _TILE.rows) for n in range(tiles)]
    pool = cycle([backend.gather(form, [wave]) for _ in range(1 + pool_bytes // form.nbytes)])

    def product_s(rows: int) -> float:
        x = backend.activations(random.standard_normal((rows, form.cols), np.float32))

        def multiply(count: int) -> None:
            backend.to_host(*(backend.linear(x, w)[:1, :1] for w in islice(pool, count)))

        return seconds_each(multiply)

    def copy(count: int) -> None:
        for _ in range(count):
            backend.gather(form, [wave])

    one, many, copying = product_s(1), product_s(many_rows), seconds_each(copy)
    backend.close()
    return form.nbytes / one, 2 * many_rows * form.rows * form.cols / many, form.nbytes / copying


def _serve(parent: Channel) -> None:
    parent.send(_measure(*parent.receive()))


if __name__ == "__main__":
    child_main(_serve)
