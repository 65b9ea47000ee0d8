"""What the reciting checkpoints say, and to which prompts."""

import json

from deltafin_pipe import ChatOptions
from support.server import user
from support.vocabularies import CONTROLS

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "sky", "parameters": PARAMETERS}}]
QUESTION = user("Oslo or Rome?")
CITIES = ("Oslo", "Rome")
CALLS = [json.dumps({"name": "sky", "arguments": {"city": city}}) for city in CITIES]
AWKWARD = "é🙂漢\u2028 STOP z"


def element(tag, body, attributes=""):
    return f"<|open|>{tag}{attributes}<|sep|>{body}<|close|>{tag}<|sep|>"


def k3_reply(thought, answer, calls=""):
    """The prompt opens the first element."""
    text = (element("think", thought) if thought else "") + element("response", answer) + calls
    return text.partition("<|sep|>")[2] + "<|close|>message<|sep|><|end_of_msg|>"


K3_CALLS = "".join(
    element("call", element("argument", city, ' key="city"'), ' tool="sky"') for city in CITIES
)
STARTED = {"role": "assistant", "content": "1,"}
PATCH = 'a\n"é"'
K3_PATCH = element(
    "tools", element("call", element("argument", PATCH, ' key="input"'), ' tool="fs__edit"')
)
PATCH_FUNCTION = {  # how a custom tool in a namespace is put to the model
    "type": "function",
    "function": {
        "name": "fs__edit",
        "description": "Give the tool's whole text as the argument `input`.",
        "parameters": {
            "type": "object",
            "properties": {"input": {"type": "string"}},
            "required": ["input"],
            "additionalProperties": False,
        },
    },
}
REPLIES = {  # with calls, and after their results
    "k3": (k3_reply("Ask.", "", element("tools", K3_CALLS)), k3_reply("So.", "Rome.")),
    "qwen": (
        "<think>\nAsk.\n</think>\n\n"
        + "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in CALLS)
        + "<|im_end|>",
        "<think>\nSo.\n</think>\n\nRome.<|im_end|>",
    ),
    "granite": (f"<|tool_call|>[{', '.join(CALLS)}]<|end_of_text|>", "Rome.<|end_of_text|>"),
}


def results(ids):
    answers = zip(ids, ("rain", "sun"), strict=True)
    return [{"role": "tool", "tool_call_id": name, "content": sky} for name, sky in answers]


def scripts(style):
    options = ChatOptions(tools=TOOLS)
    calls = [
        {"id": city, "function": {"name": "sky", "arguments": json.dumps({"city": city})}}
        for city in CITIES
    ]
    turn = {"role": "assistant", "tool_calls": calls}
    if style != "granite":
        turn["reasoning_content"] = "Ask."
    yield QUESTION, options, REPLIES[style][0]
    yield [*QUESTION, turn, *results(CITIES)], options, REPLIES[style][1]
    yield "Say it", None, AWKWARD + CONTROLS[style][2]
    if style == "k3":
        for effort in ("low", "high", "max"):
            yield user("?"), ChatOptions(thinking_effort=effort), f"{effort[0]}<|end_of_msg|>"
        yield user("?"), ChatOptions(thinking=False), "off<|end_of_msg|>"
        yield user("Patch"), ChatOptions(tools=[PATCH_FUNCTION]), k3_reply("Do.", "", K3_PATCH)
        yield (
            [*user("Count"), STARTED],
            ChatOptions(continue_final_message=True),
            " 2<|end_of_msg|>",
        )
