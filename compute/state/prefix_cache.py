"""Snapshots in memory, within a budget. The one unused for longest goes first."""

from deltafin_pipe.compute.state.snapshot import Label, Snapshot, Tokens


class PrefixCache:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._lent = 0
        self._snapshots: dict[bytes, Snapshot] = {}  # the oldest first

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

    def put(self, snapshot: Snapshot, spare: Tokens | None = None) -> bool:
        """False if it does not fit, or only in place of the snapshot of the tokens `spare`."""
        covered = [s for s in self._snapshots.values() if snapshot.label.covers(s.label)]
        spared = None if spare is None else self._snapshots.get(spare.tobytes())
        if any(old is spared for old in covered):
            spared = None
        if snapshot.nbytes + (spared.nbytes if spared else 0) > self.budget - self._lent:
            return False
        for old in covered:
            self.remove(old.tokens)
        self._touch(snapshot)
        if spared:
            self._touch(spared)
        self._evict()
        return True

    def remove(self, tokens: Tokens) -> None:
        self._snapshots.pop(tokens.tobytes(), None)

    def lend(self, size: int) -> bool:
        """Set so much of the budget aside, in place of what was set aside before."""
        if size > self.budget:
            return False
        self._lent = size
        self._evict()
        return True

    def _touch(self, snapshot: Snapshot) -> None:
        self.remove(snapshot.tokens)
        self._snapshots[snapshot.tokens.tobytes()] = snapshot

    def _evict(self) -> None:
        excess = sum(s.nbytes for s in self._snapshots.values()) + self._lent - self.budget
        while excess > 0:
            excess -= self._snapshots.pop(next(iter(self._snapshots))).nbytes
