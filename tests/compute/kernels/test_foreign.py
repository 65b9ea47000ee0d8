"""Instructions that this CPU may lack: Arm's under qemu-user, and x86's through foreign/*.h."""

import platform
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from deltafin_pipe.compute import kernels
from deltafin_pipe.compute.backends.native import NativeBackend
from support.rig import Rig, make_ring

from . import bfloat16_checks
from .checks import CHECKS
from .lanes import Asker, lane_cases

HERE = Path(__file__).parent / "foreign"
SOURCE = Path(__file__).parents[3] / "compute" / "kernels" / "src"
BITS = 16, 16, 32, 4, 2, 3, 4, 5, 6, 8, 8, 12, 4, 8, 8  # of each Kind in kernels.h
MXFP4, FP8 = 3, 10
BFLOAT16 = {"neon": ["bfdot"], "avx512": ["avx512bf16", "amx"]}


def planes_in(slot, offsets, form, first, rows):
    """Three arrays that hold exactly the planes of those rows."""
    _, cols, kind, scale_kind, group = form
    scales = group and -(-cols // group) * (1 if kind == MXFP4 else BITS[scale_kind] // 8)
    scales *= (first + rows - 1) // group - first // group + 1 if kind == FP8 else rows
    sizes = (rows * cols * BITS[kind] // 8, scales, scales)
    return three([np.array(slot[at : at + n]) for at, n in zip(offsets, sizes, strict=False)])


def tile_arguments(tiles, form):
    planes = [p for slot, at, *span in tiles for p in planes_in(slot, at, form, *span)]
    return [number for tile in tiles for number in tile[2:]], planes


def three(planes):
    return [*planes, *[np.zeros(0)] * (3 - len(planes))]


class Remote:
    """The extension's `Kernels`, answered by foreign/server.c."""

    def __init__(self, process):
        self.process = process

    def call(self, name, numbers, *arrays):
        strings = [name.encode() + b"\0", np.array(numbers, float).tobytes()]
        strings += [array.tobytes() for array in arrays]
        self.process.stdin.write(struct.pack("Q", len(strings)))
        for string in strings:
            self.process.stdin.write(struct.pack("Q", len(string)) + string)
        self.process.stdin.flush()
        for array in arrays:
            reply = self.process.stdout.read(array.nbytes)
            assert len(reply) == array.nbytes, f"{name} ended the server: {self.process.wait()}"
            if reply != array.tobytes():
                array[...] = np.frombuffer(reply, array.dtype).reshape(array.shape)

    def linear(self, x, form, planes, rounded, out):
        self.call("linear", [rounded, len(x), *form, 0, form[0]], x, *three(planes), out)

    def linear_tiles(self, x, form, tiles, rounded, out):
        spans, planes = tile_arguments(tiles, form)
        self.call("linear", [rounded, len(x), *form, *spans], x, *planes, out)

    def lane_products(self, x, matrix):
        form, description, planes = matrix
        workspace = np.zeros((len(x), -(-form.cols // 256) * 256 + 16), np.float32)
        out = np.zeros((len(x), form.rows), np.float32)
        self.call("lane_products", [len(x), *description], x, *three(planes), workspace, out)
        return out

    def lookup(self, form, planes, rows, out):
        self.call("lookup", [*form, len(rows)], *three(planes), rows, out)

    def pack(self, form, tiles, escapes, planes):
        spans, plain = tile_arguments(tiles, (*form[:2], 0, 0, 0))
        count = np.array([escapes], np.uint64)
        self.call("pack", [*form, *spans], *planes, *plain, count)
        return int(count[0])

    def head_linear(self, x, form, planes, first, count, transpose, out):
        numbers = [*x.shape[:2], first, count, transpose, *form]
        self.call("head_linear", numbers, x, *three(planes), out)

    def experts(self, x, top_k, gate, up, down, activation, experts, rounded, out):
        arrays = []
        for slot, *offsets, picks in experts:
            for at, form in zip(offsets, (gate, up, down), strict=True):
                arrays += planes_in(slot, at, form, 0, form[0])
            arrays.append(picks)
        counts = [len(expert[-1]) for expert in experts]
        numbers = [top_k, *gate, *up, *down, *activation, rounded, *counts]
        self.call("experts", numbers, x, *arrays, out)

    def combine(self, outputs, weights, rounded, out):
        self.call("combine", [*outputs.shape, rounded], outputs, weights, out)

    def norm(self, x, weight, eps, gate, out):
        self.call("norm", [*x.shape, eps], x, weight, *([] if gate is None else [gate]), out)

    def glu(self, gate, up, activation, out):
        self.call("glu", [gate.size, *activation], gate, up, out)

    def mix(self, values, weight, eps, out):
        self.call("mix", [*out.shape, eps], weight, *values, out)

    def rotate(self, x, position, frequencies, interleaved, out):
        self.call("rotate", [*x.shape, position, interleaved, *frequencies], x, out)

    def conv(self, y, history, taps, new_history, out):
        self.call("conv", [*y.shape, len(taps)], y, history, taps, new_history, out)

    def attention(self, q, k, v, scale, window, sinks, out):
        numbers = [*q.shape[:2], *k.shape, v.shape[2], scale, window]
        self.call("attention", numbers, q, k, v, *([] if sinks is None else [sinks]), out)

    def delta(self, *arguments):
        *arrays, lower_bound, state, out = arguments
        q, _, _, f, *_ = arrays
        rows, heads, width = out.shape
        numbers = [rows, heads, q.shape[1], width, f.size == rows * heads, lower_bound]
        self.call("delta", numbers, *arrays, state, out)


def toolchain(isa):
    """The commands that compile for this instruction set, and that run the result."""
    if isa == "neon":
        if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
            pytest.skip("needs aarch64-linux-gnu-gcc and qemu-aarch64")
        return ["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"]
    if not (
        (platform.system(), platform.machine()) == ("Linux", "x86_64")
        and "avx2" in kernels.instruction_sets()
        and shutil.which("cc")
        and Path("/usr/include/simde").is_dir()
    ):
        pytest.skip("needs Linux, AVX2, a C compiler and SIMDe's headers")
    return ["cc", f"-I{HERE}", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi"], []


def build(isa, program, *arguments):
    """The command that runs the program."""
    compiler, runner = toolchain(isa)
    flags = ["-std=gnu11", "-O1", "-ffp-contract=off", "-pthread", f"-I{SOURCE}"]
    flags += ["-ffunction-sections", "-Wl,--gc-sections"]  # drops the other instruction sets
    subprocess.run([*compiler, *flags, *arguments, "-lm", "-o", program], check=True)
    return [*runner, program]


def check_lanes(rig):
    """The bits of this CPU's own, which other tests hold to a GPU's."""
    with Asker() as here:
        for x, matrix in lane_cases(rig.rng):
            found = rig.backend._kernels.lane_products(x, matrix)
            np.testing.assert_array_equal(found, here.multiply(x, matrix))


def run_checks(command, backend, ring, checks):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        backend._kernels = Remote(process)
        for name, check in checks.items():
            print(backend.device, name)
            check(Rig(backend, ring))
    assert process.returncode == 0


@pytest.mark.parametrize("isa", BFLOAT16)
def test_every_operation_matches_float64(isa, tmp_path):
    """One test for all checks, so that parallel runs compile each server once."""
    files = ["kernels.c", "pool.c", *(f"isa/{name}.c" for name in (isa, *BFLOAT16[isa]))]
    products = ",".join(f"&bfloat16_{name}" for name in BFLOAT16[isa])
    served = f"-DSERVED=isa_{isa}", f"-DBFLOAT16={products}"
    server = build(
        isa, tmp_path / "server", *served, HERE / "server.c", *map(SOURCE.joinpath, files)
    )
    ring = make_ring()
    if isa not in kernels.instruction_sets():
        run_checks(server, NativeBackend(ring, 1), ring, CHECKS | {"lanes": check_lanes})
    for name in BFLOAT16[isa]:
        backend = NativeBackend(ring, 1, dtype="bfloat16")
        backend.device = name
        run_checks([*server, name], backend, ring, bfloat16_checks.CHECKS)


def test_the_choice_of_bfloat16_instructions_on_x86(tmp_path):
    choose = build("avx512", tmp_path / "choose", HERE / "choose.c")
    for facts, wanted in {
        "avx512 bf16 amx permits": "amx",
        "avx512 bf16 amx": "none",  # Intel's VDPBF16PS is slower than float32
        "avx512 bf16 permits": "none",
        "avx512 amx permits": "none",
        "avx512 bf16 amd": "avx512bf16",
        "bf16 amd": "none",  # AVX-512 is turned off
    }.items():
        assert subprocess.check_output([*choose, facts], text=True) == wanted, facts


def test_the_choice_of_bfloat16_instructions_on_arm(tmp_path):
    qemu, choose = build("neon", tmp_path / "choose", HERE / "choose.c")
    neoverse_v1, apple_m2 = "max,midr=0x411fd401", "max,midr=0x611f0330"
    for cpu, wanted in {neoverse_v1: "bfdot", apple_m2: "none", "cortex-a72": "none"}.items():
        assert subprocess.check_output([qemu, "-cpu", cpu, choose], text=True) == wanted, cpu
