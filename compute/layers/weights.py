"""Declaring a family's weights: their names, shapes and encodings in the checkpoint."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from deltafin_pipe.readers.layout import Weight
from deltafin_pipe.readers.tensors import Encoding, Floats, Form, Tensor
from deltafin_pipe.readers.util.errors import ModelError

FLOATS = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


def float_dtype(config: Mapping[str, Any]) -> str:
    named = config.get("dtype") or config.get("torch_dtype") or "bfloat16"
    if not isinstance(named, str) or named not in FLOATS:
        raise ModelError(f"weights of type {named!r} are not supported: use a bfloat16 checkpoint")
    return FLOATS[named]


def matrix_tensors(name: str, form: Form, stack: tuple[int, ...] = ()) -> tuple[Tensor, ...]:
    """The tensors that hold a matrix's planes, optionally for a stack of matrices."""
    rows, cols, encoding = (*stack, form.rows), form.cols, form.encoding
    if encoding.kind == "float":
        return (Tensor(f"{name}.weight", encoding.dtype, (*rows, cols)),)
    groups = (*rows, cols // encoding.group)
    if encoding.kind == "mxfp4":
        codes = Tensor(f"{name}.weight_packed", "U8", (*rows, cols // 2))
        return (codes, Tensor(f"{name}.weight_scale", "U8", groups))
    return (
        Tensor(f"{name}.weight", "U32", (*rows, cols * encoding.bits // 32)),
        Tensor(f"{name}.scales", encoding.dtype, groups),
        Tensor(f"{name}.biases", encoding.dtype, groups),
    )


class Declarations:
    """Collects the trunk, in order of use, and the sizes of a sequence's state.

    Names are the checkpoint's, less `prefix`.
    """

    def __init__(self, dtype: str, quantization: Any = None, prefix: str = "") -> None:
        """`quantization` is the entry of that name in the config of an MLX checkpoint."""
        if quantization is not None and not isinstance(quantization, dict):
            raise ModelError("config.json's quantization is not an object: download it again")
        self.weights: list[Weight] = []
        self.layer: int | None = None
        # Each rewrites, in place, vectors that the pass uses in another form than the checkpoint's.
        self.preparers: list[Callable[[dict[str, Floats]], None]] = []
        self.cached_values = 0  # activations that the KV caches gain with each token
        self.recurrent_values = 0  # activations in the recurrent state
        self.recurrent_floats = 0  # float32 values in the recurrent state
        self._dtype, self._prefix = dtype, prefix
        self._quantization: Any = quantization

    def each_layer(self, count: int) -> Iterator[int]:
        """What is declared meanwhile belongs to the layer that was yielded."""
        for self.layer in range(count):
            yield self.layer
        self.layer = None

    def form(self, name: str, rows: int, cols: int) -> Form:
        return Form(rows, cols, self._encoding(self._prefix + name, cols))

    def _encoding(self, name: str, cols: int) -> Encoding:
        settings = self._quantization and self._quantization.get(name, True)
        if not settings:
            return Encoding("float", self._dtype)
        if not isinstance(settings, dict):
            settings = self._quantization
        mode, bits = settings.get("mode", "affine"), settings.get("bits")
        group = settings.get("group_size", 64)
        if mode != "affine" or bits not in (4, 8) or group not in (32, 64, 128):
            raise ModelError(
                f"{name} is quantised as {bits}-bit {mode} in groups of {group}, which is not "
                "supported: use a bfloat16, 4-bit or 8-bit checkpoint"
            )
        # MLX leaves alone a matrix whose rows are not whole groups.
        if cols % group:
            return Encoding("float", self._dtype)
        return Encoding("affine", self._dtype, bits, group)

    def matrix(
        self,
        name: str,
        rows: int,
        cols: int,
        role: Literal["matrix", "table"] = "matrix",
        sensitive: bool = False,
        tied_to: str | None = None,
        group: str | None = None,
    ) -> str:
        form = self.form(tied_to or name, rows, cols)
        tensors = matrix_tensors(self._prefix + (tied_to or name), form)
        self.weights.append(Weight(name, role, form, tensors, self.layer, sensitive, group))
        return name

    def vector(self, name: str, *shape: int, dtype: str = "", suffix: str = ".weight") -> str:
        tensor = Tensor(self._prefix + name + suffix, dtype or self._dtype, shape)
        encoding = Encoding("float", tensor.dtype)
        form = Form(tensor.nbytes // encoding.row_bytes(1)[0], 1, encoding)
        self.weights.append(Weight(name, "vector", form, (tensor,), self.layer))
        return name

    def widest_sublayer(self) -> int:
        """The most outputs that the matrices of one `model.layers.N.NAME` have for a row."""
        outputs: Counter[tuple[str, ...]] = Counter()
        for weight in self.weights:
            if weight.role == "matrix" and weight.layer is not None:
                outputs[tuple(weight.name.split(".")[:4])] += weight.form.rows
        return max(outputs.values())
