"""A drive as the user names it."""

import os
import re
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.home import user_path
from deltafin_pipe.util.units import PAGE, parse_rate, parse_size

DEFAULT_READERS = 4
MAX_READERS = 256
_OPTION = re.compile(r"(.*),\s*([a-z_-]+)\s*=([^,]*)", re.DOTALL)


@dataclass(frozen=True)
class Drive:
    """A folder that one reader process serves.

    readers    reads in flight at once
    limit      a cap in bytes a second, so that folders on one disk can stand in for drives
    read_size  the largest single read; by default a drive reads its share of a slab at once
    """

    path: Path
    _: KW_ONLY
    readers: int | None = None
    limit: float | None = None
    read_size: int | None = None

    def __post_init__(self) -> None:
        path = os.path.expanduser(self.path)
        if not os.path.isabs(path):  # it may be recorded, and outlive a link in the working folder
            path = os.path.realpath(path)
        object.__setattr__(self, "path", user_path(path))
        for name, kind in (("readers", int), ("limit", Real), ("read_size", int)):
            if (value := getattr(self, name)) is not None and not isinstance(value, kind):
                raise InputError(
                    f"{name}={value!r} for {self.path}: give an int, or give the whole drive as "
                    'text, like "PATH,limit=200MB/s"'
                )
        if self.readers is not None and not 1 <= self.readers <= MAX_READERS:
            raise InputError(f"readers={self.readers} for {self.path}: give 1 to {MAX_READERS}")
        if self.limit is not None and not self.limit > 0:
            raise InputError(f"limit={self.limit} for {self.path}: give a rate above 0")
        if self.read_size is not None and self.read_size < PAGE:
            raise InputError(f"read_size={self.read_size} for {self.path}: give 16KiB or more")

    @classmethod
    def parse(cls, text: str) -> "Drive":
        """From `PATH[,readers=N][,limit=RATE][,read_size=SIZE]`. The path may hold commas."""
        options: dict[str, Any] = {}
        while (match := _OPTION.fullmatch(text)) and not os.path.isdir(user_path(text)):
            text, key, value = match[1], match[2].replace("-", "_"), match[3].strip()
            if key in options:
                raise InputError(f"{key}= is given twice for one drive: give it once")
            options[key] = _parse_option(key, value)
        if not text:
            raise InputError("a drive has no path: write --drive PATH[,readers=N][,limit=RATE]")
        return cls(Path(text), **options)


def _parse_option(key: str, value: str) -> int:
    if key == "limit":
        return parse_rate(value)
    if key == "read_size":
        return parse_size(value)
    if key != "readers":
        raise InputError(f"{key}= is not a drive option: use readers=, limit= or read_size=")
    if not value.isdecimal():
        raise InputError(f"readers={value} is not a count: write it like readers=4")
    return int(value)
