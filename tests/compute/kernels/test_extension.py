"""What the package offers beside the backend, with the extension and without it."""

import subprocess
import sys

import numpy as np
import pytest

from deltafin_pipe.compute import kernels

WITHOUT_EXTENSION = """
import sys
sys.modules["deltafin_pipe.compute.kernels._native"] = None
from deltafin_pipe.compute import kernels
from deltafin_pipe.compute.backends.native import NativeBackend
print(kernels.available(), "mlx" in sys.modules)
try:
    NativeBackend(None, 1)
except ValueError as error:
    print(error)
"""


def test_a_missing_extension_is_reported():
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTENSION], text=True)
    flags, message = output.splitlines()
    assert flags == "False False"
    assert "install a C compiler" in message


@pytest.mark.parametrize("isa", kernels.instruction_sets())
def test_the_bandwidth_probe_reads_every_byte(isa):
    data = np.random.default_rng(0).integers(0, 256, 3 * 2**20 + 76, np.uint8)
    data[-1] = 0
    assert kernels.start(2, isa).scan(data[:-1]) == data.view(np.uint32).sum(dtype=np.uint32)
    assert kernels.read_bandwidth(data, 2, isa) > 0
