"""Which device MLX has, and its memory."""

import mlx.core as mx

_FREED_BUFFERS = 256 << 20  # left alone, MLX's cache of them grows to nearly all memory


def kind() -> str:
    if mx.default_device() != mx.gpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def usable_bytes() -> int | None:
    key = {"metal": "max_recommended_working_set_size", "cuda": "free_memory"}.get(kind())
    return int(mx.device_info()[key]) if key else None


def configure() -> None:
    mx.set_cache_limit(_FREED_BUFFERS)
    if kind() == "metal":
        # First come, first wired: the trunk is loaded before the cache's slots are touched.
        mx.set_wired_limit(usable_bytes())
