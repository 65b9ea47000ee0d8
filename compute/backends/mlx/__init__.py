"""The `mlx` backend: the same code on Metal, CUDA and the CPU, but for `slots` and `delta`."""
