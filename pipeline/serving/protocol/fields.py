"""JSON from a stranger: parsed within bounds, then read field by field."""

import json
import math
from collections.abc import Mapping
from typing import Any

from deltafin_pipe.serving.protocol.errors import ApiError, bad_field

DEEPEST = 100


def parse_object(data: bytes, what: str) -> dict[str, Any]:
    too_deep = f"{what} is nested more than {DEEPEST} levels deep: flatten it"
    try:
        value = json.loads(data)
    except RecursionError:
        raise ApiError(too_deep, code="invalid_json") from None
    except UnicodeDecodeError as error:
        problem = f"{what} is not UTF-8 (byte {error.start}): save it as UTF-8"
        raise ApiError(problem, code="invalid_json") from None
    except ValueError as error:
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        problem = f"{what} is not valid JSON ({cause}): correct it"
        raise ApiError(problem, code="invalid_json") from None
    if not isinstance(value, dict):
        raise ApiError(f"{what} must be a JSON object", code="invalid_json")
    level: list[Any] = [value]
    for _ in range(DEEPEST):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return value
    raise ApiError(too_deep, code="invalid_json")


class Fields:
    """Null is the same as absent. A wrong value is refused by the field's name."""

    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self._values, self._path = values, path

    def get(self, name: str) -> Any:
        return self._values.get(name)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name)
        if value is not None and not isinstance(value, bool):
            raise self._wrong(name, "true or false")
        return default if value is None else value

    def whole(self, name: str, least: float = -math.inf, most: float = math.inf) -> int | None:
        value = self.get(name)
        if value is None:
            return None
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise self._wrong(name, f"a whole number{_bounds(least, most)}")
        return value

    def number(self, name: str, least: float, most: float, default: float) -> float:
        value = self.get(name)
        if value is None:
            return default
        if type(value) not in (int, float) or not least <= value <= most:
            raise self._wrong(name, f"a number{_bounds(least, most)}")
        return float(value)

    def choice(self, name: str, choices: Mapping[str, str]) -> str | None:
        value = self.get(name)
        if value is None:
            return None
        if not isinstance(value, str) or value not in choices:
            raise self._wrong(name, f"one of {', '.join(choices)}")
        return choices[value]

    def inner(self, name: str) -> "Fields":
        value = self.get(name)
        if value is not None and not isinstance(value, dict):
            raise self._wrong(name, "an object")
        return Fields(value or {}, f"{self._path}{name}.")

    def _wrong(self, name: str, expected: str) -> ApiError:
        found = json.dumps(self.get(name))
        found = found if len(found) <= 40 else f"{found[:37]}..."
        return bad_field(self._path + name, f"is {found}: it must be {expected}")


def _bounds(least: float, most: float) -> str:
    if most < math.inf:
        return f" from {least} to {most}"
    return f", {least} or more" if least > -math.inf else ""
