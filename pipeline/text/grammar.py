"""The grammars of JSON answers and tool calls, and their limits. `compute/grammar.py` runs them."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from deltafin_pipe.text.any_order import MOST_UNORDERED, json_rule, may_hold_objects, members_rule
from deltafin_pipe.text.checks import mended_json
from deltafin_pipe.text.lark import Lark, Unenforceable, literal
from deltafin_pipe.text.messages import compact_json
from deltafin_pipe.text.tools import FLAT_KEYWORDS, Schema, Tool, lists_its_members
from deltafin_pipe.text.vocabulary import Vocabulary
from deltafin_pipe.util.errors import InputError

MAX_SCHEMA_BYTES = 250_000

# llguidance stalls on a keyword with more entries than this, or gives up during the reply.
_WIDE_KEYWORDS = ("properties", "required", "prefixItems", "anyOf", "oneOf", "allOf")
_MAX_ENTRIES = dict.fromkeys(_WIDE_KEYWORDS, 400) | {"patternProperties": 20, "pattern": 2_000}
# llguidance follows references recursively. Some 4,000 levels overflow its stack, which is fatal.
_MAX_LEVELS = 1_500
_REMEMBERED_BYTES = 8_000  # Of a grammar whose validation is cached.

_TAG_TEXT = r'[^<>"\s]([^<>"\n]*[^<>"\s])?'  # What may stand as an argument's name in a tag.
_WRAPPER_KEYS = ("schema", "json_schema", "function", "parameters", "input_schema")


@dataclass(frozen=True)
class ArgumentTags:
    """The markup around one argument, in formats that tag each argument instead of writing JSON.

    `opening` takes a Lark expression for the key, and the JSON types that the value may have. It
    returns the expression for the opening tag. If the tags are ordinary text, `next_tags` is a
    pattern for the beginning of those that may follow `closing`.
    """

    opening: Callable[[str, Iterable[str]], str]
    closing: str
    next_tags: str = ""


def json_answer(lark: Lark, schema: Schema) -> str:
    """Members keep the schema's order where they can, since its author may count on that."""
    return _json(lark, schema, schema, keeps_order=True)


def json_arguments(lark: Lark, tool: Tool) -> str:
    schema = _arguments_schema(tool)
    return _json(lark, schema, schema)


def call_object(lark: Lark, tool: Tool) -> str:
    """A call as JSON, with its name first."""
    head = literal(f'{{"name": {compact_json(tool.name)}, "arguments": ')
    return f'{head} {json_arguments(lark, tool)} "}}"'


def tagged_arguments(lark: Lark, tool: Tool, tags: ArgumentTags) -> str:
    """A tag for each argument. A string is bare text, but JSON if it has a pattern or a limit."""
    schema = tool.parameters
    is_open = not tool.strict and schema.get("additionalProperties") is not False
    if not tool.enforced or (is_open and not schema.get("properties")):
        return f"({tags.opening(f'/{_TAG_TEXT}/', ())} {_tagged_text(lark, tags)})*"
    _check_schema(lark.vocabulary, _arguments_schema(tool))
    if others := (schema.keys() - FLAT_KEYWORDS) | (set(tool.required) - tool.properties.keys()):
        raise Unenforceable(f"this model's format has no way to hold it to {min(others)!r}")
    members = {
        key: _tagged_argument(lark, tool, key, tags)
        for key, value in tool.properties.items()
        if value is not False
    }
    if len(members) <= MOST_UNORDERED:
        return members_rule(lark, members, tool.required)
    return " ".join(rule + "?" * (key not in tool.required) for key, rule in members.items())


def _arguments_schema(tool: Tool) -> Schema:
    schema = dict(tool.parameters) if tool.enforced else {}
    if schema.get("type", "object") != "object":
        raise Unenforceable("its type is not object")
    if tool.strict and (not schema or lists_its_members(schema)):
        schema.setdefault("additionalProperties", False)  # As in the formats with tags.
    return schema | {"type": "object"}


def _tagged_argument(lark: Lark, tool: Tool, key: str, tags: ArgumentTags) -> str:
    if not re.fullmatch(_TAG_TEXT, key):
        raise Unenforceable(f"the name {key!r} cannot be written in this model's format")
    kinds, is_plain_text, choices = tool.value_type(key)
    name, closing = literal(key), lark.markup(tags.closing)
    if not is_plain_text:
        value = _json(lark, tool.properties[key], tool.parameters)
        return lark.rule(f"{tags.opening(name, kinds)} {value} {closing}")
    if choices:
        text = lark.either(f"{literal(choice)} {closing}" for choice in choices)
    else:
        text = _tagged_text(lark, tags)
    null = [f'{tags.opening(name, ["null"])} "null" {closing}'] if "null" in kinds else []
    return lark.either([f"{tags.opening(name, ['string'])} {text}", *null])


