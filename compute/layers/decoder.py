"""A decoder layer and the output head, each of which runs as a few fused steps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from deltafin_pipe.compute.backends.base import Array
from deltafin_pipe.compute.layers.base import Pass, Trunk
from deltafin_pipe.compute.layers.feed_forward import Mixture, Mlp
from deltafin_pipe.compute.layers.residuals import Readout, Residual


class Attention(ABC):
    """A sublayer that mixes positions. Only `attend` uses sequence state; the rest are steps."""

    heads: int

    @abstractmethod
    def project(self, trunk: Trunk, x: Array) -> tuple[Sequence[Array], Array | None]:
        """The inputs of `attend`, with one row per token, and the output gate if there is one."""

    @abstractmethod
    def attend(self, p: Pass, inputs: Sequence[Array]) -> Array:
        """[T, heads, width]. Each sequence's rows attend to its state, and are added to it."""

    @abstractmethod
    def output(self, trunk: Trunk, attended: Array, gate: Array | None) -> Array: ...


class DecoderLayer:
    """Attention, then an MLP or a mixture of experts, each inside its residual."""

    def __init__(
        self, first: Residual, attention: Attention, second: Residual, feed_forward: Mlp | Mixture
    ) -> None:
        self._first, self._second = first, second
        self.attention, self.feed_forward = attention, feed_forward

    def __call__(self, p: Pass, hidden: list[Array]) -> list[Array]:
        carried, inputs, gate = p.trunk.fused(self._before_attention, hidden)
        return self._finish(p, carried, self.attention.attend(p, inputs), gate)

    def _finish(
        self, p: Pass, carried: list[Array], attended: Array, gate: Array | None
    ) -> list[Array]:
        fused, feed_forward = p.trunk.fused, self.feed_forward
        if isinstance(feed_forward, Mlp):
            return fused(self._through_mlp, carried, attended, gate)
        x, carried = fused(self._after_attention, carried, attended, gate)
        return fused(self._after_experts, carried, *feed_forward.run_experts(p, x))

    def _before_attention(
        self, trunk: Trunk, hidden: list[Array]
    ) -> tuple[list[Array], Sequence[Array], Array | None]:
        x, carried = self._first.read(trunk, hidden)
        return carried, *self.attention.project(trunk, x)

    def _after_attention(
        self, trunk: Trunk, carried: list[Array], attended: Array, gate: Array | None
    ) -> tuple[Array, list[Array]]:
        y = self.attention.output(trunk, attended, gate)
        return self._second.read(trunk, self._first.write(trunk, carried, y))

    def _through_mlp(
        self, trunk: Trunk, carried: list[Array], attended: Array, gate: Array | None
    ) -> list[Array]:
        x, carried = self._after_attention(trunk, carried, attended, gate)
        return self._after_experts(trunk, carried, x)

    def _after_experts(self, trunk: Trunk, carried: list[Array], *inputs: Array) -> list[Array]:
        return self._second.write(trunk, carried, self.feed_forward.output(trunk, *inputs))


class Head:
    """The logits of a hidden state."""

    def __init__(self, readout: Readout, matrix: str, scale: float = 1.0) -> None:
        self.readout, self._matrix, self._scale = readout, matrix, scale

    def logits(self, trunk: Trunk, hidden: list[Array]) -> Array:
        logits = trunk.linear(self.readout.read(trunk, hidden)[0], self._matrix)
        return logits if self._scale == 1 else logits * self._scale
