"""What `native` promises in bfloat16: inputs are rounded, and the rest is as in float32."""

import functools

import numpy as np

from deltafin_pipe.compute.backends.base import Expert, ExpertForm
from deltafin_pipe.readers.tensors import Form, from_floats, to_floats
from support.backend_checks import SITU
from support.rig import ENCODINGS, random_matrix

from . import checks
from .checks import assert_same_bits, whole_groups

FLOAT32_SUM = 5e-6
PAIRED = ("bf16", "mxfp4", "mxfp8", "fp8")  # the encodings that bfloat16 instructions multiply
OTHERS = ("f16", "affine4-32-bf16")
SAME_AS_IN_FLOAT32 = [
    *(f"linear_rows_are_independent-{name}" for name in (*PAIRED, *OTHERS)),
    *(f"streaming_gives_the_same_bits-{name}" for name in PAIRED),
    *(name for name in checks.CHECKS if name.startswith(("expert_rows", "packed_products"))),
    "experts-fp8",
    "interleaved_experts_with_biases-mxfp4",
]
CHECKS = {name: checks.CHECKS[name] for name in SAME_AS_IN_FLOAT32}
check = functools.partial(checks.check, registry=CHECKS)


def rounded(values):
    return to_floats(from_floats(values, "BF16"), "BF16").reshape(values.shape).astype(np.float64)


@check({name: ENCODINGS[name] for name in (*PAIRED, *OTHERS)})
def only_the_input_is_rounded(rig, case):
    rig.tolerance, ops = FLOAT32_SUM, rig.backend
    rounds_weights = case.kind == "fp8" and ops.device in ("amx", "avx512bf16", "bfdot")
    for rows, cols, counts in [
        (1, 1, (1, 7)),
        (141, 77, (1, 2, 3, 4, 5, 6, 15, 16, 17, 32, 33, 49)),
        (35, 2100, (1, 4, 19)),
        (9, 530, (259,)),
    ]:
        form = Form(rows, whole_groups(case, cols), case)
        matrix, weights = rig.matrix(form)
        for count in counts:
            x, x64 = rig.random(count, form.cols)
            used = rounded(weights) if rounds_weights else weights
            rig.expect(ops.linear(x, matrix), rounded(x) @ used.T)
        rig.expect(ops.linear(x[:2], matrix, precise=True), x64[:2] @ weights.T)


def assert_few_rows_have_the_bits_of_many(ops, x, matrix):
    """AMX streams the weights for up to 16 rows, and has a decoder for one row of MXFP4."""
    wanted = ops.linear(x, matrix)
    for count in (1, 3, 16):
        assert_same_bits(ops.linear(x[:count], matrix), wanted[:count])


@check({name: name for name in (*PAIRED, "packed")})
def few_rows_have_the_bits_of_many(rig, case):
    widest = [(16, 2**17)] if case == "mxfp8" else []  # whose scales take the most room
    for rows, cols in [(16, 32), (203, 384), (203, 608), *widest]:
        if case == "packed":
            words = checks.normal_words(rig, rows, cols)
            words[rig.rng.random(words.shape) < 0.01] = 0  # escapes
            matrix, plain = checks.packed_and_plain(rig, words)
            assert matrix.nbytes < plain.nbytes
        else:
            matrix, _ = rig.matrix(Form(rows, cols, ENCODINGS[case]))
        assert_few_rows_have_the_bits_of_many(rig.backend, rig.random(17, cols)[0], matrix)


@check({str(scale): scale for scale in (0, 1, 2, 252, 253)})
def few_rows_keep_extreme_mxfp4_scales(rig, case):
    form = Form(32, 128, ENCODINGS["mxfp4"])
    codes, scales = random_matrix(rig.rng, form)[0]
    scales[-4:] = case
    matrix = rig.backend.gather(form, rig.tiles(form, [codes, scales]))
    x = rig.random(17, 128)[0] * np.float32(2.0 ** (100 if case < 127 else -100))
    assert_few_rows_have_the_bits_of_many(rig.backend, x, matrix)


@check()
def few_rows_keep_every_fp8_code(rig):
    form = Form(256, 128, ENCODINGS["fp8"])
    planes = [np.arange(256, dtype=np.uint8).repeat(128), from_floats(np.array([0.3, -7]), "F32")]
    matrix = rig.backend.gather(form, rig.tiles(form, planes))
    x, _ = rig.random(17, 128)
    found, wanted = rig.backend.linear(x[:1], matrix), rig.backend.linear(x, matrix)[:1]
    np.testing.assert_array_equal(found, wanted)
    assert np.flatnonzero(np.isnan(found)).tolist() == [127, 255]


@check({"bf16": "BF16", "f16": "F16"})
def rounding_is_to_nearest_even(rig, case):
    form = Form(1, 1, ENCODINGS["bf16"]._replace(dtype=case))
    one = rig.backend.gather(form, rig.tiles(form, [from_floats(np.ones(1), case)]))
    words = [0x3F808000, 0x3F818000, 0x3F808001, 0xBF807FFF, 0x7F7FFFFF, 0x7F800001, 0xFFFFFFFF]
    x = np.array(words, np.uint32).view(np.float32)[:, None]
    wanted = [1, 1 + 2**-6, 1 + 2**-7, -1, np.inf, np.nan, np.nan]
    np.testing.assert_array_equal(rig.backend.linear(x, one)[:, 0], wanted)
    found = rig.backend.combine(x[:, None], np.ones_like(x))
    np.testing.assert_array_equal(found[:, 0], wanted)


@check(
    {
        "mxfp4": ("mxfp4", "mxfp4", "mxfp4"),
        "paired-gate": ("bf16", "affine4-32-bf16", "f16"),
        "plain-gate": ("f16", "mxfp4", "fp8"),
    }
)
def experts_have_the_bits_of_their_products(rig, case):
    ops, shapes = rig.backend, [(64, 96), (64, 96), (96, 64)]
    forms = [Form(*shape, ENCODINGS[name]) for shape, name in zip(shapes, case, strict=True)]
    planes = [random_matrix(rig.rng, form)[0] for form in forms]
    gate, up, down = (ops.gather(f, rig.tiles(f, p)) for f, p in zip(forms, planes, strict=True))
    offsets = iter(rig.place(0, [plane for some in planes for plane in some], 8))
    places = [tuple(next(offsets) for _ in some) for some in planes]
    x, _ = rig.random(340, 96)
    shares = np.split(rig.rng.permutation(340), [1, 4, 21, 22, 55])
    wave = [Expert(n, 0, *places, picks) for n, picks in enumerate(shares)]
    wanted = ops.linear(ops.glu(ops.linear(x, gate), ops.linear(x, up), SITU), down)
    assert_same_bits(ops.experts(x, 1, ExpertForm(*forms, SITU), [wave])[:, 0], wanted)
