"""Untrusted JSON: parsed within bounds, then checked against a msgspec type."""

import json
import re
from typing import Any, TypeVar

import msgspec

from deltafin_pipe.serving.protocol.errors import ApiError, Json, bad_field

_DEEPEST = 100
# `[],` takes 25 times its size once parsed. These limits keep a parsed body under about 80 MB.
_MOST_OBJECTS = 250_000  # strings, lists and objects
_MOST_VALUES = 1_200_000  # of any kind: enough for the token ids of a million-token context

_MSGSPEC_ERROR = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$\.?([^`]*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")
_ELEMENT = re.compile(r"\[[\d.]+\]$")  # a bad element is reported as its list or map

_T = TypeVar("_T")


def parse_object(data: bytes, what: str) -> Json:
    too_deep = _invalid(f"{what} is nested more than {_DEEPEST} levels deep: flatten it")
    try:
        _check_counts(data, what)
        value = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError as error:
        raise _invalid(f"{what} is not UTF-8 (byte {error.start}): save it as UTF-8") from None
    except ValueError as error:
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        raise _invalid(f"{what} is not valid JSON ({cause}): correct it") from None
    if not isinstance(value, dict):
        raise _invalid(f"{what} must be a JSON object")
    level: list[Any] = [value]
    for _ in range(_DEEPEST):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return value
    raise too_deep


def convert(values: Json, kind: type[_T], path: str = "") -> _T:
    """Convert `values` to a `kind`, or raise an error that names the field, starting with `path`.

    At the top level of `values`, null is the same as absent, and 6.0 the same as 6.
    """
    given = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in values.items()
        if value is not None and name.isascii()
    }
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except UnicodeEncodeError:
        raise _invalid("a name in the request is not valid Unicode: send it as UTF-8") from None
    except msgspec.ValidationError as error:
        parts = _MSGSPEC_ERROR.fullmatch(str(error))
        cause, inner = parts.groups("") if parts else (str(error), "")
        missing = _MISSING.fullmatch(cause)
        names = (path, inner, missing[1]) if missing else (path, _ELEMENT.sub("", inner))
        cause = cause[0].lower() + cause[1:100].replace("`", "")
        problem = "is missing: add it" if missing else f"is wrong ({cause}): correct it"
        raise bad_field(".".join(filter(None, names)), problem) from None


def _check_counts(data: bytes, what: str) -> None:
    """Refuse too many values before parsing. Counting punctuation takes little memory."""
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "surrogatepass").encode(errors="replace")
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    objects, values = data.count(b'"') // 2, 0
    if objects <= _MOST_OBJECTS:
        outside = b"".join(data.split(b'"')[::2])
        objects += outside.count(b"[") + outside.count(b"{")
        values = outside.count(b",")
    if objects > _MOST_OBJECTS or values > _MOST_VALUES:
        raise _invalid(
            f"{what} has more than {_MOST_OBJECTS:,} strings and nested lists or objects, or "
            f"{_MOST_VALUES:,} values in all: split it"
        )


def _invalid(problem: str) -> ApiError:
    return ApiError(problem, code="invalid_json")
