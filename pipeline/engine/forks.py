"""A fork of the user's program shares the engine's sockets. Its exit must not stop the engine."""

import os
from collections.abc import Callable
from typing import ParamSpec

_P = ParamSpec("_P")


def unless_forked(action: Callable[_P, object]) -> Callable[_P, None]:
    """Wrap `action` so that it does nothing when a fork of this process calls it."""
    owner = os.getpid()

    def act(*args: _P.args, **kwargs: _P.kwargs) -> None:
        if os.getpid() == owner:
            action(*args, **kwargs)

    return act
