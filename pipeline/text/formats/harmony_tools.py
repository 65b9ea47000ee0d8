"""Tools for gpt-oss's template, which by itself shows many schemas only as `any`."""

from collections.abc import Mapping
from typing import Any

from deltafin_pipe.text.formats.typescript import INDENT, TypeScript, comment, is_required
from deltafin_pipe.text.messages import compact_json
from deltafin_pipe.text.tools import Schema, Tool, properties_of, resolved

_DEEPEST = 20  # References inside references; deeper ones are shown by name.


def for_template(function: Mapping[str, Any]) -> dict[str, Any]:
    """The function, with each argument's type spelled out.

    The template prints a list of types as it is, and fails without a description.
    """
    given = function.get("parameters")
    tool = Tool(function["name"], given if isinstance(given, Mapping) else {})
    types, description = _Types(tool.parameters), str(function.get("description") or "")
    properties = {key: types.argument(schema) for key, schema in tool.properties.items()}
    if not properties and (whole := types.type(tool.parameters)) not in ("any", "object"):
        description += f"\nIts arguments: {whole}".replace("\n", "\n// ")
    parameters = {"type": "object", "properties": properties, "required": tool.required}
    return {"name": tool.name, "description": description, "parameters": parameters}


class _Types(TypeScript):
    """A referenced type is written out where it first appears, and is named after that."""

    def __init__(self, root: Schema) -> None:
        super().__init__(root)
        self._named = {"#"}
        self._depth = 0

    def argument(self, schema: Any) -> Schema:
        given = schema if isinstance(schema, Mapping) else {}
        shown: dict[str, Any] = {"type": [self.type(schema)]}
        if description := self._described(given).get("description"):
            shown["description"] = str(description)
        if "default" in given:
            default = shown["default"] = given["default"]
            if given.get("enum"):  # The template prints an enum's default without quotes.
                text = default if isinstance(default, str) else compact_json(default)
                shown |= {"enum": given["enum"], "default": text}
        return shown

    def _described(self, schema: Any) -> Any:
        """The schema, or what it refers to if only that has a description."""
        if isinstance(schema, Mapping) and "$ref" in schema and "description" not in schema:
            target = resolved(schema["$ref"], self._root)
            return target if isinstance(target, Mapping) else {}
        return schema

    def _reference(self, reference: str, indent: str) -> str:
        name = "Arguments" if reference == "#" else reference.rpartition("/")[2]
        if reference in self._named or self._depth >= _DEEPEST:
            return name
        self._named.add(reference)
        self._depth += 1
        written = self.type(resolved(reference, self._root), indent)
        self._depth -= 1
        return f"/* {name} */ {written}"

    def _object(self, schema: Schema, indent: str) -> str:
        inner, lines = indent + INDENT, []
        for key, value in properties_of(schema).items():
            has_default = isinstance(value, Mapping) and "default" in value
            default = f" // default: {compact_json(value['default'])}" if has_default else ""
            name = key + "?" * (not is_required(key, schema))
            lines.append(comment(self._described(value), inner))
            lines.append(f"{inner}{name}: {self.type(value, inner)},{default}\n")
        if isinstance(others := schema.get("additionalProperties"), Mapping) and others:
            lines.append(f"{inner}[key: string]: {self.type(others, inner)},\n")
        return f"{{\n{''.join(lines)}{indent}}}" if lines else "object"

    def _array(self, items: Any, indent: str) -> str:
        item = self.type(items, indent)
        return f"({item})[]" if " | " in item or " & " in item else f"{item}[]"
