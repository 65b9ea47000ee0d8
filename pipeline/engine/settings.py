"""An engine's settings, checked once."""

from dataclasses import dataclass
from pathlib import Path

from deltafin_pipe.readers.util.errors import InputError

_CHOICES = {
    "backend": ("auto", "mlx", "native"),
    "dtype": ("auto", "float32", "bfloat16"),
    "trunk": ("exact", "int8"),
}
_LEAST = {
    **dict.fromkeys(("memory", "prefill_rows", "threads", "context", "sequences"), 1),
    **dict.fromkeys(("cache", "ring", "state_memory", "state_disk"), 0),
}


def check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise InputError(f"{name} is {value!r}: it must be an int, {least} or more")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See `Engine` for their meanings."""

    memory: int | None
    cache: int | None
    ring: int | None
    backend: str
    dtype: str
    trunk: str
    predict: bool
    prefill_rows: int | None
    threads: int | None
    context: int | None
    sequences: int
    state_memory: int | None
    state_dir: Path | None
    state_disk: int
    read_deadline: float
    verify_reads: bool
    trace: Path | None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} is {value!r}: it must be one of {', '.join(choices)}")
        for name, least in _LEAST.items():
            if (value := getattr(self, name)) is not None or name == "sequences":
                check_count(name, value, least)
        if not (isinstance(self.read_deadline, int | float) and self.read_deadline > 0):
            raise InputError(f"read_deadline is {self.read_deadline!r}: it must be above 0")
