"""Every operation, on whichever device MLX has."""

import mlx.core as mx
import numpy as np
import pytest

from deltafin_pipe.readers.tensors import Form
from support.backend_checks import CHECKS
from support.rig import ENCODINGS, mlx_rig

ACTIVATIONS = (
    *("activations", "concat", "take", "append", "lookup", "head_linear", "experts", "combine"),
    *("rms_norm", "glu", "sigmoid_gate", "gated_norm", "mix", "rotate", "attention", "short_conv"),
    *("mix_norm", "add_bias", "layer_norm", "pool_keys", "sparse_attention", "blend_streams"),
    *("pooled_attention", "norm_streams", "match_streams"),
    *("add", "gelu", "rotate_by", "full_attention"),
)


def expect_dtypes(backend, name, wanted):
    operation = getattr(backend, name)

    def checked(*args):
        result = operation(*args)
        for index, array in enumerate(result if isinstance(result, tuple) else [result]):
            assert array.dtype == wanted(index, *args), name
        return result

    setattr(backend, name, checked)


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
def test_float32(check):
    check(mlx_rig("float32"))


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
def test_bfloat16_is_never_promoted(check):
    rig = mlx_rig("bfloat16")
    for name in ACTIVATIONS:
        expect_dtypes(rig.backend, name, lambda *_: mx.bfloat16)
    expect_dtypes(rig.backend, "delta_rule", lambda index, *_: (mx.bfloat16, mx.float32)[index])
    expect_dtypes(
        rig.backend, "linear", lambda _, x, w, precise=False: mx.float32 if precise else mx.bfloat16
    )
    check(rig)


def test_the_router_is_widened_before_its_product():
    rig = mlx_rig("bfloat16")
    matrix, weights = rig.matrix(Form(64, 512, ENCODINGS["bf16"]))
    rig.tolerance = 2e-6
    for rows in (1, 40):
        x, x64 = rig.random(rows, 512)
        rig.expect(rig.backend.linear(x, matrix, precise=True), x64 @ weights.T)


def test_large_arrays_cross_whole():
    rig = mlx_rig("float32")
    values = rig.rng.random((3, 3_000_001), np.float32)
    found, again = rig.backend.to_host(*[rig.backend.vector(values)] * 2)
    np.testing.assert_array_equal(found, values)
    np.testing.assert_array_equal(again, values)
