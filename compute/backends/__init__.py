"""The backends: `mlx` for GPUs, `native` for CPUs."""
