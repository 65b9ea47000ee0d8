"""Text in and out: tokenizers, chat formats, grammars and streamed replies."""

from deltafin_pipe.text.codec import Codec, load_codec
from deltafin_pipe.text.messages import ToolCall
from deltafin_pipe.text.options import ChatOptions, with_schema
from deltafin_pipe.text.reply import CallFragment, Delta, ReplyStream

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
