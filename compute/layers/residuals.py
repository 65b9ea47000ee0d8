"""How a sublayer reads its input from the hidden state, and writes its output back.

Between layers, the hidden state is a list of arrays with one row per token.
"""

from abc import ABC, abstractmethod

from deltafin_pipe.compute.backends.base import Array
from deltafin_pipe.compute.layers.base import Trunk, Weights
from deltafin_pipe.compute.layers.weights import Declarations
from deltafin_pipe.readers.tensors import Floats


class RmsNorm:
    def __init__(
        self, w: Declarations, name: str, size: int, eps: float, plus_one: bool = False
    ) -> None:
        """With `plus_one`, it multiplies by 1 plus the stored weight."""
        self.name, self.eps = w.vector(name, size), eps
        if plus_one:
            w.preparers.append(self._add_one)

    def _add_one(self, vectors: dict[str, Floats]) -> None:
        vectors[self.name] = vectors[self.name] + 1

    def __call__(self, weights: Weights, x: Array) -> Array:
        return weights.ops.rms_norm(x, weights.vector(self.name), self.eps)


class Readout(ABC):
    """The half of a residual that the output head needs."""

    streams = 1  # copies of the embedding, side by side, with which the hidden state starts
    arrays = 1  # the hidden state's greatest size, in [T, D] arrays
    copies = 1  # of those, that a layer may make while it runs

    @abstractmethod
    def read(self, trunk: Trunk, hidden: list[Array]) -> tuple[Array, list[Array]]:
        """The normed input of a sublayer or the head, and what `write` needs."""


class Residual(Readout):
    @abstractmethod
    def write(self, trunk: Trunk, carried: list[Array], y: Array) -> list[Array]:
        """The hidden state after the sublayer, whose output is y."""


class PreNorm(Residual):
    """The usual residual stream: h + scale · sublayer(norm(h))."""

    def __init__(self, norm: RmsNorm, scale: float = 1.0) -> None:
        self._norm, self._scale = norm, scale

    def read(self, trunk: Trunk, hidden: list[Array]) -> tuple[Array, list[Array]]:
        return self._norm(trunk, hidden[0]), hidden

    def write(self, trunk: Trunk, carried: list[Array], y: Array) -> list[Array]:
        return [trunk.ops.add(carried[0], y, self._scale)]


class Blend:
    """The learned query by which an attention residual weighs the hidden state's arrays."""

    def __init__(self, w: Declarations, name: str, size: int) -> None:
        self.name = name
        w.vector(f"{name}_norm", size)
        w.vector(f"{name}_proj", 1, size)
        w.preparers.append(self._prepare)

    def _prepare(self, vectors: dict[str, Floats]) -> None:
        vectors[self.name] = vectors.pop(f"{self.name}_proj") * vectors.pop(f"{self.name}_norm")


class AttentionResidual(Residual):
    """The hidden state holds one sum per block of layers: the finished ones, then the current one.

    A sublayer reads a learned blend of all the sums, and adds its output to the last. With
    `opens_block`, its output starts a new sum instead.
    """

    def __init__(self, blend: Blend, norm: RmsNorm, arrays: int, opens_block: bool = False) -> None:
        self._blend, self._norm, self._opens_block = blend.name, norm, opens_block
        self.arrays = arrays

    def read(self, trunk: Trunk, hidden: list[Array]) -> tuple[Array, list[Array]]:
        if len(hidden) == 1:
            return self._norm(trunk, hidden[0]), hidden
        weights = trunk.vector(self._blend), trunk.vector(self._norm.name)
        return trunk.ops.mix_norm(hidden, *weights, self._norm.eps), hidden

    def write(self, trunk: Trunk, carried: list[Array], y: Array) -> list[Array]:
        if self._opens_block:
            return [*carried, y]
        return [*carried[:-1], trunk.ops.add(carried[-1], y)]
