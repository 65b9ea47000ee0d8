"""Which device MLX has, its memory, and the settings that the backend relies on."""

import os

import mlx.core as mx

from deltafin_pipe.compute.backends.mlx import FREED_BUFFERS

# MLX reads these once, at its first operation.
# By default a float32 product keeps 10 bits of its operands, on CUDA and on Apple's M5.
os.environ["MLX_ENABLE_TF32"] = "0"
# CUDA graphs and cuDNN's attention are built for each new shape, and ours change all the time.
os.environ.setdefault("MLX_USE_CUDA_GRAPHS", "0")
os.environ.setdefault("MLX_CUDA_USE_CUDNN_SDPA", "0")


def kind() -> str:
    if mx.default_device() != mx.gpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def usable_bytes() -> int | None:
    if kind() == "cpu":
        return None
    info = mx.device_info()
    if kind() == "metal":
        return int(info["max_recommended_working_set_size"])
    # In a card's last twentieth, MLX waits for the GPU after every operation.
    return max(0, int(info["free_memory"]) - int(info["total_memory"]) // 20)


def configure() -> None:
    mx.set_cache_limit(FREED_BUFFERS[kind()])
    if kind() == "metal":
        # First come, first wired: the trunk is loaded before the cache's slots are touched.
        mx.set_wired_limit(usable_bytes())
