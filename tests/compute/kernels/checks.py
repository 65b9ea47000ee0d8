"""The checks of every backend, and those of what only `native` promises, to the last bit."""

import functools
from itertools import pairwise

import numpy as np

from deltafin_pipe.compute.backends.base import Clamped, Expert, ExpertForm, Rotation, Tile
from deltafin_pipe.readers.tensors import FP8, MXFP4, Form, decode
from support import backend_checks
from support.backend_checks import SITU
from support.rig import ENCODINGS, float_bytes, random_matrix

BF16 = ENCODINGS["bf16"]
CHECKS = dict(backend_checks.CHECKS)


def check(cases=None, registry=CHECKS):
    def register(function):
        named = {f"-{n}": functools.partial(function, case=c) for n, c in (cases or {}).items()}
        registry.update({function.__name__ + n: f for n, f in (named or {"": function}).items()})

    return register


def assert_same_bits(found, wanted):
    np.testing.assert_array_equal(found.view(np.uint32), wanted.view(np.uint32))


@check({"one-row": 1, "many-rows": 32})
def every_finite_weight_is_decoded_exactly(rig, case):
    words = np.arange(2**16, dtype=np.uint16)
    codes = np.tile(np.arange(256, dtype=np.uint8), 253)
    for encoding, planes in [
        (BF16, [words[words & 0x7F80 != 0x7F80].view(np.uint8)]),
        (ENCODINGS["f16"], [words[words & 0x7C00 != 0x7C00].view(np.uint8)]),
        (MXFP4, [codes, np.arange(253, dtype=np.uint8).repeat(16)]),
    ]:
        weights = decode(encoding, 32, planes)
        form = Form(*weights.shape, encoding)
        matrix = rig.backend.gather(form, rig.tiles(form, planes))
        columns = np.eye(32, dtype=np.float32).reshape(-1, case, 32)
        found = np.concatenate([rig.backend.linear(x, matrix) for x in columns])
        np.testing.assert_array_equal(found, weights.T)


# A row's result does not depend on the other rows of its pass.


def assert_any_split_is_the_same(rig, rows, run):
    """`run(passes)` takes slices of the rows, in order, and gives each one's result."""
    (wanted,) = run([slice(0, rows)])
    edges = np.cumsum([0, *rig.rng.permutation([1, 1, 2, 3, 4, 5, 7])])
    for cuts in (edges[edges < rows], rows - edges[edges < rows][:0:-1], [rig.rng.integers(rows)]):
        passes = [slice(*pair) for pair in pairwise(sorted({0, *map(int, cuts), rows}))]
        assert_same_bits(np.concatenate(list(run(passes))), wanted)


def assert_rows_are_independent(rig, function, *arrays):
    assert_any_split_is_the_same(
        rig, len(arrays[0]), lambda passes: [function(*(a[p] for a in arrays)) for p in passes]
    )


def whole_groups(encoding, cols):
    return cols + -cols % encoding.group if encoding.bits and encoding.kind != "fp8" else cols


@check(ENCODINGS)
def linear_rows_are_independent(rig, case):
    for cols, tokens in [(rig.rng.integers(1, 200), 290), (rig.rng.integers(2100, 3300), 30)]:
        form = Form(int(rig.rng.integers(5, 14)), whole_groups(case, int(cols)), case)
        product = functools.partial(rig.backend.linear, matrix=rig.matrix(form)[0])
        assert_rows_are_independent(rig, product, rig.random(tokens, form.cols)[0])


@check({"plain": False, "transposed": True})
def head_linear_rows_are_independent(rig, case):
    matrix, _ = rig.matrix(Form(2 * 75, 150, BF16))
    x, _ = rig.random(70, 2, 70 if case else 150)
    assert_rows_are_independent(rig, lambda x: rig.backend.head_linear(x, matrix, 3, 70, case), x)


@check({"mxfp4": (MXFP4, 1120, SITU), "bf16": (BF16, 1050, None)})
def expert_rows_are_independent(rig, case):
    encoding, width, situ = case
    inward = Form(32, width, encoding)
    form = ExpertForm(inward, inward, Form(width, 32, encoding), situ)
    offsets = []
    for slot in range(3):
        at = rig.place(slot, [p for f in form[:3] for p in random_matrix(rig.rng, f)[0]], 0)
        n = len(at) // 3
        offsets.append((at[:n], at[n : 2 * n], at[2 * n :]))

    def mixture(x, chosen, weights):
        wave = [Expert(e, e, *offsets[e], np.flatnonzero(chosen == e)) for e in np.unique(chosen)]
        return rig.backend.combine(rig.backend.experts(x, 2, form, [wave]), weights)

    chosen = rig.rng.random((26, 3)).argsort()[:, :2]
    x, weights = rig.random(26, width)[0], rig.random(26, 2)[0]
    assert_rows_are_independent(rig, mixture, x, chosen, weights)


