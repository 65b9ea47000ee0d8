"""The one place where files that people write or edit become text."""

import json
from pathlib import Path
from typing import Any

import webencodings

from deltafin_pipe.util.errors import InputError, ModelError


def decode_text(data: bytes, origin: str) -> str:
    """UTF-8, or UTF-16 with its byte-order mark. Line ends become newlines."""
    text = _decode(data, origin, "strict")
    if "\0" in text:
        raise InputError(f"{origin} holds NUL bytes, so it is not UTF-8 text: save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def split_lines(data: bytes, origin: str) -> list[bytes]:
    """Each line in UTF-8. Bytes that are not valid stay as they are, and spoil only their line."""
    return _decode(data, origin, "surrogateescape").encode(errors="surrogateescape").splitlines()


def _decode(data: bytes, origin: str, errors: str) -> str:
    try:
        return str(webencodings.decode(data, webencodings.UTF8, errors)[0])
    except UnicodeDecodeError as error:
        raise InputError(f"{origin} is not UTF-8 (byte {error.start}): save it as UTF-8") from None


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), str(path))


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None


def read_json_object(path: Path) -> dict[str, Any]:
    """One of a checkpoint's small JSON files."""
    try:
        value = json.loads(read_text(path))
    except InputError as error:
        raise ModelError(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}): download it again") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} does not hold a JSON object: download it again")
    return value
