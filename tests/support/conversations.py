"""Conversations and a tool in OpenAI's shape."""

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Tomorrow's forecast, in °C <or> °F",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}


def call(name, arguments, call_id="a"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


CONVERSATIONS = {
    "greeting": [{"role": "user", "content": "Hello"}],
    "history": [
        {"role": "system", "content": "Be brief.\n"},
        {"role": "user", "content": "  Zürich, 東京 🙂 a<b 12345?\r\n"},
        {"role": "assistant", "content": "Yes.", "reasoning_content": "Hmm."},
        {"role": "user", "content": ""},
    ],
    "result": [
        {"role": "user", "content": "Oslo?"},
        {"role": "tool", "content": '{"sky": "snow"}', "tool_call_id": "a"},
    ],
    "calls": [
        {"role": "user", "content": "Oslo and Rome?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [
                call("weather", '{"city":"Oslo"}'),
                call("weather", {"city": "Rome"}, "b"),
            ],
        },
        {"role": "tool", "tool_call_id": "b", "content": "sun"},
        {"role": "tool", "tool_call_id": "a", "content": "snow"},
    ],
}
