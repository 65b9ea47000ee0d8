"""The input file: each line is a request, or the reason why it is not one."""

import codecs
import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from deltafin_pipe.readers.util.errors import InputError
from deltafin_pipe.readers.util.textfiles import decode_text
from deltafin_pipe.serving.protocol.errors import ApiError, bad_field
from deltafin_pipe.serving.protocol.fields import parse_object
from deltafin_pipe.serving.protocol.requests import (
    CHAT,
    COMPLETIONS,
    Defaults,
    Request,
    read_request,
)

ID_PREFIX = "batch_req_"

CustomId = str | int | None


class Line(NamedTuple):
    number: int
    id: str  # from what it says and not where it stands, so lines can be added and moved
    custom_id: CustomId
    request: Request | ApiError


def read_lines(path: Path, defaults: Defaults) -> list[Line]:
    lines: list[Line] = []
    first_use: dict[CustomId, int] = {}
    repeats: Counter[bytes] = Counter()
    for number, data in enumerate(_split(path), 1):
        if not (data := data.strip()):
            continue
        custom_id = None
        request: Request | ApiError
        try:
            entry = parse_object(data, "the line")
            data = json.dumps(entry, sort_keys=True).encode()
            custom_id = _custom_id(entry)
            if (first := first_use.setdefault(custom_id, number)) != number:
                problem = f"is also that of line {first}: give each request its own"
                raise bad_field("custom_id", problem, "duplicate_custom_id")
            request = _request(entry, defaults)
        except ApiError as error:
            request = error.with_traceback(None)
        digest = hashlib.sha256(data).digest()
        repeats[digest] += 1
        name = hashlib.sha256(b"%d %s" % (repeats[digest], digest)).hexdigest()[:32]
        lines.append(Line(number, ID_PREFIX + name, custom_id, request))
    if not lines:
        raise InputError(f"{path} is empty: write one request on each line")
    if not first_use:
        raise InputError(
            f"{path} is not a batch file, which has on each line a JSON object with custom_id, "
            f"url and body (line {lines[0].number}: {lines[0].request})"
        )
    return lines


def _split(path: Path) -> list[bytes]:
    """As bytes, so that a damaged character spoils only its own line."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = decode_text(data, str(path)).encode()
    return data.removeprefix(codecs.BOM_UTF8).splitlines()


def _custom_id(entry: dict[str, Any]) -> CustomId:
    custom_id: CustomId = entry.get("custom_id")
    if type(custom_id) not in (str, int) or custom_id == "":
        raise bad_field("custom_id", "is missing: give each request a string of its own")
    return custom_id


def _request(entry: dict[str, Any], defaults: Defaults) -> Request:
    if str(entry.get("method") or "POST").upper() != "POST":
        raise bad_field("method", "must be POST")
    if (url := entry.get("url")) not in (CHAT, COMPLETIONS):
        raise bad_field("url", f"must be {CHAT} or {COMPLETIONS}", "invalid_url")
    if not isinstance(body := entry.get("body"), dict):
        raise bad_field("body", "must be an object that holds the request")
    return read_request(str(url), body, defaults)
