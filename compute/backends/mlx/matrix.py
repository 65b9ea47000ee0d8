"""Encoded matrices as MLX arrays, and their products by MLX's stock operations."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from deltafin_pipe.readers.tensors import Encoding

_FLOATS = {"BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32}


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
        kind, _, bits, group = self.encoding
        y = mx.quantized_matmul(x, *self.planes, mode=kind, bits=bits, group_size=group)
        return y.astype(x.dtype)

    def rows(self, ids: mx.array) -> mx.array:
        planes = [plane[ids] for plane in self.planes]
        kind, _, bits, group = self.encoding
        if kind == "float":
            return planes[0]
        if kind == "affine":  # or the result would be rounded to the scales' dtype
            planes[1:] = [plane.astype(mx.float32) for plane in planes[1:]]
        return mx.dequantize(*planes, mode=kind, bits=bits, group_size=group)


def product(x: mx.array, weights: mx.array) -> mx.array:
    """x @ weights, in x's dtype. Given both 16-bit types, MLX would widen all the weights."""
    narrow = x.astype(weights.dtype) if x.dtype == mx.bfloat16 else x
    return (narrow @ weights).astype(x.dtype)