@check()
def expert_rows_are_the_same_on_one_thread_alone(rig):
    """Threads take whole experts of a large wave, except the one that has most of the rows."""
    inward = Form(32, 96, BF16)
    form, count = ExpertForm(inward, inward, Form(96, 32, BF16), None), 40
    planes = [[p for f in form[:3] for p in random_matrix(rig.rng, f)[0]] for _ in range(3)]
    offsets = [[(at,) for at in rig.place(slot, own, 0)] for slot, own in enumerate(planes)]
    chosen = rig.rng.permutation(np.repeat(range(count), [900, 270, *[9] * (count - 2)]))
    wave = [Expert(e, e % 3, *offsets[e % 3], np.flatnonzero(chosen == e)) for e in range(count)]
    x, _ = rig.random(len(chosen) // 2, 96)
    together = rig.backend.experts(x, 2, form, [wave])
    assert_same_bits(together, rig.backend.experts(x, 2, form, [[expert] for expert in wave]))


@check()
def element_wise_rows_are_independent(rig):
    ops, (weight, _) = rig.backend, rig.parameter(203)
    for function in [
        lambda x, y: ops.rms_norm(x, weight, 1e-5),
        lambda x, y: ops.gated_norm(x, weight, 1e-5, y),
        lambda x, y: ops.glu(x, y, None),
        lambda x, y: ops.glu(x, y, SITU),
        lambda x, y: ops.mix([x, y], weight, 1e-5),
        lambda x, y: ops.glu(x, y, Clamped(1, 1.702, 1)),
        ops.sigmoid_gate,
    ]:
        assert_rows_are_independent(rig, function, rig.random(45, 203)[0], rig.random(45, 203)[0])


@check({"grouped": (4, 2, 64, 64), "ragged": (3, 3, 19, 13), "latent": (7, 1, 72, 64)})
def attention_is_the_same_in_any_passes(rig, case):
    heads, groups, width, value_width = case
    ops, rows = rig.backend, 140
    (q, _), (k, _) = rig.random(rows, heads, width), rig.random(rows, groups, width)
    v, _ = rig.random(rows, groups, value_width)

    def attend(window, sinks, passes):
        return [ops.attention(q[p], k[: p.stop], v[: p.stop], 1, window, sinks) for p in passes]

    for limits in [(0, None), (5, None), (70, rig.parameter(heads)[0])]:
        assert_any_split_is_the_same(rig, rows, functools.partial(attend, *limits))


@check({"halves": False, "interleaved": True})
def rotation_is_the_same_in_any_passes(rig, case):
    (x, _), rotation = rig.random(30, 2, 42), Rotation(tuple(rig.rng.random(21)), case)
    assert_any_split_is_the_same(
        rig, 30, lambda passes: [rig.backend.rotate(x[p], 99 + p.start, rotation) for p in passes]
    )


@check()
def recurrences_are_the_same_in_any_passes(rig):
    ops, (taps, _), (y, _) = rig.backend, rig.parameter(4, 37), rig.random(30, 37)
    inputs = [rig.random(30, 2, 19)[0] for _ in range(4)] + [rig.random(30, 2)[0]]
    (rate, _), (bias, _) = rig.parameter(2, mean=1), rig.parameter(2, 19)

    def carrying(step, passes):
        state = None
        for rows in passes:
            result, state = step(rows, state)
            yield result

    for step in [
        lambda rows, state: ops.short_conv(y[rows], state, taps),
        lambda rows, state: ops.delta_rule(*(a[rows] for a in inputs), rate, bias, -5.0, state),
    ]:
        assert_any_split_is_the_same(rig, 30, functools.partial(carrying, step))


# Packing loses nothing.


def packed_and_plain(rig, words):
    """Both forms of a matrix of bfloat16 bit patterns, after checking that they hold the same."""
    form, planes = Form(*words.shape, BF16), [words.reshape(-1).view(np.uint8)]
    packed = rig.backend.gather_packed(form, rig.tiles(form, planes, 1 + form.rows // 7, 2, 3))
    rows = rig.rng.permutation(form.rows)
    assert_same_bits(rig.backend.lookup(packed, rows), words[rows].astype(np.uint32) << 16)
    return packed, rig.backend.gather(form, rig.tiles(form, planes))


def normal_words(rig, rows, cols, spread=0.02):
    values = rig.rng.normal(0, spread, (rows, cols))
    return float_bytes(values, "BF16").view(np.uint16).reshape(rows, cols)


@check()
def every_bit_pattern_survives_packing(rig):
    words = np.arange(2**16, dtype=np.uint16)
    by_size = words[np.argsort(words & 0x7FFF, kind="stable")].reshape(64, 1024)
    packed, _ = packed_and_plain(rig, rig.rng.permuted(by_size, axis=1))
    assert packed.nbytes == 64 * (1536 + 8)  # every weight is inside its row's window
    for filler in (0x0080, 0xFF00):  # each pattern is an escape beside one of these
        rows = np.full((64, 10 * 1024), filler, np.uint16)
        rows[:, :1024] = by_size
        packed, plain = packed_and_plain(rig, rig.rng.permuted(rows, axis=1))
        assert 64 * (15360 + 8) + 4 * (2**16 - 32 * 256) < packed.nbytes < plain.nbytes


@check({"one-block": 32, "one-span": 512, "several-spans": 2592})
def packed_products_have_the_plain_bits(rig, case):
    words = normal_words(rig, 43, case, 10.0 ** rig.rng.integers(-20, 20, (43, 1)))
    for special in (0x0000, 0x8000, 0x0001, 0x807F, 0x7000):  # zeros, subnormals and an outlier
        words[rig.rng.random(words.shape) < 0.004] = special
    words[5], words[6, :8], words[7, -3:] = 0, 0, 1
    packed, plain = packed_and_plain(rig, words)
    assert packed.nbytes < plain.nbytes
    for tokens in (1, 2, 3, 4, 5, 13):
        x, _ = rig.random(tokens, case)
        assert_same_bits(rig.backend.linear(x, packed), rig.backend.linear(x, plain))


@check()
def an_outlier_costs_one_escape(rig):
    words = normal_words(rig, 40, 4096)
    usual, plain = packed_and_plain(rig, words)
    assert usual.nbytes <= 0.752 * plain.nbytes
    words[:, 77] = 0x4700
    assert packed_and_plain(rig, words)[0].nbytes <= usual.nbytes + 4 * 40


@check()
def a_matrix_that_would_not_shrink_stays_plain(rig):
    words = normal_words(rig, 70, 256)
    words[:30] = rig.rng.integers(0, 2**16, (30, 256))  # these arrive last
    for unfit in (words, words[::-1].copy(), normal_words(rig, 9, 48)):
        packed, plain = packed_and_plain(rig, unfit)
        assert packed.nbytes == plain.nbytes == unfit.nbytes


# FP8


@check({"f32": FP8, "bf16-small-blocks": FP8._replace(dtype="BF16", group=32)})
def fp8_weights_are_decoded_exactly(rig, case):
    form, ops = Form(2 * 135, 300, case), rig.backend
    codes = rig.rng.choice(np.r_[:127, 128:255], form.rows * form.cols).astype(np.uint8)
    count = -(-form.rows // case.group) * -(-form.cols // case.group)
    planes = [codes, float_bytes(rig.rng.uniform(1e-4, 1e-2, count), case.dtype)]
    weights = decode(case, form.cols, planes)

    def tiles():
        for first, rows in [(256, 14), (0, 200), (200, 56)]:
            parts = [p[a:b] for p, (a, b) in zip(planes, form.spans(first, rows), strict=True)]
            yield [Tile(0, rig.place(0, parts, 1), first, rows)]

    matrix, columns = ops.gather(form, tiles()), np.eye(300, dtype=np.float32)
    assert_same_bits(ops.lookup(matrix, np.arange(form.rows)), weights)
    for chosen in ([299], [0, 127, 128], range(280, 300)):
        wanted, x = weights.T[chosen], columns[chosen]
        np.testing.assert_array_equal(ops.linear(x, matrix), wanted)
        np.testing.assert_array_equal(ops.linear_streamed(x, form, tiles()), wanted)
        found = ops.head_linear(np.stack([x, x], 1), matrix, 100, 30, transpose=False)
        np.testing.assert_array_equal(found, wanted.reshape(-1, 2, 135)[..., 100:130])
    ninth_rows = np.tile(columns[8, :9], (1, 2, 1))
    found = ops.head_linear(ninth_rows, matrix, 126, 9, transpose=True)
    np.testing.assert_array_equal(found[0], weights[[134, 269]])
    codes[[3, 4]] = 0x7F, 0xFF
    assert np.isnan(ops.lookup(ops.gather(form, tiles()), np.array([0]))[0, 3:5]).all()
