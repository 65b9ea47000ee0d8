"""Thinking, tool calls and awkward text, from checkpoints that recite a script.

A checkpoint knows its lines only for the exact prompt, so these also check what it was sent.
"""

import json

import pytest
from serving.script import AWKWARD, CITIES, QUESTION, REPLIES, STARTED, TOOLS, results

from support.server import user
from support.vocabularies import CONTROLS


def ask(server, messages, stream, **fields):
    if not stream:
        return server.chat(messages, **fields).choices[0]
    with server.client.chat.completions.stream(model="any", messages=messages, **fields) as events:
        events.until_done()
        return events.current_completion_snapshot.choices[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("style", REPLIES)
def test_a_tool_call_round_trip(reciters, style, stream):
    server = reciters(style)
    first = ask(server, QUESTION, stream, tools=TOOLS, max_tokens=32000)
    calls = first.message.tool_calls
    assert first.finish_reason == "tool_calls" and not first.message.content
    assert [(c.type, c.function.name, json.loads(c.function.arguments)) for c in calls] == [
        ("function", "sky", {"city": city}) for city in CITIES
    ]
    assert calls[0].id != calls[1].id
    history = [*QUESTION, first.message, *results(call.id for call in calls)]
    second = ask(server, history, stream, tools=TOOLS)
    assert (second.message.content, second.finish_reason) == ("Rome.", "stop")
    assert not second.message.tool_calls
    thoughts = [getattr(choice.message, "reasoning_content", None) for choice in (first, second)]
    assert thoughts == ([None, None] if style == "granite" else ["Ask.", "So."])


def test_arguments_stream_as_they_come(reciters):
    chunks = reciters("k3").chat(QUESTION, tools=TOOLS, stream=True)
    parts = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or ()]
    first = [part.function for part in parts if part.index == 0]
    assert [function.name for function in first] == ["sky", *[None] * (len(first) - 1)]
    assert len(first) > 3 and "".join(f.arguments for f in first) == '{"city": "Oslo"}'


def test_a_last_assistant_message_is_continued_when_asked(reciters):
    like_vllm = {"continue_final_message": True, "add_generation_prompt": False}
    for last, fields in ((STARTED | {"partial": True}, {}), (STARTED, like_vllm)):
        reply = reciters("k3").chat([*user("Count"), last], max_tokens=9, extra_body=fields)
        assert reply.choices[0].message.content == " 2"


def test_k3_chats_share_their_system_prompt_and_tools(reciters):
    system = {"role": "system", "content": "Mind the weather. " * 20}
    usages = [
        reciters("k3").chat([system, *user(question)], tools=TOOLS, max_tokens=1).usage
        for question in ("One?", "Two?")
    ]
    assert usages[1].prompt_tokens_details.cached_tokens > 0.9 * usages[1].prompt_tokens


def test_parallel_calls_can_be_turned_off(reciters):
    choice = ask(reciters("k3"), QUESTION, False, tools=TOOLS, parallel_tool_calls=False)
    assert [call.function.arguments for call in choice.message.tool_calls] == ['{"city": "Oslo"}']


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("m", "")),
        *(({"reasoning_effort": effort}, ("l", "")) for effort in ("minimal", "low")),
        *(({"reasoning_effort": effort}, ("h", "")) for effort in ("medium", "high")),
        *(({"reasoning_effort": effort}, ("m", "")) for effort in ("xhigh", "max")),
        ({"thinking": {"effort": "low"}, "reasoning_effort": "high"}, ("l", "")),
        ({"chat_template_kwargs": {"thinking_effort": "high"}}, ("h", "")),
        ({"reasoning": {"effort": "low"}}, ("l", "")),
        ({"enable_thinking": False}, (None, "off")),
        ({"reasoning_effort": "none"}, (None, "off")),
        ({"thinking": {"type": "disabled"}}, (None, "off")),
        ({"chat_template_kwargs": {"enable_thinking": False}}, (None, "off")),
    ],
)
def test_reasoning_effort_picks_k3s_nearest_level(reciters, fields, expected):
    message = reciters("k3").chat("?", max_tokens=8, extra_body=fields).choices[0].message
    assert (getattr(message, "reasoning_content", None), message.content) == expected


def test_any_effort_is_on_for_a_model_without_levels(reciters):
    choice = ask(reciters("qwen"), QUESTION, False, tools=TOOLS, reasoning_effort="low")
    assert choice.message.reasoning_content == "Ask."


@pytest.mark.parametrize("style", ["k3", "qwen"])
def test_a_reply_that_is_cut_off_while_thinking_leaks_no_markup(reciters, style):
    server = reciters(style)
    for limit in range(3, 9):
        reply = server.chat(QUESTION, tools=TOOLS, max_tokens=limit)
        message = reply.choices[0].message
        assert (message.content, reply.choices[0].finish_reason) == ("", "length")
        assert message.reasoning_content.strip() in ("A", "As", "Ask", "Ask.")
        assert 0 < reply.usage.completion_tokens_details.reasoning_tokens <= limit


@pytest.mark.parametrize("style", REPLIES)
def test_a_typed_control_token_stays_text(reciters, style):
    server, spelling = reciters(style), CONTROLS[style][2]
    empty, typed = (server.chat(text, max_tokens=1).usage.prompt_tokens for text in ("", spelling))
    assert typed - empty > 5


def test_pieces_join_to_the_whole_wherever_the_limit_falls(reciters):
    server, texts = reciters("k3"), []
    for limit in range(1, len(AWKWARD.encode()) + 1):
        whole = server.complete("Say it", max_tokens=limit).choices[0].text
        chunks = server.complete("Say it", max_tokens=limit, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == whole
        texts.append(whole)
    assert texts[2:6] == ["é\ufffd"] * 3 + ["é🙂"]
    assert texts[-1] == AWKWARD


def test_a_stop_string_across_tokens(reciters):
    server, fields = reciters("k3"), {"max_tokens": 99, "stop": ["", "never", "漢\u2028 ST"]}
    whole = server.complete("Say it", **fields).choices[0]
    assert (whole.text, whole.finish_reason) == ("é🙂", "stop")
    parts = [chunk.choices[0] for chunk in server.complete("Say it", stream=True, **fields)]
    assert ("".join(part.text for part in parts), parts[-1].finish_reason) == ("é🙂", "stop")


def test_it_stops_where_the_model_does_and_the_stop_token_has_no_logprob(reciters):
    """K3's tokenizer names another token as its EOS."""
    reply = reciters("k3").complete("Say it", max_tokens=99, logprobs=0)
    choice = reply.choices[0]
    assert (choice.text, choice.finish_reason) == (AWKWARD, "stop")
    assert len(choice.logprobs.tokens) == reply.usage.completion_tokens - 1
    assert choice.logprobs.tokens[:2] == ["bytes:\\xc3", "bytes:\\xa9"]
    assert choice.logprobs.text_offset[:3] == [6, 6, 7]
