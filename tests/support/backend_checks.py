"""Every backend operation against float64 NumPy, using nothing but the `Backend` interface.

@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
def test_operation(check):
    ring = make_ring()
    check(Rig(SomeBackend(ring), ring))
"""

import functools
import math

import numpy as np

from deltafin_pipe.compute.backends.base import Clamped, Expert, ExpertForm, Rotation, Situ
from deltafin_pipe.readers.tensors import FP8, MXFP4, Encoding, Form, decode
from support.rig import ENCODINGS, float_bytes, random_matrix

FLOAT_ENCODINGS = {name: e for name, e in ENCODINGS.items() if e.kind == "float"}
SITU, CLAMPED = Situ(4.0, 25.0), Clamped(1.5, 1.7, 1.0)
CHECKS = {}


def check(cases=None):
    """Register a check, once for each of the named cases if there are any."""

    def register(function):
        if cases is None:
            CHECKS[function.__name__] = function
        for name, case in (cases or {}).items():
            CHECKS[f"{function.__name__}-{name}"] = functools.partial(function, case=case)
        return function

    return register


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def _norm(x, weight, eps):
    return weight * x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)


def _softmax(scores, axis):
    shares = np.exp(scores - scores.max(axis, keepdims=True))
    return shares / shares.sum(axis, keepdims=True)


def _glu(gate, up, activation):
    if activation is None:
        return gate * _sigmoid(gate) * up
    if isinstance(activation, Clamped):
        limit, alpha, shift = activation
        gate = np.minimum(gate, limit)
        return gate * _sigmoid(alpha * gate) * (np.clip(up, -limit, limit) + shift)
    a, b = activation
    return a * np.tanh(gate / a) * _sigmoid(gate) * b * np.tanh(up / b)


