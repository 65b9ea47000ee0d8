"""The many fields with which clients ask for thinking. Every chat route takes them all."""

from collections.abc import Iterable
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct, field

from deltafin_pipe.serving.protocol.base import Defaults
from deltafin_pipe.serving.protocol.bodies import convert
from deltafin_pipe.serving.protocol.errors import Json, unsupported

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Budget = Annotated[int, Meta(ge=-1)]  # -1 sets no limit

_T = TypeVar("_T")


class _Thinking(Struct):
    """Anthropic's field, with what Moonshot and Z.ai have added to it."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"] | None = None
    effort: Effort | None = None
    budget_tokens: _Budget | None = None
    clear_thinking: bool | None = None


class _Reasoning(Struct):
    """The Responses API's field, with what OpenRouter has added to it."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: _Budget | None = None


class _TemplateArguments(Struct):
    thinking: bool | None = None
    enable_thinking: bool | None = None
    thinking_effort: Effort | None = None
    reasoning_effort: Effort | None = None
    preserve_thinking: bool | None = None
    clear_thinking: bool | None = None
    thinking_budget: _Budget | None = None


class _Fields(Struct):
    reasoning_effort: Effort | None = None
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    thinking: _Thinking = field(default_factory=_Thinking)
    enable_thinking: bool | None = None
    chat_template_kwargs: Json = field(default_factory=dict)
    thinking_budget: _Budget | None = None
    thinking_budget_tokens: _Budget | None = None
    thinking_token_budget: _Budget | None = None
    reasoning_budget: _Budget | None = None
    reasoning_budget_tokens: _Budget | None = None


def budget_field(values: Json) -> str | None:
    """The name of a top-level field that sets a budget, if the request has one."""
    names = (name for name in _Fields.__struct_fields__ if "budget" in name)
    return next((name for name in names if values.get(name) not in (None, -1)), None)


def thinking_options(values: Json, defaults: Defaults, own_effort: Effort | None = None) -> Json:
    """The arguments of `ChatOptions` for thinking. The chat format picks its nearest level.

    If a request sets several of these fields, the earliest in `switches`, `budgets` or `efforts`
    wins. `own_effort` comes from a field that only one API has.
    """
    body = convert(values, _Fields)
    for name, value in body.chat_template_kwargs.items():
        if value is not None and name not in _TemplateArguments.__struct_fields__:
            raise unsupported(f"chat_template_kwargs.{name[:40]}")
    template = convert(body.chat_template_kwargs, _TemplateArguments, "chat_template_kwargs")
    switches = (
        template.enable_thinking,
        template.thinking,
        body.thinking.type and body.thinking.type in ("enabled", "adaptive"),
        body.enable_thinking,
        body.reasoning.enabled,
    )
    budgets = (
        *(body.thinking.budget_tokens, body.reasoning.max_tokens, template.thinking_budget),
        *(body.thinking_budget, body.thinking_budget_tokens, body.thinking_token_budget),
        *(body.reasoning_budget, body.reasoning_budget_tokens),
    )
    budget = _first(budgets)
    limits = [n for n in (budget, defaults.thinking_budget) if n is not None and n >= 0]
    efforts = (
        body.thinking.effort,
        own_effort,
        template.thinking_effort,
        template.reasoning_effort,
        body.reasoning_effort,
        body.reasoning.effort,
        _budget_effort(budget),
    )
    clears = _first([template.clear_thinking, body.thinking.clear_thinking])
    switch = _first(switches)
    usual = "max" if switch and defaults.thinking == "off" else defaults.thinking
    level = _first(efforts) or usual
    thinks = switch is not False and level not in ("none", "off")
    return {
        "thinking": thinks,
        "thinking_effort": level if thinks else None,
        "thinking_budget": min(limits, default=None),
        "preserve_thinking": template.preserve_thinking if clears is None else not clears,
    }


def _budget_effort(budget: int | None) -> Effort | None:
    """An effort to suit the budget. The model is told its effort, and never its budget."""
    if budget is None or budget < 0:
        return None
    return "low" if budget < 4096 else "high" if budget < 16384 else "max"


def _first(values: Iterable[_T | None]) -> _T | None:
    return next((value for value in values if value is not None), None)
