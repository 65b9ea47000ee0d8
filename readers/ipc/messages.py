"""The messages that move weights: compute <-> router <-> readers, and the drives' state.

Those between the main process and compute are in `compute/messages.py`.
"""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any, Literal, NamedTuple

from deltafin_pipe.readers.ipc.ring import RingSpec

Account = Literal["load", "prefill", "decode"]

REPORT_S = 0.4  # between the reports of compute and the router for the live status
SCORED_ROWS = 64  # the most rows in Scores. A longer pass sends a sample of its rows


class Failed(NamedTuple):
    """Any child -> its parent: it can go no further."""

    reason: str


# Router -> reader


class FileStamp(NamedTuple):
    """A file as it was when the model was opened, so that another at its path is noticed.

    A file with page sums has a `content_id`, by which it is recognised after a repair.
    """

    path: str
    size: int
    modified_ns: int
    content_id: str | None = None


class ReaderSetup(NamedTuple):
    ring: RingSpec
    files: Sequence[FileStamp]
    threads: int
    limit: float | None
    read_size: int | None
    verify: bool
    restarted: bool = False  # so the drive is in doubt until a read succeeds


ReadSpan = tuple[int, int, int, int]
"""File number, file offset, ring offset and size. Both offsets are on a page; the read goes on to
the end of the last page, as far as the file does."""


class Read(NamedTuple):
    ticket: int
    pieces: Sequence[ReadSpan]


class Resize(NamedTuple):
    """Use this many threads, once the reads that are queued have begun."""

    threads: int


class Reuse(NamedTuple):
    """The ring has grown back into these slots, whose memory had been freed."""

    slots: range


# Reader -> router. Times are `time.monotonic`, which all processes share.


class Started(NamedTuple):
    pass


class Done(NamedTuple):
    """`began` and `thread` are those of the part that ended last."""

    ticket: int
    error: str | None
    nbytes: int
    began: float
    ended: float
    thread: int
    direct: bool


class DriveProblem(NamedTuple):
    """Sent when it changes: why some of the drive's files cannot be read, or None if all can."""

    problem: str | None


# Main -> router


class SetReaders(NamedTuple):
    drive: int
    readers: int


# Router -> main


class DriveState(NamedTuple):
    """One of a model's drives. The counts are since the engine started."""

    path: str
    problem: str | None = None  # why it cannot serve all that it holds; None while it can
    losses: int = 0  # how often it has begun to have a problem
    failed_reads: int = 0
    readers: int = 0


class DriveStates(NamedTuple):
    """Sent when any changes: the drives in use, in their order, and then any that are absent."""

    drives: tuple[DriveState, ...]


class Traffic(NamedTuple):
    """The router's totals since the start, by dotted name. Sent only while they change."""

    time: float
    totals: Mapping[str, float]


# Compute -> router


class Need(NamedTuple):
    """Lend these slabs, in any order. One Need is open at a time.

    The router waits for `wave` slabs before it answers, or fewer near the end. With `layer`, they
    are that layer's experts for `rows` rows.
    """

    slabs: Sequence[int]
    account: Account
    wave: int = 1
    layer: int | None = None
    rows: int = 0
    predicts: bool = True  # the next layer's experts are worth prefetching
    release: Sequence[int] = ()  # slabs that go back first, which saves a message
    copies_early: bool = False  # answer with Prefetched too
    last_rows: Sequence[Sequence[int]] = ()  # the slabs of each of a prompt's last rows


class Scores(NamedTuple):
    """The predicted scores of the next layer's experts, as float32 [rows, experts].

    If not `previewed`, they come from applying the next layer's gate to this layer's input.
    """

    scores: bytes
    previewed: bool


class Expect(NamedTuple):
    """These trunk slabs will be needed, in this order. It replaces the last Expect."""

    slabs: Sequence[int]
    account: Account


class Prefill(NamedTuple):
    """A prefill of `rows` rows is about to reach `layer`, whose experts were not predicted."""

    rows: int
    layer: int
    alone: bool  # no stream is running, so reading ahead may borrow the cache's slots


class Idle(NamedTuple):
    """No request is running. That holds until compute's next message."""


class HashRouted(NamedTuple):
    """The experts of the layers that take them from a table by token, for the pass that starts."""

    slabs: Mapping[int, Sequence[int]]  # by layer, in order
    account: Account


class Release(NamedTuple):
    slabs: Sequence[int]


class ResizeCache(NamedTuple):
    """Use only the ring's first `slots` slots, and `frames` frames. Answered by CacheResized.

    Compute reads no slot now, and has forgotten the pinned ones. All that it was lent goes back,
    and an open Need is dropped.
    """

    slots: int
    frames: int
    in_frames: Mapping[int, int]  # the frame of each expert that is still on the GPU


class GetCounters(NamedTuple):
    """Answered by Counters."""


# Router -> compute


class Frame(NamedTuple):
    """Where a GPU keeps an expert."""

    number: int
    filled: bool = False  # the expert is there already, and has left its slot


class Place(NamedTuple):
    """A slab in a slot. A `pinned` one stays there until a ResizeCache, and is never released.

    An expert with a `frame` is to be copied there. Compute remembers which frames it has filled,
    so the router does not lend those experts again.
    """

    slab: int
    slot: int
    offsets: tuple[int, ...]  # of each window, from the start of the slot
    pinned: bool
    frame: Frame | None = None

    @property
    def in_ring(self) -> bool:
        return not (self.frame and self.frame.filled)


class Ready(NamedTuple):
    slabs: Sequence[Place]
    crowded: bool = False  # the rest of the Need waits for slots, so release them promptly
    read_seconds: float = 0  # how long each slab that is still to come will take to read

    def __reduce__(self) -> tuple[Any, ...]:
        """As plain tuples, since pickling each Place would run Python while compute waits."""
        return _ready, (list(map(tuple, self.slabs)), self.crowded, self.read_seconds)


def _ready(slabs: Sequence[tuple[Any, ...]], crowded: bool, read_seconds: float) -> Ready:
    return Ready(list(map(tuple.__new__, repeat(Place), slabs)), crowded, read_seconds)


class Prefetched(NamedTuple):
    """Experts that the next layer will very likely need, and that already lie in slots.

    They are not lent. But any that the next Need asks for has not moved or changed since.
    """

    needs: int  # how many Needs the router has had
    slabs: Sequence[Place]


class CacheResized(NamedTuple):
    """The memory of the slots that were given up is free."""


class Counters(NamedTuple):
    """Totals since the start, by dotted name, and each drive's state now."""

    totals: Mapping[str, float]
    direct: Sequence[bool]
