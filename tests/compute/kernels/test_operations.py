import numpy as np
import pytest

from deltafin_pipe.compute import kernels
from deltafin_pipe.compute.backends.native import NativeBackend
from deltafin_pipe.readers.tensors import MXFP4, Encoding, Form, decode
from support.backend_checks import CHECKS, Rig, make_ring

pytestmark = pytest.mark.skipif(not kernels.available(), reason="the kernels are not built")


@pytest.mark.parametrize("isa", kernels.instruction_sets())
@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
def test_matches_float64_with_the_same_bits_on_any_threads(check, isa):
    ring = make_ring()
    one, three = (Rig(NativeBackend(ring, threads, isa), ring) for threads in (1, 3))
    check(one)
    check(three)
    assert [r.tobytes() for r in one.results] == [r.tobytes() for r in three.results]


@pytest.mark.parametrize("isa", kernels.instruction_sets())
@pytest.mark.parametrize("rows", [1, 32])
def test_every_finite_weight_is_decoded_exactly(isa, rows):
    ring = make_ring()
    rig = Rig(NativeBackend(ring, 1, isa), ring)
    words = np.arange(2**16, dtype=np.uint16)
    codes = np.tile(np.arange(256, dtype=np.uint8), 253)
    for encoding, planes in [
        (Encoding("float", "BF16"), [words[words & 0x7F80 != 0x7F80].view(np.uint8)]),
        (Encoding("float", "F16"), [words[words & 0x7C00 != 0x7C00].view(np.uint8)]),
        (MXFP4, [codes, np.arange(253, dtype=np.uint8).repeat(16)]),
    ]:
        weights = decode(encoding, 32, planes)
        form = Form(*weights.shape, encoding)
        matrix = rig.backend.gather(form, rig.tiles(form, planes))
        columns = np.eye(32, dtype=np.float32).reshape(-1, rows, 32)
        found = np.concatenate([rig.backend.linear(x, matrix) for x in columns])
        np.testing.assert_array_equal(found, weights.T)
