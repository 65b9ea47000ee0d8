"""Text in and out: tokenizers, chat formats, grammars and streamed replies."""

from deltafin_pipe.text.codec import Codec
from deltafin_pipe.text.loading import load_codec
from deltafin_pipe.text.messages import ToolCall
from deltafin_pipe.text.options import ChatOptions, with_schema
from deltafin_pipe.text.parsing.calls import CallFragment
from deltafin_pipe.text.parsing.parser import Delta
from deltafin_pipe.text.reply import ReplyStream

__all__ = [
    "CallFragment",
    "ChatOptions",
    "Codec",
    "Delta",
    "ReplyStream",
    "ToolCall",
    "load_codec",
    "with_schema",
]
