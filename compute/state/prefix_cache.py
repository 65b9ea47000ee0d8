"""The prefix cache: snapshots in memory, within a budget. The least recently used goes first."""

from collections.abc import Sequence

from deltafin_pipe.compute.state.snapshot import Label, Snapshot, Tokens


class PrefixCache:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._reserved = 0
        self._snapshots: dict[bytes, Snapshot] = {}  # the oldest first

    @property
    def labels(self) -> list[Label]:
        return [snapshot.label for snapshot in self._snapshots.values()]

    def best(self, tokens: Tokens) -> tuple[int, Snapshot | None]:
        """The snapshot that reaches furthest into `tokens`, and how far."""
        reach, best = 0, None
        for snapshot in self._snapshots.values():
            if (length := snapshot.label.reach(tokens)) > reach:
                reach, best = length, snapshot
        if best:
            self._touch(best)
        return reach, best

    def wants(self, label: Label) -> bool:
        return self.budget > 0 and not any(s.label.covers(label) for s in self._snapshots.values())

    def put(self, snapshot: Snapshot, protected: Sequence[Tokens] = ()) -> None:
        """Store a snapshot, unless it does not fit beside the snapshots of `protected`."""
        covered = [key for key, s in self._snapshots.items() if snapshot.label.covers(s.label)]
        keys = dict.fromkeys(tokens.tobytes() for tokens in protected)
        staying = [self._snapshots[k] for k in keys if k in self._snapshots and k not in covered]
        if sum(s.nbytes for s in (snapshot, *staying)) > self.budget - self._reserved:
            return
        for key in covered:
            del self._snapshots[key]
        for recent in (snapshot, *staying):
            self._touch(recent)
        self._evict()

    def remove(self, tokens: Tokens) -> None:
        self._snapshots.pop(tokens.tobytes(), None)

    def lend(self, size: int) -> bool:
        """Reserve `size` bytes of the budget for a paused prefill, replacing any earlier amount."""
        if size > self.budget:
            return False
        self._reserved = size
        self._evict()
        return True

    def _touch(self, snapshot: Snapshot) -> None:
        self.remove(snapshot.tokens)
        self._snapshots[snapshot.tokens.tobytes()] = snapshot

    def _evict(self) -> None:
        excess = sum(s.nbytes for s in self._snapshots.values()) + self._reserved - self.budget
        while excess > 0:
            excess -= self._snapshots.pop(next(iter(self._snapshots))).nbytes
