"""What a family's layers declare as they are made: their weights, and the size of their state."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from deltafin_pipe.compute.backends.mlx import LatentShape
from deltafin_pipe.compute.layers.storage import Storage, Stored, unsupported
from deltafin_pipe.readers.layout import Weight
from deltafin_pipe.readers.tensors import Encoding, Floats, Form

_TABLE = "model.embed_tokens"


class Declarations:
    """Weights are declared in order of use. Each method returns the name to use them by."""

    def __init__(self, storage: Storage, saved_by_mlx: bool = False) -> None:
        self.storage, self.saved_by_mlx = storage, saved_by_mlx
        self.weights: list[Weight] = []
        # Functions that convert vectors, in place, from the checkpoint's form to the pass's.
        self.preparers: list[Callable[[dict[str, Floats]], None]] = []
        self.cached_values = 0  # activations that the KV caches gain with each token
        self.recurrent_values = 0  # activations in the recurrent state
        self.recurrent_floats = 0  # float32 values in the recurrent state
        # Attention's multiplications for a row and a position, by the most positions that a row
        # sees. None stands for all.
        self.attended: Counter[int | None] = Counter()
        self.latents: Counter[LatentShape] = Counter()  # layers of dense latent attention
        self._layer: int | None = None

    def each_layer(self, count: int) -> Iterator[int]:
        """Yield each layer's index. Weights declared before the next yield belong to that layer."""
        for self._layer in range(count):
            yield self._layer
        self._layer = None

    def embedding(self, rows: int, cols: int) -> None:
        stored = self.storage.matrix(_TABLE, rows, cols, fp8=False)
        self.weights.append(Weight(_TABLE, "table", *stored, None))

    def table(self, parts: Mapping[str, int], cols: int) -> Encoding:
        """A table that is stored in parts of so many rows. It is read by its first part's name."""
        stored = {name: self.storage.scaled_table(name, rows, cols) for name, rows in parts.items()}
        self.weights += [Weight(name, "table", *own, self._layer) for name, own in stored.items()]
        encoding, *others = {own.form.encoding for own in stored.values()}
        if others:
            raise unsupported("this checkpoint stores the parts of a table in different forms")
        return encoding

    def head(self, rows: int, cols: int, tied: bool = False) -> str:
        stored = self.storage.matrix(_TABLE if tied else "lm_head", rows, cols, fp8=False)
        return self._matrix("lm_head", stored)

    def matrix(
        self,
        name: str,
        rows: int,
        cols: int,
        *,
        group: str | None = None,
        sensitive: bool = False,
        fp8: bool = True,
        suffix: str = ".weight",
    ) -> str:
        """`Weight` explains `group` and `sensitive`, and `Storage.matrix` the others."""
        stored = self.storage.matrix(name, rows, cols, fp8=fp8, suffix=suffix)
        return self._matrix(name, stored, sensitive, group)

    def matrices(self, rows: Mapping[str, int], cols: int, group: str, joined: str) -> None:
        """Neighbours in a group, by name, which a converter may have `joined` into one."""
        if self.storage.has(joined):
            rows = {joined: sum(rows.values())}
        for name, count in rows.items():
            self.matrix(name, count, cols, group=group)

    def matrix_per_head(self, name: str, heads: int, rows: int, cols: int) -> str:
        """A stack of matrices, for `Backend.head_linear`."""
        form, tensors = self.storage.matrix(name, rows, cols, (heads,), fp8=False)
        return self._matrix(name, Stored(form._replace(rows=heads * rows), tensors), sensitive=True)

    def _matrix(
        self, name: str, stored: Stored, sensitive: bool = False, group: str | None = None
    ) -> str:
        self.weights.append(Weight(name, "matrix", *stored, self._layer, sensitive, group))
        return name

    def vector(self, name: str, *shape: int, dtype: str = "", suffix: str = ".weight") -> str:
        tensor = self.storage.vector(name, shape, dtype, suffix)
        form = Form(math.prod(shape), 1, Encoding("float", tensor.dtype))
        self.weights.append(Weight(name, "vector", form, (tensor,), self._layer))
        return name

    def convolution(self, name: str, channels: int, taps: int) -> str:
        """A vector with each channel's taps."""
        return self.vector(name, channels, *((taps, 1) if self.saved_by_mlx else (1, taps)))

    def ones(self, size: int) -> str:
        """A vector that no checkpoint holds, for a norm without a weight."""
        name = f"ones.{size}"
        self.preparers.append(partial(_add_ones, name, size))
        return name

    def widest_sublayer(self) -> int:
        """The most outputs that the matrices of one `model.layers.N.NAME` have for a row."""
        outputs: Counter[tuple[str, ...]] = Counter()
        for weight in self.weights:
            if weight.role == "matrix" and weight.layer is not None:
                outputs[tuple(weight.name.split(".")[:4])] += weight.form.rows
        return max(outputs.values())


def _add_ones(name: str, size: int, vectors: dict[str, Floats]) -> None:
    vectors[name] = np.ones(size, np.float32)
