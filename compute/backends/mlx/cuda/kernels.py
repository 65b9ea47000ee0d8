"""Launching our CUDA kernels, which MLX compiles at their first use.

Each stands for several stock launches. MLX can fuse some of those, but on CUDA it takes up to a
minute to compile a fused kernel that has many inputs.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin_pipe.compute.backends.mlx.cuda.sources import HEADER, NORM_VALUES, SOURCES
from deltafin_pipe.readers.tensors import Form

_BLOCK, _WARP = 128, 32
_ROWS = 4  # of a head's state or of an expert's matrix, for each warp
_WIDEST = 8192  # of a row that the norm and MXFP4 kernels take
_MOST_NORM_ROWS = 4096  # beyond this, launches no longer matter


@cache
def _kernel(name: str) -> Any:
    inputs, outputs, source = SOURCES[name]
    return mx.fast.cuda_kernel(f"deltafin_{name}", inputs, outputs, source, HEADER)


@lru_cache(1024)
def _scalar(value: float, dtype: type) -> mx.array:
    """MLX keeps arrays of up to 8 bytes in a pool that never migrates."""
    return mx.array(np.array([value], dtype))


def allocate(shape: tuple[int, int], address: int, stream: mx.Stream) -> mx.array:
    """Bytes on the card, not initialised. Evaluating them writes their address to `address`."""
    return _kernel("allocate")(
        inputs=[_scalar(address, np.uint64)],
        output_shapes=[shape],
        output_dtypes=[mx.uint8],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
        stream=stream,
    )[0]


def load(address: int, count: int) -> mx.array:
    """32-bit words from pinned host memory."""
    return _kernel("load")(
        inputs=[_scalar(address, np.uint64), _scalar(count, np.uint32)],
        output_shapes=[(count,)],
        output_dtypes=[mx.uint32],
        grid=(count, 1, 1),
        threadgroup=(_BLOCK, 1, 1),
    )[0]


def store(address: int, values: mx.array) -> mx.array:
    """Evaluating the result writes flat float32 values to pinned host memory."""
    return _kernel("store")(
        inputs=[_scalar(address, np.uint64), _scalar(values.size, np.uint32), values],
        output_shapes=[(1,)],
        output_dtypes=[mx.uint8],
        grid=(values.size, 1, 1),
        threadgroup=(_BLOCK, 1, 1),
    )[0]


def wait(address: int, mark: int) -> mx.array:
    """Kernels launched after this one start when the word at `address` has reached `mark`."""
    return _kernel("wait")(
        inputs=[_scalar(address, np.uint64), mx.array([mark], mx.uint32)],
        output_shapes=[(1,)],
        output_dtypes=[mx.uint8],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
    )[0]


def can_norm(shape: Sequence[int], count: int) -> bool:
    return count < NORM_VALUES and shape[-1] <= _WIDEST and math.prod(shape[:-1]) <= _MOST_NORM_ROWS


def norm(
    values: Sequence[mx.array],
    mix: mx.array,
    weight: mx.array,
    eps: float,
    gate: mx.array | None = None,
) -> mx.array:
    """`Backend.mix_norm`, times the sigmoid of `gate` if there is one."""
    x, flags = mx.contiguous(values[0]), len(values) | (gate is not None) << 8
    spare = [x] * (NORM_VALUES - len(values) - 1) + [x if gate is None else gate]
    threads = min(1024, -(-x.shape[-1] // _WARP) * _WARP)
    return _kernel("norm")(
        inputs=[_options(flags, eps), mix, weight, x, *values[1:], *spare],
        template=[("T", x.dtype)],
        output_shapes=[x.shape],
        output_dtypes=[x.dtype],
        grid=(x.size // x.shape[-1] * threads, 1, 1),
        threadgroup=(threads, 1, 1),
    )[0]


@cache
def _options(flags: int, eps: float) -> mx.array:
    return mx.array(np.array([flags, np.float32(eps).view(np.uint32)], np.uint32))


def can_multiply(form: Form) -> bool:
    return form.encoding.kind == "mxfp4" and form.cols <= _WIDEST


def mxfp4_products(jobs: mx.array, x: mx.array, rows: int) -> mx.array:
    """[jobs, rows]. A job is eight 32-bit words: see the kernel's source."""
    return _kernel("mxfp4")(
        inputs=[jobs, x],
        template=[("T", x.dtype), ("ROWS", _ROWS), ("GROUPS", _WIDEST // 32)],
        output_shapes=[(jobs.shape[0], rows)],
        output_dtypes=[x.dtype],
        grid=(-(-rows // _ROWS) * _WARP, jobs.shape[0], 1),
        threadgroup=(2 * _BLOCK, 1, 1),
    )[0]


def combine(values: mx.array, weights: mx.array) -> mx.array:
    """`Backend.combine`, for one row."""
    return _kernel("combine")(
        inputs=[values, weights],
        template=[("T", values.dtype)],
        output_shapes=[(1, values.shape[2])],
        output_dtypes=[values.dtype],
        grid=(values.shape[2], 1, 1),
        threadgroup=(_BLOCK, 1, 1),
    )[0]


def short_conv(y: mx.array, history: mx.array, taps: mx.array) -> tuple[mx.array, mx.array]:
    out, history = _kernel("conv")(
        inputs=[y, history, taps],
        template=[("T", y.dtype)],
        output_shapes=[y.shape, history.shape],
        output_dtypes=[y.dtype, y.dtype],
        grid=(y.shape[1], min(y.shape[0], 64), 1),
        threadgroup=(_BLOCK, 1, 1),
    )
    return out, history


def delta_rule(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    f: mx.array,
    beta: mx.array,
    rate: mx.array,
    bias: mx.array,
    lower_bound: float,
    state: mx.array,
) -> tuple[mx.array, mx.array]:
    _, heads, dim = q.shape
    out, state = _kernel("delta")(
        inputs=[q, k, v, f, beta, rate, bias, _scalar(lower_bound, np.float32), state],
        template=[("T", q.dtype), ("D", dim), ("ROWS", _ROWS)],
        output_shapes=[q.shape, state.shape],
        output_dtypes=[q.dtype, mx.float32],
        grid=(-(-dim // _ROWS) * _WARP, heads, 1),
        threadgroup=(_BLOCK, 1, 1),
    )
    return out, state
