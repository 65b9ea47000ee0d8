"""A model family: the layers that it composes, and what follows from their declarations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from deltafin_pipe.compute.backends.base import Array, ExpertForm, Ids
from deltafin_pipe.compute.layers.base import Pass, Segment  # noqa: F401
from deltafin_pipe.compute.layers.config import Count, Positive, Size
from deltafin_pipe.compute.layers.decoder import DecoderLayer, Head
from deltafin_pipe.compute.layers.feed_forward import Gate, Mixture
from deltafin_pipe.compute.layers.routing import Routing
from deltafin_pipe.compute.layers.weights import FLOATS, Declarations
from deltafin_pipe.readers.layout import ExpertLayout, Layout
from deltafin_pipe.readers.tensors import Floats


class DecoderArgs(msgspec.Struct, kw_only=True):
    """The config entries that every family has."""

    num_hidden_layers: Count
    hidden_size: Size
    vocab_size: Size
    rms_norm_eps: Positive
    max_position_embeddings: Size


class Family:
    """A model's shapes and arithmetic. It holds no weights, so any process may have one."""

    name: str

    def __init__(
        self,
        args: DecoderArgs,
        w: Declarations,
        layers: Sequence[DecoderLayer],
        head: Head,
        routing: Routing,
        expert_form: ExpertForm,
        experts: ExpertLayout,
    ) -> None:
        self.layers, self.hidden_size = len(layers), args.hidden_size
        self.vocab_size, self.context = args.vocab_size, args.max_position_embeddings
        self.layout, self.expert_form = Layout(w.weights, experts), expert_form
        self.top_k, self.scores, self.select = routing.top_k, routing.scores, routing.select
        self._declared, self._layers, self._head = w, layers, head
        self._gates = {
            index: layer.feed_forward.gate
            for index, layer in enumerate(layers)
            if isinstance(layer.feed_forward, Mixture)
        }

    @staticmethod
    def observe(dtypes: Callable[[], Mapping[str, str]]) -> dict[str, Any]:
        """Config entries that follow from the checkpoint's tensors, where configs are unreliable.

        `dtypes()` gives the dtype of each tensor at hand, by name; there may be none.
        """
        # Converters change the weights' dtype and leave the config's as it was.
        found = dtypes().get("model.norm.weight")
        return next(({"dtype": name} for name, dtype in FLOATS.items() if dtype == found), {})

    def gate(self, layer: int) -> Gate:
        return self._gates[layer]

    # The forward pass. Between layers, the hidden state is a list of [T, D] arrays.

    def prepare(self, vectors: dict[str, Floats]) -> dict[str, Floats]:
        """The vectors as the pass uses them, from the flat ones in the checkpoint."""
        prepared = dict(vectors)
        for prepare in self._declared.preparers:
            prepare(prepared)
        return prepared

    def embed(self, p: Pass, ids: Ids) -> list[Array]:
        return [p.trunk.embed(ids)]

    def layer(self, p: Pass, index: int, hidden: list[Array]) -> list[Array]:
        return self._layers[index](p, hidden)

    def head(self, p: Pass, hidden: list[Array]) -> Array:
        """The logits."""
        return p.trunk.fused(self._head.logits, hidden)

    # Sizes for the memory plan; `item` is the size of one activation.

    def state_bytes(self, tokens: int, item: int) -> int:
        """The state of one sequence of that length."""
        w = self._declared
        return (tokens * w.cached_values + w.recurrent_values) * item + 4 * w.recurrent_floats

    def row_bytes(self, item: int) -> int:
        """The peak of working space for each row of a pass."""
        form = self.expert_form
        hidden = (self._head.residual.arrays + 3) * self.hidden_size
        products = 2 * self._declared.widest_sublayer()  # each output, and what is made of it
        experts = (self.top_k + 2) * form.down.rows + 3 * form.gate.rows
        return (hidden + max(products, experts)) * item + 6 * 4 * self.layout.experts.per_layer

    def attention_heads(self) -> int:
        """How many rows of scores one query has."""
        return max(layer.attention.heads for layer in self._layers)
