"""How weights are encoded as bytes, and their plain NumPy decoding."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("BF16", "F16", "U16", "I16"), 2),
    **dict.fromkeys(("F32", "U32", "I32"), 4),
    **dict.fromkeys(("F64", "U64", "I64"), 8),
}
_MXFP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


class Tensor(NamedTuple):
    """A tensor as a safetensors header describes it."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


class Encoding(NamedTuple):
    """A matrix is one to three row-major *planes*, each with one row for each of its rows.

    float    values of `dtype`
    mxfp4    4-bit codes, low nibble first; one power-of-two scale byte for each 32
    affine   MLX's form: `bits`-bit codes, lowest bits first; then a scale and a bias of
             `dtype` for each `group` codes. The weight is code * scale + bias.
    """

    kind: Literal["float", "mxfp4", "affine"]
    dtype: str = "BF16"
    bits: int = 0
    group: int = 0

    def row_bytes(self, cols: int) -> tuple[int, ...]:
        """The bytes of one row in each plane."""
        if self.kind == "float":
            return (cols * ITEM_BYTES[self.dtype],)
        codes, groups = cols * self.bits // 8, cols // self.group
        if self.kind == "mxfp4":
            return (codes, groups)
        return (codes, groups * ITEM_BYTES[self.dtype], groups * ITEM_BYTES[self.dtype])


MXFP4 = Encoding("mxfp4", "U8", 4, 32)


class Form(NamedTuple):
    """The shape and encoding of a matrix W, applied as W·x."""

    rows: int
    cols: int
    encoding: Encoding

    @property
    def row_bytes(self) -> tuple[int, ...]:
        return self.encoding.row_bytes(self.cols)

    @property
    def nbytes(self) -> int:
        return self.rows * sum(self.row_bytes)


def to_floats(data: Bytes, dtype: str) -> Floats:
    if dtype == "BF16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.float16 if dtype == "F16" else np.float32).astype(np.float32)


def decode(encoding: Encoding, cols: int, planes: Sequence[Bytes]) -> Floats:
    """The float32 [rows, cols] matrix that flat `planes` encode."""
    if encoding.kind == "float":
        return to_floats(planes[0], encoding.dtype).reshape(-1, cols)
    codes = planes[0]
    if encoding.bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1)
    codes = codes.reshape(-1, encoding.group)
    if encoding.kind == "mxfp4":
        values = np.concatenate([_MXFP4_VALUES, -_MXFP4_VALUES])[codes]
        weights = np.ldexp(values, planes[1].astype(np.int32)[:, None] - 127)
    else:
        scales, biases = (to_floats(plane, encoding.dtype)[:, None] for plane in planes[1:])
        weights = codes * scales + biases
    return np.asarray(weights, np.float32).reshape(-1, cols)
