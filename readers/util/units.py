"""Sizes and rates as people type and read them. GB is 10^9 bytes and GiB is 2^30."""

import re

from deltafin_pipe.readers.util.errors import InputError

PAGE = 16384
"""The alignment of slots, direct reads and stores: Apple silicon's page, on every host."""

_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def page_floor(size: int) -> int:
    return size // PAGE * PAGE


def page_ceil(size: int) -> int:
    return page_floor(size + PAGE - 1)


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(" ".join(text.split()))
    if not match:
        raise InputError(f"{text!r} is not a size: write it like 8GB, 512MiB or 0")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * (1024 if binary else 1000) ** power)  # type: ignore[no-any-return]


def parse_rate(text: str) -> int:
    """Bytes a second, from `200MB/s` or `200MB`."""
    try:
        rate = parse_size(text.strip().lower().removesuffix("/s"))
    except InputError:
        rate = 0
    if rate <= 0:
        raise InputError(f"{text!r} is not a rate: write it like 200MB/s or 7.1GB/s")
    return rate


def format_size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale * 0.9995:
            value = size / scale
            return f"{value:.{2 if value < 10 else 1}f} {unit}"
    return f"{size:.0f} B"
