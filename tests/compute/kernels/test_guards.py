"""The extension stays inside its buffers, and refuses those of the wrong size."""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from deltafin_pipe.compute import kernels
from deltafin_pipe.compute.backends.base import Expert, ExpertForm, Rotation, Tile
from deltafin_pipe.compute.backends.native import NativeBackend
from deltafin_pipe.compute.kernels.matrix import describe
from deltafin_pipe.readers.tensors import MXFP4, Encoding, Form
from deltafin_pipe.util.errors import InputError, ModelError
from support.rig import ENCODINGS, Rig, make_ring, random_matrix

from . import bfloat16_checks
from .checks import CHECKS

BF16 = ENCODINGS["bf16"]
SQUARE = Form(8, 8, BF16)


def product(x, form, planes):
    """From planes as they are given, where a backend would first copy them."""
    out = np.empty((len(x), form.rows), np.float32)
    kernels.start(1).linear(x, describe(form), planes, False, out)
    return out


def fenced(array):
    """A copy that ends where an unreadable page begins."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Fenced:
    """Kernels whose arrays are all fenced."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        def fence(value):
            if type(value) in (list, tuple):
                return [fence(item) for item in value]
            return fenced(value) if isinstance(value, np.ndarray) else value

        def call(*arguments):
            copies = fence(arguments)
            result = getattr(self.inner, name)(*copies)
            written = slice(-2 if name in ("conv", "delta") else -1, None)
            arrays, copies = (x[-1] if name == "pack" else x[written] for x in (arguments, copies))
            for array, copy in zip(arrays, copies, strict=True):
                array[...] = copy
            return result

        return call


@pytest.mark.parametrize("isa", kernels.instruction_sets())
def test_nothing_is_touched_past_the_end_of_an_array(isa):
    ring = make_ring()
    for dtype, checks in [("float32", CHECKS), ("bfloat16", bfloat16_checks.CHECKS)]:
        backend = NativeBackend(ring, 2, isa, dtype)
        backend._kernels = Fenced(backend._kernels)
        for check in checks.values():
            check(Rig(backend, ring))


def ones(*shape):
    return np.ones(shape, np.float32)


def square(backend):
    return backend.gather(SQUARE, [[Tile(0, (0,), 0, 8)]])


def streamed(backend, *tile):
    return backend.linear_streamed(ones(1, 8), SQUARE, [[Tile(*tile)]])


def expert(backend, down=(0,), pick=0, up=SQUARE):
    wave = [Expert(0, 0, (0,), (0,), down, np.array([pick]))]
    return backend.experts(ones(1, 8), 2, ExpertForm(SQUARE, up, SQUARE, None), [wave])


