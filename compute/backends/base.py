"""The operations that model families are written against.

An `Array` is the backend's own: NumPy's or MLX's. Families may also add and multiply arrays,
scale them by Python floats, slice and reshape them, and read `.shape`. Operands may be
non-contiguous slices. T counts rows (tokens) and S counts cached positions. Activations are in
the backend's dtype; parameters made by `vector` are float32 and never promote a result.

A result may depend on its operands' values and shapes, and on nothing else: not on threads,
addresses, or how tiles and experts were grouped as they arrived.

Weights arrive in *waves*, lists of what has landed in the ring, in no fixed order. Asking for the
next wave (or finding that there is none) releases the previous wave's slots, so a backend must have
finished reading them by then. The exception is experts on a `lazy` backend, which may go on reading
their slots, and even put off taking their waves, until `settle` or `to_host` returns. Offsets in a
slot need not be aligned, even to their element size.
"""

# ruff: noqa: B027  (the empty methods are hooks, which a backend may leave out)

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deltafin_pipe.compute.backends.heap import trim_heap
from deltafin_pipe.readers.ipc.messages import Frame
from deltafin_pipe.readers.tensors import Floats, Form

Array = Any
Matrix = Any
"""A whole matrix in the backend's memory, still in its encoding. It has `.nbytes`."""
HeadMap = tuple[Matrix, int, int, bool]
"""The arguments of `Backend.head_linear` that follow x."""
Ids = NDArray[np.intp]
Download = Callable[[], list[Floats]]
"""Waits for values that are being copied to the host. Only one download may run at a time."""
FEW_ROWS = 32
"""A pass of up to this many rows is compiled, as kernel launches cost more than its arithmetic."""
IMAGE_QUERIES = 512
"""`full_attention` holds the scores of at most this many rows at a time."""
BLOCK_ROWS = 1024
"""A longer pass takes the trunk in blocks of rows. A GPU's products are at full speed by then."""
LEAST_MATCH = 1e-6
"""See `Backend.match_streams`."""


class Tile(NamedTuple):
    """Consecutive rows of a matrix, lying in a slot."""

    slot: int
    offsets: tuple[int, ...]  # of each plane, from the start of the slot
    first_row: int
    rows: int


@dataclass(slots=True)
class Expert:
    """One expert lying in a slot, and the work routed to it."""

    slab: int  # the slab's id, which identifies these weights for the backend's lifetime
    slot: int
    gate: tuple[int, ...]  # offsets of each plane, from the start of the slot
    up: tuple[int, ...]
    down: tuple[int, ...]
    picks: Ids  # row * K + k, ascending, for each row whose k-th choice is this expert
    frame: Frame | None = None  # on a CUDA card; if that is filled, the slot must not be read
    copied: bool = False  # `copy_early` has had it since the last layer, in this slot


class Situ(NamedTuple):
    """a·tanh(g/a) · σ(g) · b·tanh(u/b)."""

    a: float
    b: float


class Clamped(NamedTuple):
    """g·σ(alpha·g) · (u + shift), after g is capped at `limit` and u is clipped to ±`limit`."""

    limit: float
    alpha: float = 1.0
    shift: float = 0.0


Activation = Situ | Clamped | None
"""A function of a gate g and an up value u. None is SwiGLU: g·σ(g) · u."""


class ExpertForm(NamedTuple):
    """An expert computes down · glu(gate·x, up·x).

    If `interleaved`, gate and up are one matrix, whose even rows are the gate's.
    """

    gate: Form
    up: Form
    down: Form
    activation: Activation
    interleaved: bool = False


class Rotation(NamedTuple):
    """Rotary positions. Channel i pairs with i + d/2, or if `interleaved` 2i with 2i + 1."""

    frequencies: tuple[float, ...]  # radians per position, for each pair
    interleaved: bool = False


