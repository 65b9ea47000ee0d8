"""Compiled SIMD kernels."""

import functools
import time

from deltafin_pipe.compute.kernels._native import Kernels
from deltafin_pipe.compute.kernels._native import Order as Order
from deltafin_pipe.compute.kernels._native import Relay as Relay
from deltafin_pipe.compute.kernels._native import bfloat16_instructions as bfloat16_instructions
from deltafin_pipe.compute.kernels._native import choose_experts as choose_experts
from deltafin_pipe.compute.kernels._native import instruction_sets as instruction_sets
from deltafin_pipe.compute.kernels._native import score_experts as score_experts
from deltafin_pipe.compute.kernels.matrix import describe
from deltafin_pipe.readers.tensors import Bytes, Form
from deltafin_pipe.util.errors import InputError, ModelError

_FASTER_PACKED = {"avx512", "avx2"}


def choose_isa(isa: str | None = None) -> str:
    """Check that this CPU runs `isa`, and return it. The default is the CPU's best one."""
    names = instruction_sets()
    if isa is not None and isa not in names:
        raise InputError(f"this CPU cannot run {isa!r} kernels: choose from {', '.join(names)}")
    return isa or names[0]


def start(threads: int, isa: str | None = None) -> Kernels:
    """Kernels with their own thread pool. `threads` includes the calling thread."""
    isa = choose_isa(isa)
    if threads < 1:
        raise InputError(f"cannot compute on {threads} threads: ask for at least 1")
    try:
        return Kernels(isa, threads)
    except OSError as error:
        raise InputError(f"{error} for the native kernels: ask for fewer") from None


def packing_is_faster(isa: str | None = None) -> bool:
    """Whether a product with one row is faster on packed weights than on plain bfloat16.

    That product is memory-bound, so packing wins wherever a core unpacks faster than it reads.
    """
    return choose_isa(isa) in _FASTER_PACKED


@functools.lru_cache(1024)
def relay_reads(form: Form) -> bool:
    """Whether the CPU can multiply such a matrix for a card."""
    try:
        return Relay.reads(describe(form))
    except (ModelError, ValueError):
        return False


def read_bandwidth(buffer: Bytes | memoryview, threads: int, isa: str | None = None) -> float:
    """Bytes a second at which `threads` read the buffer once.

    To measure memory, pass a buffer that has been written to and is far larger than the caches.
    """
    kernels = start(threads, isa)
    began = time.perf_counter()
    kernels.scan(buffer)
    return buffer.nbytes / (time.perf_counter() - began)
