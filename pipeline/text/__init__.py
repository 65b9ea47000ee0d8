"""Text in and out: tokenizers, chat formats and streamed replies."""

from deltafin_pipe.text.codec import Codec, load_codec
from deltafin_pipe.text.messages import ChatOptions, ToolCall
from deltafin_pipe.text.reply import Delta, ReplyStream

__all__ = ["ChatOptions", "Codec", "Delta", "ReplyStream", "ToolCall", "load_codec"]
