"""How bytes reach MLX: slabs from the ring, and small arrays from NumPy and back.

`shared_memory` does it for Metal and the CPU, and `cuda.frames` for an NVIDIA card.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Protocol

import mlx.core as mx
from numpy.typing import NDArray

from deltafin_pipe.compute.backends.base import Download, Expert, ExpertForm, Tile
from deltafin_pipe.compute.backends.mlx.experts import Output
from deltafin_pipe.compute.backends.mlx.matrix import MlxMatrix
from deltafin_pipe.readers.tensors import Bytes, Floats, Form


class Handover(Protocol):
    """The members that `Backend` also has mean the same here."""

    longest_wave: int | None
    lazy: bool
    copies_early: bool
    runs_jobs: bool  # experts with a few rows run together, by `kernels.jobs`

    @property
    def wave(self) -> int: ...

    def upload(self, values: NDArray[Any]) -> mx.array:
        """Of float32 or int32 values."""

    def download(self, arrays: Sequence[mx.array]) -> Download:
        """`Backend.start_download`. No slot is being read once the result has returned."""

    def gather(self, form: Form, waves: Iterable[Sequence[Tile]]) -> MlxMatrix: ...

    def hold(self, planes: Sequence[Bytes]) -> list[mx.array]:
        """Copies of these two-dimensional arrays, in the memory where weights are kept."""

    def experts(
        self, x: mx.array, top_k: int, form: ExpertForm, waves: Iterable[Sequence[Expert]]
    ) -> Iterator[list[Output]]:
        """The outputs, as their work is started."""

    def one_row(
        self,
        x: mx.array,
        weights: Floats,
        form: ExpertForm,
        waves: Iterable[Sequence[Expert]],
        before: mx.array | None,
    ) -> tuple[mx.array, mx.array] | None:
        """`Backend.add_experts`, or None where it has no quicker way than `experts`."""

    def is_downloading(self) -> bool: ...

    def copy_early(self, form: ExpertForm, experts: Sequence[Expert]) -> None: ...

    def collect(self) -> None:
        """Take the waves that `one_row` has left for later. Call it before any evaluation."""

    def settle(self, keep: int) -> None: ...

    def release(self, slots: int, frames: int) -> Collection[int]:
        """Every kernel has ended."""
