"""Which device MLX has, its memory, and the settings that the backend relies on."""

import os
import re

import mlx.core as mx

from deltafin_pipe.compute.backends.hardware import PROFILES
from deltafin_pipe.compute.backends.mlx.cuda import driver
from deltafin_pipe.util.units import format_size

# MLX reads these once, at its first operation.
# By default a float32 product keeps 10 bits of its operands, on CUDA and on Apple's M5.
os.environ["MLX_ENABLE_TF32"] = "0"
# CUDA graphs and cuDNN's attention are built for each new shape, and ours change all the time.
# Without graphs, kernels also run in the order of their launch, which `cuda.frames` relies on.
os.environ["MLX_USE_CUDA_GRAPHS"] = "0"
os.environ.setdefault("MLX_CUDA_USE_CUDNN_SDPA", "0")
# macOS unwires buffers after an idle second, and takes seconds to wire the trunk again.
os.environ.setdefault("MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS", "500")
# From macOS 26, work that keeps the GPU for long is ended while the display is on. This relaxes
# that limit. A long pass also goes in blocks of rows and bands of weights, so no kernel is long.
os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")

# MLX raises RuntimeError with these words, from CUDA and from Metal.
_SHORTAGE = re.compile("out of memory|Unable to allocate|Insufficient Memory")
_DISPLAY_BYTES = 1 << 30  # for windows that are opened during a run


def kind() -> str:
    if mx.default_device() != mx.gpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def name() -> str:
    return str(mx.device_info().get("device_name"))


def usable_bytes() -> int | None:
    """None where the host's memory is the only limit.

    An integrated GPU's own figure counts the same memory, less the page cache that it could have.
    """
    if kind() == "cpu" or (kind() == "cuda" and driver.is_integrated()):
        return None
    info = mx.device_info()
    if kind() == "metal":
        return int(info["max_recommended_working_set_size"])
    # In a card's last twentieth, MLX waits for the GPU after every operation.
    spare = int(info["total_memory"]) // 20 + _DISPLAY_BYTES * driver.drives_a_display()
    return max(0, int(info["free_memory"]) - spare)


def compiles() -> bool:
    """Not on the CPU, where MLX would need a C++ compiler."""
    return kind() != "cpu"


def configure() -> None:
    keep_buffers(0)
    if kind() == "metal":
        # Buffers are wired in the order of their first use, so the trunk is before the cache.
        mx.set_wired_limit(usable_bytes())


def keep_buffers(nbytes: int) -> None:
    """On Metal, each buffer that is not reused costs a commit of the residency set."""
    mx.clear_cache()
    # Left alone, MLX's cache of freed buffers grows to nearly all memory.
    mx.set_cache_limit(PROFILES["mlx", kind()].freed_bytes + nbytes)


def explain_shortage(error: Exception) -> str | None:
    """If these figures leave much of a card unaccounted for, its memory pool has fragmented."""
    if not isinstance(error, RuntimeError) or not _SHORTAGE.search(str(error)):
        return None
    used, peak, kept = mx.get_active_memory(), mx.get_peak_memory(), mx.get_cache_memory()
    return (
        f"the GPU ran out of memory, with {format_size(used)} in use, a peak of "
        f"{format_size(peak)} and {format_size(kept)} of freed buffers kept: lower --cache or "
        "--prefill-rows, or close other programs that use it"
    )


def unwire() -> None:
    """Memory that is wired when a process is killed can stay so until the Mac restarts."""
    if kind() == "metal":
        mx.synchronize()
        mx.set_wired_limit(0)
        mx.clear_cache()
