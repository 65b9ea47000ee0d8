"""Chat prompts that are rendered as one string, usually by the checkpoint's Jinja template.

In that string, a control token that the template wrote looks the same as one that a user typed. So
each control token's spelling in the request is replaced by a placeholder before rendering, and is
restored as ordinary text once the string has been split at the template's control tokens.
"""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from deltafin_pipe.text.formats.base import ChatFormat
from deltafin_pipe.text.formats.jinja import render
from deltafin_pipe.text.messages import Message, PastCall, Tools, compact_json
from deltafin_pipe.text.options import ChatOptions, answer_schema, nearest_effort, tool_choice
from deltafin_pipe.text.vocabulary import Vocabulary
from deltafin_pipe.util.errors import InputError

Turn = dict[str, Any]  # A message as a template takes it.


class _Mask:
    """Replaces control tokens' spellings with placeholders, and restores them.

    A placeholder is random letters and digits, so no Jinja filter escapes it and no request can
    guess it.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tag = f"z{os.urandom(16).hex()}"
        self.cut = f"y{os.urandom(16).hex()}"  # Marks where a partial message ends.

    def hide(self, value: Any) -> Any:
        if isinstance(value, str):
            controls, pattern = self._vocabulary.controls, self._vocabulary.control_pattern
            return pattern.sub(lambda match: f"{self._tag}{controls[match[0]]}z", value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list | tuple) else value

    def show(self, text: str) -> str:
        spellings = self._vocabulary.spellings
        first, *others = text.split(self._tag)
        parts = (other.partition("z") for other in others)
        return first + "".join(spellings[int(token)] + rest for token, _, rest in parts)


class TemplateFormat(ChatFormat):
    tags_arguments: ClassVar[bool] = False  # A call has a tag for each argument, instead of JSON.

    def encode(self, messages: Sequence[Message], options: ChatOptions) -> list[int]:
        self._check_request(messages, options)
        mask, last = _Mask(self._vocabulary), messages[-1]
        turns = mask.hide(self._turns(messages, options))
        if last.partial:
            turns[-1]["reasoning_content" if last.is_thinking else "content"] += mask.cut
        tools = options.tools if options.tools and tool_choice(options).mode != "none" else None
        text = self._render(turns, mask.hide(tools), options)
        if last.partial:
            text, found, _ = text.partition(mask.cut)
            if not found:
                raise InputError(
                    f"{last.field} cannot be continued, since the model's chat template leaves "
                    "it out: give it content"
                )
        return self._vocabulary.encode_markup(text, mask.show)

    def _render(self, turns: list[Turn], tools: Tools | None, options: ChatOptions) -> str:
        """Renders masked turns and tools. Markup that a subclass adds becomes control tokens."""
        model = self._model
        if not model.template:
            raise InputError(f"{model.folder} has no chat template: give a raw prompt instead")
        for turn in turns:
            if "reasoning_content" in turn:  # Transformers gives templates both names.
                turn["thinking"] = turn["reasoning_content"]
        variables = {
            **model.named_tokens,
            "messages": turns,
            "tools": tools,
            "documents": None,
            "add_generation_prompt": options.add_generation_prompt,
            **self._variables(tools, options),
        }
        if (keeps := options.preserve_thinking) is not None:
            variables |= {"preserve_thinking": keeps, "clear_thinking": not keeps}
        return render(model.tool_template if tools else model.template, model.folder, variables)

    def _variables(self, tools: Tools | None, options: ChatOptions) -> dict[str, Any]:
        """The template's variables for thinking, whose names differ between families."""
        variables: dict[str, Any] = {"enable_thinking": options.thinking}
        effort = options.thinking_effort if options.thinking else "minimal"
        if self._efforts and effort is not None:
            variables["reasoning_effort"] = nearest_effort(effort, self._efforts)
        return variables

    @property
    def _efforts(self) -> Sequence[str]:
        """The values of the template's `reasoning_effort`."""
        return ()

    @property
    def _takes_tools(self) -> bool:
        return self._mentions("tools")

    @property
    def _takes_calls(self) -> bool:
        return self._mentions("tool_calls")

    def _mentions(self, variable: str) -> bool:
        return re.search(rf"\b{variable}\b", self._model.tool_template) is not None

    def _check_request(self, messages: Sequence[Message], options: ChatOptions) -> None:
        if options.tools and tool_choice(options).mode != "none" and not self._takes_tools:
            raise InputError("tools are not supported by this model's chat template: omit them")
        offered = {tool["function"]["name"] for tool in options.tools or ()}
        for message in messages:
            if not {tool["function"]["name"] for tool in message.tools} <= offered:
                raise InputError(f"{message.field}.tools needs Kimi K3: use the request's tools")
            if message.calls and not self._takes_calls:
                raise InputError(
                    f"{message.field}.tool_calls is not supported by this model: omit it"
                )

    def _turns(self, messages: Sequence[Message], options: ChatOptions) -> list[Turn]:
        turns: list[Turn] = []
        for turn in (self._turn(m) for m in messages if not m.tools or any(m.parts)):
            if turn["role"] != "system" or not turns or self._keeps_system_in_place:
                turns.append(turn)
            elif turns[-1]["role"] == "system":
                turns[-1]["content"] += "\n\n" + turn["content"]
            else:  # The template would drop a later system message, or move it into the prefix.
                turns.append(turn | {"role": "user"})
        user_turns = [turn for turn in turns if turn["role"] == "user"]
        if (schema := answer_schema(options)) is not None and user_turns:
            # The grammar enforces the schema, but the model can read it only in the prompt.
            user_turns[-1]["content"] += (
                f"\n\nAnswer in JSON with this schema:\n{compact_json(schema)}"
            )
        return turns

    def _turn(self, message: Message) -> Turn:
        given = {
            "name": message.name,
            "reasoning_content": message.reasoning,
            "tool_call_id": message.call_id,
            "tool_calls": [self._past_call(call) for call in message.calls],
        }
        content = {"role": message.role, "content": "".join(message.parts)}
        return content | {key: value for key, value in given.items() if value}

    def _past_call(self, call: PastCall) -> dict[str, Any]:
        # Prefer the model's original text, but most templates would encode a string as JSON again.
        takes_text = re.search(r"arguments(['\"]\])? is string", self._model.tool_template)
        arguments: object = call.arguments
        if call.arguments is None and self.tags_arguments:
            # Clients send back truncated calls. Refusing one would end their conversation.
            arguments = {"arguments": call.spelling}
        elif call.arguments is None or (call.spelling and takes_text and not self.tags_arguments):
            arguments = call.spelling
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    @cached_property
    def _keeps_system_in_place(self) -> bool:
        roles = ("system", "user", "assistant", "system", "user")
        turns = [{"role": role, "content": f"probe{n}"} for n, role in enumerate(roles)]
        try:
            text = self._render(turns, None, ChatOptions())
        except InputError:
            return False
        return text.find("probe3") > text.find("probe2")


def arguments_text(call: Mapping[str, Any]) -> str:
    """A past call's arguments, as JSON text."""
    arguments = call["function"]["arguments"]
    return arguments if isinstance(arguments, str) else compact_json(arguments)
