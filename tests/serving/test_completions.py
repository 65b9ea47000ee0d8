"""Both routes through the official client, against what the engine gives when used directly."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from deltafin_pipe import Sampling
from deltafin_pipe.engine.engine import core_of
from support.server import CHAT, COMPLETIONS, Server, user


def test_the_model_is_listed(server):
    assert [(m.id, m.max_model_len) for m in server.client.models.list()] == [
        ("small-granite", 512)
    ]
    assert server.client.models.retrieve("small-granite").object == "model"
    with pytest.raises(openai.NotFoundError, match="small-granite"):
        server.client.models.retrieve("some/other")


def test_a_chat_reply_is_the_engines(server, engine):
    expected = engine.generate(user("Hello"), max_new=12)
    body = server.fetch(CHAT, {"messages": user("Hello"), "max_tokens": 12}).data
    reply = ChatCompletion.model_validate_json(body, strict=True)
    assert reply.model == "small-granite"
    assert reply.choices[0].message.content == expected.text != ""
    assert reply.choices[0].finish_reason == "length"
    prompt = len(expected.prompt_ids)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt, 12)
    assert reply.usage.total_tokens == prompt + 12


def test_a_stream_has_a_role_then_text_then_the_reason_then_usage(server, engine):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    response = server.fetch(CHAT, {"messages": user("Hello"), "max_tokens": 12, **options})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.data.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    *chunks, last = [ChatCompletionChunk.model_validate_json(e[6:], strict=True) for e in events]
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    text = "".join(choice.delta.content or "" for choice in choices)
    assert text == engine.generate(user("Hello"), max_new=12).text
    assert [c.finish_reason for c in choices] == [None] * (len(choices) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 12)
    assert {chunk.id for chunk in chunks} == {last.id}


def test_a_prompt_is_text_or_ids_and_has_16_tokens_by_default(server, engine):
    expected = engine.generate("Hello world", max_new=16)
    for prompt in ("Hello world", ["Hello world"], expected.prompt_ids, [expected.prompt_ids]):
        body = server.fetch(COMPLETIONS, {"prompt": prompt, "echo": True}).data
        reply = Completion.model_validate_json(body, strict=True)
        assert reply.choices[0].text == "Hello world" + expected.text
    chunks = server.complete("Hello world", stream=True, echo=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Hello world" + expected.text


def test_sampling_fields_reach_the_engine(server, engine):
    texts = set()
    for extra in ({}, {"seed": 8}, {"top_p": 0.3}, {"top_k": 3}, {"min_p": 0.5}):
        fields = {"temperature": 1.5, "seed": 7} | extra
        text = server.complete("Hello", extra_body=fields).choices[0].text
        assert text == engine.generate("Hello", max_new=16, sampling=Sampling(**fields)).text
        texts.add(text)
    assert len(texts) == 5
    assert len({server.complete("Hello", temperature=2).choices[0].text for _ in range(3)}) > 1


def test_several_prompts_with_several_choices(server, engine):
    fields = {"n": 2, "temperature": 1, "seed": 3, "max_tokens": 5}
    results = [
        engine.generate(prompt, max_new=5, sampling=Sampling(temperature=1, seed=seed))
        for prompt in ("one", "another")
        for seed in (3, 4)
    ]
    reply = server.complete(["one", "another"], **fields)
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate(r.text for r in results))
    assert reply.usage.prompt_tokens == sum(len(r.prompt_ids) for r in results[::2])
    assert reply.usage.completion_tokens == sum(len(r.ids) for r in results)
    streamed = [""] * 4
    for chunk in server.complete(["one", "another"], stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [result.text for result in results]


def test_chat_logprobs(server, engine):
    expected = engine.generate(user("Hello"), max_new=6, logprobs=3)
    fields = {"max_tokens": 6, "logprobs": True, "top_logprobs": 3}
    entries = server.chat("Hello", **fields).choices[0].logprobs.content
    parts = [chunk.choices[0].logprobs for chunk in server.chat("Hello", stream=True, **fields)]
    streamed = [entry for part in parts if part for entry in part.content]
    for found in (entries, streamed):
        for entry, token, best in zip(found, expected.ids, expected.logprobs, strict=True):
            assert bytes(entry.bytes) == core_of(engine).codec.token_bytes(token)
            assert entry.logprob == pytest.approx(best[0][1], abs=1e-3)
            tops = [top.logprob for top in entry.top_logprobs]
            assert tops == pytest.approx([logprob for _, logprob in best], abs=1e-3)


def test_completion_logprobs(server, engine):
    expected = engine.generate("Hello", max_new=8, logprobs=2)
    found = server.complete("Hello", max_tokens=8, logprobs=2).choices[0].logprobs
    best = [row[0][1] for row in expected.logprobs]
    assert found.token_logprobs == pytest.approx(best, abs=1e-3)
    assert [max(top, key=top.get) for top in found.top_logprobs] == found.tokens
    assert [len(top) for top in found.top_logprobs] == [2] * 8
    assert found.text_offset[0] == len("Hello") < found.text_offset[-1]
    chunks = server.complete("Hello", max_tokens=8, logprobs=2, stream=True)
    parts = [chunk.choices[0].logprobs for chunk in chunks]
    assert [token for part in parts if part for token in part.tokens] == found.tokens


def test_concurrent_requests_get_what_they_get_alone(server, engine):
    prompts = [f"Question {n}: " + "why " * n for n in range(10)]
    with ThreadPoolExecutor(10) as pool:
        replies = list(pool.map(server.complete, prompts))
    alone = [engine.generate(prompt, max_new=16).text for prompt in prompts]
    assert [reply.choices[0].text for reply in replies] == alone


def test_a_second_turn_reports_cached_tokens(server):
    history = user("A conversation that no other test has.")
    first = server.chat(history, max_tokens=4)
    assert first.usage.prompt_tokens_details.cached_tokens < 8  # the template's opening
    before = server.metric("cached_tokens_total")
    history += [first.choices[0].message, *user("And then?")]
    second = server.chat(history, max_tokens=4).usage
    cached = second.prompt_tokens_details.cached_tokens
    assert first.usage.prompt_tokens - 4 <= cached < second.prompt_tokens
    assert server.metric("cached_tokens_total") == before + cached


def test_metrics_count_tokens_and_responses(server):
    def counts():
        return (
            server.metric("generated_tokens_total"),
            server.metric("prompt_tokens_total"),
            server.metric("first_token_seconds_count"),
            server.metric("sequences_finished_total", reason="length"),
            server.metric("http_responses_total", route=COMPLETIONS, status="400"),
        )

    before = counts()
    server.complete([1, 2, 3], max_tokens=5)
    server.fetch(COMPLETIONS, {})
    assert [new - old for new, old in zip(counts(), before, strict=True)] == [5, 3, 1, 1, 1]
    assert server.metric("engine_up") == 1


def test_metrics_count_drafted_tokens(server):
    def counts():
        return [server.metric(f"draft_tokens_{name}_total") for name in ("proposed", "accepted")]

    before = counts()
    server.complete([70] * 30, max_tokens=60, logit_bias={70: 100})
    proposed, accepted = (new - old for new, old in zip(counts(), before, strict=True))
    assert 0 < accepted <= proposed <= 60


def test_the_commands_defaults_and_ceiling(model, engine):
    options = ("--max-tokens", 5, "--temperature", 1, "--seed", 2, "--model-name", "org/mine")
    with Server(model, *options) as server:
        assert server.client.models.retrieve("org/mine").id == "org/mine"
        sampled = engine.generate(user("Hi"), max_new=5, sampling=Sampling(temperature=1, seed=2))
        for fields in ({}, {"max_tokens": 100}):
            assert server.chat("Hi", **fields).choices[0].message.content == sampled.text
        greedy = server.chat("Hi", temperature=0, max_completion_tokens=3).choices[0].message
        assert greedy.content == engine.generate(user("Hi"), max_new=3).text


def test_what_clients_send_unasked_changes_nothing(server):
    plain = server.chat("Hello", max_tokens=6).choices[0].message.content
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    body = {
        "model": "gpt-4o",
        "messages": user(parts),
        "max_tokens": 6.0,
        "stop": None,
        "tools": [],
        "tool_choice": "auto",
        "frequency_penalty": 0,
        "presence_penalty": 0.0,
        "repetition_penalty": 1.0,
        "logit_bias": {},
        "top_k": -1,
        "mirostat": 0,
        "chat_template_kwargs": {"preserve_thinking": True},
        "dry_multiplier": 0.0,
        "prompt_logprobs": None,
        "n": 1,
        "stream_options": {"include_usage": True},
        "response_format": {"type": "text"},
        "reasoning_effort": "medium",
        "modalities": ["text"],
        "user": "someone",
        "an_unknown_field": {"a": [1]},
    }
    assert server.fetch(CHAT, body | {"logit_bias": []}).status == 200
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        reply = json.loads(server.fetch(CHAT + "/", json.dumps(body).encode(encoding)).data)
        assert reply["choices"][0]["message"]["content"] == plain


def test_a_limit_beyond_the_context_ends_with_the_context(server):
    reply = server.complete([7] * 500, max_tokens=32000, extra_body={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHAT, {"frequency_penalty": 2.5}, "frequency_penalty"),
        (CHAT, {"presence_penalty": -3}, "presence_penalty"),
        (CHAT, {"repetition_penalty": 0.001}, "repetition_penalty"),
        (CHAT, {"repeat_penalty": 0.001}, "repeat_penalty"),
        (CHAT, {"logit_bias": {"5000": 100}}, "logit_bias"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
        (
            CHAT,
            {"response_format": {"type": "json_object", "schema": {}}},
            "response_format.schema",
        ),
        (COMPLETIONS, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function"),
        (CHAT, {"reasoning_effort": ["low"]}, "reasoning_effort"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"temperature": float("nan")}, "temperature"),
        (CHAT, {"top_p": 10**400}, "top_p"),
        (CHAT, {"top_k": 10**400}, "top_k"),
        (CHAT, {"seed": 10**4300 - 1, "n": 2}, "seed"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"n": 100}, "n"),
        (CHAT, {"stop": [1]}, "stop"),
        (CHAT, {"stop": "\ud800"}, "stop"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": "Hello"}, "messages"),
        (CHAT, {"messages": [{"role": "wizard", "content": ""}]}, "messages[0].role"),
        (CHAT, {"messages": user([{"type": "image_url"}])}, "messages[0].content[0].type"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", 1]}, "prompt"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (CHAT, {"echo": True}, "echo"),
        (COMPLETIONS, {"prompt_logprobs": 0}, "prompt_logprobs"),
        (COMPLETIONS, {"mirostat": 2}, "mirostat"),
        (COMPLETIONS, {"dry_multiplier": 0.8}, "dry_multiplier"),
        (COMPLETIONS, {"xtc_probability": 0.5}, "xtc_probability"),
        (COMPLETIONS, {"logit_bias": {"five": 1}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"5": 101}}, "logit_bias"),
        (CHAT, {"chat_template_kwargs": {"persona": "pirate"}}, "chat_template_kwargs.persona"),
        (CHAT, {"thinking": {"effort": "some"}}, "thinking.effort"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, route, fields, param):
    body = {"messages": user("Hello"), "prompt": "Hello", "stream": True} | fields
    status, error = server.refusal(route, body)
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert param in error["message"]
    assert server.health()["running"] == 0


def test_the_largest_numbers_reach_the_engine_and_do_no_harm(server):
    fields = dict.fromkeys(("top_k", "seed"), 2**64 - 1) | {"temperature": 1e-320, "n": 2}
    assert len(server.complete("Hello", max_tokens=2, extra_body=fields).choices) == 2
    with pytest.raises(ValueError, match="top_k"):
        Sampling(top_k=2**64)


def test_a_huge_schema_is_refused_before_it_is_tokenized(server):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"a": "b " * 10**6}}}
    error = server.refusal(CHAT, {"messages": user("Hello"), "response_format": schema})[1]
    assert error["code"] == "context_length_exceeded" and "characters" in error["message"]


def test_a_damaged_model_is_not_called_our_fault(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    (copy / "chat_template.jinja").write_text("{% if %}")
    with Server(copy) as server:
        status, error = server.refusal(CHAT, {"messages": user("Hello")})
        assert (status, error["code"]) == (500, "model_error")
        assert "chat template" in server.log


def test_prompts_that_the_model_cannot_take(server):
    with pytest.raises(openai.BadRequestError, match="outside the vocabulary"):
        server.complete([1, 512])
    for prompt in ([1] * 512, "word " * 3000, "word " * 1_000_000):
        with pytest.raises(openai.BadRequestError, match="--context") as caught:
            server.complete(prompt)
        assert caught.value.code == "context_length_exceeded"
