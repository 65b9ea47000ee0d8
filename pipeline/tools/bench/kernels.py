"""The native products, beside memory bandwidth, NumPy and MLX's CPU kernel."""

import time
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

import numpy as np

from deltafin_pipe.checkpoint.tensorfiles import from_floats
from deltafin_pipe.compute import kernels
from deltafin_pipe.compute.kernels.matrix import describe
from deltafin_pipe.readers.tensors import MXFP4, Bytes, Encoding, Floats, Form, decode
from deltafin_pipe.readers.util.errors import EngineError
from deltafin_pipe.tools.bench.jobs import Figures, KernelsJob

_ENCODINGS = {"mxfp4": MXFP4, "bf16": Encoding("float", "BF16")}
_SETTLE_S = 0.1  # until another library's threads have stopped spinning


def measure_kernels(job: KernelsJob) -> Figures:
    """Rates are bytes of weights a second. NumPy's threads are set by the caller's environment."""
    random = np.random.default_rng(0)
    inputs = {n: random.standard_normal((n, job.shape[1]), np.float32) for n in {1, *job.rows}}
    figures: Figures = {"isa": kernels.choose_isa()}
    for name, encoding in _ENCODINGS.items():
        figures[name] = _measure_form(job, Form(*job.shape, encoding), inputs)
    weights = random.standard_normal(job.shape, np.float32)
    figures["numpy"] = {str(n): _numpy_flops(inputs[n], weights, job.seconds) for n in job.rows}
    return figures


def _measure_form(job: KernelsJob, form: Form, inputs: dict[int, Floats]) -> Figures:
    pool, matrices = _fill_pool(form, job.weight_bytes)
    native, description = kernels.start(job.threads), describe(form)
    reference = decode(form.encoding, form.cols, matrices[0]).astype(np.float64)

    def seconds(rows: int, at_least: int) -> float:
        x, out = inputs[rows], np.empty((rows, form.rows), np.float32)
        native.linear(x, description, matrices[0], out)
        expected = x[-1] @ reference.T
        if not np.abs(out[-1] - expected).max() <= 1e-4 * np.abs(expected).max():
            raise EngineError(f"the {form.encoding.kind} kernel is wrong: please report it")
        return _seconds_each(
            lambda planes: native.linear(x, description, planes, out),
            matrices,
            job.seconds,
            at_least,
        )

    figures: Figures = {
        "pool_bytes": pool.nbytes,
        "memory_rate": max(kernels.read_bandwidth(pool, job.threads) for _ in range(3)),
        "matvec_rate": form.nbytes / seconds(1, len(matrices)),
    }
    figures |= {str(n): 2 * n * form.rows * form.cols / seconds(n, 1) for n in job.rows}
    if job.against_mlx and form.encoding == MXFP4:
        figures["mlx_rate"] = form.nbytes / _mlx_seconds(inputs[1], form, matrices)
    return figures


def _fill_pool(form: Form, nbytes: int) -> tuple[Bytes, list[list[Bytes]]]:
    """Copies of one random matrix, each as its planes."""
    random = np.random.default_rng(1)
    sizes = [form.rows * row for row in form.row_bytes]
    if form.encoding == MXFP4:
        codes = random.integers(0, 256, sizes[0], np.uint8)
        matrix = np.concatenate([codes, random.integers(118, 124, sizes[1], np.uint8)])
    else:
        matrix = from_floats(random.standard_normal(form.rows * form.cols, np.float32), "BF16")
    pool = np.tile(matrix, (-(-nbytes // form.nbytes), 1))
    return pool.reshape(-1), [np.split(copy, np.cumsum(sizes)[:-1]) for copy in pool]


def _seconds_each(
    call: Callable[[Any], object], operands: Sequence[Any], seconds: float, at_least: int
) -> float:
    time.sleep(_SETTLE_S)
    call(operands[-1])
    began, count, turns = time.perf_counter(), 0, cycle(operands)
    while count < at_least or time.perf_counter() - began < seconds:
        call(next(turns))
        count += 1
    return (time.perf_counter() - began) / count


def _numpy_flops(x: Floats, weights: Floats, seconds: float) -> float:
    """In whichever order of operands it does better."""
    orders: list[Callable[[Floats], Floats]] = [lambda w: x @ w.T, lambda w: w @ x.T]
    best = min(_seconds_each(order, [weights], seconds / 2, 1) for order in orders)
    return 2 * len(x) * weights.size / best


def _mlx_seconds(x: Floats, form: Form, matrices: list[list[Bytes]]) -> float:
    import mlx.core as mx

    with mx.stream(mx.cpu):
        row = mx.array(x)
        copies = [
            (mx.array(c.view(np.uint32).reshape(form.rows, -1)), mx.array(s.reshape(form.rows, -1)))
            for c, s in matrices
        ]

        def product(planes: tuple[Any, Any]) -> None:
            mx.eval(mx.quantized_matmul(row, *planes, mode="mxfp4", bits=4, group_size=32))

        return _seconds_each(product, copies, 0, len(copies))
