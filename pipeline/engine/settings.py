"""An engine's settings, each declared once.

A field here is at once a keyword of `Engine`, a line of its docstring, and a flag of `run`, `chat`,
`serve`, `batch` and `bench`. If the memory plan's `Workload` has a field of the same name, that is
filled from it too.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from deltafin_pipe.compute.backends.hardware import BACKENDS, DTYPES, Hardware
from deltafin_pipe.compute.sampling import Sampling
from deltafin_pipe.planning.memory.plan import Workload
from deltafin_pipe.util.declared import (
    Choice,
    Count,
    Location,
    Seconds,
    Size,
    Switch,
    check_options,
    option,
    options_of,
)

_POSITIVE = Count(1, 2**31)


@dataclass(frozen=True, kw_only=True)
class Settings:
    memory: int | None = option(
        None, Size(1), "The memory budget of all the processes. By default it is what is free."
    )
    cache: int | None = option(
        None, Size(), "Memory that keeps experts for reuse. By default it is all that is left."
    )
    ring: int | None = option(
        None, Size(), "Memory for reads and read-ahead. By default it is up to 1 GB."
    )
    backend: str = option(
        "auto",
        Choice("auto", *BACKENDS),
        "What does the arithmetic. auto chooses mlx if there is a GPU, and native if there is "
        "none, or if a card cannot hold the trunk and the CPU would decode faster.",
    )
    dtype: str = option(
        "auto",
        Choice("auto", *DTYPES),
        "The precision of activations. auto chooses bfloat16 on a GPU, and on a CPU that has fast "
        "instructions for it. Otherwise it chooses float32.",
        agreed=True,
    )
    trunk: str = option(
        "exact",
        Choice("exact", "int8"),
        "How to hold the weights that are not experts. int8 halves them, and is lossy.",
        agreed=True,
    )
    pack: str = option(
        "auto",
        Choice("auto", "on", "off"),
        "Hold the exact trunk in 12 bits a weight, with no loss. auto packs as much of it as "
        "makes the run faster.",
    )
    draft: str = option(
        "auto",
        Choice("auto", "lookup", "off"),
        "Guess tokens by copying from the context, and check several in one pass. auto does so "
        "wherever that cannot change the rounding: on the native backend, and on a GPU.",
    )
    predict: bool = option(True, Switch(), "Read the next layer's likely experts early.")
    preview: str = option(
        "auto",
        Choice("auto", "on", "off"),
        "Find those experts by running the next layer while this one waits for its last reads. "
        "auto does so if it measures a gain, and otherwise applies only the next layer's gate.",
    )
    prefill_rows: int | None = option(
        None,
        _POSITIVE,
        "The most tokens of a prompt in one pass. By default it is all of them, if they fit.",
        agreed=True,
    )
    threads: int | None = option(
        None,
        Count(1, 256),
        "Threads for the CPU's products. By default there is one for each core.",
    )
    context: int | None = option(
        None,
        _POSITIVE,
        "The most tokens in a prompt and its reply together. By default the memory plan chooses.",
        agreed=True,
    )
    image_tokens: int | None = option(
        None,
        _POSITIVE,
        "The most tokens that one image may take: a larger one is scaled down. By default the "
        "limit is the model's own.",
    )
    sequences: int = option(
        1, _POSITIVE, "How many requests may share each pass and its reads.", agreed=True
    )
    state_memory: int | None = option(
        0,
        Size(),
        "Memory for the state of past requests, so that a prompt that continues one prefills only "
        "what is new. 0 keeps none, and None takes up to a tenth of the budget.",
    )
    state_dir: Path | None = option(
        None,
        Location(is_folder=True),
        "Save state in this folder, to reuse it after a restart and to resume long answers.",
    )
    state_disk: int = option("20GB", Size(), "The most state to keep in that folder.")
    read_deadline: float = option(
        30.0,
        Seconds(),
        "How long to wait for a silent rank, a stopped process, or a silent drive that no other "
        "can replace.",
    )
    verify_reads: bool = option(
        True, Switch(), "Check weights against their page sums as they are read."
    )
    trace: Path | None = option(
        None,
        Location(is_folder=False),
        "Write a Perfetto trace of every read, wait and kernel to this file. Rank N adds .rankN "
        "before its suffix.",
    )

    def __post_init__(self) -> None:
        check_options(self)

    def workload(self) -> Workload:
        """What the settings ask of the memory plan, before any request is known."""
        planned = {name: getattr(self, name) for name in PLANNED}
        return Workload(**planned, saves_state=self.state_dir is not None)


SETTINGS = options_of(Settings)
PLANNED = [given.name for given in fields(Workload) if given.name in SETTINGS]


def drafts_on(draft: str, ranks: Iterable[Hardware]) -> bool:
    """Whether to draft. "auto" does so only where a pass's rows cannot change the rounding."""
    exact = all(hardware.profile.exact_rows for hardware in ranks)
    return draft == "lookup" or (draft == "auto" and exact)


@dataclass(frozen=True)
class SamplingFlags:
    """What a command line says about sampling, before the model's recommendation is known."""

    preset: str | None = None  # "greedy" or "model"
    given: Mapping[str, Any] = field(default_factory=dict)  # fields of Sampling

    def __post_init__(self) -> None:
        Sampling(**self.given)  # a bad value is refused before a model is fetched

    def resolve(self, recommended: Mapping[str, Any], is_chat: bool) -> Sampling:
        """The given fields on top of the preset.

        Without a preset a chat follows the model's advice, since greedy thinking can loop for ever.
        """
        follows_model = self.preset == "model" if self.preset else is_chat
        return Sampling(**{**(recommended if follows_model else {}), **self.given})
