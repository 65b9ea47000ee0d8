"""The codec against Moonshot's tokenizer and against transformers."""

import json
from pathlib import Path

import pytest

from deltafin_pipe.text import ChatOptions, load_codec
from support.conversations import CONVERSATIONS, WEATHER, call
from support.vocabularies import write_template_tokenizer


@pytest.fixture(scope="module", params=["tokenizer/expected.json", "tiny/expected_tokenizer.json"])
def k3(request, shared):
    path = shared / "k3" / request.param
    return load_codec(path.parent, {"model_type": "kimi_k3"}), json.loads(path.read_text())


@pytest.fixture(scope="module")
def granite_folder():
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache("ibm-granite/granite-3.1-1b-a400m-instruct", "tokenizer.json")
    if not isinstance(path, str):
        pytest.skip("Granite's tokenizer is not in the Hugging Face cache")
    return Path(path).parent


def test_k3_strings(k3):
    codec, expected = k3
    for case in expected["strings"]:
        assert codec.encode(case["text"]) == case["ids_plain"]
        assert b"".join(map(codec.token_bytes, case["ids_plain"])).decode() == case["text"]


def test_k3_chats(k3):
    codec, expected = k3
    for case in expected["chats"]:
        ids = codec.encode_chat(case["messages"], ChatOptions(**case["options"]))
        assert b"".join(map(codec.token_bytes, ids)).decode() == case["rendered"]
        assert ids == case["ids"]


def test_k3_long_strings_and_stop_ids(shared):
    folder = shared / "k3/tokenizer"
    codec = load_codec(folder, {"model_type": "kimi_k3"})
    assert codec.stop_ids == {163585, 163586}
    for case in json.loads((folder / "expected.json").read_text())["long_strings"]:
        ids = codec.encode(case["unit"] * case["repeat"] + case["tail"])
        assert (len(ids), ids[-4:]) == (case["count"], case["last_ids"])


def test_granite_prompts_and_text(shared, granite_folder):
    codec = load_codec(granite_folder, {})
    for case in json.loads((shared / "granite/expected.json").read_text()):
        assert codec.encode(case["prompt"]) == case["prompt_ids"]
        stream = codec.reply(case["prompt_ids"])
        deltas = [*map(stream.push, case["greedy_ids"]), stream.finish()]
        assert "".join(delta.text for delta in deltas) == case["text"]


def in_order(messages):
    """We put results in the order of their calls, and transformers does not."""
    return sorted(messages, key=lambda message: message.get("tool_call_id", ""))


def compare_with_transformers(folder, names):
    from transformers import AutoTokenizer

    codec, reference = load_codec(folder, {}), AutoTokenizer.from_pretrained(folder)
    for name in names:
        for tools, thinking, prompt in [
            (None, True, True),
            ([WEATHER], False, True),
            (None, True, False),
        ]:
            options = ChatOptions(tools=tools, thinking=thinking, add_generation_prompt=prompt)
            expected = reference.apply_chat_template(
                in_order(CONVERSATIONS[name]),
                tools=tools,
                enable_thinking=thinking,
                add_generation_prompt=prompt,
                return_dict=False,
            )
            assert codec.encode_chat(CONVERSATIONS[name], options) == expected, name


def test_granite_chats_match_transformers(granite_folder):
    compare_with_transformers(granite_folder, ["greeting", "history", "result"])


@pytest.mark.parametrize(("style", "extra"), [("granite", []), ("qwen", ["calls"])])
def test_small_templates_match_transformers(tmp_path, style, extra):
    write_template_tokenizer(tmp_path, style)
    compare_with_transformers(tmp_path, ["greeting", "history", "result", *extra])


def test_templates_that_transformers_extends_jinja_for(tmp_path):
    write_template_tokenizer(tmp_path, "qwen")
    turns = """{% for m in messages %}{% if loop.index > 3 %}{% break %}{% endif %}
        {%- generation %}{% set x = 1 %}{{ m | tojson(indent=1, sort_keys=true) }}
        {% endgeneration -%} {{ x }}{{ eos_token }}{% endfor %}"""
    (tmp_path / "chat_template.jinja").write_text(turns)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}" + turns)
    compare_with_transformers(tmp_path, ["history"])


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("tools", [None, [WEATHER]])
def test_deepseek_v32_matches_mlx_lm(codecs, thinking, tools):
    reference = pytest.importorskip("mlx_lm.chat_templates.deepseek_v32")
    calls = [call("weather", '{"city": "Oslo", "days": [1]}'), call("now", "{}", "b")]
    messages = [
        *CONVERSATIONS["history"],
        {"role": "assistant", "content": "So", "reasoning_content": "Hm", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": n, "content": n} for n in "ab"),
    ]
    for end in (2, 4, 7):
        ids = codecs["v32"].encode_chat(messages[:end], ChatOptions(thinking=thinking, tools=tools))
        assert codecs["v32"].decode(ids) == reference.apply_chat_template(
            messages[:end], add_generation_prompt=True, enable_thinking=thinking, tools=tools
        )
