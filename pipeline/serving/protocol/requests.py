"""The body of a completion request, checked. Messages and tools are left to the chat formats."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from deltafin_pipe.compute.sampling import Sampling
from deltafin_pipe.engine.engine import Prompt
from deltafin_pipe.serving.protocol.errors import bad_field
from deltafin_pipe.serving.protocol.fields import Fields
from deltafin_pipe.text import ChatOptions

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MOST_CHOICES = 128

_COMPLETION_TOKENS = 16  # OpenAI's default for a raw prompt, which has no natural end
_MOST_LOGPROBS = 20
_LARGEST = 2**64 - 1
_MOST_STOPS, _LONGEST_STOP = 64, 1000
_EFFORTS = {
    "none": "off",
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "max",
    "max": "max",
}
# Fields of OpenAI's API and of other servers that would change the answer, with the values at
# which they would not. Null and empty values change nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "repeat_penalty": (1,),
    "typical_p": (1,),
    "min_tokens": (0,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "continue_final_message": (False,),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    **dict.fromkeys(("logit_bias", "suffix", "functions", "audio", "moderation"), ()),
    **dict.fromkeys(("web_search_options", "stop_token_ids", "chat_template", "grammar"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("structured_outputs", "json_schema"), ()),
}


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """What the command line says of every request."""

    max_tokens: int | None = None  # also a ceiling
    sampling: Sampling = field(default_factory=Sampling)
    thinking: str = "max"  # or off, low, high


@dataclass(frozen=True, kw_only=True)
class Request:
    prompts: list[Prompt]
    n: int  # choices for each prompt
    chat: ChatOptions | None
    max_tokens: int | None
    sampling: Sampling
    stop: list[str]
    ignore_eos: bool
    logprobs: int | None
    echo: bool
    one_call: bool  # at most one tool call in a reply
    stream: bool
    stream_usage: bool

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n


def read_request(route: str, body: Mapping[str, Any], defaults: Defaults) -> Request:
    fields, is_chat = Fields(body), route == CHAT
    for name, harmless in _UNSUPPORTED.items():
        if fields.get(name) not in (None, "", [], {}, *harmless):
            remedy = "use tools" if name.startswith("function") else "leave it out"
            raise bad_field(name, f"is not supported: {remedy}", "unsupported_parameter")
    asked = fields.whole("max_completion_tokens", 1) or fields.whole("max_tokens", 1)
    limits = (asked or (None if is_chat else _COMPLETION_TOKENS), defaults.max_tokens)
    request = Request(
        prompts=[_messages(fields)] if is_chat else _prompts(fields),
        n=fields.whole("n", 1, MOST_CHOICES) or 1,
        chat=_chat_options(fields, defaults.thinking) if is_chat else None,
        max_tokens=min(filter(None, limits), default=None),
        sampling=_sampling(fields, defaults.sampling),
        stop=_stop(fields.get("stop")),
        ignore_eos=fields.flag("ignore_eos"),
        logprobs=_chat_logprobs(fields) if is_chat else _completion_logprobs(fields),
        echo=fields.flag("echo"),
        one_call=not fields.flag("parallel_tool_calls", True),
        stream=fields.flag("stream"),
        stream_usage=fields.inner("stream_options").flag("include_usage"),
    )
    if request.echo and (is_chat or request.logprobs is not None):
        problem = f"is supported only on {COMPLETIONS}, without logprobs: leave it out"
        raise bad_field("echo", problem, "unsupported_parameter")
    if request.choices > MOST_CHOICES:
        raise bad_field("prompt", f"asks for more than {MOST_CHOICES} choices: split the request")
    return request


def _messages(fields: Fields) -> Prompt:
    messages = fields.get("messages")
    if not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
        example = '[{"role": "user", "content": "Hello"}]'
        raise bad_field("messages", f"must be a list of at least one message, like {example}")
    return messages


def _prompts(fields: Fields) -> list[Prompt]:
    for name in ("tools", "response_format"):
        if fields.get(name) not in (None, [], {"type": "text"}):
            raise bad_field(name, f"needs messages: use {CHAT}", "unsupported_parameter")
    prompt = fields.get("prompt")
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts: list[Prompt] = prompt if several else [prompt]
    for one in prompts:
        are_ids = isinstance(one, list) and all(type(token) is int for token in one)
        if not (isinstance(one, str) or are_ids):
            raise bad_field("prompt", "must be a string, a list of token ids, or a list of those")
        if not one:
            raise bad_field("prompt", "is empty: give at least one token")
    return prompts


def _chat_options(fields: Fields, default: str) -> ChatOptions:
    # Moonshot's clients and Qwen's have switches of their own.
    switch = fields.inner("thinking").choice("type", {"enabled": "on", "disabled": "off"})
    template = fields.inner("chat_template_kwargs")
    for name in ("thinking", "enable_thinking"):
        if template.get(name) is not None:
            switch = "on" if template.flag(name) else "off"
    if switch == "on" and default == "off":
        default = "max"
    level = fields.choice("reasoning_effort", _EFFORTS) or default
    thinking = "off" not in (switch, level)
    return ChatOptions(
        thinking=thinking,
        thinking_effort=level if thinking else None,
        tools=fields.get("tools"),
        tool_choice=fields.get("tool_choice"),
        response_format=fields.get("response_format"),
    )


def _sampling(fields: Fields, default: Sampling) -> Sampling:
    top_k, seed = fields.whole("top_k", -1, _LARGEST), fields.whole("seed", -_LARGEST, _LARGEST)
    return Sampling(
        temperature=fields.number("temperature", 0, 2, default.temperature),
        top_p=fields.number("top_p", 0, 1, default.top_p),
        top_k=default.top_k if top_k is None else max(top_k, 0),
        min_p=fields.number("min_p", 0, 1, default.min_p),
        seed=default.seed if seed is None else seed,
    )


def _stop(value: object) -> list[str]:
    stops: list[Any] = [] if value is None else value if isinstance(value, list) else [value]
    if len(stops) > _MOST_STOPS or not all(
        isinstance(stop, str) and len(stop) <= _LONGEST_STOP for stop in stops
    ):
        limits = f"{_MOST_STOPS} strings of up to {_LONGEST_STOP:,} characters"
        raise bad_field("stop", f"must be a string, or a list of up to {limits}")
    return [stop for stop in stops if stop]


def _chat_logprobs(fields: Fields) -> int | None:
    top = fields.whole("top_logprobs", 0, _MOST_LOGPROBS)
    if fields.flag("logprobs"):
        return top or 0
    if top:
        raise bad_field("top_logprobs", "needs logprobs: set that to true")
    return None


def _completion_logprobs(fields: Fields) -> int | None:
    if isinstance(wanted := fields.get("logprobs"), bool):
        return 0 if wanted else None
    return fields.whole("logprobs", 0, _MOST_LOGPROBS)
