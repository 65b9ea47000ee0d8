"""The body of a Responses request, as a chat. Nothing is stored, so clients send the history."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct, field

from deltafin_pipe.serving.protocol.base import Defaults, Request
from deltafin_pipe.serving.protocol.bodies import convert
from deltafin_pipe.serving.protocol.conversation import NOT_TEXT, Conversation, schema_format
from deltafin_pipe.serving.protocol.errors import Json, bad_field, unsupported
from deltafin_pipe.serving.protocol.fields import Body, Name, TopLogprobs, read_body
from deltafin_pipe.serving.protocol.responses.tools import (
    Tool,
    add_tools,
    check_distinct,
    tool_choice,
)
from deltafin_pipe.serving.protocol.thinking import thinking_options
from deltafin_pipe.text import ChatOptions

_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "temperature", "top_p"),
    *("tools", "tool_choice", "parallel_tool_calls"),
)


class Extras(NamedTuple):
    tools: dict[str, Tool]  # by the names that the model calls
    echoed: Json  # the fields that a response repeats from its request


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[_Part]


class _Reasoning(Struct):
    content: list[_Part] = field(default_factory=list)
    summary: list[_Part] = field(default_factory=list)


class _Call(Struct):
    call_id: str
    name: Name
    namespace: str | None = None
    arguments: str = ""
    input: str = ""  # of a custom tool


class _Output(Struct):
    call_id: str
    output: str | list[_Part]


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None


class _TextSettings(Struct):
    format: _Format | None = None


class _Body(Body, kw_only=True):
    input: str | Annotated[list[Json], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: list[Json] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: _TextSettings = field(default_factory=_TextSettings)
    continue_final_message: bool = False
    include: list[str] = field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    metadata: dict[str, str] = field(default_factory=dict)
    background: bool = False
    prompt: Json | None = None


def read_responses(values: Json, defaults: Defaults) -> Request:
    body = read_body(values, _Body)
    for name in ("background", "prompt"):  # both need a server that stores things
        if getattr(body, name):
            raise unsupported(name)
    chat = Conversation({"messages": "input", "response_format": "text.format"})
    if body.instructions:
        chat.say("instructions", "system", body.instructions)
    if isinstance(body.input, str):
        chat.say("input", "user", body.input)
    else:
        for number, item in enumerate(body.input):
            _add_item(chat, item, f"input[{number}]")
    tools = add_tools(chat, body.tools)
    check_distinct(chat)
    wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    return Request(
        **body.shared(defaults, body.max_output_tokens, preset="model"),
        prompts=[chat.messages],
        chat=ChatOptions(
            **thinking_options(values, defaults),
            tools=chat.tools or None,
            tool_choice=tool_choice(body.tool_choice),
            parallel_tool_calls=body.parallel_tool_calls,
            response_format=_response_format(body.text.format),
            continue_final_message=body.continue_final_message,
        ),
        logprobs=body.top_logprobs if wants_logprobs else None,
        client_names=chat.client_names,
        extras=Extras(tools, {name: getattr(body, name) for name in _ECHOED}),
    )


def _add_item(chat: Conversation, item: Json, source: str) -> None:
    match kind := item.get("type") or "message":
        case "message":
            message = convert(item, _Message, source)
            texts = _texts(message.content, f"{source}.content")
            if message.role == "assistant":
                chat.add_reply(source, "".join(texts))
            else:
                chat.say(source, message.role, "\n\n".join(texts))
        case "reasoning":
            thought = convert(item, _Reasoning, source)
            parts = thought.content or thought.summary
            chat.add_reply(source, reasoning="".join(part.text or "" for part in parts))
        case "function_call" | "custom_tool_call":
            call = convert(item, _Call, source)
            arguments = call.arguments if kind == "function_call" else {"input": call.input}
            chat.add_call(source, call.call_id, Tool(call.name, call.namespace).function, arguments)
        case "function_call_output" | "custom_tool_call_output":
            result = convert(item, _Output, source)
            if not isinstance(text := result.output, str):
                text = "\n".join(NOT_TEXT if part.text is None else part.text for part in text)
            chat.add_result(source, result.call_id, text)
        case "item_reference":
            raise unsupported(f"{source}.type", "nothing is stored, so send the item itself")
        case _:
            raise unsupported(f"{source}.type", "send messages, reasoning, calls and their outputs")


def _texts(content: str | list[_Part], path: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    for number, part in enumerate(content):
        if part.text is None and part.refusal is None:
            raise unsupported(f"{path}[{number}].type", "this server reads only text")
    return [part.text or part.refusal or "" for part in content]


def _response_format(wanted: _Format | None) -> Json | None:
    if wanted is None or wanted.type != "json_schema":
        return {"type": wanted.type} if wanted else None
    if wanted.schema is None:
        raise bad_field("text.format.schema", "is missing: add it")
    return schema_format(wanted.schema)
