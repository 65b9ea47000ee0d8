"""The body of a Messages request, as a chat."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from deltafin_pipe.serving.protocol.base import Defaults, Request
from deltafin_pipe.serving.protocol.conversation import (
    NOT_TEXT,
    Conversation,
    named_choice,
    schema_format,
)
from deltafin_pipe.serving.protocol.errors import Json, bad_field, unsupported
from deltafin_pipe.serving.protocol.fields import Body, Name, StopStrings, read_body
from deltafin_pipe.serving.protocol.thinking import Effort, thinking_options
from deltafin_pipe.text import ChatOptions

# Claude Code opens its system prompt with this line. It changes with every request, so no prompt
# would ever be found in the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class _Text(Struct, tag="text"):
    text: str


class _Thought(Struct, tag="thinking"):
    thinking: str


class _Redacted(Struct, tag="redacted_thinking"):
    """Encrypted thinking, which only Anthropic can read, so it is ignored."""


class _Image(Struct, tag="image"):
    pass


class _Document(Struct, tag="document"):
    pass


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: Name
    input: Json


class _ResultPart(Struct):
    type: str
    text: str = NOT_TEXT


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_ResultPart] | None = None
    is_error: bool | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct):
    effort: Effort | None = None
    format: _Format | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Text | _Thought | _Redacted | _Image | _Document | _ToolUse | _ToolResult]
    output_config: _OutputConfig | None = None  # a system message can change the effort


class _Tool(Struct):
    name: Name
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Body(Body, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[_Text] = ""
    max_tokens: Annotated[int, Meta(ge=-1)] | None = None
    stop_sequences: StopStrings = field(default_factory=list)
    tools: list[_Tool] = field(default_factory=list)
    tool_choice: _ToolChoice = field(default_factory=_ToolChoice)
    output_config: _OutputConfig = field(default_factory=_OutputConfig)
    output_format: _Format | None = None  # the older place of `output_config.format`


def read_messages(values: Json, defaults: Defaults) -> Request:
    body = read_body(values, _Body)
    wanted = body.output_config.format or body.output_format
    format_field = "output_config.format" if body.output_config.format else "output_format"
    chat = Conversation({"stop": "stop_sequences", "response_format": format_field})
    texts = [body.system] if isinstance(body.system, str) else [b.text for b in body.system]
    if system := "\n\n".join(filter(None, (_BILLING_LINE.sub("", text) for text in texts))):
        chat.say("system", "system", system)
    for number, message in enumerate(body.messages):
        _add_message(chat, message, f"messages[{number}]")
    for number, tool in enumerate(body.tools):
        source = f"tools[{number}]"
        if tool.type not in (None, "custom"):
            raise unsupported(f"{source}.type", "give only tools that have an input_schema")
        chat.add_tool(source, tool.name, tool.description, tool.input_schema, bool(tool.strict))
    return Request(
        **body.shared(defaults, body.max_tokens, preset="model"),
        prompts=[chat.messages],
        chat=ChatOptions(
            **thinking_options(values, defaults, _effort(body)),
            tools=chat.tools or None,
            tool_choice=_tool_choice(body.tool_choice),
            parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
            response_format=schema_format(wanted.schema) if wanted else None,
            continue_final_message=body.messages[-1].role == "assistant",
        ),
        stop=[stop for stop in body.stop_sequences if stop],
        client_names=chat.client_names,
    )


def _effort(body: _Body) -> Effort | None:
    configs = [*(message.output_config for message in reversed(body.messages)), body.output_config]
    return next((config.effort for config in configs if config and config.effort), None)


def _add_message(chat: Conversation, message: _Message, source: str) -> None:
    """System messages stay where they stand: moving one would spoil the prefix cache."""
    blocks = [_Text(message.content)] if isinstance(message.content, str) else message.content
    is_reply = message.role == "assistant"
    texts, has_results = [], False
    for number, block in enumerate(blocks):
        place = f"{source}.content[{number}]"
        match block:
            case _Text():
                texts.append(block.text)
            case _Image() | _Document():
                raise unsupported(f"{place}.type", "this server reads only text")
            case _Thought() if is_reply:
                chat.add_reply(source, reasoning=block.thinking)
            case _ToolUse() if is_reply:
                chat.add_call(source, block.id, block.name, block.input)
            case _ToolResult() if message.role == "user":
                chat.add_result(place, block.tool_use_id, _result_text(block))
                has_results = True
            case _Thought() | _ToolUse() | _ToolResult():
                raise bad_field(f"{place}.type", f"cannot have the role {message.role}: move it")
    if is_reply:
        chat.add_reply(source, "".join(texts))
    elif texts or (message.role == "user" and not has_results):
        chat.say(source, message.role, "\n\n".join(texts))


def _result_text(result: _ToolResult) -> str:
    content = result.content or ""
    text = content if isinstance(content, str) else "\n".join(part.text for part in content)
    return f"Error: {text}" if result.is_error else text


def _tool_choice(choice: _ToolChoice) -> str | Json | None:
    if choice.type != "tool":
        return {"auto": None, "any": "required", "none": "none"}[choice.type]
    if not choice.name:
        raise bad_field("tool_choice.name", "is missing: name the tool")
    return named_choice(choice.name)
