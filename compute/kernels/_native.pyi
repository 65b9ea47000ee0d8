"""The compiled kernels. Each writes into its last argument, and checks every size first.

Arrays are dense float32. Keys, values and `rotate`'s x need only a dense last axis.
With `rounded`, a product's input is rounded to bfloat16.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from deltafin_pipe.readers.tensors import Bytes, Floats

_Form: TypeAlias = tuple[int, int, int, int, int]  # see `matrix.describe`
_Activation: TypeAlias = tuple[int, float, float, float]  # see src/kernels.h
_Routing: TypeAlias = tuple[int, int, bool, float, int, int]  # likewise
_Offsets: TypeAlias = tuple[int, ...]
_Tile: TypeAlias = tuple[memoryview, _Offsets, int, int]  # slot, planes, first row, rows
_Expert: TypeAlias = tuple[memoryview, _Offsets, _Offsets, _Offsets, NDArray[np.intp]]
_Plane: TypeAlias = Bytes | memoryview
# Planes, the row of x, the row of the result, and perhaps a bias.
_Job: TypeAlias = tuple[Sequence[_Plane], int, int] | tuple[Sequence[_Plane], int, int, _Plane]

def instruction_sets() -> list[str]: ...
def bfloat16_instructions() -> str | None:
    """What rounded products use with the best instruction set, if that is faster than float32."""

def score_experts(rule: _Routing, logits: Floats, bias: Floats | None, out: Floats, /) -> None: ...
def choose_experts(
    rule: _Routing,
    logits: Floats,
    bias: Floats | None,
    listed: bool,
    chosen: NDArray[np.intp],
    weights: Floats,
    /,
) -> None:
    """Writes `chosen` too, unless the experts are `listed` there."""

class Kernels:
    def __init__(self, isa: str, threads: int, /) -> None: ...
    def linear(
        self, x: Floats, form: _Form, planes: Sequence[Bytes], rounded: bool, out: Floats, /
    ) -> None: ...
    def linear_tiles(
        self, x: Floats, form: _Form, tiles: Sequence[_Tile], rounded: bool, out: Floats, /
    ) -> None: ...
    def lookup(
        self, form: _Form, planes: Sequence[Bytes], rows: NDArray[np.intp], out: Floats, /
    ) -> None: ...
    def pack(
        self, form: _Form, tiles: Sequence[_Tile], escapes: int, planes: Sequence[Bytes], /
    ) -> int:
        """Pack tiles of bfloat16 into `planes`, whose escape list has `escapes` entries so far.

        Returns the new count. If that exceeds the list's capacity, the tiles' rows are not valid.
        """
    def head_linear(
        self,
        x: Floats,
        form: _Form,
        planes: Sequence[Bytes],
        first: int,
        count: int,
        transpose: bool,
        out: Floats,
        /,
    ) -> None: ...
    def experts(
        self,
        x: Floats,
        top_k: int,
        gate: _Form,
        up: _Form,
        down: _Form,
        activation: _Activation,
        experts: Sequence[_Expert],
        rounded: bool,
        out: Floats,
        /,
    ) -> None: ...
    def combine(self, outputs: Floats, weights: Floats, rounded: bool, out: Floats, /) -> None: ...
    def norm(
        self, x: Floats, weight: Floats, eps: float, gate: Floats | None, out: Floats, /
    ) -> None: ...
    def glu(self, gate: Floats, up: Floats, activation: _Activation, out: Floats, /) -> None: ...
    def mix(self, values: Sequence[Floats], weight: Floats, eps: float, out: Floats, /) -> None: ...
    def rotate(
        self,
        x: Floats,
        position: int,
        frequencies: Sequence[float],
        interleaved: bool,
        out: Floats,
        /,
    ) -> None: ...
    def conv(
        self, y: Floats, history: Floats, taps: Floats, new_history: Floats, out: Floats, /
    ) -> None: ...
    def attention(
        self,
        q: Floats,
        k: Floats,
        v: Floats,
        scale: float,
        window: int,
        sinks: Floats | None,
        out: Floats,
        /,
    ) -> None: ...
    def delta(
        self,
        q: Floats,
        k: Floats,
        v: Floats,
        f: Floats,
        beta: Floats,
        rate: Floats,
        bias: Floats,
        lower_bound: float | None,
        state: Floats,
        out: Floats,
        /,
    ) -> None: ...
    def scan(self, buffer: Bytes | memoryview, /) -> int:
        """Read every byte on all threads, and sum the 32-bit words, modulo 2³²."""

class Order:
    """Products that a card may ask of a `Relay`. Keep it until the last answer has been given."""

    address: int
    began: float  # by `time.monotonic`, when it was last served; 0 before that
    seconds: float

class Relay:
    """Multiplies for a card, through a mailbox that src/python/relay.c describes."""

    capacity: int  # floats, of x and of the result
    def __init__(self, isa: str, threads: int, mailbox: memoryview, /) -> None: ...
    @staticmethod
    def reads(form: _Form, /) -> bool: ...
    def fits(self, form: _Form, rows: int, /) -> bool:
        """Whether the mailbox has room for so many rows of x and of the result."""
    def order(self, form: _Form, tokens: int, jobs: Sequence[_Job], bias_kind: int = 0, /) -> Order:
        """`tokens` is the most rows that the card will give each job."""
    def serve(self) -> None:
        """Answer the card, without the GIL, until `stop`."""
    def stop(self) -> None: ...
