"""The second half of a decoder layer: an MLP, or a mixture of experts."""

from functools import partial
from typing import NamedTuple

from deltafin_pipe.compute.backends.base import Activation, Array
from deltafin_pipe.compute.layers.base import Trunk, split
from deltafin_pipe.compute.layers.residuals import RmsNorm
from deltafin_pipe.compute.layers.weights import Declarations
from deltafin_pipe.readers.tensors import Floats
from deltafin_pipe.util.errors import ModelError


class Gate(NamedTuple):
    """The trunk names of the matrix that scores a layer's experts, and of its bias.

    With a `table`, each token's experts are listed there, and the matrix only weighs them.
    """

    matrix: str
    bias: str | None = None
    table: str | None = None


def declare_gate(
    w: Declarations, name: str, experts: int, size: int, corrected: bool = False
) -> Gate:
    """A `corrected` gate has the bias with which DeepSeek-V3 balances its experts' load."""
    matrix = w.matrix(name, experts, size, sensitive=True, fp8=False)
    if not corrected:
        return Gate(matrix)
    return Gate(
        matrix, w.vector(f"{name}.e_score_correction_bias", experts, dtype="F32", suffix="")
    )


def declare_hash_table(w: Declarations, gate: str, shape: tuple[int, int], experts: int) -> str:
    """A gate's table of each token's experts."""
    name = w.vector(f"{gate}.tid2eid", *shape, dtype="I64", suffix="")
    w.preparers.append(partial(_check_hash_table, name, shape, experts))
    return name


def _check_hash_table(
    name: str, shape: tuple[int, int], experts: int, vectors: dict[str, Floats]
) -> None:
    table = vectors[name] = vectors[name].reshape(shape)
    if table.min() < 0 or table.max() >= experts:
        raise ModelError(f"{name} lists experts that the model does not have: download it again")


class Mlp:
    """down · glu(gate·x, up·x)."""

    def __init__(
        self,
        w: Declarations,
        at: str,
        size: int,
        width: int,
        activation: Activation = None,
        group: str | None = None,
    ) -> None:
        """With `group`, gate and up join that group: the caller applies it, then calls `finish`."""
        self._width, self._activation, self._group = width, activation, group or f"{at}.gate_up"
        both = {f"{at}.gate_proj": width, f"{at}.up_proj": width}
        w.matrices(both, size, self._group, joined=f"{at}.gate_up_proj")
        self._down = w.matrix(f"{at}.down_proj", size, width)

    def output(self, trunk: Trunk, x: Array) -> Array:
        return self.finish(trunk, *split(trunk.linear(x, self._group), (self._width, self._width)))

    def finish(self, trunk: Trunk, gate: Array, up: Array) -> Array:
        return trunk.linear(trunk.ops.glu(gate, up, self._activation), self._down)


class GatedMlp(Mlp):
    """An MLP whose output is scaled by a sigmoid gate, one for each row."""

    def __init__(self, w: Declarations, at: str, size: int, width: int) -> None:
        super().__init__(w, at, size, width)
        w.matrix(f"{at}_gate", 1, size, group=self._group, fp8=False)

    def output(self, trunk: Trunk, x: Array) -> Array:
        gate, up, share = split(trunk.linear(x, self._group), (self._width, self._width, 1))
        return trunk.ops.sigmoid_gate(self.finish(trunk, gate, up), share)


class Mixture:
    """The routed experts' weighted sum, plus a shared expert if there is one."""

    def __init__(self, gate: Gate, shared: Mlp | None = None) -> None:
        self.gate, self._shared = gate, shared

    def before_experts(self, trunk: Trunk, x: Array) -> tuple[Array, ...]:
        """The routed experts' input, then the inputs of `output` that follow their sum."""
        return (x,) if self._shared is None else (x, trunk.fused(self._shared.output, x))

    def output(self, trunk: Trunk, routed: Array, shared: Array | None = None) -> Array:
        return routed if shared is None else trunk.ops.add(routed, shared)


class LatentMixture(Mixture):
    """A mixture whose routed experts work in a latent space, narrower than the hidden state."""

    def __init__(
        self,
        w: Declarations,
        at: str,
        gate: Gate,
        *,
        size: int,
        latent: int,
        shared_width: int,
        activation: Activation,
        eps: float,
    ) -> None:
        super().__init__(gate)
        self._group, self._widths = f"{at}.inputs", (latent, shared_width, shared_width)
        w.matrix(f"{at}.routed_expert_down_proj", latent, size, group=self._group)
        self._mlp = Mlp(w, f"{at}.shared_experts", size, shared_width, activation, self._group)
        self._norm = RmsNorm(w, f"{at}.routed_expert_norm", latent, eps)
        self._up = w.matrix(f"{at}.routed_expert_up_proj", size, latent)

    def before_experts(self, trunk: Trunk, x: Array) -> tuple[Array, ...]:
        return trunk.fused(self._before_experts, x)

    def _before_experts(self, trunk: Trunk, x: Array) -> tuple[Array, Array]:
        latent, gate, up = split(trunk.linear(x, self._group), self._widths)
        return latent, self._mlp.finish(trunk, gate, up)

    def output(self, trunk: Trunk, routed: Array, shared: Array | None = None) -> Array:
        return trunk.ops.add(trunk.linear(self._norm(trunk, routed), self._up), shared)
