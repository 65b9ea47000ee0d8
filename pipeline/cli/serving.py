"""The options that `serve` and `batch` share."""

from collections.abc import Callable
from typing import Any

import click

from deltafin_pipe.cli.opening import take_sampling_flags
from deltafin_pipe.cli.options import (
    THINKING_LEVELS,
    engine_options,
    group,
    sampling_options,
    state_options,
)
from deltafin_pipe.serving.protocol.base import Defaults


def serving_options(most_sequences: int) -> Callable[[Any], Any]:
    return group(
        click.option(
            "--sequences",
            type=click.IntRange(1, 1024),
            help=f"Requests that share each read.  [default: what fits, up to {most_sequences}]",
        ),
        click.option(
            "--context",
            type=click.IntRange(2),
            help="Tokens of prompt and reply in each.  [default: what the model and memory allow]",
        ),
        click.option(
            "--max-tokens",
            type=click.IntRange(1),
            help="The most in any reply.  [default: until the context is full]",
        ),
        click.option("--model-name", help="The model's name in responses.  [default: MODEL's]"),
        click.option(
            "--thinking",
            type=click.Choice(THINKING_LEVELS),
            default="max",
            help="For requests without a reasoning_effort.  [default: max]",
        ),
        sampling_options,
        state_options,
        engine_options,
    )


def take_defaults(options: dict[str, Any]) -> Defaults:
    """Remove from a command's arguments those that apply to requests."""
    return Defaults(
        max_tokens=options.pop("max_tokens"),
        thinking=options.pop("thinking"),
        sampling=take_sampling_flags(options),
    )
