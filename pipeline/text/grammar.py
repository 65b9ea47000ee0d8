"""Writing and validating grammars, in llguidance's Lark syntax. `compute/grammar.py` runs them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from deltafin_pipe.readers.util.errors import InputError
from deltafin_pipe.text.messages import check_json

MAX_SCHEMA_BYTES = 250_000

# One spelling of whitespace: a model cannot loop on it, and more of the tokens are forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Mapping[str, Any]) -> str:
    """The Lark expression for a JSON value that matches the schema."""
    return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT})}"


def check_schema(schema: Mapping[str, Any], field: str) -> None:
    check_json(schema, field)
    check_size(schema, field)
    check_grammar(f"start: {json_rule(schema)}", field)


def check_size(value: object, field: str) -> None:
    if (size := json_size(value)) > MAX_SCHEMA_BYTES:
        raise InputError(
            f"{field} has {size:,} bytes of JSON schema, and at most {MAX_SCHEMA_BYTES:,} can be "
            "enforced: shorten it"
        )


def json_size(value: object) -> int:
    return len(json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode())


def check_grammar(source: str, field: str) -> None:
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(source)
    if failed:
        # llguidance adds a position in the grammar and an excerpt, which the user did not write.
        reason = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", messages[0])
        reason = " ".join(re.split(r"\n *\d+ \|", reason)[0].split())[:300]
        raise InputError(f"{field} cannot be enforced ({reason}): change or remove that part")
