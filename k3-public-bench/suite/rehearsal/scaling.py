"""The memory that stands for a card of some size, where the model has only a few of K3's layers."""

from deltafin_pipe import InputError
from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.compute.families import load_family
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.compute.memory.lending import largest
from deltafin_pipe.compute.memory.needs import Demand
from deltafin_pipe.planning.memory.loans import loan
from deltafin_pipe.planning.memory.plan import MemoryPlan, Workload, plan_memory
from deltafin_pipe.tools.synth.presets import k3_config

AMPLE_HOST = 10**12  # bytes, for plans that only the card's memory decides
DECODE = Demand([1])
_STEP = 10**7
_K3 = load_family(k3_config())


def card_of(memory: int) -> Hardware:
    return Hardware("mlx", "bfloat16", "cuda", memory)


class Scaling:
    def __init__(self, family: Family, context: int) -> None:
        self._family, self._context = family, context

    def scaled(self, card: int, demand: Demand) -> int:
        """The most memory that lacks no smaller share of this trunk than `card` lacks of K3's."""
        if not (share := self._lacking(_K3, card, demand)):
            return self.in_proportion(card)

        def lacking(steps: int) -> float:
            return self._lacking(self._family, steps * _STEP, demand)

        steps = largest(card // _STEP, lambda n: lacking(n) >= share)
        return (steps + (lacking(steps) == 1)) * _STEP

    def in_proportion(self, card: int) -> int:
        """`card`, less what it keeps for good of the layers that this model lacks."""
        missing = 1 - self._family.layout.trunk_bytes / _K3.layout.trunk_bytes
        return card - round(self._plan(_K3, card).card["trunk"] * missing)

    def held(self, memory: int) -> float:
        """The share of the trunk's matrices that is on a card of that memory, in decode."""
        layout = self._family.layout
        matrices = sum(w.form.nbytes for w in layout.trunk.values() if w.role == "matrix")
        return 1 - self._lacking(self._family, memory, DECODE) * layout.trunk_bytes / matrices

    def _plan(self, family: Family, memory: int) -> MemoryPlan:
        return plan_memory(family, card_of(memory), AMPLE_HOST, Workload(context=self._context))

    def _lacking(self, family: Family, memory: int, demand: Demand) -> float:
        """The share of the trunk that a card of that memory lacks for `demand`; 1 if refused.

        The embeddings count as trunk, and are never lacking. They are a larger part of a few
        layers' trunk, so the same share leaves a card fewer of the matrices than it has of K3's.
        """
        try:
            found = loan(self._plan(family, memory), demand)
        except InputError:
            return 1
        return (found.trunk_hosted + found.trunk_copied) / family.layout.trunk_bytes
