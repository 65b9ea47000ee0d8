"""Encoded matrices as MLX arrays, and their products by MLX's stock operations."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from deltafin_pipe.compute.backends.mlx import device
from deltafin_pipe.readers.tensors import Encoding

_FLOATS = {"BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32}

# On CUDA, MLX comes with quantised kernels only for one row and a small matrix. Any other takes it
# a minute to compile, for each tile size, so there the matrix is decoded for cuBLAS.
_ON_CUDA, _SMALL = device.kind() == "cuda", 16384


def plane_dtypes(encoding: Encoding) -> tuple[mx.Dtype, ...]:
    if encoding.kind == "mxfp4":
        return (mx.uint32, mx.uint8)
    floats = _FLOATS[encoding.dtype]
    return (floats,) if encoding.kind == "float" else (mx.uint32, floats, floats)


class MlxMatrix(NamedTuple):
    encoding: Encoding
    planes: Sequence[mx.array]

    def apply(self, x: mx.array) -> mx.array:
        """[T, cols] -> [T, rows], in x's dtype."""
        if self.encoding.kind == "float":
            return product(x, self.planes[0].T)
        if _ON_CUDA and (x.shape[0] > 1 or max(x.shape[1], self.planes[0].shape[0]) > _SMALL):
            return x @ self._decoded(self.planes, x.dtype).T
        kind, _, bits, group = self.encoding
        y = mx.quantized_matmul(x, *self.planes, mode=kind, bits=bits, group_size=group)
        return y.astype(x.dtype)

    def rows(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        return self._decoded([plane[ids] for plane in self.planes], dtype)

    def _decoded(self, planes: Sequence[mx.array], dtype: mx.Dtype) -> mx.array:
        kind, _, bits, group = self.encoding
        if kind == "float":
            return planes[0].astype(dtype)
        codes, *others = planes
        if kind == "affine" and others[0].dtype != dtype:  # it decodes in the scales' dtype
            others = [plane.astype(mx.float32) for plane in others]
        return mx.dequantize(codes, *others, mode=kind, bits=bits, group_size=group).astype(dtype)


def product(x: mx.array, weights: mx.array) -> mx.array:
    """x @ weights, in x's dtype. Given both 16-bit types, MLX would widen all the weights."""
    narrow = x.astype(weights.dtype) if x.dtype == mx.bfloat16 else x
    return (narrow @ weights).astype(x.dtype)
