"""Timing: a short piece of work, or how elapsed time divides among named activities."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable


def seconds_each(
    repeat: Callable[[int], object], sample_s: float = 0.03, count: int = 1, best_of: int = 5
) -> float:
    """The time of one piece of work. `repeat(n)` does it n times, and waits for the results.

    `count` doubles until a sample lasts `sample_s`. The result is from the best of a few samples,
    since other programs can only slow one down.
    """
    samples: list[float] = []
    while len(samples) < best_of:
        began = time.perf_counter()
        repeat(count)
        seconds = time.perf_counter() - began
        if seconds < sample_s:
            count *= 2
        else:
            samples.append(seconds / count)
    return min(samples)


class Stopwatch:
    """Time counts for one name at once, or for none. Any thread may read it."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._name: str | None = None
        self._since = 0.0
        self._lock = threading.Lock()

    def switch(self, name: str | None) -> float:
        """Returns the time of the switch, by `time.monotonic`."""
        with self._lock:
            self._count_until_now()
            self._name = name
            return self._since

    def read(self) -> dict[str, float]:
        """Seconds by name, with the activity that is still going on."""
        with self._lock:
            self._count_until_now()
            return dict(self._seconds)

    def _count_until_now(self) -> None:
        now = time.monotonic()
        if self._name:
            self._seconds[self._name] += now - self._since
        self._since = now
