"""Kimi K2.5 and K2.6: K2's format, with the tools declared in TypeScript.

Moonshot's tokenizer code writes those declarations, and hands them to the template.
"""

import json
from collections.abc import Mapping
from typing import Any

from deltafin_pipe.text.any_order import reordered
from deltafin_pipe.text.formats.base import ModelText
from deltafin_pipe.text.formats.kimi_k2 import KimiK2Format
from deltafin_pipe.text.formats.typescript import INDENT, TypeScript, comment, is_required
from deltafin_pipe.text.messages import Tools, compact_json
from deltafin_pipe.text.options import ChatOptions
from deltafin_pipe.text.tools import Schema, properties_of, resolved

_VARIABLE = "tools_ts_str"
_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "array": ("maxItems", "minItems"),
    **dict.fromkeys(("number", "integer"), ("maximum", "minimum")),
}


class KimiK25Format(KimiK2Format):
    @classmethod
    def matches(cls, model: ModelText) -> bool:
        return super().matches(model) and _VARIABLE in model.tool_template

    @property
    def card_sampling(self) -> dict[str, Any]:
        return {"temperature": 1.0, "top_p": 0.95}

    def _variables(self, tools: Tools | None, options: ChatOptions) -> dict[str, Any]:
        functions = json.loads(json.dumps([t["function"] for t in tools or ()], sort_keys=True))
        body = "".join(f"{_declaration(function)}\n" for function in functions)
        declared = body and f"# Tools\n\n## functions\nnamespace functions {{\n{body}}}\n"
        return super()._variables(tools, options) | {_VARIABLE: declared}

    def _as_shown(self, parameters: Schema) -> Schema:
        return reordered(parameters, _in_order)


def _in_order(schema: Schema) -> list[str]:
    return sorted(properties_of(schema), key=lambda key: (not is_required(key, schema), key))


def _declaration(function: Schema) -> str:
    root = given if isinstance(given := function.get("parameters"), Mapping) else {}
    types = _Types(root)
    arguments = types.type({"type": "object", **root})
    interfaces = ""
    for reference in types.references:  # The list grows as they are written.
        target = resolved(reference, root)
        if reference == "#":
            interfaces, arguments = f"interface parameters {arguments}\n{interfaces}", "parameters"
        else:
            interfaces += f"{comment(target)}interface {_name(reference)} {types.type(target)}\n"
    return f"{interfaces}{comment(function)}type {function['name']} = (_: {arguments}) => any;"


def _name(reference: str) -> str:
    return "parameters" if reference == "#" else reference.rpartition("/")[2]


class _Types(TypeScript):
    def __init__(self, root: Schema) -> None:
        super().__init__(root)
        defined = given if isinstance(given := root.get("$defs"), Mapping) else {}
        self.references = [f"#/$defs/{name}" for name in defined]

    def _reference(self, reference: str, indent: str) -> str:
        if reference not in self.references:
            self.references.append(reference)
        return _name(reference)

    def _literal(self, value: object) -> str:
        return f'"{value}"' if isinstance(value, str) else str(value)

    def _object(self, schema: Schema, indent: str) -> str:
        inner, members = indent + INDENT, []
        for key in _in_order(schema):
            value = schema["properties"][key]
            notes = _notes(value, inner)
            if isinstance(value, Mapping) and (default := value.get("default")) is not None:
                shown = default if isinstance(default, int | float) else compact_json(default)
                notes += f"{inner}// Default: {shown}\n"
            name = key + "?" * (not is_required(key, schema))
            members.append(f"{notes}{inner}{name}: {self.type(value, inner)}")
        if (others := schema.get("additionalProperties")) is not None:
            kind = "never" if others is False else self.type(others, inner)
            members.append(f"{inner}[k: string]: {kind}")
        return "{\n" + ",\n".join(members) + f"\n{indent}}}" if members else "{}"

    def _array(self, items: Any, indent: str) -> str:
        inner = indent + INDENT
        if notes := _notes(items, inner):
            return f"Array<\n{notes}{inner}{self.type(items, inner)}\n{indent}>"
        return f"Array<{self.type(items, indent)}>"


def _notes(schema: Any, indent: str) -> str:
    """The comment above a type: its description, and then its limits."""
    if not isinstance(schema, Mapping) or schema.keys() & {"$ref", "anyOf", "enum"}:
        return comment(schema, indent)
    names = _LIMITS.get(str(schema.get("type")), ())
    limits = ", ".join(f"{name}: {schema[name]}" for name in names if name in schema)
    return comment(schema, indent) + (limits and f"{indent}// {limits}\n")
