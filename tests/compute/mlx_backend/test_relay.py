"""The CPU beside a card gives the card's bits: on this machine's card, or an emulated one."""

import weakref

import mlx.core as mx
import numpy as np
import pytest

from deltafin_pipe.compute import kernels
from deltafin_pipe.compute.backends.base import Expert, ExpertForm, Situ
from deltafin_pipe.compute.backends.mlx import device
from deltafin_pipe.compute.backends.mlx.cuda import relay, split
from deltafin_pipe.compute.backends.mlx.kernels import launch, trials
from deltafin_pipe.readers.tensors import PACKED, Form, from_floats
from support import emulation
from support.rig import ENCODINGS, float_bytes, mlx_rig, random_matrix, with_outliers
from support.stand_ins import stand_in

pytestmark = pytest.mark.skipif(
    not emulation.WORKS and device.kind() != "cuda", reason="it needs a card, or Linux with g++"
)
ON_THE_CPU = [
    n for n in ENCODINGS if n.startswith(("bf16", "mx", "fp8", "int4", "affine4", "affine8"))
]


@pytest.fixture(autouse=True)
def card(monkeypatch):
    if emulation.WORKS:
        stand_in.emulate_card(25e9, monkeypatch.setattr)
        evaluate = mx.eval
        monkeypatch.setattr(mx, "eval", lambda *arrays: (stand_in.catch_up(), evaluate(*arrays)))
        monkeypatch.setattr(mx, "async_eval", lambda *arrays: None)
    yield
    launch._for_cuda.cache_clear()


def rigs(monkeypatch, dtype):
    """One for each of this CPU's instruction sets, with the same operands."""
    for isa in kernels.instruction_sets():
        monkeypatch.setattr(relay, "choose_isa", lambda isa=isa: isa)
        yield mlx_rig(dtype, card=True)


def assert_same_bits(rig, hosted, row_counts):
    ops, on_card = rig.backend, rig.backend.to_device(hosted)
    for rows in row_counts:
        x = rig.random(rows, hosted.form.cols)[0]
        for precise in {True, rows > 1}:
            found, wanted = (ops.linear(x, matrix, precise) for matrix in (hosted.relayed, on_card))
            assert found.dtype == wanted.dtype and rig.host(wanted).all()
            np.testing.assert_array_equal(rig.host(found), rig.host(wanted))


@pytest.mark.parametrize("name", ON_THE_CPU)
def test_each_encoding(monkeypatch, name):
    """Float32 inputs make every product round. The width ends within the lanes' second sweep."""
    for rig in rigs(monkeypatch, "float32"):
        form = Form(135, 896 if ENCODINGS[name].group > 32 else 864, ENCODINGS[name])
        tiles = rig.tiles(form, random_matrix(rig.rng, form)[0])
        assert_same_bits(rig, rig.backend.gather_on_host(form, tiles, packed=False), [1])


def test_packed_weights_with_escapes_and_any_number_of_rows(monkeypatch):
    for rig in rigs(monkeypatch, "bfloat16"):
        weights = with_outliers(rig.rng, 11, 1568)
        form, planes = Form(*weights.shape, ENCODINGS["bf16"]), [from_floats(weights, "BF16")]
        hosted = rig.backend.gather_on_host(form, rig.tiles(form, planes), packed=True)
        assert hosted.form.encoding == PACKED and hosted.nbytes < 0.85 * form.nbytes
        assert_same_bits(rig, hosted, [1, 2, 5, 32])


@pytest.mark.parametrize("name", ["f16", "affine3-32-f16"])
def test_other_encodings_are_copied(name):
    rig, form = mlx_rig("float32", card=True), Form(40, 64, ENCODINGS[name])
    (planes, weights), ops = random_matrix(rig.rng, form), rig.backend
    hosted = ops.gather_on_host(form, rig.tiles(form, planes), packed=False)
    x, x64 = rig.random(1, 64)
    assert ops.for_cpu(hosted, 1) is None
    rig.expect(ops.linear(x, ops.to_device(hosted)), x64 @ weights.T)


@pytest.mark.parametrize(("bus", "most"), [(1.0, 32), (1e18, 0)])
def test_the_cpu_multiplies_only_what_it_does_sooner_than_a_copy(bus, most):
    rig, form = mlx_rig("float32", card=True), Form(40, 64, ENCODINGS["bf16"])
    ops, tiles = rig.backend, rig.tiles(form, random_matrix(rig.rng, form)[0])
    ops._frames.card.copy_rate = bus
    hosted = ops.gather_on_host(form, tiles, packed=False)
    assert [rows for rows in range(1, 99) if ops.for_cpu(hosted, rows)] == [*range(1, most + 1)]


def test_a_matrix_that_is_dropped_is_unpinned_and_freed():
    """As when it packs too poorly to fit."""
    rig, form = mlx_rig("float32", card=True), Form(1024, 512, ENCODINGS["bf16"])
    ops, tiles = rig.backend, rig.tiles(form, random_matrix(rig.rng, form)[0])
    hosted = ops.gather_on_host(form, tiles, packed=False)
    plane = weakref.ref(hosted.planes[0])
    assert list(ops._frames._pinned) == [plane().ctypes.data]
    del hosted
    assert not ops._frames._pinned and plane() is None


