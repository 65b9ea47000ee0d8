"""Small byte-level tokenizers, laid out as the published checkpoints' are.

All three have the same size, the same ordinary tokens and the same end-of-message id. Ids 0 to
255 are the single bytes, so any text can be fed to a reply stream one byte a token.
"""

import base64
import itertools
import json
import string

VOCABULARY_SIZE = 512
FIRST_CONTROL = 496
END_OF_MESSAGE = 498
END_OF_TEXT = 497  # What K3's tokenizer calls EOS. An ordinary control token in the other two.

_WORDS = (
    "message think response tools call argument role system user assistant type the _the _and "
    "_of _is _to _in _you _your Hello _world _thinking _effort _tool name"
)
CONTROLS = {
    "k3": ["[BOS]", "[EOS]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"],
    "granite": [
        *("<fim_prefix>", "<fim_suffix>", "<|end_of_text|>"),
        *("<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"),
    ],
    "qwen": [
        *("<|im_start|>", "<|endoftext|>", "<|im_end|>", "<think>", "</think>"),
        *("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
    ],
}

# Like Granite's own, this template knows nothing of a message's tool_calls.
_GRANITE = """\
{% if tools %}
<|start_of_role|>tools<|end_of_role|>{{ tools | tojson }}<|end_of_text|>
{% endif %}
{% for m in messages %}
{{ '<|start_of_role|>' + m.role + '<|end_of_role|>' + m.content + eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"""

_QWEN = """\
{% if tools %}
<|im_start|>system
Call these inside <tool_call></tool_call>: {{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}
<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}
{% if m.reasoning_content %}{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}
{%- endif %}
{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}
{%- for call in m.tool_calls or [] %}
{% set f = call.function %}

<tool_call>
{"name": "{{ f.name }}", "arguments": {{
  f.arguments if f.arguments is string else f.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}
{% endif %}"""


def control_id(style, spelling):
    return FIRST_CONTROL + CONTROLS[style].index(spelling)


def _ordinary_tokens():
    """Every token longer than a byte is an earlier token and one more byte."""
    words = [word.replace("_", " ") for word in _WORDS.split()]
    prefixes = (word[:end] for word in words for end in range(2, len(word) + 1))
    pairs = map("".join, itertools.product(" aeiou", string.ascii_lowercase))
    merged = [token.encode() for token in dict.fromkeys([*prefixes, *pairs])]
    return ([bytes([byte]) for byte in range(256)] + merged)[:FIRST_CONTROL]


def _control_tokens(style):
    spare = VOCABULARY_SIZE - FIRST_CONTROL - len(CONTROLS[style])
    spellings = CONTROLS[style] + [f"<|spare_{n}|>" for n in range(spare)]
    # As published, the tokens that mark structure inside a message are not flagged special.
    unflagged = CONTROLS[style][3:] if style != "granite" else []
    flags = dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word"], False)
    return {
        FIRST_CONTROL + n: {"content": spelling, "special": spelling not in unflagged, **flags}
        for n, spelling in enumerate(spellings)
    }


def write_k3_tokenizer(folder):
    folder.mkdir(parents=True, exist_ok=True)
    lines = (b"%s %d\n" % (base64.b64encode(t), n) for n, t in enumerate(_ordinary_tokens()))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    settings = {"added_tokens_decoder": _control_tokens("k3"), "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return VOCABULARY_SIZE


def write_template_tokenizer(folder, style="granite"):
    folder.mkdir(parents=True, exist_ok=True)
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = (chr(256 + n) for n in itertools.count())
    letters = [chr(byte) if byte in visible else next(hidden) for byte in range(256)]
    tokens = ["".join(letters[byte] for byte in token) for token in _ordinary_tokens()]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": n, **token} for n, token in _control_tokens(style).items()],
        "normalizer": None,
        "pre_tokenizer": level,
        "post_processor": level,
        "decoder": level,
        "model": {
            "type": "BPE",
            "vocab": {token: n for n, token in enumerate(tokens)},
            "merges": [[token[:-1], token[-1]] for token in tokens[256:]],
        },
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": CONTROLS[style][END_OF_MESSAGE - FIRST_CONTROL],
        "chat_template": {"granite": _GRANITE, "qwen": _QWEN}[style],
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return VOCABULARY_SIZE
