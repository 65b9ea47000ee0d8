"""Comparing each kernel of ours with stock operations, for its results and its speed."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import mlx.core as mx
import numpy as np

from deltafin_pipe.compute.backends.base import FEW_ROWS, Expert, ExpertForm, Tile
from deltafin_pipe.compute.backends.hardware import RELAY, Hardware
from deltafin_pipe.compute.backends.mlx import device
from deltafin_pipe.compute.backends.mlx.cuda.backend import CardBackend
from deltafin_pipe.compute.backends.mlx.cuda.split import ExpertSplit
from deltafin_pipe.compute.backends.mlx.gpu import GpuBackend
from deltafin_pipe.compute.backends.mlx.kernels.check import KERNELS, LONG_PREFILL, KernelResult
from deltafin_pipe.compute.backends.mlx.matrix import MlxMatrix
from deltafin_pipe.readers.ipc.ring import Ring, private_ring
from deltafin_pipe.readers.tensors import (
    FP8,
    MXFP4,
    MXFP8,
    Bytes,
    Encoding,
    Floats,
    Form,
    from_floats,
)
from deltafin_pipe.util.errors import DeltafinError
from deltafin_pipe.util.stand_ins import replaceable
from deltafin_pipe.util.stopwatch import seconds_each
from deltafin_pipe.util.units import PAGE, format_size

WIDTH, TILES, HEADS = 7168, 128, 32  # K3's width, and a matrix that no cache holds
_TILE_ROWS, _HEAD = 128, 128
_PLAIN = Encoding("float", "BF16")
# Together with the encodings that every GPU tries, these cover each branch of `weights.h`.
_OTHERS = (
    *(Encoding("float", dtype) for dtype in ("F16", "F32")),
    *(MXFP4, MXFP8, Encoding("int4", "BF16", 4, 32)),
    *(Encoding("affine", "F16", bits, 64) for bits in (2, 3, 4, 5, 6)),
)
_SLOTS = 3
# A kernel is slower if it takes this many times stock's time, and these seconds more. The choice
# changes the rounding, so neither noise nor the cost of a call from Python may decide it.
_SLOWER, _NOISE_S = 1.25, 1e-4
_TOLERANCE = {"float32": 1e-4, "bfloat16": 0.02}  # of the largest value
_REPEATS, _RACES = 4, 3
_LONG_ROWS = 256

Case = Callable[[], mx.array | Sequence[mx.array]]


class _Halves(ExpertSplit):
    pays = True

    def deal(self, now: float, nbytes: int, copied: int, rows: Sequence[int]) -> int:
        return len(rows) // 2


class KernelCases:
    """Each method that is named after a kernel gives its cases. The first of them is timed.

    Only a user's Mac ever meets Apple's compiler, so Metal tries every branch of the source.
    """

    def __init__(self, dtype: str) -> None:
        self._ring = private_ring(_SLOTS, 4 * _TILE_ROWS * WIDTH + 2 * PAGE)
        self._random = np.random.default_rng(0)
        self.ops, self._read = _backend(self._ring, dtype), 0
        self._every_branch = device.kind() == "metal"

    def judge(self, kernel: str) -> KernelResult:
        ops, others = self.ops, set(KERNELS) - {kernel, "combine" * (kernel == "experts")}
        try:
            for number, case in enumerate(getattr(self, kernel)()):
                ops.leave_to_stock(KERNELS)
                wanted = ops.to_host(*_listed(case()))
                ops.leave_to_stock(others)
                for found, right in zip(ops.to_host(*_listed(case())), wanted, strict=True):
                    if not np.abs(found - right).max() <= _TOLERANCE[ops.dtype] * abs(right).max():
                        return KernelResult(kernel, "differs from the stock operations")
                if not number:
                    slow, seconds, stock_seconds = self._race(case, others)
        except (RuntimeError, ValueError, DeltafinError) as error:
            return _failed(kernel, error)
        problem = f"takes {seconds / stock_seconds:.1f} times as long as stock" if slow else None
        return KernelResult(
            kernel, problem, seconds, stock_seconds, self._read * (kernel == "product")
        )

    def _race(self, case: Case, others: Collection[str]) -> tuple[bool, float, float]:
        """Whether our kernel loses every race, then its seconds and stock's in the last."""
        for _ in range(_RACES):
            self.ops.leave_to_stock(KERNELS)
            stock_seconds = seconds_of(case)
            self.ops.leave_to_stock(others)
            seconds = seconds_of(case)
            if not (slow := seconds > _SLOWER * stock_seconds + _NOISE_S):
                break
        return slow, seconds, stock_seconds

    def judge_relay(self, ops: CardBackend) -> KernelResult:
        """The CPU must give the very bits of our product, or placement would change the logits."""
        ops.leave_to_stock(())
        try:
            for found, wanted in self._from_both_sides(ops):
                if not np.array_equal(found, wanted):
                    return KernelResult(RELAY, "gets other bits from the CPU than the GPU gives")
        except (RuntimeError, ValueError, DeltafinError) as error:
            return _failed(RELAY, error)
        return KernelResult(RELAY, None)

    def _from_both_sides(self, ops: CardBackend) -> Iterator[Sequence[Floats]]:
        (experts,) = self._expert_cases(MXFP4, _SLOTS, (2, 4))
        by_card = ops.to_host(*_listed(experts()))
        ops.start_relay(1, _Halves)
        yield ops.to_host(*_listed(experts())) + by_card
        x = self._rows(3, WIDTH)
        for encoding in (_PLAIN, MXFP4, FP8, Encoding("affine", "BF16", 8, 64)):
            (offsets,) = self._land(form := Form(_TILE_ROWS, WIDTH, encoding))
            waves = [[Tile(0, offsets, 0, _TILE_ROWS)]]
            hosted = ops.gather_on_host(form, waves, packed=encoding == _PLAIN)
            assert hosted.relayed
            both = (ops.linear(x, m, True) for m in (hosted.relayed, ops.to_device(hosted)))
            yield ops.to_host(*both)

    def judge_long_prefill(self) -> KernelResult:
        """Where MLX lacks a kernel for the delta rule, it keeps a state for every row."""
        self.ops.leave_to_stock(KERNELS)
        case = self._delta_case(_LONG_ROWS, 3 * HEADS)
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(case())
        used, states = mx.get_peak_memory() - before, _LONG_ROWS * 3 * HEADS * _HEAD**2 * 4
        problem = f"MLX's delta rule takes {format_size(used)} for {_LONG_ROWS} rows of K3"
        return KernelResult(LONG_PREFILL, problem if used > states // 2 else None)

    # Operands

    def _rows(self, *shape: int) -> mx.array:
        return _computed(self.ops.activations(self._random.standard_normal(shape, np.float32)))

    def _parameter(self, *shape: int) -> mx.array:
        return _computed(self.ops.vector(self._random.uniform(0.5, 1.5, shape).astype(np.float32)))

    def _planes(self, form: Form) -> Iterator[Bytes]:
        encoding = form.encoding
        for number, size in enumerate(form.plane_bytes):
            if number == 1 and encoding.kind in ("mxfp4", "mxfp8"):
                yield self._random.integers(119, 123, size, np.uint8)
            elif number or encoding.kind == "float":
                spread = 1 if encoding.bias else 0.02  # or a bias would be within the tolerance
                values = self._random.normal(0, spread, size).astype(np.float32)
                yield from_floats(values, encoding.bias or encoding.dtype)[:size]
            else:  # no FP8 code is NaN
                yield self._random.integers(0, 256, size, np.uint8) & 0xBF

    def _land(self, *forms: Form, number: int = 0) -> list[tuple[int, ...]]:
        """Put random matrices in that slot, and return their planes' offsets."""
        slot, end, places = np.frombuffer(self._ring.slot(number), np.uint8), 0, []
        for form in forms:
            offsets = []
            for plane in self._planes(form):
                slot[end : end + plane.size] = plane
                offsets.append(end)
                end += plane.size + -plane.size % 256
            places.append(tuple(offsets))
        return places

    def _matrix(self, encoding: Encoding, tiles: int, packed: bool = False) -> MlxMatrix:
        (offsets,) = self._land(Form(_TILE_ROWS, WIDTH, encoding))
        wave = [Tile(0, offsets, n * _TILE_ROWS, _TILE_ROWS) for n in range(tiles)]
        gather = self.ops.gather_packed if packed else self.ops.gather
        return gather(Form(tiles * _TILE_ROWS, WIDTH, encoding), [wave])

    # Kernels

    def product(self) -> Iterator[Case]:
        large = self._matrix(_PLAIN, TILES, True)
        self._read = large.nbytes
        yield partial(self.ops.linear, self._rows(1, WIDTH), large)
        packed = self._matrix(_PLAIN, 1, True)
        for rows in (2, 5, FEW_ROWS + 1):
            yield partial(self.ops.linear, self._rows(rows, WIDTH), packed)
        yield partial(self.ops.linear, self._rows(1, WIDTH), packed, True)
        yield partial(self.ops.head_linear, self._rows(1, 4, WIDTH), packed, 8, 24, False)
        for encoding in (_PLAIN, FP8, Encoding("affine", "BF16", 8, 64)):
            yield partial(self.ops.linear, self._rows(3, WIDTH), self._matrix(encoding, 1))
        for encoding in _OTHERS * self._every_branch:
            yield partial(self.ops.linear, self._rows(1, WIDTH), self._matrix(encoding, 1))

    def experts(self) -> Iterator[Case]:
        yield from self._expert_cases(MXFP4, 1, (1, 16), (2, 3))
        for encoding in (MXFP4._replace(bias="BF16"), FP8) * self._every_branch:
            yield from self._expert_cases(encoding, _SLOTS, (1, 16))

    def _expert_cases(
        self, encoding: Encoding, slots: int, *shapes: tuple[int, int]
    ) -> Iterator[Case]:
        """A shape is a number of rows and one of experts. Each slot has other weights."""
        into, back = Form(_TILE_ROWS, WIDTH, encoding), Form(WIDTH, _TILE_ROWS, encoding)
        for slot in range(slots):
            gate, up, down = self._land(into, into, back, number=slot)
        form = ExpertForm(into, into, back, None)
        for rows, count in shapes:
            picks = np.arange(rows * count).reshape(rows, count).T
            wave = [Expert(n, n % slots, gate, up, down, own) for n, own in enumerate(picks)]
            yield partial(self.ops.experts, self._rows(rows, WIDTH), count, form, [wave])

    def combine(self) -> Iterator[Case]:
        yield partial(self.ops.blend_streams, self._parameter(2, 4, 5), self._rows(2, 5 * WIDTH))
        if self._every_branch:  # so few weights are in another address space
            yield partial(
                self.ops.blend_streams, self._parameter(1, 1, 4), self._rows(1, 4 * _HEAD)
            )

    def sinkhorn(self) -> Iterator[Case]:
        yield partial(self.ops.stream_weights, self._parameter(3, 24), 4, 20, 1e-6)

    def norm(self) -> Iterator[Case]:
        values, weight = [self._rows(1, WIDTH) for _ in range(5)], self._parameter(WIDTH)
        yield partial(self.ops.mix_norm, values, _computed(weight / 100), weight, 1e-5)
        x, gate = self._rows(3, HEADS, _HEAD), self._rows(3, HEADS, _HEAD)
        yield partial(self.ops.gated_norm, x, self._parameter(_HEAD), 1e-5, gate)

    def conv(self) -> Iterator[Case]:
        history, taps = self._rows(3, WIDTH), self._parameter(4, WIDTH)
        for rows in (1, 70):
            yield partial(self.ops.short_conv, self._rows(rows, WIDTH), history, taps)

    def delta(self) -> Iterator[Case]:
        yield from (self._delta_case(rows, HEADS) for rows in (1, 5, FEW_ROWS + 5))
        for rows in (2, FEW_ROWS + 5) * self._every_branch:
            yield self._delta_case(rows, HEADS, lower_bound=None)

    def _delta_case(self, rows: int, heads: int, lower_bound: float | None = -5.0) -> Case:
        decays = (heads,) if lower_bound is None else (heads, _HEAD)
        q, k, v = (self._rows(rows, heads, _HEAD) for _ in range(3))
        f, beta, rate = self._rows(rows, *decays), self._rows(rows, heads), self._parameter(heads)
        bias, state = self._parameter(*decays), self._parameter(heads, _HEAD, _HEAD)
        return partial(self.ops.delta_rule, q, k, v, f, beta, rate, bias, lower_bound, state)


@replaceable("tried_backend")
def _backend(ring: Ring, dtype: str) -> GpuBackend:
    """Without a relay as yet, or the CPU's share could decide the verdict on another kernel."""
    if device.kind() == "cuda" and device.usable_bytes() is not None:
        return CardBackend(ring, Hardware("mlx", dtype, "cuda", stock=(RELAY,)), 1)
    return GpuBackend(ring, dtype)


def _failed(kernel: str, error: Exception) -> KernelResult:
    return KernelResult(kernel, f"could not be built or run ({str(error).splitlines()[0]})")


def _computed(array: mx.array) -> mx.array:
    mx.eval(array)
    return array


def _listed(result: mx.array | Sequence[mx.array]) -> Sequence[mx.array]:
    return result if isinstance(result, tuple) else [result]


def seconds_of(case: Case) -> float:
    return seconds_each(lambda count: mx.eval([case() for _ in range(count)]), 0, _REPEATS)


def judge_all(dtype: str, thorough: bool) -> list[KernelResult]:
    if device.kind() == "cuda":
        mx.disable_compile()  # there MLX takes up to a minute to build a fused kernel
    trials = KernelCases(dtype)
    verdicts = list(map(trials.judge, KERNELS))
    verdicts += [trials.judge_long_prefill()] if thorough else []
    product, experts = (KERNELS.index(kernel) for kernel in ("product", "experts"))
    if not verdicts[product].seconds:  # it was not merely slow, and experts decode as it does
        verdicts[experts] = KernelResult("experts", "shares its source with the product kernel")
    elif isinstance(trials.ops, CardBackend):  # last, since one that times out ends the context
        verdicts.append(trials.judge_relay(trials.ops))
    return verdicts
