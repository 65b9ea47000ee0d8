"""Where deltafin-pipe keeps its own files: tuning, known drives, usage records and caches."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    """It may not exist yet."""
    chosen = os.environ.get("DELTAFIN_PIPE_HOME")
    return Path(chosen).expanduser() if chosen else platformdirs.user_data_path("deltafin-pipe")
