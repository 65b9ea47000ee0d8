"""Choosing a token from float32 logits, on the host, so that a seed means one thing everywhere."""

import math
from dataclasses import dataclass

import numpy as np

from deltafin_pipe.readers.tensors import Floats
from deltafin_pipe.readers.util.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Greedy at temperature 0. Otherwise top_k, top_p and min_p filter, in that order.

    top_k  keep this many tokens; 0 keeps all
    top_p  keep the fewest tokens whose probabilities reach this sum
    min_p  keep tokens at least this share as likely as the best
    """

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        is_count = isinstance(self.top_k, int) and 0 <= self.top_k < 2**64
        rules = (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_p", 0 <= self.top_p <= 1, "from 0 to 1"),
            ("top_k", is_count, "a count, or 0 for all"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("seed", self.seed is None or isinstance(self.seed, int), "a whole number"),
        )
        for name, valid, expected in rules:
            if not valid:
                raise InputError(f"{name} is {getattr(self, name)!r}: it must be {expected}")


class Sampler:
    """The draw for a position depends on the seed and that position alone, so a run can resume."""

    def __init__(self, settings: Sampling) -> None:
        self._settings = settings
        self._seed = settings.seed

    def choose(self, logits: Floats, position: int) -> int:
        s = self._settings
        if s.temperature == 0:
            return int(logits.argmax())
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits.max()) / s.temperature)
        ids = np.arange(len(weights))
        if s.top_k or s.top_p < 1:
            ids = best(logits, s.top_k or len(logits))
            total = np.cumsum(weights[ids])
            ids = ids[: np.searchsorted(total, s.top_p * total[-1]) + 1]
        ids = ids[weights[ids] >= s.min_p]
        total = np.cumsum(weights[ids])
        entropy = None if self._seed is None else (self._seed % 2**64, position)
        draw = np.random.default_rng(entropy).random() * total[-1]
        return int(ids[min(np.searchsorted(total, draw, side="right"), len(ids) - 1)])


def best(logits: Floats, count: int) -> "np.ndarray[tuple[int], np.dtype[np.intp]]":
    """The ids of the highest logits, best first."""
    count = min(count, len(logits))
    ids = np.sort(np.argpartition(-logits, count - 1)[:count])
    return ids[np.argsort(-logits[ids], kind="stable")]


def log_probabilities(
    logits: Floats, token: int, count: int
) -> tuple[float, list[tuple[int, float]]]:
    """That of `token`, and the best `count`. They are the model's own, before any sampling rule."""
    shifted = logits.astype(np.float64) - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    top = best(logits, count).tolist() if count else []
    return float(shifted[token]), [(index, float(shifted[index])) for index in top]
