"""Our GPU kernels on a machine with no GPU: the very source that a GPU would get, built by g++.

For Metal that is what MLX generates, which it shows to an exporting callback on any system.
"""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import mlx.core as mx
import numpy as np

HERE = Path(__file__).parent
WORKS = mx.default_device() == mx.cpu and sys.platform == "linux" and bool(shutil.which("g++"))
_metal_kernel, _BUILT = mx.fast.metal_kernel, Path(tempfile.gettempdir(), f"kernels-{os.getuid()}")
_MOST_BUFFERS = 31
SOURCES = set()  # that MLX has generated for Metal


@cache
def _build(language, source, name):
    """Libraries are kept by their source, so that each test's processes need not build them."""
    text = f'#include "{language}.h"\n{source}\nstatic void kernel() {{ call({name}); }}\n'
    whole = text + "".join(header.read_text() for header in sorted(HERE.glob("*.h")))
    library = _BUILT / f"{hashlib.sha256(whole.encode()).hexdigest()}.so"
    if not library.exists():
        _BUILT.mkdir(exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        flags = "-O0 -w -U_FORTIFY_SOURCE -fno-strict-aliasing -ffp-contract=off -shared -fPIC"
        command = ["g++", *flags.split(), f"-I{HERE}", "-xc++", "-", "-o", draft]
        done = subprocess.run(command, input=text, text=True, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"Unable to build the kernel\n{done.stderr}")
        draft.rename(library)
    return ctypes.CDLL(library)


def _run(library, inputs, others, output_shapes, output_dtypes, grid, threadgroup, **_):
    """Outputs start as NaN, since a GPU does not clear them. Inputs keep their alignment."""
    sizes = [int(np.prod(s)) * t.size for s, t in zip(output_shapes, output_dtypes, strict=True)]
    given = [array.reshape(-1).view(mx.uint8) for array in inputs]
    mx.eval(given)
    outputs = [np.full(size, 0xFF, np.uint8) for size in sizes]
    arrays = [*(np.ascontiguousarray(array) for array in given), *outputs]
    values = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
    addresses = [*map(ctypes.addressof, values), *map(ctypes.addressof, others)]
    pointers = (ctypes.c_void_p * len(addresses))(*addresses)
    library.launch(pointers, grid[0] // threadgroup[0], grid[1], threadgroup[0])
    typed = zip(outputs, output_dtypes, output_shapes, strict=True)
    return [mx.array(output).view(dtype).reshape(shape) for output, dtype, shape in typed]


def generated_source(kernel, inputs, **call):
    found = []

    def note(entry):
        if entry.get("name") == "CustomKernel":
            found.extend(a for a in entry["arguments"] if isinstance(a, str) and "[[kernel]]" in a)

    mx.export_function(note, lambda *arrays: kernel(inputs=list(arrays), **call), *inputs)
    return found[0]


def metal_kernel(**definition):
    """In place of `mx.fast.metal_kernel`. The kernel runs as soon as it is called."""
    kernel, built = _metal_kernel(**definition), {}

    def run(inputs, **call):
        variant = (*((a.dtype, a.size < 8) for a in inputs), *call["output_dtypes"])
        if variant not in built:
            source = generated_source(kernel, inputs, **call)
            assert source.isascii() and source.count("[[buffer(") <= _MOST_BUFFERS
            SOURCES.add(source)
            # MLX adds these three attributes to the parameters, in this order.
            places = "static uint3* places[] = {&threadIdx, &blockIdx, &blockDim};"
            source += f'\nextern "C" void* place(int n) {{ {places} return places[n]; }}'
            name = re.search(r"\[\[kernel\]\] void (\w+)", source)[1]
            built[variant] = _build("metal", source, name)
        library = built[variant]
        library.place.restype = ctypes.c_void_p
        attributes = [ctypes.c_uint.from_address(library.place(n)) for n in range(3)]
        return _run(library, inputs, attributes, **call)

    return run


def address_space_errors(source):
    """Metal refuses to mix its address spaces, and has no doubles or 64-bit `long long`."""
    flags = "-std=c++14 -fsyntax-only -DADDRESS_SPACES -Wno-unknown-attributes -Wno-array-bounds"
    flags += " -Werror=old-style-cast -Werror=double-promotion -Wno-c++17-extensions"
    command = ["clang++", *flags.split(), f"-I{HERE}", "-xc++", "-"]
    text = f'#include "metal.h"\n{source}'
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    return done.stderr if done.returncode else ""


def cuda_kernel(name, compiled_source, inputs, scalars, **call):
    """In place of `mx.fast.precompiled_cuda_kernel`, given source in place of machine code."""
    if len(inputs) > 16:  # jobs, with Metal's places: make them the addresses that a card's are
        mx.eval(inputs)
        starts = np.array([np.asarray(w).ctypes.data for w in inputs[:16]], np.uint64)
        table = np.array(inputs[-2]).view(np.uint64)
        table[:, :4] = starts[table[:, :4] >> 32] + (table[:, :4] & 0xFFFFFFFF)
        inputs[-2] = mx.array(table.view(np.int32))
    library = _build("cuda", compiled_source.decode(), name)
    return _run(library, inputs, [ctypes.c_int(value) for value in scalars], **call)


def install(kind, setattr=setattr):
    """Make the backend take this CPU for that kind of GPU. Its handover stays the CPU's."""
    from deltafin_pipe.compute.backends.mlx import backend, device, shared_memory
    from deltafin_pipe.compute.backends.mlx.kernels import nvrtc

    compiles = device.compiles()
    setattr(device, "kind", lambda: kind)
    setattr(device, "compiles", lambda: compiles)
    setattr(device, "usable_bytes", lambda: 10**10)
    setattr(mx, "set_wired_limit", lambda size: None)
    setattr(mx.fast, "metal_kernel", metal_kernel)
    setattr(mx.fast, "precompiled_cuda_kernel", cuda_kernel)
    setattr(nvrtc, "compile_source", str.encode)
    if kind == "cuda":
        setattr(backend, "open_handover", shared_memory.CopiedSlots)
