"""Each drive's share of a model, as `place` stripes it and `plan` projects it."""

from collections.abc import Sequence

from deltafin_pipe.readers.store.manifest import WHOLE


def divide(rates: Sequence[float], limits: Sequence[float], copies: int) -> list[int] | None:
    """Shares that follow `rates`, keep within `limits` and add up to `copies` wholes.

    What a full drive cannot take goes to the others. None if they cannot take it either.
    """
    caps = [int(max(0.0, min(1.0, limit)) * WHOLE) for limit in limits]
    if sum(caps) < copies * WHOLE:
        return None
    weights = [max(1, round(rate)) for rate in rates]
    shares, left, weight = [0] * len(rates), copies * WHOLE, sum(weights)
    for drive in sorted(range(len(rates)), key=lambda drive: caps[drive] / weights[drive]):
        shares[drive] = min(caps[drive], -(-left * weights[drive] // weight))
        left, weight = left - shares[drive], weight - weights[drive]
    return shares
