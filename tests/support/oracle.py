"""What stock mlx-lm computes, in float32, from a checkpoint in a published format."""

from pathlib import Path

import numpy as np


def reference_logits(folder, ids):
    """[T, V]: row t follows ids[: t + 1]."""
    import mlx.core as mx

    return np.array(_load(folder)(mx.array([list(map(int, ids))]))[0])


def reference_greedy(folder, ids, n):
    """The n likeliest tokens in turn. It does not stop at the end of a message."""
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache

    model = _load(folder)
    cache, fed, chosen = make_prompt_cache(model), list(map(int, ids)), []
    for _ in range(n):
        fed = [model(mx.array([fed]), cache=cache)[0, -1].argmax().item()]
        chosen += fed
    return chosen


def _load(folder):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    # Uncompiled, MLX on a CPU needs no C++ compiler and starts seconds sooner.
    mx.disable_compile()
    model, _ = load_model(Path(folder), lazy=True)
    model.set_dtype(mx.float32)
    return model
