"""The tools that a reply may call, and what their schemas say about each argument."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote

from deltafin_pipe.text.messages import Tools
from deltafin_pipe.text.options import ChatOptions, tool_choice

Schema = Mapping[str, Any]

# Keywords that do not narrow what is valid.
ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$schema", "$comment", "$defs", "definitions"}
)
FLAT_KEYWORDS = ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}
_MAX_REFERENCES = 4  # For one argument; references may loop.
_KINDS = ("string", "integer", "number", "boolean", "null", "array", "object")
_PYTHON_KINDS = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}


class ValueType(NamedTuple):
    kinds: frozenset[str]  # The allowed JSON types, with integers as "number"; empty allows any.
    is_plain_text: bool  # The value is a string, limited only by `choices`. It may be nullable.
    choices: tuple[str, ...]


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    field: str = ""  # The tool's path in the request, for errors.
    strict: bool = False
    enforced: bool = False  # A grammar makes the tool's arguments match `parameters`.

    @cached_property
    def properties(self) -> Schema:
        return properties_of(self._object)

    @cached_property
    def required(self) -> list[str]:
        given = self._object.get("required")
        return [key for key in given if isinstance(key, str)] if isinstance(given, list) else []

    @property
    def _object(self) -> Schema:
        first, *others = self._alternatives(self.parameters)
        return {} if others else first

    def item_kinds(self, key: str) -> set[str]:
        """The JSON types that the argument's schema names for the items of a list."""
        lists = [b for b in self._alternatives(self.properties.get(key)) if "array" in _kinds(b)]
        items = [item for branch in lists for item in self._alternatives(branch.get("items"))]
        return set[str]().union(*map(_kinds, items))

    def value_type(self, key: str) -> ValueType:
        branches = self._alternatives(self.properties.get(key))
        kinds = [_kinds(branch) for branch in branches]
        known = frozenset[str]().union(*kinds) if all(kinds) else frozenset()
        is_plain = known - {"null"} == {"string"} and all(
            branch.keys() - ANNOTATIONS <= {"type", "enum", "const"} for branch in branches
        )
        listed = [_listed(b) for b, kind in zip(branches, kinds, strict=True) if "string" in kind]
        values = [value for part in listed for value in part] if all(listed) else []
        return ValueType(known, is_plain, tuple(v for v in values if isinstance(v, str)))

    def _alternatives(self, schema: object) -> list[Schema]:
        """The alternatives of a schema, through its unions and references."""
        return list(self._branches(schema, iter(range(_MAX_REFERENCES)))) or [{}]

    def _branches(self, schema: object, budget: Iterator[int]) -> Iterator[Schema]:
        if not isinstance(schema, Mapping):
            yield {}
            return
        keywords = schema.keys() - ANNOTATIONS
        if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
            for branch in schema["anyOf"]:
                yield from self._branches(branch, budget)
        elif keywords == {"$ref"} and next(budget, None) is not None:
            yield from self._branches(resolved(schema["$ref"], self.parameters), budget)
        else:
            yield schema


def callable_tools(options: ChatOptions, more: Tools = ()) -> list[Tool]:
    """The tools that `tool_choice` allows. `more` holds those that messages declared."""
    choice, tools = tool_choice(options), {}
    for n, tool in enumerate([*(options.tools or ()), *more]):
        function = tool["function"]
        name, parameters = function["name"], function.get("parameters")
        if choice.mode != "none" and (choice.names is None or name in choice.names):
            strict = function.get("strict") is True
            tools[name] = Tool(
                name=name,
                parameters=parameters if isinstance(parameters, Mapping) else {},
                field=f"tools[{n}].function",
                strict=strict,
                enforced=strict or choice.mode == "required",
            )
    return list(tools.values())


def properties_of(schema: Schema) -> Schema:
    return given if isinstance(given := schema.get("properties"), Mapping) else {}


def lists_its_members(schema: Schema) -> bool:
    """Whether `properties` names every member that an object's schema mentions."""
    properties, required = schema.get("properties"), schema.get("required") or []
    return (
        isinstance(properties, Mapping)
        and isinstance(required, list)
        and schema.keys() <= FLAT_KEYWORDS
        and all(isinstance(key, str) and key in properties for key in required)
    )


def resolved(reference: object, root: Schema) -> Any:
    """What a `$ref` points to within `root`, or None."""
    first, *steps = str(reference).split("/")
    target: Any = root if first == "#" else None
    for step in (unquote(step).replace("~1", "/").replace("~0", "~") for step in steps):
        if isinstance(target, list):
            target = {str(n): item for n, item in enumerate(target)}
        target = target.get(step) if isinstance(target, Mapping) else None
    return target


def json_kind(value: object) -> str:
    kinds = ((str, "string"), (bool, "boolean"), (int | float, "number"), (dict, "object"))
    other = "null" if value is None else "array"
    return next((name for kind, name in kinds if isinstance(value, kind)), other)


def _listed(schema: Schema) -> list[Any]:
    values = schema.get("enum")
    return [schema["const"]] if "const" in schema else values if isinstance(values, list) else []


def _kinds(schema: Schema) -> set[str]:
    given = schema.get("type")
    names = (str(name).lower() for name in (given if isinstance(given, list) else [given]))
    names = (_PYTHON_KINDS.get(name, name) for name in names)
    declared = {"number" if name == "integer" else name for name in names if name in _KINDS}
    listed = set(map(json_kind, _listed(schema)))
    return declared & listed if declared and listed else declared or listed
