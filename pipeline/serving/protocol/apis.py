"""Every route that generates, by its path."""

from deltafin_pipe.serving.protocol.base import Api
from deltafin_pipe.serving.protocol.completions.request import read_chat, read_completion
from deltafin_pipe.serving.protocol.completions.response import ChatResponse, TextResponse
from deltafin_pipe.serving.protocol.errors import anthropic_error
from deltafin_pipe.serving.protocol.messages.request import read_messages
from deltafin_pipe.serving.protocol.messages.response import MessagesResponse
from deltafin_pipe.serving.protocol.responses.request import read_responses
from deltafin_pipe.serving.protocol.responses.response import ResponsesResponse

CHAT = Api(path="/v1/chat/completions", read=read_chat, response=ChatResponse)
COMPLETIONS = Api(path="/v1/completions", read=read_completion, response=TextResponse)
MESSAGES = Api(
    path="/v1/messages",
    read=read_messages,
    response=MessagesResponse,
    error_body=anthropic_error,
    count_path="/v1/messages/count_tokens",
)
RESPONSES = Api(
    path="/v1/responses",
    read=read_responses,
    response=ResponsesResponse,
    count_path="/v1/responses/input_tokens",
    count_extras={"object": "response.input_tokens"},
)

APIS = {api.path: api for api in (CHAT, COMPLETIONS, MESSAGES, RESPONSES)}
