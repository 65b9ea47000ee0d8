"""What a model family provides, and what it is given to run a pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Protocol, TypeVar

import msgspec
import numpy as np

from deltafin_pipe.compute.backends.base import Array, Backend, ExpertForm, Ids, Matrix, Situ
from deltafin_pipe.readers.layout import Layout
from deltafin_pipe.readers.tensors import Floats
from deltafin_pipe.readers.util.errors import ModelError

Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
Count = Annotated[int, msgspec.Meta(ge=1, le=4096)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]  # so neither NaN nor infinite
_Args = TypeVar("_Args")


def parse_args(config: Any, kind: type[_Args]) -> _Args:
    try:
        return msgspec.convert(config, kind)
    except msgspec.ValidationError as error:
        raise ModelError(
            f"config.json is not supported ({error}): use the model's published config"
        ) from None


def require(config: Mapping[str, Any], **values: Any) -> None:
    """Refuse switches that the family's code does not implement."""
    for key, value in values.items():
        if config.get(key, value) != value:
            raise ModelError(
                f"config.json sets {key} to {config[key]!r}, but only {value!r} is supported: "
                "use the model's published config"
            )


class State:
    """What one sequence carries from pass to pass.

    `growing` buffers have a row for each position, and spare rows beyond `length`. `fixed` arrays
    summarise all positions, so a state that has any cannot be rewound.
    """

    def __init__(self) -> None:
        self.length = 0
        self.growing: dict[str, Array] = {}
        self.fixed: dict[str, Array] = {}

    def extend(self, ops: Backend, name: str, rows: Array) -> Array:
        """Add this pass's rows to a growing buffer, and return all of its rows in use."""
        buffer = self.growing[name] = ops.append(self.growing.get(name), self.length, rows)
        return buffer[: self.length + rows.shape[0]]


class Segment(NamedTuple):
    """The rows of a pass that belong to one sequence."""

    state: State
    rows: slice


class Trunk(Protocol):
    """Matrices are used once a pass, in the layout's order, so that they can stream."""

    def vector(self, name: str) -> Array: ...
    def linear(self, x: Array, name: str, precise: bool = False) -> Array: ...
    def matrix(self, name: str) -> Matrix: ...
    def embed(self, ids: Ids) -> Array: ...


class Experts(Protocol):
    def route(self, layer: int, x: Array) -> Callable[[Array], Array]:
        """Run the gate on x and start the reads.

        The result takes the experts' input, waits for them, and gives their weighted sum.
        """


class Pass(NamedTuple):
    """One trip through the layers, over packed rows."""

    ops: Backend
    trunk: Trunk
    experts: Experts
    segments: Sequence[Segment]

    def norm(self, x: Array, name: str, eps: float) -> Array:
        return self.ops.rms_norm(x, self.trunk.vector(name), eps)

    def mlp(self, x: Array, name: str, situ: Situ | None = None) -> Array:
        gate = self.trunk.linear(x, f"{name}.gate_proj")
        inner = self.ops.glu(gate, self.trunk.linear(x, f"{name}.up_proj"), situ)
        return self.trunk.linear(inner, f"{name}.down_proj")

    def by_sequence(self, step: Callable[[State, slice], Array]) -> Array:
        outputs = [step(state, rows) for state, rows in self.segments]
        return outputs[0] if len(outputs) == 1 else self.ops.concat(outputs)


class Gate(NamedTuple):
    """The trunk names of a layer's router."""

    matrix: str
    bias: str | None = None


class Family(ABC):
    """A model's shapes and arithmetic. It holds no weights, so any process may have one."""

    name: str
    layout: Layout
    expert_form: ExpertForm
    layers: int
    hidden_size: int
    vocab_size: int
    context: int
    top_k: int

    @staticmethod
    def observe(dtypes: Callable[[], Mapping[str, str]]) -> dict[str, Any]:
        """Config entries that follow from the checkpoint's tensors, where configs are unreliable.

        `dtypes()` gives the dtype of each tensor at hand, by name; there may be none.
        """
        return {}

    # The forward pass. Between layers, the hidden state is a list of [T, D] arrays.

    def prepare(self, vectors: dict[str, Floats]) -> dict[str, Floats]:
        """The vectors as the pass uses them, from the flat ones in the checkpoint."""
        return vectors

    @abstractmethod
    def embed(self, p: Pass, ids: Ids) -> list[Array]: ...

    @abstractmethod
    def layer(self, p: Pass, index: int, hidden: list[Array]) -> list[Array]: ...

    @abstractmethod
    def head(self, p: Pass, hidden: list[Array]) -> Array:
        """The logits."""

    # Routing, in float32 on the host, so that compute and the predictor share it.

    @abstractmethod
    def gate(self, layer: int) -> Gate: ...

    def scores(self, logits: Floats, bias: Floats | None) -> Floats:
        """[T, E]: the experts with the highest scores are chosen."""
        return logits

    @abstractmethod
    def mixing_weights(self, logits: Floats, chosen: Ids) -> Floats:
        """[T, K]."""

    def select(self, logits: Floats, bias: Floats | None) -> tuple[Ids, Floats]:
        """Each row's experts in ascending order, which is the order of their sum, and weights."""
        chosen = np.argpartition(self.scores(logits, bias), -self.top_k)[:, -self.top_k :]
        chosen.sort()
        return chosen, self.mixing_weights(logits, chosen)

    # Sizes for the memory plan; `item` is the size of one activation.

    @abstractmethod
    def state_bytes(self, tokens: int, item: int) -> int:
        """The state of one sequence of that length."""

    @abstractmethod
    def row_bytes(self, item: int) -> int:
        """The peak of working space for each row of a pass."""

    @abstractmethod
    def attention_heads(self) -> int:
        """How many rows of scores one query has."""
