"""Keeping log-probabilities within the memory budget.

A response holds all of its scores until it is sent, and they can be thousands of times the size of
the request that asked for them.
"""

from collections.abc import Sequence
from dataclasses import replace

from deltafin_pipe.serving.protocol.base import Request
from deltafin_pipe.serving.protocol.errors import bad_field
from deltafin_pipe.util.units import format_size

_SCORE_BYTES = 400  # as Python objects, in the result and in the response, and then as JSON
_BUDGET_SHARE, _MOST_BYTES = 20, 400_000_000


def fit_scores(
    request: Request, prompts: Sequence[Sequence[int]], budget: int, sequences: int
) -> Request:
    """The request, with its replies limited to as many tokens as there is room to score.

    That room is divided equally among the `sequences`, and a request gets a part for each choice,
    up to all of them. It is refused if its prompts' own scores leave no room.
    """
    if request.logprobs is None:
        return request
    share = budget // _BUDGET_SHARE * min(request.choices, sequences) // sequences
    allowed = min(share, _MOST_BYTES)
    token_bytes = (request.logprobs + 2) * _SCORE_BYTES
    scored = request.n * sum(map(len, prompts)) if request.scores_prompt else 0
    most_new = (allowed // token_bytes - scored) // request.choices
    if most_new < (request.max_tokens != 0):
        needed = format_size((scored + request.choices) * token_bytes)
        raise bad_field(
            "logprobs",
            f"would take {needed} of memory, and this request may have {format_size(allowed)}: "
            "ask for fewer alternatives, prompts or choices at a time, or lower --sequences",
        )
    if request.max_tokens is not None and request.max_tokens <= most_new:
        return request
    return replace(request, max_tokens=most_new)
