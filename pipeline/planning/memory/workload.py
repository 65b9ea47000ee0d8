"""What a memory plan is asked for."""

from dataclasses import dataclass, replace

from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.memory.needs import Demand, Needs

MOST_SEQUENCES = {"serve": 8, "batch": 32}
"""These commands run as many sequences as suit the memory, up to so many."""

_SHORT_PROMPT, _SHORT_REPLY = 512, 256


@dataclass(frozen=True, kw_only=True)
class Workload:
    """None leaves the choice to the plan."""

    context: int | None = None  # the most tokens in one sequence
    at_least: int = 0  # tokens that must fit, if the plan chooses the context
    prompt: int | None = None  # tokens in the longest prompt, if that is known
    sequences: int = 1
    fit_sequences: bool = False  # `sequences` is only the most: the plan takes as many as suit
    state_memory: int | None = 0  # the most bytes in the prefix cache
    saves_state: bool = False  # to a folder
    drafts: bool = False
    pack: str = "auto"
    prefill_rows: int | None = None
    cache: int | None = None
    ring: int | None = None
    predict: bool = True
    drives: int = 1
    owned: int | None = None  # of each layer's experts, for one of several ranks
    budget_option: str = "--memory"  # the option to raise if the work does not fit

    def for_prompt(self, tokens: int, max_new: int) -> "Workload":
        """As `run` asks, which knows its request."""
        return replace(self, prompt=tokens, at_least=tokens + max_new)

    def shared(self, sequences: int | None, most: int) -> "Workload":
        """As `serve` and `batch` ask. None is as many sequences as suit, up to `most`."""
        return replace(self, sequences=sequences or most, fit_sequences=sequences is None)

    def needs(self, family: Family, hardware: Hardware) -> Needs:
        return Needs(
            family,
            hardware,
            drafts=self.drafts,
            keeps_state=self.state_memory != 0,
            saves_state=self.saves_state,
            has_ranks=self.owned is not None,
        )

    def required(self, family: Family) -> Demand:
        """What must fit, if only with the whole trunk spilled, or there is no plan."""
        tokens = self.context or min(family.context, max(self.at_least, _SHORT_REPLY))
        return Demand.prefill(tokens, self.prefill_rows or 1)

    def short(self, family: Family) -> Demand:
        """A request that borrows nothing, since the plan leaves it room."""
        tokens = min(self.context or family.context, _SHORT_PROMPT + _SHORT_REPLY)
        return Demand.prefill(
            tokens, min(self.prefill_rows or tokens, self.prompt or tokens, _SHORT_PROMPT)
        )

    def expected(self, family: Family) -> Demand:
        """The largest request that is known to come, in one pass."""
        if self.prompt is None:
            return self.short(family)
        return Demand.prefill(self.prompt, self.prefill_rows)

    def longest(self, family: Family) -> Demand:
        """The most that may come to decode together."""
        tokens = self.at_least if self.prompt is not None else 0
        return Demand([tokens or self.context or family.context] * self.sequences)
