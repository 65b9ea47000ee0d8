"""The messages between the main process and compute, in the order in which they are sent."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from deltafin_pipe.compute.backends.base import Ids
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.grammar import Grammar
from deltafin_pipe.compute.images import PromptImage
from deltafin_pipe.compute.memory.lending import Pools
from deltafin_pipe.compute.memory.needs import Needs
from deltafin_pipe.compute.residency import Residency
from deltafin_pipe.compute.sampling import Sampling
from deltafin_pipe.compute.thinking import Thinking
from deltafin_pipe.readers.ipc.ring import RingSpec
from deltafin_pipe.readers.tensors import Floats
from deltafin_pipe.util.errors import DeltafinError


class Choose(NamedTuple):
    """Main -> compute: the backend and dtype asked for, either of which may be "auto"."""

    backend: str
    dtype: str


class StateDir(NamedTuple):
    root: Path
    identity: str  # of the weights, and of the settings that change the numbers
    limit: int  # bytes under `root`, for all models
    stamp: str = ""  # of the files that hold the weights
    others: tuple[str, ...] = ()  # the same weights' identities with each backend and dtype

    @property
    def folder(self) -> Path:
        return self.root / f"model-{self.identity}"

    @property
    def answer_folders(self) -> set[Path]:
        return {self.root / f"model-{identity}" for identity in (self.identity, *self.others)}


class PrefixCacheLimits(NamedTuple):
    """Where a sequence's state may be kept after its request."""

    memory: int = 0  # bytes of the prefix cache
    checkpoints: int = 0  # the most snapshots in it that have a recurrent state
    saved: StateDir | None = None


class Share(NamedTuple):
    """This machine's part, where there are several."""

    rank: int
    size: int
    owners: Sequence[int]  # the rank of each expert, in every layer
    patience: float  # seconds within which the main process notices a lost rank

    @property
    def owned(self) -> frozenset[int]:
        return frozenset(n for n, owner in enumerate(self.owners) if owner == self.rank)


class Load(NamedTuple):
    """Main -> compute. Answered by Progress, then Loaded."""

    family: Family
    ring: RingSpec
    router_fd: int
    residency: Residency
    needs: Needs
    pools: Pools
    prefill_rows: int | None
    sequences: int
    threads: int
    predict: bool
    trace: Path | None
    prefix_cache: PrefixCacheLimits = PrefixCacheLimits()
    share: Share | None = None
    preview: str = "auto"
    poll_s: float = 0  # for the router's answer, before sleeping


class Loaded(NamedTuple):
    device: str


class CheckpointAt(NamedTuple):
    """The positions in a prompt at which to checkpoint its recurrent state; 0 means none."""

    shared: int = 0  # where other conversations part from this one
    turn: int = 0  # where this conversation's next prompt will part from it


class Submit(NamedTuple):
    """Main -> compute. Answered by Progress, perhaps PromptScores, Tokens, and one Finished."""

    request: int
    prompt: Sequence[int]
    max_new: int
    stop_ids: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()
    logprobs: int | None = None  # how many of the best to report; None for not even the token's
    record_routes: bool = False
    record_logits: bool = False
    spare_seed: int | None = None  # used if `sampling` has no seed, and saved so it can resume
    checkpoint_at: CheckpointAt = CheckpointAt()
    resume: bool = False
    prompt_logprobs: int | None = None  # as `logprobs`, for the prompt's tokens after the first
    grammar: Grammar | None = None
    thinking: Thinking | None = None
    drafts: bool = False  # its decode passes may try drafts
    script: list[Sequence[int]] | None = None  # a draft for each decode pass, for measurements
    images: Sequence[PromptImage] = ()

    @property
    def records(self) -> bool:
        """Recordings and scores need every position, so they start from no kept state."""
        return self.record_routes or self.record_logits or self.prompt_logprobs is not None


class Cancel(NamedTuple):
    request: int
    answered: bool = False  # it met a stop string, so there is nothing to resume


class AnswerNow(NamedTuple):
    """Main -> compute: spend what is left of a request's thinking budget."""

    request: int


Order = Submit | Cancel | AnswerNow


class Wake(NamedTuple):
    """Main -> compute, on the ranks after the first: rank 0 has an Order to share."""


class Counts(NamedTuple):
    """What the whole engine did while one request ran, by dotted name."""

    totals: Mapping[str, float]
    direct: Sequence[bool]


class Progress(NamedTuple):
    request: int | None  # None while loading
    done: int
    total: int
    cached: int = 0  # tokens of the prompt that need no prefill, and so are not in the total


Phase = Literal["queued", "prefill", "decode"]


class Activity(NamedTuple):
    """Compute's totals since the start, and the phase of each request that it has admitted."""

    time: float
    totals: Mapping[str, float]
    phases: Mapping[int, Phase]
    memory: Mapping[str, int]  # the present sizes of the parts that lend or borrow memory


class ChosenToken(NamedTuple):
    """Saved answers hold these fields, in this order."""

    token: int
    logprob: float | None
    top: Sequence[tuple[int, float]]


class PromptScores(NamedTuple):
    request: int
    choices: Sequence[ChosenToken]  # the prompt's tokens after the first


class Token(NamedTuple):
    request: int
    token: int
    logprob: float | None
    top: Sequence[tuple[int, float]]
    digest: str  # of the logits so far: the main process may stop before compute does
    time: float  # by `time.monotonic`
    replayed: bool = False  # from a saved answer


class Recording(NamedTuple):
    """For every position that was fed to the model."""

    routes: Ids | None  # [layers with experts, T, K]
    logits: Floats | None  # [T, V]


class Finished(NamedTuple):
    request: int
    reason: str  # "stop", "length", "cancelled" or "error"
    counts: Counts
    usage: Mapping[int, int]  # uses of each expert slab since the last Finished
    recording: Recording
    error: DeltafinError | None = None  # this request failed, and the engine goes on
