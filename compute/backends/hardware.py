"""The backend, dtype and device that a run uses."""

from typing import NamedTuple


class Hardware(NamedTuple):
    """Compute -> main: what was chosen, for the memory plan."""

    backend: str
    dtype: str
    device: str  # "cpu", "metal" or "cuda"
    device_bytes: int | None = None  # Metal's working set, or the free memory of a CUDA card

    @property
    def item(self) -> int:
        """The size of one activation, in bytes."""
        return 2 if self.dtype == "bfloat16" else 4
