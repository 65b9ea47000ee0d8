"""The int8 trunk: a lossy copy of the large trunk matrices, made once and kept beside the model."""

from deltafin_pipe.int8.quantize import int8_layout
from deltafin_pipe.int8.trunk import with_int8_trunk

__all__ = ["int8_layout", "with_int8_trunk"]