def _tagged_text(lark: Lark, tags: ArgumentTags) -> str:
    """A value may itself contain the closing tag, so the grammar lets text go on after one."""
    more = lark.text_then(tags.closing, unlike=tags.next_tags)
    return lark.rule(f"{lark.text_then(tags.closing)} ({more})*")


def _json(lark: Lark, part: Any, root: Schema, keeps_order: bool = False) -> str:
    def write(lark: Lark) -> str:
        return json_rule(lark, part, root, keeps_order)

    if part is root:
        _check_schema(lark.vocabulary, root)
    if may_hold_objects(part):
        # Our own rules fail on an optional member that nothing matches. llguidance's leave it out.
        with suppress(Unenforceable):
            check_grammar(lark.vocabulary, write)
            return write(lark)
    return lark.json(part, root)


def _check_schema(vocabulary: Vocabulary, schema: Schema) -> None:
    _check_shape(schema)
    check_grammar(vocabulary, lambda lark: lark.json(schema, schema))


def check_grammar(vocabulary: Vocabulary, write: Callable[[Lark], str]) -> str:
    """Builds and validates a grammar, or raises Unenforceable. `write` returns the start rule."""
    lark = Lark(vocabulary)
    source = lark.source(write(lark))
    find = _remembered_fault if len(source) <= _REMEMBERED_BYTES else _fault
    if (reason := find(source)) is not None:
        raise Unenforceable(reason)
    return source


def _fault(source: str) -> str | None:
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(source)
    if not failed:
        return None
    # llguidance adds a position in the grammar and an excerpt, which the user did not write.
    reason = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", messages[0])
    return " ".join(re.split(r"\n *\d+ \|", reason)[0].split())[:300]


# Each tool is checked alone and again among the others, and an agent sends it with every turn.
_remembered_fault = functools.lru_cache(maxsize=1024)(_fault)


def checked_grammar(vocabulary: Vocabulary, write: Callable[[Lark], str], field: str) -> str:
    """As `check_grammar`, with an error that names the request's field."""
    try:
        return check_grammar(vocabulary, write)
    except Unenforceable as error:
        raise InputError(f"{field} cannot be enforced ({error}): simplify it") from None


def schema_grammar(vocabulary: Vocabulary, schema: Schema, field: str) -> str:
    schema = mended_json(schema, field)
    check_size(schema, field)
    # Unknown keywords constrain nothing, so a schema in a wrapper would silently allow any JSON.
    if not schema.keys() & {"properties", "items", "$ref", "anyOf", "oneOf", "allOf"}:
        for key in _WRAPPER_KEYS:
            if isinstance(schema.get(key), Mapping):
                raise InputError(f"{field} wraps its schema in {key!r}: give the schema itself")
    return checked_grammar(vocabulary, lambda lark: json_answer(lark, schema), field)


def check_size(schemas: object, field: str) -> None:
    if (size := json_size(schemas)) > MAX_SCHEMA_BYTES:
        raise InputError(
            f"{field} has {size:,} bytes of JSON schema, and at most {MAX_SCHEMA_BYTES:,} can be "
            "enforced: shorten it"
        )


def json_size(value: object) -> int:
    return len(json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode())


def _check_shape(schema: Schema) -> None:
    """Raises Unenforceable if the schema is too wide or too deep for llguidance."""
    targets, deepest = set(), 0
    waiting: list[tuple[object, int]] = [(schema, 1)]
    while waiting:
        value, depth = waiting.pop()
        if isinstance(value, list | tuple):
            waiting += [(item, depth + 1) for item in value]
        elif isinstance(value, Mapping):
            waiting += [(item, depth + 1) for item in value.values()]
            for keyword, most in _MAX_ENTRIES.items():
                if isinstance(entries := value.get(keyword), Sized) and len(entries) > most:
                    raise Unenforceable(f"the length of {keyword!r} is more than {most:,}")
            if isinstance(target := value.get("$ref"), str):
                targets.add(target)
                deepest = max(deepest, depth)
    if len(targets) * deepest > _MAX_LEVELS:
        raise Unenforceable(f"its references could nest more than {_MAX_LEVELS:,} levels deep")
