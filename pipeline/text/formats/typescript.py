"""JSON schemas as TypeScript types, which is how gpt-oss and Kimi K2.5 were shown their tools."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from deltafin_pipe.text.messages import compact_json
from deltafin_pipe.text.tools import Schema, properties_of

INDENT = "  "


class TypeScript(ABC):
    """Writes the types of one tool. Schemas come from clients, so any part may be malformed."""

    def __init__(self, root: Schema) -> None:
        self._root = root

    def type(self, schema: Any, indent: str = "") -> str:
        if not isinstance(schema, Mapping):
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._reference(str(schema["$ref"]), indent)
        own = self._own_type(schema, indent)
        for keyword, operator in (("anyOf", " | "), ("oneOf", " | "), ("allOf", " & ")):
            if isinstance(branches := schema.get(keyword), list) and branches:
                joined = operator.join(self.type(branch, indent) for branch in branches)
                return f"{own} & ({joined})" if properties_of(schema) else joined
        return own + " | null" * (schema.get("nullable") is True)

    def _own_type(self, schema: Schema, indent: str) -> str:
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list) and values:
            return " | ".join(map(self._literal, values))
        implied = "object" if "properties" in schema else "array" if "items" in schema else "any"
        kinds = given if isinstance(given := schema.get("type", implied), list) else [given]
        return " | ".join(self._of_kind(str(kind), schema, indent) for kind in kinds) or "any"

    def _of_kind(self, kind: str, schema: Schema, indent: str) -> str:
        if kind == "object":
            return self._object(schema, indent)
        if kind != "array":
            return "number" if kind == "integer" else kind
        if isinstance(items := schema.get("prefixItems", schema.get("items")), list):
            return f"[{', '.join(self.type(item, indent) for item in items)}]"
        return self._array(items, indent)

    def _literal(self, value: object) -> str:
        return compact_json(value)

    @abstractmethod
    def _reference(self, reference: str, indent: str) -> str: ...

    @abstractmethod
    def _object(self, schema: Schema, indent: str) -> str: ...

    @abstractmethod
    def _array(self, items: Any, indent: str) -> str: ...


def is_required(key: str, schema: Schema) -> bool:
    return isinstance(required := schema.get("required"), list) and key in required


def comment(schema: Any, indent: str = "") -> str:
    """The schema's description, as whole lines."""
    text = schema.get("description") if isinstance(schema, Mapping) else None
    lines = str(text).split("\n") if text else ()
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)
