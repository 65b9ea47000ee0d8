"""How the memory plan has each trunk matrix held: plain, packed, or streamed on every pass."""

from typing import NamedTuple

from deltafin_pipe.readers.tensors import Encoding, Form

_BFLOAT16 = Encoding("float", "BF16")


class Residency(NamedTuple):
    """Matrices are named as weights. Those of one joined product are all held alike."""

    streamed: frozenset[str] = frozenset()
    packed: frozenset[str] = frozenset()
    slack: int = 0  # bytes to spare, for matrices that pack worse than planned
    buffers: int = 0  # bytes of the copies that a pass makes of streamed and packed matrices


def can_pack(form: Form) -> bool:
    return form.encoding == _BFLOAT16 and form.cols % 32 == 0 and packed_bytes(form) < form.nbytes


def packed_bytes(form: Form) -> int:
    """12 bits a weight, a base exponent for each row, and room for the usual share of escapes."""
    return form.rows * (form.cols * 3 // 2 + 8) + form.rows * form.cols // 250