class Backend(ABC):
    name: str
    dtype: str  # of activations, at least where a product reads them: "float32" or "bfloat16"
    device: str  # for reports: "avx2", "metal" and so on
    wave: int  # how many slabs are worth waiting for before a wave starts
    longest_wave: int | None = None  # for a backend that gains nothing from holding more slots
    lazy = False  # operations only queue their work, which runs after they return
    copies_early = False  # weights cross a bus, so `copy_early` is worth calling
    compiles = False  # `compile` makes a step faster

    def close(self) -> None:
        """Release resources that the system would not reclaim from a killed process."""

    def release(self, slots: int, frames: int) -> Collection[int]:
        """Let go of all but the ring's first `slots` slots and `frames` frames, and of all memory
        that arrays have freed. Returns the frames that remain.

        Call `settle` first, unless the pass has failed: work that was put off is dropped.
        """
        trim_heap()
        return ()

    def is_shortage(self, error: Exception) -> bool:
        """Whether an allocation failed, on the host or on the device."""
        return isinstance(error, MemoryError) or self.explain(error) is not None

    def explain(self, error: Exception) -> str | None:
        """A message for the user, if the error means that the device has run out of memory."""
        return None

    # Moving data

    @abstractmethod
    def vector(self, values: Floats) -> Array:
        """A small float32 parameter or state, of any shape."""

    @abstractmethod
    def activations(self, values: Floats) -> Array:
        """Host values in the activations' dtype."""

    @abstractmethod
    def to_host(self, *arrays: Array) -> list[Floats]:
        """The arrays' values as float32, in one evaluation. They may be views of the arrays."""

    def start_download(self, *arrays: Array) -> Download:
        """`to_host` in two steps. Other work may be started between them, but not experts."""
        return partial(self.to_host, *arrays)

    def is_downloading(self) -> bool:
        """Whether the download would keep the host spinning, which could `copy_early` meanwhile."""
        return False

    def start(self, *arrays: Array) -> None:
        """On a lazy backend, begin computing the arrays without waiting for them."""

    def pace(self, *arrays: Array) -> None:
        """`start`, once the arrays of the last call are computed.

        A lazy backend would otherwise hold the intermediate arrays of all the steps of a loop.
        """

    def settle(self, keep: int = 0) -> None:
        """Wait until no slot is being read, except those of the last `keep` waves of experts."""

    @abstractmethod
    def concat(self, arrays: Sequence[Array], axis: int = 0) -> Array: ...

    @abstractmethod
    def take(self, x: Array, rows: Ids) -> Array:
        """A copy of those rows."""

    @abstractmethod
    def append(self, buffer: Array | None, used: int, rows: Array) -> Array:
        """Write `rows` after the first `used` rows of `buffer`, in place or into a larger one."""

    # Matrices

    @abstractmethod
    def gather(self, form: Form, waves: Iterable[Sequence[Tile]]) -> Matrix:
        """Copy a matrix out of the ring."""

    def gather_packed(self, form: Form, waves: Iterable[Sequence[Tile]]) -> Matrix:
        """Like `gather`, in 12 bits a weight and with no loss, or plain if that is no smaller.

        The matrix is bfloat16, and its rows are a multiple of 32 long.
        """
        return self.gather(form, waves)

    def keep_buffers(self, nbytes: int) -> None:
        """Keep `nbytes` of freed matrix buffers for reuse, as each pass allocates the same ones."""

    @abstractmethod
    def lookup(self, matrix: Matrix, rows: Ids) -> Array:
        """Those rows of the matrix, decoded: [len(rows), cols]."""

    @abstractmethod
    def linear(self, x: Array, matrix: Matrix, precise: bool = False) -> Array:
        """[T, cols] -> [T, rows]. With `precise`, the product and the result are float32."""

    def linear_streamed(
        self, x: Array, form: Form, waves: Iterable[Sequence[Tile]], precise: bool = False
    ) -> Array:
        """The same bits as `linear`, for a matrix that is not kept."""
        return self.linear(x, self.gather(form, waves), precise)

    @abstractmethod
    def head_linear(
        self, x: Array, matrix: Matrix, first: int, count: int, transpose: bool
    ) -> Array:
        """Apply to each head h its own W_h = matrix.reshape(H, -1, cols)[h, first:first + count].

        W_h·x takes [T, H, cols] to [T, H, count]; with `transpose`, W_hᵀ·x goes the other way.
        The matrix has a float encoding.
        """

    def expanded_attention(
        self, q: Array, cache: Array, to_latents: HeadMap, to_values: HeadMap, scale: float
    ) -> Array | None:
        """Latent attention in a quicker form than the absorbed one, or None if there is none.

        That form is `attention` to cache [S, 1, rank + r], whose first `rank` channels are the
        values. Before it, all but the last r channels of q [T, H, n + r] go through `to_latents`.
        Its result goes through `to_values`.
        """
        return None

    # Matrices in the host's memory, beside a card

    def gather_on_host(self, form: Form, waves: Iterable[Sequence[Tile]], packed: bool) -> Matrix:
        """Like `gather` or `gather_packed`, for `for_cpu` and `to_device`."""
        raise NotImplementedError

    def for_cpu(self, matrix: Matrix, rows: int) -> Matrix | None:
        """What `linear` takes to have the CPU multiply so many rows, or None if a copy is better.

        The bits are the same either way.
        """
        raise NotImplementedError

    def to_device(self, matrix: Matrix) -> Matrix:
        raise NotImplementedError

    # Compiling, where `compiles` is set

    def placeholder(self, form: Form) -> Matrix:
        """A matrix that costs nothing as long as no result that uses it is computed."""
        raise NotImplementedError

    def compile(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Compile a pure function whose first argument is a list of matrices."""
        return step

    # Experts

    @abstractmethod
    def experts(
        self, x: Array, top_k: int, form: ExpertForm, waves: Iterable[Sequence[Expert]]
    ) -> Array:
        """Run each expert once, on its rows of x: [T, Z] -> [T, K, Z].

        Picks that no expert claims are zero.
        """

    def copy_early(self, form: ExpertForm, experts: Sequence[Expert]) -> None:
        """Start copying experts that the next layer may need. Their slots need not stay."""

    @abstractmethod
    def combine(self, outputs: Array, weights: Floats) -> Array:
        """Σ_k weights[t, k] · outputs[t, k] in float32, in a fixed order: [T, K, Z] -> [T, Z].

        The outputs are read in the backend's dtype.
        """

    def mixture(
        self, x: Array, weights: Floats, form: ExpertForm, waves: Iterable[Sequence[Expert]]
    ) -> Array:
        """The same bits as `experts` and then `combine`."""
        return self.combine(self.experts(x, weights.shape[1], form, waves), weights)

    def add_experts(
        self,
        x: Array,
        weights: Floats,
        form: ExpertForm,
        waves: Iterable[Sequence[Expert]],
        before: Array | None = None,
    ) -> tuple[Array, Array]:
        """A `mixture` in parts: the outputs so far, with those from `before`, and their sum.

        Each part is zero for the others' picks, so no bit changes.
        """
        outputs = self.experts(x, weights.shape[1], form, waves)
        outputs = outputs if before is None else self.add(before, outputs)
        return outputs, self.combine(outputs, weights)

    def add(self, x: Array, y: Array, scale: float = 1.0) -> Array:
        """x + scale · y, for arrays of one shape."""
        return x + (y if scale == 1 else y * scale)

    # Element-wise steps, all computed in float32

    @abstractmethod
    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array:
        """weight · x / sqrt(mean(x²) + eps), over the last axis."""

    @abstractmethod
    def glu(self, gate: Array, up: Array, activation: Activation) -> Array: ...

    @abstractmethod
    def gelu(self, x: Array, exact: bool) -> Array:
        """x · Φ(x), or unless `exact`, the approximation of it by tanh."""

    @abstractmethod
    def sigmoid_gate(self, x: Array, gate: Array) -> Array:
        """x · σ(gate), in the gate's dtype. The shapes are broadcast."""

    @abstractmethod
    def gated_norm(self, x: Array, weight: Array, eps: float, gate: Array) -> Array:
        """rms_norm(x) · σ(gate), rounded once."""

    @abstractmethod
    def mix(self, values: Sequence[Array], weight: Array, eps: float) -> Array:
        """Σ_i softmax(s)_i · v_i over [T, D] values, with s_i = Σ rms_norm(v_i, weight, eps)."""

    def mix_norm(self, values: Sequence[Array], mix: Array, weight: Array, eps: float) -> Array:
        """rms_norm of `mix`."""
        return self.rms_norm(self.mix(values, mix, eps) if values[1:] else values[0], weight, eps)

    # n residual streams, which lie side by side

    @abstractmethod
    def norm_streams(self, x: Array, weight: Array, eps: float) -> Array:
        """rms_norm of each stream of x [T, n·D] by itself, with its row of weight [n, D]."""

    @abstractmethod
    def match_streams(self, keys: Array, queries: Array) -> Array:
        """sign(s) · √max(|s|, LEAST_MATCH) for s = key · query / √D: [T, n, D] -> [T, n, 1]."""

    @abstractmethod
    def stream_weights(
        self, logits: Array, streams: int, iterations: int, eps: float
    ) -> tuple[Array, Array]:
        """Float32 weights for `blend_streams`, from float32 logits a [T, n], b [T, n], c [T, n²].

        The first, [T, 1, n], is σ(a) + eps and makes a sublayer's input. The second, [T, n, n + 1],
        makes the new streams from the old ones and the sublayer's output: it is Cᵀ beside 2·σ(b).
        C is softmax(c as [n, n]) + eps after Sinkhorn normalization: its columns are divided by
        their sums plus eps `iterations` times, and its rows likewise between those times.
        """

    @abstractmethod
    def blend_streams(self, weights: Array, x: Array) -> Array:
        """weights [T, m, n] times n streams that lie side by side: [T, n·D] -> [T, m·D]."""

    # Recurrent layers, on the rows of one sequence

    @abstractmethod
    def short_conv(self, y: Array, history: Array | None, taps: Array) -> tuple[Array, Array]:
        """SiLU of a causal convolution of each channel, and the new history.

        y [T, P]; history [W - 1, P], the rows before y (None for zeros); taps [W, P], with the
        current row's tap last.
        """

    @abstractmethod
    def delta_rule(
        self,
        q: Array,
        k: Array,
        v: Array,
        f: Array,
        beta: Array,
        rate: Array,
        bias: Array,
        lower_bound: float | None,
        state: Array | None,
    ) -> tuple[Array, Array]:
        """The delta rule's recurrence: the outputs [T, H, d] and the new state.

        q, k [T, G, d], shared as in `attention`; v, f [T, H, d]; beta [T, H]; rate [H]; bias
        [H, d]. The state is float32 [H, value, key] (None for zeros) and may be overwritten. For
        each row and head:

            q ← q / sqrt(Σq² + 1e-6) / sqrt(d);  k ← k / sqrt(Σk² + 1e-6)
            S ← S · diag(exp(lower_bound · σ(rate · (f + bias))))
            S ← S + σ(beta) · (v − S·k) · kᵀ;  o = S·q

        Without a `lower_bound`, f is [T, H], bias is [H], and a head's one decay is
        exp(−rate · softplus(f + bias)).
        """

    # Attention. Each operation takes the rows of one sequence: the last T of its S positions.

    @abstractmethod
    def add_bias(self, x: Array, bias: Array) -> Array:
        """x + bias in x's dtype. A plain sum with a float32 parameter would be promoted."""

    @abstractmethod
    def layer_norm(self, x: Array, weight: Array, bias: Array, eps: float) -> Array:
        """rms_norm(x − mean(x)) + bias, over the last axis."""

    @abstractmethod
    def rotate(self, x: Array, position: int, rotation: Rotation) -> Array:
        """Apply rotary positions to x [T, H, d], whose row 0 is at `position`."""

    @abstractmethod
    def rotate_by(self, x: Array, turns: Array) -> Array:
        """Rotate the adjacent pairs of x [T, H, d] by cosines and sines, float32 [T, d / 2, 2]."""

    @abstractmethod
    def full_attention(self, q: Array, k: Array, v: Array, scale: float) -> Array:
        """Each row of q [T, H, d] sees all of k and v [T, H, d], in memory that is linear in T."""

    @abstractmethod
    def attention(
        self, q: Array, k: Array, v: Array, scale: float, window: int = 0, sinks: Array = None
    ) -> Array:
        """Causal attention, in memory that is linear in S.

        q [T, H, d], k [S, G, d], v [S, G, e] -> [T, H, e]. Head h uses group h // (H / G).
        A row sees only the last `window` positions, its own included, unless `window` is 0.
        `sinks` [H] adds one score to each softmax; that score is not scaled and has no value.
        """

    @abstractmethod
    def pool_keys(self, keys: Array, gates: Array, bias: Array) -> Array:
        """Σ_i softmax_i(gates[n, i] + bias[i]) · keys[n, i] by channel: [N, P, d] -> [N, d]."""

    @abstractmethod
    def top_positions(
        self, q: Array, weights: Array | None, keys: Array, past: int, count: int, pool: int
    ) -> Array:
        """The positions that each row attends to, as int32 [T, count + pool − 1], padded with −1.

        q [T, H, d] follows `past` positions; weights [T, H], or None for ones. Positions form
        pools of `pool`, and keys [P, d] has a row for each whole one. Row t scores the pools that
        it sees, by Σ_h weights[t, h] · max(0, q[t, h] · key). The row takes the best `count / pool`
        pools, and then its visible positions in the last, incomplete pool. A row that sees at most
        `count / pool` whole pools has no choice to make, and gets only −1. Scores are often 0, and
        of equal ones the earliest wins.
        """

    @abstractmethod
    def sparse_attention(
        self, q: Array, keys: Array, positions: Array, values: Array | int, scale: float
    ) -> Array:
        """Each row attends only to its `positions`, from `top_positions`, whatever S is.

        Shapes are as for `attention`. If `values` is a number, they are the keys' first so many
        channels.
        """

    @abstractmethod
    def pooled_attention(
        self,
        q: Array,
        recent: Array,
        pools: Array | None,
        chosen: Array | None,
        past: int,
        pool: int,
        window: int,
        scale: float,
        sinks: Array,
    ) -> Array:
        """Each row attends to its last `window` positions, and to pools of `pool` positions.

        q [T, H, d] follows `past` positions. recent [R, 1, d] has the last R positions, and pools
        [P, 1, d] each whole pool; their rows are both keys and values. A row takes all the whole
        pools that it sees, unless they outnumber the columns of `chosen`, which then names them.
        """
