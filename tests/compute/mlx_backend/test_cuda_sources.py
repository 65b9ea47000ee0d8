"""Our CUDA kernels' arithmetic, emulated on the CPU. On a card, the other tests run them."""

import shutil
import sys

import mlx.core as mx
import numpy as np
import pytest

from deltafin_pipe.compute.backends.mlx.backend import MlxBackend
from deltafin_pipe.compute.backends.mlx.cuda import kernels
from deltafin_pipe.readers.tensors import MXFP4, Form
from support import cuda_on_cpu
from support.backend_checks import CHECKS, Rig, make_ring, random_matrix

pytestmark = pytest.mark.skipif(
    mx.default_device() != mx.cpu or sys.platform != "linux" or not shutil.which("g++"),
    reason="the emulation needs g++, on Linux with no GPU",
)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    cuda_on_cpu.install(monkeypatch, tmp_path)
    ring = make_ring()
    yield Rig(MlxBackend(ring, "float32"), ring, 2e-5)
    kernels._compiled.cache_clear()


def test_norm(rig):
    ops = rig.backend
    for count, shape in [(1, (2, 5)), (9, (1, 7168)), (2, (3, 203)), (1, (2, 3, 128))]:
        values = [rig.random(*shape, spread=1 + n)[0] for n in range(count)]
        (mix, _), (weight, _) = rig.parameter(shape[-1], spread=0.02), rig.parameter(shape[-1])
        if len(shape) == 2:
            wanted = ops.mix_norm(values, mix, weight, 1e-2)
            rig.expect(kernels.norm(values, mix, weight, 1e-2), rig.host(wanted))
        gate = rig.random(*shape)[0]
        wanted = ops.gated_norm(values[0], weight, 1e-2, gate)
        rig.expect(kernels.norm(values[:1], weight, weight, 1e-2, gate), rig.host(wanted))


def test_mxfp4_products(rig):
    for rows, cols in [(3, 32), (70, 3584)]:
        matrices = [random_matrix(rig.rng, Form(rows, cols, MXFP4)) for _ in range(3)]
        x, x64 = rig.random(2, cols)
        jobs = [
            (codes.ctypes.data, scales.ctypes.data, n % 2)
            for n, ((codes, scales), _) in enumerate(matrices)
        ]
        table = mx.array(np.array(jobs, np.uint64).view(np.int32))
        wanted = [weights @ x64[n % 2] for n, (_, weights) in enumerate(matrices)]
        rig.expect(kernels.mxfp4_products(table, x, rows), np.array(wanted))


def test_combine_and_short_conv(rig):
    rig.backend._on_cuda = True
    CHECKS["combine"](rig)
    CHECKS["short_conv"](rig)


def test_gate_and_rounding_to_bfloat16(rig):
    x, matrix = (rig.random(rows, 520)[0].astype(mx.bfloat16) for rows in (1, 7))
    rig.expect(kernels.gate(x, matrix), rig.host(x) @ rig.host(matrix).T)
    weight, _ = rig.parameter(1, 1)
    wanted = (x * weight).astype(mx.bfloat16)
    np.testing.assert_array_equal(rig.host(kernels.combine(x, weight)), rig.host(wanted))


def test_delta_rule(rig):
    def delta_rule(q, *others):
        state = mx.zeros((*q.shape[1:], q.shape[2])) if others[-1] is None else others[-1]
        return kernels.delta_rule(q, *others[:-1], state)

    rig.backend.delta_rule = delta_rule
    CHECKS["delta_rule-ragged"](rig)
