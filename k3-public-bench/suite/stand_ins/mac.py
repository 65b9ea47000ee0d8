"""A CUDA card in the place of a 128 GB M5 Max's GPU.

The engine takes it for Metal: one pool of memory, the cache in the ring, and experts launched in
groups as they land, from buffers that the kernel binds. Every step that moves a megabyte or more is
followed by a kernel that waits, until those bytes have taken as long as they would on the Mac. What
the card itself needs for them is taken to be its peak rate, so a step is never too short.

A Mac reads an expert where it landed, so none crosses PCIe here: a few are copied once, and stand
in for all. The text is then nonsense. Metal's launches and waits, a clock that sags, and drives
that compete with the GPU for memory are not modelled.

Every process imports this module, so what needs MLX is in `mac_gpu`.
"""

import re
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

Real = Callable[..., Any]

BANDWIDTH = 478e9  # bytes a second: the best that is reported of MLX's products on an M5 Max
WORKING_SET = 115_400_000_000
_CARD_PEAK = 4.8e12
_SMALL = 1e6  # bytes, which take the Mac less time than a launch takes the card


@cache
def _gpu() -> Any:
    return import_module("suite.stand_ins.mac_gpu")


def _paced(result: Any, nbytes: float) -> Any:
    """`result` is that of a step which reads and writes so many bytes."""
    if nbytes < _SMALL:
        return result
    return _gpu().delayed(result, round(1e9 * nbytes * (1 / BANDWIDTH - 1 / _CARD_PEAK)))


# Memory


def hardware(real: Real, *choices: str) -> Any:
    return real(*choices)._replace(device="metal", device_bytes=WORKING_SET)


def available_memory(real: Real, *_: Any) -> int:
    """The trunk is on the card, so the host need not have the memory that the plan counts."""
    return 2 * WORKING_SET


def int8_parts(real: Real, *sources: Any) -> list[Any]:
    """Layers with the same matrices share one int8 file, or each drive would need 57 GB."""
    firsts: dict[str, Any] = {}
    for part in real(*sources):
        first = firsts.setdefault(part.fingerprint, part)
        first.offsets |= dict(zip(part.offsets, first.offsets.values(), strict=False))
    return list(firsts.values())


def handover(real: Real, ring: Any) -> Any:
    return _gpu().InPlace(ring)


def tried_backend(real: Real, ring: Any, dtype: str) -> Any:
    """The check before first use is a Mac's too, which has no relay to try."""
    return import_module("deltafin_pipe.compute.backends.mlx.gpu").GpuBackend(ring, dtype)


def kernel_source(real: Real, name: str) -> str:
    """CUDA's kernels find experts in bound buffers, as Metal's do."""
    if name != "cuda":
        return str(real(name))
    (binding,) = re.findall("#define OPEN_BUFFERS.*", real("metal"), re.DOTALL)
    return f"{real('cuda')}#undef OPEN_BUFFERS\n#undef PLACE\n{binding}"


# The bytes that each step moves


def _product_bytes(x: Any, matrix: Any, count: int | None) -> float:
    return float(matrix.nbytes * (count * x.shape[1] / matrix.form.rows if count else 1))


def product(real: Real, x: Any, matrix: Any, dtype: Any, first: int = 0, count: Any = None) -> Any:
    return _paced(real(x, matrix, dtype, first, count), _product_bytes(x, matrix, count))


def head_product(
    real: Real, ops: Any, x: Any, matrix: Any, first: int, count: int, transpose: bool
) -> Any:
    return _paced(real(ops, x, matrix, first, count, transpose), _product_bytes(x, matrix, count))


def unpack(real: Real, matrix: Any, size: int) -> Any:
    return _paced(real(matrix, size), matrix.nbytes + 2 * matrix.form.rows * matrix.form.cols)


def add_experts(real: Real, outputs: Any, picks: Any, *where: Any) -> None:
    """Every launch has a job for each pick, so only the host knows how many experts it reads."""
    real(outputs, picks, *where)
    nbytes = sum(map(len, picks)) * sum(part.nbytes for part in outputs.form[:3])
    outputs.values = _paced(outputs.values, nbytes)


def delta_rule(real: Real, *arguments: Any) -> Any:
    return _paced(real(*arguments), 2 * arguments[-1].nbytes)  # the state


def attention(real: Real, ops: Any, q: Any, k: Any, v: Any, *rest: Any) -> Any:
    return _paced(real(ops, q, k, v, *rest), k.nbytes + v.nbytes)
