"""Tokens and their log probabilities, as OpenAI's APIs write them."""

from collections.abc import Iterable

from deltafin_pipe.engine.generation import Piece
from deltafin_pipe.serving.protocol.base import ModelInfo, Request
from deltafin_pipe.serving.protocol.errors import Json

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold

Scores = list[tuple[bytes, float]]
"""A token, and then the best tokens at its position."""


def spelled(model: ModelInfo, scores: Iterable[tuple[int, float]]) -> Scores:
    return [(model.token_bytes(token), max(_LEAST_LOGPROB, logprob)) for token, logprob in scores]


def piece_scores(piece: Piece, request: Request, model: ModelInfo) -> Scores:
    """Empty unless logprobs were asked for, and for the token that ends a reply.

    With a scored prompt that token does count: evaluation harnesses ask for one new token and then
    drop the last entry, which would otherwise be the prompt's.
    """
    if piece.token is None or piece.logprob is None:
        return []
    if piece.token in model.stop_ids and not (request.ignore_eos or request.scores_prompt):
        return []
    return spelled(model, ((piece.token, piece.logprob), *piece.top_logprobs))


def chat_entry(scores: Scores) -> Json:
    chosen, *best = (
        {"token": spelling(data), "logprob": logprob, "bytes": list(data)}
        for data, logprob in scores
    )
    return {**chosen, "top_logprobs": best}


def spelling(data: bytes) -> str:
    """A token's text. Invalid UTF-8 is escaped in OpenAI's way, so that tokens stay distinct."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
