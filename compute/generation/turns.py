"""How the streams that are running share the time with another prompt's prefill.

A prefill can take minutes, so decode passes run between its layers. They aim at a share of the
pace that they have alone. They may be slower than usual, as the prefill borrows their cache, and
then get more of the time, up to half.
"""

import time

from deltafin_pipe.compute.sequence import Agree

_PACE = 1 / 3  # more than the promised quarter, as a stream also waits for the layer under way
_MOST_TIME = 1 / 2


class Turns:
    def __init__(self, agree: Agree) -> None:
        self._agree = agree
        self._usual: float | None = None  # seconds for a decode pass, with no prefill beside it
        self._due = 0.0

    def decode_is_due(self) -> bool:
        return bool(self._agree(time.monotonic() >= self._due))

    def owe_nothing(self) -> None:
        """No stream was waiting, so none is owed the time that has passed."""
        self._due = time.monotonic()

    def decoded(self, seconds: float, beside_prefill: bool) -> None:
        usual = self._usual or seconds
        if beside_prefill:
            self._due += max(min(usual, seconds) / _PACE, seconds / _MOST_TIME)
        else:
            self._usual = usual + (min(seconds, 2 * usual) - usual) / 4  # a stall says little
            self._due = time.monotonic() + self._usual
