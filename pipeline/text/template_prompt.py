"""Chat prompts from a checkpoint's Jinja template, rendered in a sandbox.

A template yields one string, in which its own control tokens and a user's spelling of them look
alike. So each spelling in the request is swapped for a stand-in before rendering, and swapped back
once the string has been cut at the template's control tokens.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from deltafin_pipe.readers.util.errors import InputError, ModelError
from deltafin_pipe.readers.util.textfiles import read_text
from deltafin_pipe.text.messages import Message, PastCall, compact_json
from deltafin_pipe.text.options import ChatOptions
from deltafin_pipe.text.reply import ReplyParser
from deltafin_pipe.text.template_reply import CALL, CALL_LIST, END_THINK, THINK, TemplateReplyParser
from deltafin_pipe.text.vocabulary import JsonVocabulary

if TYPE_CHECKING:
    import jinja2


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """The spellings that tokenizer_config.json gives for `eos_token` and its like."""
    named = {key: settings.get(key) for key in ("bos_token", "eos_token", "pad_token", "unk_token")}
    named = {key: v.get("content") if isinstance(v, dict) else v for key, v in named.items()}
    return {key: value for key, value in named.items() if isinstance(value, str)}


class _Mask:
    """Stand-ins of letters and digits, which no filter escapes and no request can guess."""

    def __init__(self, vocabulary: JsonVocabulary) -> None:
        self._vocabulary = vocabulary
        self._tag = f"z{os.urandom(16).hex()}"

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


class TemplateFormat:
    def __init__(self, folder: Path, vocabulary: JsonVocabulary, settings: Mapping[str, Any]):
        self._folder = folder
        self._vocabulary = vocabulary
        self._source = _read_template(folder, settings)
        self._named_tokens = named_tokens(settings)
        self._lists_calls = CALL_LIST in vocabulary.controls

    def encode(self, messages: Sequence[Message], options: ChatOptions) -> list[int]:
        if not self._source:
            raise InputError(f"{self._folder} has no chat template: give a raw prompt instead")
        self._check_tools_and_format(messages, options)
        mask = _Mask(self._vocabulary)
        tools = options.tools if options.tools and options.tool_choice != "none" else None
        text = self._render(
            messages=[self._template_message(message, mask) for message in messages],
            tools=mask.hide(tools),
            documents=None,
            add_generation_prompt=options.add_generation_prompt,
            enable_thinking=options.thinking,
        )
        ids = self._vocabulary.encode_markup(text, mask.show)
        self._check_thinking(ids, options)
        return ids

    def parser(self, prompt_ids: Sequence[int], options: ChatOptions) -> ReplyParser:
        return TemplateReplyParser(
            thinking=self._ends_in_thought(prompt_ids),
            has_tools=bool(options.tools) and options.tool_choice != "none",
            spells_marker=self._lists_calls,
        )

    def _mentions(self, variable: str) -> bool:
        return re.search(rf"\b{variable}\b", self._source) is not None

    def _ends_in_thought(self, ids: Sequence[int]) -> bool:
        spellings = self._vocabulary.spellings
        return next((spellings[n] for n in reversed(ids) if n in spellings), None) == THINK

    def _check_tools_and_format(self, messages: Sequence[Message], options: ChatOptions) -> None:
        if options.tool_choice not in (None, "auto", "none"):
            raise InputError("tool_choice cannot force a call with this model: use 'auto'")
        if options.response_format and options.response_format["type"] != "text":
            raise InputError(
                "response_format is not supported by this model: ask for JSON in the prompt"
            )
        has_marker = self._lists_calls or CALL in self._vocabulary.controls
        wanted = options.tools and options.tool_choice != "none"
        if wanted and not (has_marker and self._mentions("tools")):
            raise InputError("tools are not supported by this model's chat template: omit them")
        for message in messages:
            if message.tools:
                raise InputError(f"{message.field}.tools needs Kimi K3: use the request's tools")
            if message.calls and not (self._lists_calls or self._mentions("tool_calls")):
                raise InputError(
                    f"{message.field}.tool_calls is not supported by this model: omit it"
                )

    def _check_thinking(self, ids: Sequence[int], options: ChatOptions) -> None:
        always = self._ends_in_thought(ids)
        if always and not options.thinking:
            raise InputError("thinking cannot be turned off for this model: leave it on")
        thinks = options.thinking and (always or self._mentions("enable_thinking"))
        if thinks and options.thinking_effort not in (None, "max"):
            raise InputError(
                "thinking_effort cannot be set for this model: omit it, or turn thinking off"
            )

    def _template_message(self, message: Message, mask: _Mask) -> dict[str, Any]:
        content, reasoning = "".join(message.parts), message.reasoning
        if message.role == "assistant" and THINK in self._vocabulary.controls and not reasoning:
            # Some clients send a past turn's thinking back inside its content.
            thought, closed, answer = content.partition(END_THINK)
            if closed and thought.lstrip().startswith(THINK):
                reasoning = thought.partition(THINK)[2].strip("\n")
                content = answer.lstrip("\n")
        given = {
            "name": message.name,
            "reasoning_content": reasoning,
            "tool_call_id": message.call_id,
            "tool_calls": [self._template_call(call) for call in message.calls],
        }
        fields: dict[str, Any] = mask.hide(
            {"role": message.role, "content": content} | {k: v for k, v in given.items() if v}
        )
        if message.calls and not self._mentions("tool_calls"):
            # Granite's template would drop the calls, so write them as the model does.
            calls = [call["function"] for call in fields["tool_calls"]]
            fields["content"] += CALL_LIST + compact_json(calls)
        return fields

    def _template_call(self, call: PastCall) -> dict[str, Any]:
        # The model's own spelling is best, but most templates would quote a string again.
        verbatim = call.arguments is None or (
            call.spelling and "arguments is string" in self._source
        )
        function = {"name": call.name, "arguments": call.spelling if verbatim else call.arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _render(self, **variables: Any) -> str:
        from jinja2.exceptions import SecurityError

        template = self._template
        try:
            return template.render(self._named_tokens, **variables)
        except SecurityError as error:
            raise ModelError(
                f"the chat template in {self._folder} does something unsafe ({error}): "
                "use the model's published template"
            ) from None
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = " ".join(str(error).split())
            raise InputError(
                f"the model's chat template refuses these messages ({reason}): change them"
            ) from None

    @cached_property
    def _template(self) -> "jinja2.Template":
        """With the settings and helpers that transformers gives a template."""
        from jinja2 import TemplateSyntaxError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            return environment.from_string(self._source)
        except TemplateSyntaxError as error:
            raise ModelError(
                f"the chat template in {self._folder} is damaged (line {error.lineno}: "
                f"{error.message}): download it again"
            ) from None


def _read_template(folder: Path, settings: Mapping[str, Any]) -> str:
    if (path := folder / "chat_template.jinja").exists():
        try:
            return read_text(path)
        except InputError as error:
            raise ModelError(str(error)) from None
    source = settings.get("chat_template") or ""
    if isinstance(source, list):
        named = (entry for entry in source if isinstance(entry, dict))
        source = next((e.get("template") for e in named if e.get("name") == "default"), None)
    if not isinstance(source, str):
        raise ModelError(
            f"{folder / 'tokenizer_config.json'} has a damaged chat_template: download it again"
        )
    return source


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which changes the prompt."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)