def _width(encoding, cols):
    """The nearest width that the encoding can have."""
    whole_groups = encoding.bits and encoding.kind != "fp8"
    return -(-cols // encoding.group) * encoding.group if whole_groups else cols


@check()
def moving_data(rig):
    backend = rig.backend
    (a, a64), (b, b64) = rig.random(5, 3, 4), rig.random(5, 3, 4)
    rig.expect(backend.concat([a, b]), np.concatenate([a64, b64]))
    rig.expect(backend.concat([a, b[..., 1:]], -1), np.concatenate([a64, b64[..., 1:]], -1))
    rig.expect(backend.take(a, np.array([4, 0, 4], np.intp)), a64[[4, 0, 4]])
    buffer, wanted = None, np.zeros((0, 2, 3))
    for count in (3, 1, 300, 1, 700):
        rows, rows64 = rig.random(count, 2, 3)
        buffer = backend.append(buffer, len(wanted), rows)
        wanted = np.concatenate([wanted, rows64])
        rig.expect(buffer[: len(wanted)], wanted)


@check(ENCODINGS)
def lookup(rig, case):
    matrix, weights = rig.matrix(Form(147, _width(case, 133), case))
    rows = np.array([146, 0, 7, 7], np.intp)
    rig.expect(rig.backend.lookup(matrix, rows), weights[rows])


@check(ENCODINGS)
def linear(rig, case):
    for rows, cols, counts in [
        (1, 1, (1, 7)),
        (101, 77, (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11)),
        (67, 2100, (1, 4, 13)),
        (9, 64, (259,)),
        (256, 160, (1, 3)),
    ]:
        form = Form(rows, _width(case, cols), case)
        matrix, weights = rig.matrix(form)
        for count in counts:
            x, x64 = rig.random(count, form.cols + 3)
            rig.expect(rig.backend.linear(x[:, 3:], matrix, count == 7), x64[:, 3:] @ weights.T)


@check(ENCODINGS)
def streaming_gives_the_same_bits(rig, case):
    form = Form(103 + 2 * case.block_rows, _width(case, 150), case)
    planes, _ = random_matrix(rig.rng, form)
    matrix = rig.backend.gather(form, rig.tiles(form, planes))
    for count in (1, 3, 12):
        x, _ = rig.random(count, form.cols)
        wanted = rig.host(rig.backend.linear(x, matrix))
        for tile_rows, wave, phase in [(103, 1, 0), (50, 1, 4), (13, 5, 24)]:
            tiles = rig.tiles(form, planes, tile_rows, wave, phase)
            found = rig.host(rig.backend.linear_streamed(x, form, tiles))
            np.testing.assert_array_equal(found, wanted)


@check(FLOAT_ENCODINGS | {name: ENCODINGS[name] for name in ("fp8", "affine4-32-bf16")})
def head_linear(rig, case):
    for heads, each, first, count, cols, tokens in [
        (3, 11, 4, 5, 21, 1),
        (70, 4, 0, 4, 16, 2),
        (2, 140, 70, 70, 531, 7),
        (2, 8, 1, 6, 40, 63),
    ]:
        cols = _width(case, cols)
        matrix, weights = rig.matrix(Form(heads * each, cols, case))
        weights = weights.reshape(heads, each, cols)[:, first : first + count]
        x, x64 = rig.random(tokens, heads, cols)
        found = rig.backend.head_linear(x, matrix, first, count, False)
        rig.expect(found, np.einsum("hrc,thc->thr", weights, x64))
        y, y64 = rig.random(tokens, heads, count + 2)
        found = rig.backend.head_linear(y[..., :count], matrix, first, count, True)
        rig.expect(found, np.einsum("hrc,thr->thc", weights, y64[..., :count]))


@check(
    {
        "mxfp4": (MXFP4, 96, 64, SITU),
        "bf16": (ENCODINGS["bf16"], 50, 37, None),
        "f32": (ENCODINGS["f32"], 33, 16, SITU),
        "affine4": (ENCODINGS["affine4-32-bf16"], 64, 32, None),
        "affine8": (ENCODINGS["affine8-64-bf16"], 64, 64, None),
        "fp8": (FP8, 160, 128, CLAMPED),
    }
)
def experts(rig, case):
    encoding, width, hidden, situ = case
    inward = Form(hidden, width, encoding)
    form = ExpertForm(inward, inward, Form(width, hidden, encoding), situ)
    slabs = [[random_matrix(rig.rng, part) for part in form[:3]] for _ in range(6)]
    # The last expert never arrives; the others get from a few rows to nearly all.
    odds = np.array([60, 25, 8, 2, 1, 4]) / 100
    for count, top_k in [(1, 4), (9, 2), (300, 3)]:
        x, x64 = rig.random(count, width)
        chosen = np.array([rig.rng.choice(6, top_k, False, odds) for _ in range(count)])
        picks = [np.flatnonzero(chosen == e) for e in range(5)]
        wanted = np.zeros((count * top_k, width))
        for own, ((_, gate), (_, up), (_, down)) in zip(picks, slabs, strict=False):
            rows = x64[own // top_k]
            wanted[own] = _glu(rows @ gate.T, rows @ up.T, situ) @ down.T

        def land(slot, e, phase, picks=picks):
            offsets = rig.place(slot, [p for planes, _ in slabs[e] for p in planes], phase)
            n = len(offsets) // 3
            return Expert(e, slot, offsets[:n], offsets[n : 2 * n], offsets[2 * n :], picks[e])

        used = [e for e in range(5) if len(picks[e])]
        for order, wave, phase in [(used, 5, 0), (used[::-1], 1, 8), (used, 2, 44)]:
            waves = rig.waves(order, wave, functools.partial(land, phase=phase))
            found = rig.backend.experts(x, top_k, form, waves)
            rig.expect(found, wanted.reshape(count, top_k, width))
        for other in rig.results[-3:-1]:
            np.testing.assert_array_equal(other, rig.results[-1])


@check({"mxfp4": MXFP4, "transposed": Encoding("transposed")})
def interleaved_experts_with_biases(rig, case):
    width, hidden, case = 64, 32, case._replace(bias="BF16")
    inward, outward = Form(2 * hidden, width, case), Form(width, hidden, case)
    (planes, both), (down_planes, down) = (random_matrix(rig.rng, f) for f in (inward, outward))
    biases = [float_bytes(rig.rng.normal(0, 1, f.rows), "BF16") for f in (inward, outward)]
    both_bias, down_bias = (decode(Encoding("float"), 1, [bias]).ravel() for bias in biases)
    form = ExpertForm(inward, inward, outward, CLAMPED, interleaved=True)
    for count in (1, 5):

        def land(slot, picks):
            offsets = rig.place(slot, [*planes, biases[0], *down_planes, biases[1]], 8)
            first, second = offsets[: len(planes) + 1], offsets[len(planes) + 1 :]
            return Expert(0, slot, first, first, second, picks)

        x, x64 = rig.random(count, width)
        inner = x64 @ both.T + both_bias
        wanted = _glu(inner[:, 0::2], inner[:, 1::2], CLAMPED) @ down.T + down_bias
        found = rig.backend.experts(x, 1, form, rig.waves([np.arange(count)], 1, land))
        rig.expect(found, wanted[:, None])


@check()
def combine(rig):
    for shape in [(1, 1, 1), (1, 16, 200), (70, 3, 131)]:
        outputs, outputs64 = rig.random(*shape)
        weights = rig.rng.random(shape[:2], np.float32)
        wanted = np.einsum("tk,tkz->tz", weights, outputs64)
        rig.expect(rig.backend.combine(outputs, weights), wanted)


@check()
def norms(rig):
    for shape, spread in [((1, 3), 1), ((40, 517), 30), ((3, 5, 128), 1e-3)]:
        (x, x64), (gate, gate64) = rig.random(*shape, spread=spread), rig.random(*shape, spread=3)
        weight, weight64 = rig.parameter(shape[-1], mean=1)
        wanted = _norm(x64, weight64, 1e-5)
        rig.expect(rig.backend.rms_norm(x, weight, 1e-5), wanted)
        rig.expect(rig.backend.gated_norm(x, weight, 1e-5, gate), wanted * _sigmoid(gate64))
        bias, bias64 = rig.parameter(shape[-1])
        wanted = _norm(x64 - x64.mean(-1, keepdims=True), weight64, 1e-5) + bias64
        rig.expect(rig.backend.layer_norm(x, weight, bias, 1e-5), wanted)
        rig.expect(rig.backend.add_bias(x, bias), x64 + bias64)


@check()
def gates(rig):
    for rows, width, spread in [(1, 1, 1), (3, 37, 1e-4), (40, 301, 3), (2, 64, 300)]:
        both, both64 = rig.random(rows, 2 * width, spread=spread)
        gate, up = both[:, :width], both[:, width:]
        gate64, up64 = both64[:, :width], both64[:, width:]
        for situ in (None, SITU, CLAMPED):
            rig.expect(rig.backend.glu(gate, up, situ), _glu(gate64, up64, situ))
        rig.expect(rig.backend.sigmoid_gate(up, gate), up64 * _sigmoid(gate64))


@check()
def mix(rig):
    for count, rows, width, spread in [(1, 1, 5, 1), (9, 20, 203, 0.1), (2, 3, 64, 100)]:
        values, values64 = zip(
            *(rig.random(rows, width, spread=1 + i) for i in range(count)), strict=True
        )
        weight, weight64 = rig.parameter(width, spread=spread)
        scores = _norm(np.array(values64), weight64, 1e-5).sum(-1, keepdims=True)
        wanted = (_softmax(scores, 0) * values64).sum(0)
        rig.expect(rig.backend.mix(list(values), weight, 1e-5), wanted)


@check()
def rotate(rig):
    for rows, heads, width, position in [(1, 1, 2, 0), (1, 4, 64, 9), (11, 3, 42, 5)]:
        x, x64 = rig.random(rows, heads, width)
        half = width // 2
        frequencies = tuple((1.5e6 ** (-np.arange(half) / half)).tolist())
        turns = np.exp(1j * np.outer(np.arange(rows) + position, frequencies))[:, None]
        turned = (x64[..., :half] + 1j * x64[..., half:]) * turns
        wanted = np.concatenate([turned.real, turned.imag], -1)
        rig.expect(rig.backend.rotate(x, position, Rotation(frequencies)), wanted)
        wanted = (x64.view(np.complex128) * turns).view(np.float64)
        rig.expect(rig.backend.rotate(x, position, Rotation(frequencies, True)), wanted)


@check()
def rotate_by(rig):
    x, x64 = rig.random(7, 3, 24)
    turns, turns64 = rig.parameter(7, 6, 2)
    wanted = x64[..., 12:].view(np.complex128) * turns64.view(np.complex128).reshape(7, 1, 6)
    rig.expect(rig.backend.rotate_by(x[..., 12:], turns), wanted.view(np.float64))


@check({"few": 4, "several-blocks": 580})
def full_attention(rig, case):
    (q, k, v), (q64, k64, v64) = zip(*(rig.random(case, 3, 8) for _ in range(3)), strict=True)
    shares = np.exp(np.einsum("thd,shd->hts", q64, k64) * 0.4)
    wanted = np.einsum("hts,shd->thd", shares / shares.sum(-1, keepdims=True), v64)
    rig.expect(rig.backend.full_attention(q, k, v, 0.4), wanted)


@check()
def gelu(rig):
    x, z = rig.random(9, 37, spread=2.5)
    rig.expect(rig.backend.gelu(x, True), z * (1 + np.vectorize(math.erf)(z / 2**0.5)) / 2)
    inner = (2 / np.pi) ** 0.5 * (z + 0.044715 * z**3)
    rig.expect(rig.backend.gelu(x, False), z * (1 + np.tanh(inner)) / 2)


@check(
    {  # rows, positions, heads, groups, key width, value width, scale
        "first-token": (1, 1, 2, 2, 8, 8, 0.3),
        "grouped-decode": (1, 150, 16, 8, 64, 64, 0.125),
        "grouped-prefill": (131, 131, 4, 2, 64, 64, 0.125),
        "continued": (30, 97, 3, 3, 19, 13, 0.3),
        "peaked": (5, 200, 2, 1, 16, 16, 2.0),
        "latent-decode": (1, 70, 96, 1, 576, 512, 0.07),
        "latent-prefill": (3, 65, 20, 1, 72, 64, 0.1),
    }
)
def attention(rig, case):
    rows, positions, heads, groups, width, value_width, scale = case
    (q, q64), (k, k64) = rig.random(rows, heads, width), rig.random(positions + 2, groups, width)
    k, k64 = k[:positions], k64[:positions]
    if groups == 1:
        v, v64 = k[..., :value_width], k64[..., :value_width]
    else:
        v, v64 = rig.random(positions, groups, value_width)
    k64, v64 = (np.repeat(part, heads // groups, 1) for part in (k64, v64))
    scores = scale * np.einsum("thd,shd->hts", q64, k64)
    scores[:, ~np.tri(rows, positions, positions - rows, bool)] = -np.inf
    wanted = np.einsum("hts,she->the", _softmax(scores, -1), v64)
    rig.expect(rig.backend.attention(q, k, v, scale), wanted)


@check()
def attention_in_a_window_with_sinks(rig):
    for rows, positions, window in [(1, 90, 9), (1, 5, 9), (140, 150, 70), (4, 20, 0)]:
        (q, q64), (sinks, sinks64) = rig.random(rows, 2, 16), rig.parameter(2)
        (k, k64), (v, v64) = rig.random(positions, 1, 16), rig.random(positions, 1, 16)
        scores = 0.3 * np.einsum("thd,sd->hts", q64, k64[:, 0])
        ages = np.arange(positions - rows, positions)[:, None] - np.arange(positions)
        scores[:, (ages < 0) | (ages >= (window or positions))] = -np.inf
        scores = np.concatenate([scores, np.tile(sinks64[:, None, None], (1, rows, 1))], 2)
        wanted = np.einsum("hts,se->the", _softmax(scores, -1)[..., :-1], v64[:, 0])
        rig.expect(rig.backend.attention(q, k, v, 0.3, window, sinks), wanted)


@check({"single": (1, 1), "pooled": (4, 1), "grouped": (4, 2)})
def sparse_attention(rig, case):
    """Grouped heads have values of their own, and an indexer without weights."""
    count, (pool, groups) = 8, case
    for rows, positions in [(1, 50), (30, 33)]:
        (index_q, index_q64), (weights, weights64) = rig.random(rows, 16, 8), rig.random(rows, 16)
        (keys, keys64), past = rig.random(positions // pool, 8), positions - rows
        cache, cache64 = rig.random(positions, groups, 24)
        values, values64 = 16, cache64[..., :16]
        if groups > 1:
            (values, values64), weights = rig.random(positions, groups, 16), None
            weights64 = np.ones_like(weights64)
        chosen = rig.backend.top_positions(index_q, weights, keys, past, count, pool)
        first = max(0, count + pool - 1 - past)
        assert (rig.host(chosen)[:first] == -1).all()
        (q, q64), wanted = rig.random(rows, 3 * groups, 24), []
        for row in range(first, rows):
            seen = past + row + 1
            scores = weights64[row] @ np.maximum(index_q64[row] @ keys64[: seen // pool].T, 0)
            best = np.argsort(-scores)[: count // pool, None]
            own = [*(best * pool + np.arange(pool)).ravel(), *range(seen - seen % pool, seen)]
            k, v = (x[own].repeat(3, 1) for x in (cache64, values64))
            shares = _softmax(0.3 * np.einsum("hd,shd->hs", q64[row], k), 1)
            wanted.append(np.einsum("hs,she->he", shares, v))
        found = rig.backend.sparse_attention(q[first:], cache, chosen[first:], values, 0.3)
        rig.expect(found, np.array(wanted))


@check({"window": (0, 0), "every pool": (10, 0), "chosen pools": (4, 3)})
def pooled_attention(rig, case):
    (pool, best), window, (sinks, sinks64) = case, 7, rig.parameter(3)
    for past, rows in [(0, 2), (0, 45), (13, 5), (50, 1)]:
        (q, q64), (kv, kv64) = rig.random(rows, 3, 24), rig.random(past + rows, 1, 24)
        whole, chosen = (past + rows) // pool if pool else 0, None
        pools, pools64 = rig.random(whole, 1, 24) if whole else (None, np.zeros((0, 1, 24)))
        if whole > best > 0:
            index = rig.random(rows, 16, 8)[0], None, rig.random(whole, 8)[0], past
            chosen = rig.backend.top_positions(*index, best * pool, pool)[:, : best * pool : pool]
            chosen = chosen // pool
        wanted = []
        for row, end in enumerate(range(past + 1, past + rows + 1)):
            own = pools64[: end // (pool or 1)]
            if len(own) > best > 0:
                own = own[rig.host(chosen)[row].astype(int)]
            seen = np.concatenate([own, kv64[max(0, end - window) : end]])[:, 0]
            scores = np.concatenate([0.3 * q64[row] @ seen.T, sinks64[:, None]], 1)
            wanted.append(_softmax(scores, 1)[:, :-1] @ seen)
        recent = kv[max(0, past - window + 1) :]
        found = rig.backend.pooled_attention(
            q, recent, pools, chosen, past, pool, window, 0.3, sinks
        )
        rig.expect(found, np.array(wanted))


@check()
def pool_keys(rig):
    (runs, runs64), (bias, bias64) = rig.random(6, 4, 10), rig.parameter(4, 5)
    wanted = (_softmax(runs64[..., 5:] + bias64, 1) * runs64[..., :5]).sum(1)
    rig.expect(rig.backend.pool_keys(runs[..., :5], runs[..., 5:], bias), wanted)


@check()
def gated_streams(rig):
    (x, x64), (y, y64) = rig.random(5, 3, 20), rig.random(5, 3, 20)
    weight, weight64 = rig.parameter(3, 20)
    normed = rig.backend.norm_streams(x.reshape(5, 60), weight, 1e-2)
    rig.expect(normed, _norm(x64, weight64, 1e-2).reshape(5, 60))
    dots = (x64 * y64).sum(2, keepdims=True) / np.sqrt(20)
    rig.expect(rig.backend.match_streams(x, y), np.sign(dots) * np.sqrt(np.abs(dots)))
    rig.expect(rig.backend.sigmoid_gate(x[:, :1], y[..., :1]), x64[:, :1] * _sigmoid(y64[..., :1]))


@check()
def hyper_connections(rig):
    (logits, logits64), (x, x64) = rig.parameter(5, 15), rig.random(5, 4 * 20)
    inward, outward = rig.backend.stream_weights(logits, 3, 2, 1e-3)
    mixing = _softmax(logits64[:, 6:].reshape(5, 3, 3), 2) + 1e-3
    for axis in (1, 2, 1):
        mixing /= mixing.sum(axis, keepdims=True) + 1e-3
    rig.expect(inward, _sigmoid(logits64[:, None, :3]) + 1e-3)
    streams = x64.reshape(5, 4, 20)
    wanted = np.einsum("tij,tid->tjd", mixing, streams[:, :3])
    wanted += 2 * _sigmoid(logits64[:, 3:6, None]) * streams[:, 3:]
    rig.expect(rig.backend.blend_streams(outward, x), wanted.reshape(5, -1))


@check()
def add(rig):
    (x, x64), (y, y64) = rig.random(3, 150), rig.random(3, 150)
    for scale in (1, 0.25):
        rig.expect(rig.backend.add(x, y, scale), x64 + scale * y64)


@check()
def short_conv(rig):
    for window, width in [(4, 150), (2, 7), (3, 2100)]:
        taps, taps64 = rig.parameter(window, width)
        history, seen = None, np.zeros((window - 1, width))
        for rows in (1, 2, 30, 1, 3):
            y, y64 = rig.random(rows, width)
            seen = np.concatenate([seen[1 - window :], y64])
            z = sum(taps64[i] * seen[i : i + rows] for i in range(window))
            found, history = rig.backend.short_conv(y, history, taps)
            rig.expect(found, z * _sigmoid(z))
            rig.expect(history, seen[1 - window :])


@check({"wide": (2, 2, 128), "narrow": (3, 3, 32), "ragged": (5, 5, 19), "grouped": (6, 2, 32)})
def delta_rule(rig, case):
    """Grouped heads have one decay each."""
    heads, groups, width = case
    bound, decays = (-5.0, (heads, width)) if groups == heads else (None, (heads,))
    rate, rate64 = rig.parameter(heads, mean=1, spread=0.2)
    bias, bias64 = rig.parameter(*decays, mean=-2)
    state, s = None, np.zeros((heads, width, width))
    for rows in (3, 35, 1):
        shapes = (groups, width), (groups, width), (heads, width), decays
        arrays, exact = zip(*(rig.random(rows, *shape) for shape in shapes), strict=True)
        beta, beta64 = rig.random(rows, heads)
        wanted = []
        for q, k, v, f, b in zip(*exact, beta64, strict=True):
            q, k = q.repeat(heads // groups, 0), k.repeat(heads // groups, 0)
            q = q / np.sqrt((q * q).sum(-1, keepdims=True) + 1e-6) / np.sqrt(width)
            k = k / np.sqrt((k * k).sum(-1, keepdims=True) + 1e-6)
            if bound:
                s = s * np.exp(bound * _sigmoid(rate64[:, None] * (f + bias64)))[:, None]
            else:
                s = s * np.exp(-rate64 * np.logaddexp(0, f + bias64))[:, None, None]
            change = _sigmoid(b)[:, None] * (v - np.einsum("hvk,hk->hv", s, k))
            s = s + change[:, :, None] * k[:, None]
            wanted.append(np.einsum("hvk,hk->hv", s, q))
        found, state = rig.backend.delta_rule(*arrays, beta, rate, bias, bound, state)
        rig.expect(found, np.array(wanted))
        rig.expect(state, s)