def expert_form(gate, up=None, bias=""):
    """With a bias, gate and up are interleaved."""
    gate, up = (ENCODINGS[name]._replace(bias=bias) for name in (gate, up or gate))
    into = (Form(256 if bias else 128, 256, encoding) for encoding in (gate, up))
    return ExpertForm(*into, Form(256, 128, gate), Situ(4.0, 25.0), interleaved=bool(bias))


def random_planes(rng, form):
    plain = form._replace(encoding=form.encoding._replace(bias=""))
    bias = [float_bytes(rng.normal(0, 1, form.rows), "BF16")] * bool(form.encoding.bias)
    return random_matrix(rng, plain)[0] + bias


@pytest.mark.parametrize(
    ("form", "rows"),
    [
        (expert_form("mxfp4"), 1),
        (expert_form("mxfp4"), 3),
        (expert_form("fp8"), 2),
        (expert_form("bf16", "mxfp4"), 1),
        (expert_form("mxfp4", bias="BF16"), 2),
    ],
)
def test_experts_have_the_same_bits_however_they_are_shared(monkeypatch, form, rows):
    rig, top_k = mlx_rig("bfloat16", card=True), 4
    x, stored = rig.random(rows, 256)[0], form[: 3 : 1 + form.interleaved]
    chosen = np.array([rig.rng.permutation(6)[:top_k] for _ in range(rows)]).ravel()
    weights = {n: [random_planes(rig.rng, part) for part in stored] for n in set(chosen)}
    shares = rig.rng.random((rows, top_k), np.float32)

    def land(slot, n):
        offsets = iter(rig.place(slot, [plane for part in weights[n] for plane in part], 0))
        parts = [tuple(next(offsets) for _ in part) for part in weights[n]]
        return Expert(int(n), slot, parts[0], *parts[-2:], np.flatnonzero(chosen == n))

    results, taken = [], []
    monkeypatch.setattr(split.ExpertSplit, "pays", True)
    for most in (0, 1, 3):

        def deal(self, now, nbytes, copied, rows, most=most):
            taken.append(min(most, len(rows)))
            return taken[-1]

        monkeypatch.setattr(split.ExpertSplit, "deal", deal)
        waves = rig.waves(list(weights), 3, land)
        results.append(rig.host(rig.backend.mixture(x, shares, form, waves)))
    assert {0, 1, 3} <= set(taken) and results[0].all()
    np.testing.assert_array_equal(results[1:], [results[0]] * 2)


def test_the_cpus_share_starts_after_the_copies_and_before_the_wait_for_them(monkeypatch):
    rig, form, events = mlx_rig("bfloat16", card=True), expert_form("mxfp4"), []
    frames = rig.backend._frames

    def note(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (events.append(name), real(*args))[1])

    def land(slot, n):
        planes = [plane for part in form[:3] for plane in random_planes(rig.rng, part)]
        at = tuple(rig.place(slot, planes, 0))
        return Expert(n, slot, at[:2], at[2:4], at[4:], np.array([n]))

    for owner, name in (frames, "_fill"), (frames.cpu, "_launch"), (frames.card, "after_copies"):
        note(owner, name)
    monkeypatch.setattr(split.ExpertSplit, "pays", True)
    monkeypatch.setattr(split.ExpertSplit, "deal", lambda *_: 1)
    x, shares = rig.random(1, 256)[0], np.ones((1, 3), np.float32)
    rig.host(rig.backend.mixture(x, shares, form, rig.waves([0, 1, 2], 3, land)))
    assert events == ["_fill", "_fill", "_launch", "after_copies"]


def test_the_check_before_first_use_notices_another_order(monkeypatch):
    def planted(name, read=launch.source):
        return read(name).replace("mask = 16; mask; mask >>= 1", "mask = 1; mask < 32; mask *= 2")

    monkeypatch.setattr(trials, "WIDTH", 1024)
    problems = []
    for source in (launch.source, planted)[: 1 + emulation.WORKS]:  # a GPU keeps kernels by name
        monkeypatch.setattr(launch, "source", source)
        cases = trials.KernelCases("bfloat16")
        problems.append(cases.judge_relay(cases.ops).problem)
        launch._for_cuda.cache_clear()
    assert problems[0] is None and all("other bits" in problem for problem in problems[1:])


@pytest.mark.skipif(not emulation.WORKS, reason="a GPU keeps kernels by name")
def test_a_relay_that_misplaces_experts_fails_only_its_own_check(monkeypatch):
    def planted(name, read=launch.source):
        return read(name).replace("ticket[2 + i / width]", "ticket[4]")

    monkeypatch.setattr(trials, "WIDTH", 1024)
    monkeypatch.setattr(trials, "seconds_of", lambda case: 1.0)
    monkeypatch.setattr(launch, "source", planted)
    monkeypatch.setattr(split.ExpertSplit, "pays", True)
    monkeypatch.setattr(
        split.ExpertSplit, "deal", lambda self, now, nbytes, copied, rows: len(rows) // 2
    )
    cases = trials.KernelCases("bfloat16")
    assert cases.judge("experts").problem is None
    assert "other bits" in cases.judge_relay(cases.ops).problem
