"""Moved to `compute.layers.weights`."""

from deltafin_pipe.compute.layers.weights import matrix_tensors

__all__ = ["matrix_tensors"]
