"""Encoded matrices as MLX arrays, and their products by MLX's stock operations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from deltafin_pipe.compute.backends.mlx.slots import Slots
from deltafin_pipe.readers.tensors import Encoding, Form

_FLOATS = {"BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32}


def plane_dtypes(encoding: Encoding) -> tuple[mx.Dtype, ...]:
    if encoding.kind == "mxfp4":
        return (mx.uint32, mx.uint8)
    floats = _FLOATS[encoding.dtype]
    return (floats,) if encoding.kind == "float" else (mx.uint32, floats, floats)


class MlxMatrix(NamedTuple):
    encoding: Encoding
    planes: Sequence[mx.array]

    @classmethod
    def in_slot(cls, slots: Slots, slot: int, offsets: Sequence[int], form: Form) -> "MlxMatrix":
        layout = zip(offsets, form.row_bytes, plane_dtypes(form.encoding), strict=True)
        planes = [
            slots.read(slot, offset, form.rows * row).view(dtype).reshape(form.rows, -1)
            for offset, row, dtype in layout
        ]
        return cls(form.encoding, planes)

    def apply(self, x: mx.array) -> mx.array:
        """[T, cols] -> [T, rows], in x's dtype."""
        if self.encoding.kind == "float":
            return (x @ self.planes[0].T).astype(x.dtype)
        return mx.quantized_matmul(x, *self.planes, **self._quantization()).astype(x.dtype)

    def rows(self, ids: mx.array) -> mx.array:
        planes = [plane[ids] for plane in self.planes]
        if self.encoding.kind == "float":
            return planes[0]
        if self.encoding.kind == "affine":  # or the result would be rounded to the scales' dtype
            planes[1:] = [plane.astype(mx.float32) for plane in planes[1:]]
        return mx.dequantize(*planes, **self._quantization())

    def _quantization(self) -> dict[str, Any]:
        kind, _, bits, group = self.encoding
        return {"mode": kind, "bits": bits, "group_size": group}
