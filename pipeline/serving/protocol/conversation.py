"""Another API's conversation and tools, rebuilt in the shape of OpenAI's chat API."""

from deltafin_pipe.serving.protocol.errors import Json

# Stands in for a tool's image. A 400 would end an agent's session, since every later request
# repeats the image.
NOT_TEXT = "[The tool returned something that is not text, which this model cannot read.]"


class Conversation:
    """Each `source` is the client's field, which errors about that message or tool will name."""

    def __init__(self, client_names: dict[str, str]) -> None:
        self.messages: list[Json] = []
        self.tools: list[Json] = []
        self.client_names = dict(client_names)

    def say(self, source: str, role: str, text: str) -> None:
        self._append(source, {"role": role, "content": text})

    def add_result(self, source: str, call_id: str, text: str) -> None:
        self._append(source, {"role": "tool", "tool_call_id": call_id, "content": text})

    def add_reply(self, source: str, text: str = "", reasoning: str = "") -> None:
        """Thinking, text and calls that follow each other are one assistant message."""
        turn = self._turn(source)
        turn["content"] += text
        turn["reasoning_content"] += reasoning

    def add_call(self, source: str, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._turn(source)["tool_calls"].append(call)

    def add_tool(
        self, source: str, name: str, description: str | None, schema: Json | None, strict: bool
    ) -> None:
        given = {"description": description, "parameters": schema, "strict": strict or None}
        function = {"name": name, **{k: v for k, v in given.items() if v is not None}}
        self.client_names[f"tools[{len(self.tools)}]"] = source
        self.tools.append({"type": "function", "function": function})

    def _turn(self, source: str) -> Json:
        if not (self.messages and self.messages[-1]["role"] == "assistant"):
            empty = {"content": "", "reasoning_content": "", "tool_calls": []}
            self._append(source, {"role": "assistant", **empty})
        return self.messages[-1]

    def _append(self, source: str, message: Json) -> None:
        self.client_names[f"messages[{len(self.messages)}]"] = source
        self.messages.append(message)


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def schema_format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"name": "response", "schema": schema}}
