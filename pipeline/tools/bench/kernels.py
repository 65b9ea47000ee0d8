"""The native products, beside memory bandwidth, NumPy and MLX's CPU kernel."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, cycle
from statistics import median

import numpy as np

from deltafin_pipe.compute import kernels
from deltafin_pipe.compute.kernels.matrix import EncodedMatrix, describe, pack_tiles
from deltafin_pipe.readers.tensors import FP8, MXFP4, Encoding, Floats, Form, decode, from_floats
from deltafin_pipe.tools.bench.jobs import Figures, KernelsJob
from deltafin_pipe.util.errors import EngineError
from deltafin_pipe.util.stopwatch import seconds_each

_BF16 = Encoding("float", "BF16")
_ENCODINGS = {"mxfp4": MXFP4, "fp8": FP8, "bf16": _BF16, "packed": _BF16}
_ROUNDS = 5  # in which the products that are compared take turns


def measure_kernels(job: KernelsJob) -> Figures:
    """Each form's `*_rate` is stored bytes a second, and its `weights_s` is weights a second.

    A key that is a number of rows holds that product's FLOP/s. NumPy's threads are set by the
    caller's environment.
    """
    random = np.random.default_rng(0)
    inputs = {n: random.standard_normal((n, job.shape[1]), np.float32) for n in {1, *job.rows}}
    figures: Figures = {"isa": kernels.choose_isa()}
    for names in (["mxfp4"], ["fp8"], ["bf16", "packed"]):
        figures |= _measure_in_turns(job, {name: _Copies(job, name) for name in names}, inputs)
    weights = random.standard_normal(job.shape, np.float32)
    figures["numpy"] = {str(n): _numpy_flops(inputs[n], weights, job.seconds) for n in job.rows}
    return figures


class _Copies:
    """Copies of one random matrix. Products use them in turn, so that each comes from memory."""

    def __init__(self, job: KernelsJob, name: str) -> None:
        self._name, self._native = name, kernels.start(job.threads)
        matrix = _random_matrix(Form(*job.shape, _ENCODINGS[name]))
        self._reference = decode(matrix.form.encoding, matrix.form.cols, matrix.planes)
        if name == "packed":
            whole = (matrix.planes[0].data, (0,), 0, matrix.form.rows)
            matrix = pack_tiles(self._native, matrix.form, [[whole]])
        planes = [plane.reshape(-1) for plane in matrix.planes]
        self.memory = np.tile(np.concatenate(planes), (-(-job.weight_bytes // matrix.nbytes), 1))
        edges = list(accumulate(len(plane) for plane in planes[:-1]))
        self.matrices = [matrix._replace(planes=tuple(np.split(c, edges))) for c in self.memory]
        self._turns = cycle(self.matrices)

    def multiply(self, x: Floats, out: Floats) -> None:
        matrix = next(self._turns)
        self._native.linear(x, matrix.description, matrix.planes, False, out)

    def check(self, x: Floats, out: Floats) -> None:
        self.multiply(x, out)
        expected = np.einsum("c,rc->r", x[-1], self._reference, dtype=np.float64)
        if not np.abs(out[-1] - expected).max() <= 1e-4 * np.abs(expected).max():
            raise EngineError(f"the {self._name} kernel is wrong: please report it")


def _random_matrix(form: Form) -> EncodedMatrix:
    random, sizes = np.random.default_rng(1), form.plane_bytes
    values = random.standard_normal(form.rows * form.cols, np.float32)
    if form.encoding == MXFP4:
        planes = [random.integers(0, 256, sizes[0], np.uint8)]
        planes.append(random.integers(118, 124, sizes[1], np.uint8))
    elif form.encoding == FP8:
        scales = random.uniform(1e-4, 1e-3, sizes[1] // 4).astype(np.float32)
        planes = [from_floats((100 * values).clip(-448, 448), "F8_E4M3"), scales.view(np.uint8)]
    else:
        planes = [from_floats(values, "BF16")]
    return EncodedMatrix(form, describe(form), tuple(planes))


def _measure_in_turns(
    job: KernelsJob, arms: Mapping[str, _Copies], inputs: Mapping[int, Floats]
) -> Figures:
    weights = job.shape[0] * job.shape[1]
    seconds: dict[tuple[str, int], list[float]] = {(name, n): [] for name in arms for n in inputs}
    memory_rates: dict[str, list[float]] = {name: [] for name in arms}
    for rows, x in inputs.items():
        out = np.empty((rows, job.shape[0]), np.float32)
        for copies in arms.values():
            copies.check(x, out)
        for name, copies in [*arms.items()] * _ROUNDS:
            at_least = -(-len(copies.matrices) // _ROUNDS) if rows == 1 else 1
            product = partial(copies.multiply, x, out)
            seconds[name, rows].append(_sample(product, job.seconds / _ROUNDS, at_least))
            if rows == 1:
                memory_rates[name].append(kernels.read_bandwidth(copies.memory, job.threads))
    figures: Figures = {}
    for name, copies in arms.items():
        one_row = median(seconds[name, 1])
        figures[name] = {
            "pool_bytes": copies.memory.nbytes,
            "memory_rate": median(memory_rates[name]),
            "matvec_rate": copies.matrices[0].nbytes / one_row,
            "weights_s": weights / one_row,
        } | {str(n): 2 * n * weights / median(seconds[name, n]) for n in job.rows}
        if name == "mxfp4":
            each = _mlx_seconds(inputs[1], copies.matrices)
            figures[name]["mlx_rate"] = copies.matrices[0].nbytes / each
    return figures


def _sample(call: Callable[[], object], seconds: float, at_least: int) -> float:
    """One sample of a call's time, after a warm-up. It takes about `seconds`."""
    call()
    return seconds_each(lambda n: [call() for _ in range(n)], seconds / 3, at_least, best_of=1)


def _numpy_flops(x: Floats, weights: Floats, seconds: float) -> float:
    """NumPy's best case: one float32 matrix, the faster order of operands, and no allocation."""
    products = [partial(np.matmul, a, b.T, out=a @ b.T) for a, b in [(x, weights), (weights, x)]]
    return 2 * len(x) * weights.size / min(_sample(p, seconds / 2, 1) for p in products)


def _mlx_seconds(x: Floats, matrices: Sequence[EncodedMatrix]) -> float:
    import mlx.core as mx

    with mx.stream(mx.cpu):
        row, rows = mx.array(x), matrices[0].form.rows
        copies = cycle(
            [
                (
                    mx.array(codes.view(np.uint32).reshape(rows, -1)),
                    mx.array(scales.reshape(rows, -1)),
                )
                for _, _, (codes, scales) in matrices
            ]
        )

        def product() -> None:
            mx.eval(mx.quantized_matmul(row, *next(copies), mode="mxfp4", bits=4, group_size=32))

        return _sample(product, 0, len(matrices))
