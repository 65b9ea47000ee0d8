"""The input file: each line is a request, or the reason why it is not one."""

import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from deltafin_pipe.serving.protocol.apis import APIS, CHAT
from deltafin_pipe.serving.protocol.base import Api, Defaults, Request
from deltafin_pipe.serving.protocol.bodies import parse_object
from deltafin_pipe.serving.protocol.errors import ApiError, bad_field
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.textfiles import read_bytes, split_lines

ID_PREFIX = "batch_req_"

CustomId = str | int | None


class InputLine(NamedTuple):
    number: int
    id: str  # a hash of the line's content, not its position, so lines can be added and moved
    custom_id: CustomId
    api: Api
    request: Request | ApiError


def read_lines(path: Path, defaults: Defaults) -> list[InputLine]:
    lines: list[InputLine] = []
    first_use: dict[CustomId, int] = {}
    repeats: Counter[bytes] = Counter()
    for number, data in enumerate(split_lines(read_bytes(path), str(path)), 1):
        if not (data := data.strip()):
            continue
        custom_id, api = None, CHAT
        request: Request | ApiError
        try:
            entry = parse_object(data, "the line")
            data = json.dumps(entry, sort_keys=True).encode()
            custom_id = _custom_id(entry)
            if (first := first_use.setdefault(custom_id, number)) != number:
                problem = f"is also that of line {first}: give each request its own"
                raise bad_field("custom_id", problem, "duplicate_custom_id")
            api = _api(entry)
            request = api.read(_body(entry), defaults)
        except ApiError as error:
            request = error.with_traceback(None)
        digest = hashlib.sha256(data).digest()
        repeats[digest] += 1
        name = hashlib.sha256(b"%d %s" % (repeats[digest], digest)).hexdigest()[:32]
        lines.append(InputLine(number, ID_PREFIX + name, custom_id, api, request))
    if not lines:
        raise InputError(f"{path} is empty: write one request on each line")
    if not first_use:
        raise InputError(
            f"{path} is not a batch file, which has on each line a JSON object with custom_id, "
            f"url and body (line {lines[0].number}: {lines[0].request})"
        )
    return lines


def _custom_id(entry: dict[str, Any]) -> CustomId:
    custom_id: CustomId = entry.get("custom_id")
    if type(custom_id) not in (str, int) or custom_id == "":
        raise bad_field("custom_id", "is missing: give each request a string of its own")
    return custom_id


def _api(entry: dict[str, Any]) -> Api:
    if str(entry.get("method") or "POST").upper() != "POST":
        raise bad_field("method", "must be POST")
    if (url := str(entry.get("url"))) not in APIS:
        raise bad_field("url", f"must be one of {', '.join(APIS)}", "invalid_url")
    return APIS[url]


def _body(entry: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(body := entry.get("body"), dict):
        raise bad_field("body", "must be an object that holds the request")
    return body
