"""Sizes, rates and other figures as people type and read them. GB is 10^9 bytes and GiB is 2^30."""

import re

from deltafin_pipe.util.errors import InputError

PAGE = 16384
"""The alignment of slots, direct reads and stores: Apple silicon's page, on every host."""

_AMOUNT = r"(?P<number>\d{1,20}(?:\.\d*)?|\.\d+) ?(?:(?P<prefix>[kmgt])(?P<binary>i)?)?"
_SIZE = re.compile(_AMOUNT + r"(?P<unit>b)?", re.IGNORECASE | re.ASCII)
_RATE = re.compile(_AMOUNT + r"(?P<unit>b|bits?)?(?P<per>/s|ps)?", re.IGNORECASE | re.ASCII)


def page_floor(size: int) -> int:
    return size // PAGE * PAGE


def page_ceil(size: int) -> int:
    return page_floor(size + PAGE - 1)


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(" ".join(text.split()))
    if not match:
        raise InputError(f"{text!r} is not a size: write it like 8GB, 512MiB or 0")
    return round(_amount(match, "{0}GB or {0}MB"))


def parse_rate(text: str) -> int:
    """Bytes a second, from `200MB/s` or `200MB`, or from bits: `10Gb/s`, `10Gbps`, `10Gbit/s`."""
    match = _RATE.fullmatch(" ".join(text.split()))
    rate = (
        round(_amount(match, "{0}GB/s or {0}MB/s") / (8 if _in_bits(match) else 1)) if match else 0
    )
    if rate <= 0:
        raise InputError(f"{text!r} is not a rate: write it like 200MB/s, 7.1GB/s or 40Gb/s")
    return rate


def _amount(match: re.Match[str], examples: str) -> float:
    """A bare number counts bytes, but a small one is far likelier to have lost its unit."""
    number, prefix = float(match["number"]), match["prefix"]
    if not (prefix or match["unit"]) and 0 < number < PAGE:
        example = examples.format(match["number"])
        raise InputError(f"{match[0]!r} has no unit: write it like {example}")
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return number * float((1024 if match["binary"] else 1000) ** power)


def _in_bits(rate: re.Match[str]) -> bool:
    """Whether a rate is in bits. All-lowercase `200mb/s` is taken as bytes, as `8gb` is."""
    unit, per = rate["unit"] or "", rate["per"] or ""
    if unit == "b":
        return (rate["prefix"] or "").isupper() or per == "ps"
    return unit.lower().startswith("bit")


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def format_rate(rate: float) -> str:
    return f"{format_size(rate)}/s"


def format_size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale * 0.9995:
            value = size / scale
            return f"{value:.{2 if value < 10 else 1}f} {unit}"
    return f"{size:.0f} B"


def format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}" if value < 1 else f"{value:.2f}"


def format_share(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"
