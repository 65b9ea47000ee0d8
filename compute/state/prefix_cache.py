"""The prefix cache: snapshots in memory, within a budget. The least recently used goes first.

A recurrent state cannot be cut back, so each turn of a conversation leaves new snapshots. Those
that a later one continues are *superseded*. Only an edit would use them, so they go before others.
"""

from collections.abc import Callable, Sequence

from deltafin_pipe.compute.state.labels import LabelIndex
from deltafin_pipe.compute.state.snapshot import Label, Snapshot, Tokens


class PrefixCache:
    def __init__(self, limit: int, checkpoints: int, sequences: int) -> None:
        """It holds at most `limit` bytes, and at most `checkpoints` recurrent states.

        Superseded ones leave room for two states a sequence, and for one prefix that all share.
        """
        self.limit = self._budget = limit
        self._checkpoints, self._most_superseded = checkpoints, checkpoints - 2 * sequences - 1
        self._snapshots: dict[bytes, Snapshot] = {}  # the oldest first
        self._superseded: dict[bytes, None] = {}  # likewise
        self._shared: set[bytes] = set()  # prefixes of several conversations: never superseded
        self._index = LabelIndex()
        self.nbytes = self.reserved = 0  # `nbytes` includes what a paused prefill has reserved
        self._drop_reserved: Callable[[], None] = lambda: None
        self.before_growth: Callable[[int], None] = lambda nbytes: None
        """Is told the size that the cache is about to have."""

    def near(self, tokens: Tokens) -> list[Label]:
        return self._index.near(tokens)

    def best(self, tokens: Tokens) -> tuple[int, Snapshot | None]:
        """The snapshot that covers the most of `tokens`, and how many."""
        label = max(self.near(tokens), key=lambda label: label.cached_length(tokens), default=None)
        if label is None or not (length := label.cached_length(tokens)):
            return 0, None
        return length, self._touch(label.tokens.tobytes())

    def wants(self, label: Label) -> bool:
        return self.limit > 0 and not any(kept.covers(label) for kept in self.near(label.tokens))

    def make_room(self, label: Label, size: int, protected: Sequence[Tokens] = ()) -> bool:
        """Before a snapshot is made: evict for it, if it can fit beside those of `protected`."""
        covered = [kept.tokens for kept in self.near(label.tokens) if label.covers(kept)]
        gone = {tokens.tobytes() for tokens in covered}
        keys = dict.fromkeys(tokens.tobytes() for tokens in protected)
        staying = [key for key in keys if key in self._snapshots and key not in gone]
        held = self.reserved + sum(self._snapshots[key].nbytes for key in staying)
        if size + held > self._budget:
            return False
        for tokens in covered:
            self.remove(tokens)
        for key in staying:
            self._touch(key)
        if not label.rewindable:
            self._supersede(label.tokens, self._shared.union(staying))
            while len(self._superseded) > self._most_superseded:
                self._remove_oldest()
            while len(self._snapshots) >= self._checkpoints:
                self._remove_oldest()
        self._evict(size)
        self.before_growth(self.nbytes + size)
        return True

    def put(self, snapshot: Snapshot, shared: bool) -> None:
        """After `make_room`."""
        self.remove(snapshot.tokens)
        self._snapshots[snapshot.tokens.tobytes()] = snapshot
        self._index.add(snapshot.label)
        if shared:
            self._shared.add(snapshot.tokens.tobytes())
        self.nbytes += snapshot.nbytes

    def remove(self, tokens: Tokens) -> None:
        if snapshot := self._snapshots.pop(key := tokens.tobytes(), None):
            self._superseded.pop(key, None)
            self._shared.discard(key)
            self._index.remove(tokens)
            self.nbytes -= snapshot.nbytes

    def reserve(self, size: int, drop: Callable[[], None]) -> None:
        """Count a paused prefill as part of the cache, in place of any earlier one.

        `drop` is called when it no longer fits, which may be at once.
        """
        self.nbytes += size - self.reserved
        self.reserved, self._drop_reserved = size, drop
        self._evict(0)

    def fit(self, room: int) -> None:
        """Hold no more than `room` bytes, until the next call."""
        self._budget = min(self.limit, room)
        self._evict(0)

    def _supersede(self, tokens: Tokens, but: set[bytes]) -> None:
        new = tokens.tobytes()
        for label in self.near(tokens):
            if new.startswith(key := label.tokens.tobytes()) and key not in but:
                self._superseded.setdefault(key)

    def _touch(self, key: bytes) -> Snapshot:
        self._superseded.pop(key, None)
        self._snapshots[key] = self._snapshots.pop(key)
        return self._snapshots[key]

    def _evict(self, coming: int) -> None:
        if self.reserved > self._budget:
            self.nbytes, self.reserved = self.nbytes - self.reserved, 0
            self._drop_reserved()
        while self.nbytes + coming > self._budget:
            self._remove_oldest()

    def _remove_oldest(self) -> None:
        self.remove(self._snapshots[next(iter(self._superseded or self._snapshots))].tokens)
