"""What a layer is given to run a pass.

A layer object holds names and sizes, never weights. Its methods that take a `Trunk` are *steps*:
pure functions of their arguments and the weights, which `Trunk.fused` may compile. Its methods that
take a `Pass` may also use the sequences' state.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol, TypeVar

from deltafin_pipe.compute.backends.base import Array, Backend, Ids, Matrix
from deltafin_pipe.compute.layers.state import State
from deltafin_pipe.readers.tensors import Floats

_Result = TypeVar("_Result")


class Weights(Protocol):
    """Matrices are used once a pass, in the order of their declaration, so that they can stream."""

    @property
    def ops(self) -> Backend: ...
    def vector(self, name: str) -> Array: ...
    def matrix(self, name: str) -> Matrix: ...

    def linear(self, x: Array, name: str, precise: bool = False) -> Array:
        """`name` names a matrix or a group. A group gives its matrices' outputs side by side."""


class Trunk(Weights, Protocol):
    host_vectors: dict[str, Floats]

    def embed(self, ids: Ids) -> Array: ...

    def table_rows(self, name: str, rows: Ids) -> Floats:
        """Rows of a table from `Declarations.table`, read from the drives and decoded."""

    def fused(self, step: Callable[..., _Result], *args: Any) -> _Result:
        """`step(trunk, *args)`, for a bound method that always uses the same weights."""


class Segment(NamedTuple):
    """The rows of a block that belong to one sequence."""

    state: State
    rows: slice


class Pass(NamedTuple):
    """One block of a pass's packed rows. A sequence's rows may go on in the next block."""

    ops: Backend
    trunk: Trunk
    segments: Sequence[Segment]

    def by_sequence(self, attend: Callable[..., Array], inputs: Sequence[Array]) -> Array:
        """Call `attend(state, *inputs)` on each sequence's rows, and concatenate the results."""
        if len(self.segments) == 1:
            return attend(self.segments[0].state, *inputs)
        return self.ops.concat(
            [attend(state, *(x[rows] for x in inputs)) for state, rows in self.segments]
        )


def split(x: Array, widths: Sequence[int]) -> list[Array]:
    """The outputs of a group's matrices, from their joined product."""
    return [x[columns] for columns in _columns(*widths)]


@cache
def _columns(*widths: int) -> list[tuple[slice, slice]]:
    return [(slice(None), slice(*ends)) for ends in pairwise(accumulate(widths, initial=0))]


def mean_of_parts(x: Array, count: int) -> Array:
    """Of so many equal parts that lie side by side: [T, count·D] -> [T, D]."""
    first, *others = split(x, [x.shape[1] // count] * count)
    return sum(others, first) * (1 / count)
