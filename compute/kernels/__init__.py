"""Compiled SIMD kernels. The extension is optional: ask `available` before using the rest."""

import functools
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from deltafin_pipe.readers.tensors import Bytes, Floats, Form
from deltafin_pipe.readers.util.errors import InputError, ModelError

if TYPE_CHECKING:
    from deltafin_pipe.compute.kernels._native import Kernels

Description = tuple[int, int, int, int, int]

# The values of `Kind` in src/kernels.h.
_FLOAT_KINDS = {"BF16": 0, "F16": 1, "F32": 2}
_QUANTIZED_KINDS = {("mxfp4", 4): 3, ("affine", 4): 4, ("affine", 8): 5}


def instruction_sets() -> list[str]:
    """Those that this CPU runs, best first. Empty if the extension is missing or cannot load."""
    try:
        from deltafin_pipe.compute.kernels import _native
    except ImportError:
        return []
    return _native.instruction_sets()


def available() -> bool:
    return bool(instruction_sets())


def choose_isa(isa: str | None = None) -> str:
    """`isa` if this CPU runs it; by default, the best that it does."""
    names = instruction_sets()
    if not names:
        raise InputError(
            "the native kernels are not built: install a C compiler and reinstall deltafin-pipe, "
            "or use --backend mlx"
        )
    if isa is not None and isa not in names:
        raise InputError(f"this CPU cannot run {isa!r} kernels: choose from {', '.join(names)}")
    return isa or names[0]


def start(threads: int, isa: str | None = None) -> "Kernels":
    """Kernels with a pool of `threads`, the caller's included, that lasts as long as they do."""
    isa = choose_isa(isa)
    if threads < 1:
        raise InputError(f"cannot compute on {threads} threads: ask for at least 1")
    from deltafin_pipe.compute.kernels._native import Kernels

    try:
        return Kernels(isa, threads)
    except OSError as error:
        raise InputError(f"{error} for the native kernels: ask for fewer") from None


@functools.cache
def describe(form: Form) -> Description:
    """A form as the extension takes it: rows, columns, kind, the scales' kind, and group size."""
    kind, dtype, bits, group = form.encoding
    if kind == "float" and dtype in _FLOAT_KINDS:
        return (form.rows, form.cols, _FLOAT_KINDS[dtype], 0, 0)
    scales = _FLOAT_KINDS.get(dtype) if kind == "affine" else 0
    groups = (32, 64, 128) if kind == "affine" else (32,)
    if (kind, bits) in _QUANTIZED_KINDS and scales is not None and group in groups:
        return (form.rows, form.cols, _QUANTIZED_KINDS[kind, bits], scales, group)
    raise ModelError(
        f"the native kernels cannot read {kind} weights of {dtype} with {bits} bits in groups of "
        f"{group}: use --backend mlx"
    )


@functools.cache
def _single_thread() -> "Kernels":
    return start(1)


def matmul(x: Floats, form: Form, planes: Sequence[Bytes]) -> Floats:
    """[T, cols] -> [T, rows], on the calling thread and without the GIL."""
    out = np.empty((len(x), form.rows), np.float32)
    _single_thread().linear(np.ascontiguousarray(x, np.float32), describe(form), planes, out)
    return out


def read_bandwidth(buffer: Bytes | memoryview, threads: int, isa: str | None = None) -> float:
    """Bytes a second at which `threads` read the buffer once.

    To measure memory, pass one that has been written to and is far larger than the caches.
    """
    kernels = start(threads, isa)
    began = time.perf_counter()
    kernels.scan(buffer)
    return buffer.nbytes / (time.perf_counter() - began)