def delta(backend, state):
    x = ones(1, 2, 4)
    return backend.delta_rule(x, x, x, x, ones(1, 2), ones(2), ones(2, 4), -5, state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.linear(ones(1, 9), square(b)), "not as wide"),
        (lambda b: b.linear(ones(1, 1, 8), square(b)), "dimensions"),
        (lambda b: streamed(b, 0, (16384 - 127,), 0, 8), "end of its slot"),
        (lambda b: streamed(b, 2, (0,), 0, 8), "end of its slot"),
        (lambda b: streamed(b, 0, (-2,), 0, 8), "negative"),
        (lambda b: streamed(b, 0, (0, 0), 0, 8), "number of planes"),
        (lambda b: streamed(b, 0, (0,), 1, 8), "end of its matrix"),
        (lambda b: expert(b, down=(16384,)), "end of its slot"),
        (lambda b: expert(b, pick=2), "out of range"),
        (lambda b: expert(b, pick=-1), "out of range"),
        (lambda b: expert(b, up=Form(9, 8, BF16)), "do not fit"),
        (lambda b: b.head_linear(ones(1, 2, 8), square(b), 1, 4, False), "heads do not fit"),
        (lambda b: b.head_linear(ones(1, 2, 8), square(b), 0, 4, True), "wrong width"),
        (lambda b: b.lookup(square(b), np.array([8])), "out of range"),
        (lambda b: b.gather_packed(Form(8, 64, BF16), [[Tile(0, (16000,), 0, 8)]]), "its slot"),
        (lambda b: b.gather_packed(Form(8, 64, BF16), [[Tile(0, (0,), 1, 8)]]), "its matrix"),
        (lambda b: b.combine(ones(2, 3, 4), ones(2, 2)), "do not agree"),
        (lambda b: b.rms_norm(ones(2, 4), ones(3), 1e-5), "do not agree"),
        (lambda b: b.glu(ones(2, 4), ones(1, 4), None), "do not agree"),
        (lambda b: b.mix([ones(2, 4), ones(1, 4)], ones(4), 1e-5), "do not agree"),
        (lambda b: b.rotate(ones(1, 1, 3), 0, Rotation((1.0,))), "even width"),
        (lambda b: b.rotate(ones(1, 1, 4), 0, Rotation((1.0,))), "do not agree"),
        (lambda b: b.attention(*[ones(1, 2, 4)] * 3, 1, 0, ones(3)), "do not agree"),
        (lambda b: b.attention(*[ones(1, 2, 4)] * 3, 1, -1), "negative"),
        (lambda b: b.short_conv(ones(1, 4), ones(2, 4), ones(4, 4)), "do not agree"),
        (lambda b: b.attention(ones(3, 2, 4), ones(2, 1, 4), ones(2, 1, 4), 1), "do not fit"),
        (lambda b: b.attention(ones(1, 3, 4), ones(2, 2, 4), ones(2, 2, 4), 1), "do not fit"),
        (lambda b: delta(b, ones(2, 4, 3)), "do not agree"),
        (lambda b: product(ones(1, 8), SQUARE, [bytes(127)]), "wrong size"),
        (lambda b: product(ones(1, 48), Form(1, 48, MXFP4), [b"", b""]), "cannot read"),
    ],
)
def test_operands_that_do_not_fit_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(NativeBackend(make_ring(2, 16384), 2))


@pytest.mark.parametrize("isa", kernels.instruction_sets())
def test_damaged_headers_do_not_lead_outside_the_list_of_escapes(isa):
    ring = make_ring()
    rig, form = Rig(NativeBackend(ring, 1, isa), ring), Form(50, 2048, BF16)
    planes, _ = random_matrix(rig.rng, form)
    matrix = rig.backend.gather_packed(form, rig.tiles(form, planes))
    matrix.planes[1][:] = rig.rng.choice([0, 3, 255], matrix.planes[1].shape)
    rig.backend._kernels = Fenced(rig.backend._kernels)
    for rows in (1, 9):
        assert rig.backend.linear(ones(rows, 2048), matrix).shape == (rows, 50)


def test_unusable_settings_name_the_remedy():
    ring = make_ring(1, 16384)
    with pytest.raises(InputError, match=r"choose from .*portable"):
        NativeBackend(ring, 1, "mmx")
    with pytest.raises(InputError, match="at least 1"):
        NativeBackend(ring, 0)
    with pytest.raises(ModelError, match="--backend mlx"):
        NativeBackend(ring, 1).gather(Form(1, 64, Encoding("affine", "BF16", 7, 64)), [])


@pytest.mark.parametrize("threads", [4, 13])  # with 13, callers leave short products to the others
def test_callers_on_several_threads_share_a_pool(threads):
    ring = make_ring()
    rig, alone = Rig(NativeBackend(ring, threads), ring), NativeBackend(ring, 1)
    matrix, _ = rig.matrix(Form(700, 512, BF16))
    inputs = [rig.random(1 + i % 7, 512)[0] for i in range(300)]
    wanted = [alone.linear(x, matrix).tobytes() for x in inputs]
    with ThreadPoolExecutor(3) as callers:
        assert (
            list(callers.map(lambda x: rig.backend.linear(x, matrix).tobytes(), inputs)) == wanted
        )


@pytest.mark.parametrize("encoding", ENCODINGS.values(), ids=ENCODINGS)
def test_a_product_reads_planes_at_odd_addresses(encoding):
    form = Form(11, 128, encoding)
    rng = np.random.default_rng(0)
    planes, weights = random_matrix(rng, form)
    shifted = [np.concatenate([plane[:1], plane])[1:] for plane in planes]
    for rows in (0, 1, 6):
        x = rng.normal(size=(rows, 128)).astype(np.float32)
        np.testing.assert_allclose(product(x, form, shifted), x @ weights.T, atol=1e-5)
