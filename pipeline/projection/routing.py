"""How many of a layer's experts a pass reads, on average. docs/planning.md gives the evidence."""

import math

import numpy as np

REPEATED = 0.34
"""The share of a K3 token's experts that the token before it used too."""

_SAMPLES = 20_000


def distinct_experts(experts: int, top_k: int, rows: int) -> float:
    """If rows choose independently and evenly. Real rows overlap more, so this errs high."""
    return experts * (1 - (1 - top_k / experts) ** rows)


def hit_rate(experts: int, top_k: int, slots: float, sequences: int = 1) -> float:
    """In steady decode, with `slots` of cache for the layer, which the sequences divide.

    Room for one token's experts catches the repeated ones, and each doubling adds an equal step.
    No cache does worse than one filled at random.
    """
    if slots >= experts:
        return 1.0
    tokens = slots / sequences / top_k
    if tokens <= 1:
        fitted = REPEATED * tokens
    else:
        fitted = REPEATED + (1 - REPEATED) * math.log(tokens) / math.log(experts / top_k)
    return max(fitted, slots / experts)


def busiest_share(experts: int, reads: float, machines: int) -> float:
    """The most of `reads` distinct experts that any one machine owns, given equal shares."""
    if machines == 1:
        return reads
    owned = [len(range(machine, experts, machines)) for machine in range(machines)]

    def most(count: int) -> float:
        draws = np.random.default_rng(0).multivariate_hypergeometric(owned, count, _SAMPLES)
        return float(draws.max(axis=1).mean())

    whole, part = int(reads), reads % 1
    return (1 - part) * most(whole) + part * most(min(whole + 1, experts))
