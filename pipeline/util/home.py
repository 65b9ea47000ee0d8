"""Where deltafin-pipe keeps its own files: tuning, known drives, usage records and caches."""

import os
from pathlib import Path

import platformdirs

VARIABLE = "DELTAFIN_PIPE_HOME"


def user_path(path: str | os.PathLike[str]) -> Path:
    """The absolute path, with `~` expanded and any `..` resolved.

    A path with `..` would stop working if the folder before the `..` were deleted.
    `Path.expanduser` is avoided because it raises on a slip such as `~models`.
    """
    whole = Path(os.path.expanduser(path)).absolute()
    head = next((part for part in (whole, *whole.parents) if part.name == ".."), None)
    return Path(os.path.realpath(head), whole.relative_to(head)) if head else whole


def home() -> Path:
    """The data folder, which may not exist yet."""
    chosen = os.environ.get(VARIABLE)
    return user_path(chosen) if chosen else platformdirs.user_data_path("deltafin-pipe")
