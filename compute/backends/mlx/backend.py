"""The backend's operations, in MLX's stock ones.

MLX is lazy. A decoded layer costs one blocking evaluation, for its gate. The rest is only started.
"""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from itertools import chain
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin_pipe.compute.backends.base import (
    BLOCK_ROWS,
    FEW_ROWS,
    LEAST_MATCH,
    Activation,
    Backend,
    Download,
    Expert,
    ExpertForm,
    HeadMap,
    Ids,
    Tile,
)
from deltafin_pipe.compute.backends.mlx import (
    attention,
    delta,
    device,
    experts,
    fused,
    latent,
    packing,
)
from deltafin_pipe.compute.backends.mlx.fused import wide
from deltafin_pipe.compute.backends.mlx.handover import Handover
from deltafin_pipe.compute.backends.mlx.kernels.launch import SMALLEST
from deltafin_pipe.compute.backends.mlx.matrix import MlxMatrix, plane_dtypes, product
from deltafin_pipe.compute.backends.mlx.shared_memory import AliasedSlots, CopiedSlots
from deltafin_pipe.compute.kernels import start as start_kernels
from deltafin_pipe.compute.kernels.matrix import EncodedMatrix, landed_tiles, pack_tiles
from deltafin_pipe.readers.ipc.ring import Ring
from deltafin_pipe.readers.tensors import PACKED, Bytes, Encoding, Floats, Form
from deltafin_pipe.util.logs import log
from deltafin_pipe.util.stand_ins import replaceable

_GROWTH = 256  # rows that a growing buffer gains at a time


@replaceable("handover")
def open_handover(ring: Ring) -> Handover:
    if device.kind() == "cuda":
        from deltafin_pipe.compute.backends.mlx.cuda.card import Card
        from deltafin_pipe.compute.backends.mlx.cuda.frames import Frames

        return Frames(ring, Card())
    aliased = AliasedSlots(ring)
    if aliased.works():
        return aliased
    if device.kind() == "metal":
        log.warning("Metal cannot read the ring in place, so every slab is copied, which is slower")
    return CopiedSlots(ring)


class MlxBackend(Backend):
    name = "mlx"

    def __init__(self, ring: Ring, dtype: str) -> None:
        device.configure()
        self.dtype, self.device, self.compiles = dtype, device.kind(), device.compiles()
        self._dtype = mx.bfloat16 if dtype == "bfloat16" else mx.float32
        self._handover = handover = open_handover(ring)
        self.wave, self.longest_wave, self.lazy = (
            handover.wave,
            handover.longest_wave,
            handover.lazy,
        )
        self.copies_early = handover.copies_early
        self._ring, self._unpacking = ring, list[mx.array]()
        self._paced: Sequence[mx.array] = ()

    def close(self) -> None:
        device.unwire()

    def release(self, slots: int, frames: int) -> Collection[int]:
        self._paced, self._unpacking = (), []
        mx.synchronize()  # a buffer lives until the kernels that read it have ended
        remaining = self._handover.release(slots, frames)
        mx.clear_cache()
        super().release(slots, frames)
        return remaining

    def explain(self, error: Exception) -> str | None:
        return device.explain_shortage(error)

    def _indices(self, ids: Ids) -> mx.array:
        return self._handover.upload(ids.astype(np.int32))

    # Moving data

    def vector(self, values: Floats) -> mx.array:
        return self._handover.upload(np.asarray(values, np.float32))

    def activations(self, values: Floats) -> mx.array:
        return self.vector(values).astype(self._dtype)

    def to_host(self, *arrays: mx.array) -> list[Floats]:
        self._unpacking = []
        return self.start_download(*arrays)()

    def start_download(self, *arrays: mx.array) -> Download:
        self._paced = ()
        return self._handover.download(arrays)

    def settle(self, keep: int = 0) -> None:
        self._handover.settle(keep)

    def start(self, *arrays: mx.array) -> None:
        self._handover.collect()
        mx.async_eval(*arrays)

    def pace(self, *arrays: mx.array) -> None:
        if self._paced:
            mx.eval(self._paced)
        self.start(*arrays)
        self._paced = arrays

    def concat(self, arrays: Sequence[mx.array], axis: int = 0) -> mx.array:
        return mx.concatenate(list(arrays), axis)

    def take(self, x: mx.array, rows: Ids) -> mx.array:
        return x[self._indices(rows)]

    def append(self, buffer: mx.array | None, used: int, rows: mx.array) -> mx.array:
        end = used + rows.shape[0]
        if buffer is None or buffer.shape[0] < end:
            spare = mx.zeros((_GROWTH, *rows.shape[1:]), rows.dtype)
            return mx.concatenate([*([] if buffer is None else [buffer[:used]]), rows, spare])
        buffer[used:end] = rows
        return buffer

    # Matrices

    def gather(self, form: Form, waves: Iterable[Sequence[Tile]]) -> MlxMatrix:
        return self._handover.gather(form, waves)

    def gather_packed(self, form: Form, waves: Iterable[Sequence[Tile]]) -> MlxMatrix:
        form, _, planes = self._pack(form, waves)
        return self._hold(form, planes)

    def _pack(self, form: Form, waves: Iterable[Sequence[Tile]]) -> EncodedMatrix:
        """The CPU packs the tiles where they land, so the plain matrix never reaches the GPU."""
        return pack_tiles(start_kernels(os.cpu_count() or 1), form, landed_tiles(self._ring, waves))

    def _hold(self, form: Form, planes: Sequence[Bytes]) -> MlxMatrix:
        """A copy of a matrix that lies in the host's memory."""
        shapes = form.plane_shapes
        rows = [plane.reshape(shape) for plane, shape in zip(planes, shapes, strict=False)]
        # A list of escapes may be empty, and Metal could not bind it like the other planes.
        rows += [np.pad(escapes, (0, SMALLEST))[None] for escapes in planes[len(shapes) :]]
        typed = zip(self._handover.hold(rows), plane_dtypes(form.encoding), strict=True)
        return MlxMatrix(form.encoding, [plane.view(dtype) for plane, dtype in typed])

    def _unpack(self, matrix: MlxMatrix) -> mx.array:
        return packing.unpack(matrix.planes)

    def _plain(self, matrix: MlxMatrix) -> MlxMatrix:
        if matrix.encoding != PACKED:
            return matrix
        return MlxMatrix(Encoding("float", "BF16"), [self._unpack(matrix)])

    def keep_buffers(self, nbytes: int) -> None:
        device.keep_buffers(nbytes)

    def lookup(self, matrix: MlxMatrix, rows: Ids) -> mx.array:
        if matrix.encoding == PACKED:
            distinct, rows = np.unique(rows, return_inverse=True)
            matrix = self._plain(matrix.some(self._indices(distinct)))
        return matrix.rows(self._indices(rows), self._dtype)

    def linear(self, x: mx.array, matrix: MlxMatrix, precise: bool = False) -> mx.array:
        x, outputs = wide(x) if precise else x, []
        for band in matrix.bands():
            outputs.append(self._plain(band).apply(x))
            if band.encoding == PACKED and x.shape[0] > FEW_ROWS:
                # The last band but one must have been freed, so that two are alive at most.
                mx.eval(self._unpacking[:-1])
                self.start(outputs[-1])
                self._unpacking = [*self._unpacking[-1:], outputs[-1]]
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs, 1)

    def linear_streamed(
        self, x: mx.array, form: Form, waves: Iterable[Sequence[Tile]], precise: bool = False
    ) -> mx.array:
        y = super().linear_streamed(x, form, waves, precise)
        self.pace(y)  # this product runs while the next matrix is copied
        return y

    @replaceable("head_product", hot=True)
    def head_linear(
        self, x: mx.array, matrix: MlxMatrix, first: int, count: int, transpose: bool
    ) -> mx.array:
        weights = self._by_head(x, matrix, first, count, transpose)
        return product(x.swapaxes(0, 1), weights).swapaxes(0, 1)

    def _by_head(
        self, x: mx.array, matrix: MlxMatrix, first: int, count: int, transpose: bool
    ) -> mx.array:
        """[H, inputs, outputs]."""
        whole = self._plain(matrix).decoded(x.dtype)
        w = whole.reshape(x.shape[1], -1, whole.shape[1])[:, first : first + count]
        return w if transpose else w.swapaxes(1, 2)

    def expanded_attention(
        self, q: mx.array, cache: mx.array, to_latents: HeadMap, to_values: HeadMap, scale: float
    ) -> mx.array | None:
        weights = self._by_head(q, *to_latents).swapaxes(1, 2), self._by_head(q, *to_values)
        if not (step := latent.heads_at_once(q, cache, *weights)):
            return None
        expansion, outputs = latent.Expansion(q, cache, *weights), []
        del weights
        for first in range(0, q.shape[1], step):
            outputs.append(expansion.attend(slice(first, first + step), scale))
            self.start(outputs[-1])  # before the last heads end, so that the GPU is never idle
            self.pace(outputs[-1])
        return mx.concatenate(outputs).swapaxes(0, 1)

    # Compiling

    def placeholder(self, form: Form) -> MlxMatrix:
        shapes = zip(form.plane_shapes, plane_dtypes(form.encoding), strict=True)
        planes = [mx.zeros((rows, size // dtype.size), dtype) for (rows, size), dtype in shapes]
        return MlxMatrix(form.encoding, planes)

    def compile(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @cache
        def compiled(*encodings: Encoding) -> Callable[..., Any]:
            def on_planes(planes: Sequence[Sequence[mx.array]], *args: Any) -> Any:
                return step(list(map(self._rebuild, encodings, planes)), *args)

            return fused.compiled(on_planes)

        def run(matrices: Sequence[MlxMatrix], *args: Any) -> Any:
            encodings, planes = zip(*matrices, strict=True) if matrices else ((), ())
            return compiled(*encodings)(planes, *args)

        return run

    def _rebuild(self, kind: Any, planes: Sequence[mx.array]) -> Any:
        """A matrix from its two fields, of which only the planes pass through a compiled step."""
        return MlxMatrix(kind, planes)

    # Experts

    def experts(
        self, x: mx.array, top_k: int, form: ExpertForm, waves: Iterable[Sequence[Expert]]
    ) -> mx.array:
        shape, picks = (x.shape[0], top_k, form.down.rows), x.shape[0] * top_k
        if not (outputs := list(chain(*self._handover.experts(x, top_k, form, waves)))):
            return mx.zeros(shape, x.dtype)
        return experts.by_pick(outputs, picks, shape[2], self._handover.upload).reshape(shape)

    def is_downloading(self) -> bool:
        return self._handover.is_downloading()

    def copy_early(self, form: ExpertForm, experts: Sequence[Expert]) -> None:
        self._handover.copy_early(form, experts)

    def combine(self, outputs: mx.array, weights: Floats) -> mx.array:
        shares = self.vector(weights)
        if outputs.shape[0] == 1:
            return experts.sum_of_rows(outputs, shares)
        return (shares[:, None, :] @ wide(outputs))[:, 0].astype(outputs.dtype)

    def mixture(
        self, x: mx.array, weights: Floats, form: ExpertForm, waves: Iterable[Sequence[Expert]]
    ) -> mx.array:
        if x.shape[0] > BLOCK_ROWS:
            outputs = chain.from_iterable(self._handover.experts(x, weights.shape[1], form, waves))
            return experts.sum_in_blocks(outputs, weights, self, self._handover.upload)
        mix = self._mix_one_row if x.shape[0] == 1 else super().mixture
        return mix(x, weights, form, waves)

    def _mix_one_row(
        self, x: mx.array, weights: Floats, form: ExpertForm, waves: Iterable[Sequence[Expert]]
    ) -> mx.array:
        started = self._handover.experts(x, weights.shape[1], form, waves)
        own = {picks[0]: row for outputs in started for picks, row in outputs}
        return experts.sum_of_outputs([own[k] for k in sorted(own)], self.vector(weights))

    # Element-wise steps

    def rms_norm(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        return mx.fast.rms_norm(wide(x), weight, eps).astype(x.dtype)

    def add_bias(self, x: mx.array, bias: mx.array) -> mx.array:
        return (x + bias).astype(x.dtype)

    def layer_norm(self, x: mx.array, weight: mx.array, bias: mx.array, eps: float) -> mx.array:
        return mx.fast.layer_norm(wide(x), weight, bias, eps).astype(x.dtype)

    def glu(self, gate: mx.array, up: mx.array, activation: Activation) -> mx.array:
        return fused.glu(gate, up, activation)

    def gelu(self, x: mx.array, exact: bool) -> mx.array:
        return fused.exact_gelu(x) if exact else fused.tanh_gelu(x)

    def sigmoid_gate(self, x: mx.array, gate: mx.array) -> mx.array:
        return fused.sigmoid_gate(x, gate)

    def gated_norm(self, x: mx.array, weight: mx.array, eps: float, gate: mx.array) -> mx.array:
        return fused.sigmoid_gate(mx.fast.rms_norm(wide(x), weight, eps), gate)

    def mix(self, values: Sequence[mx.array], weight: mx.array, eps: float) -> mx.array:
        return self._mix(values, weight, eps).astype(values[0].dtype)

    def mix_norm(
        self, values: Sequence[mx.array], mix: mx.array, weight: mx.array, eps: float
    ) -> mx.array:
        return mx.fast.rms_norm(self._mix(values, mix, eps), weight, eps).astype(values[0].dtype)

    def _mix(self, values: Sequence[mx.array], weight: mx.array, eps: float) -> mx.array:
        few = self.compiles and values[0].shape[0] <= FEW_ROWS
        stack = fused.stack_wide(values) if few else wide(mx.stack(list(values), 1))  # [T, n, D]
        shares = mx.softmax(mx.fast.rms_norm(stack, weight, eps).sum(-1), -1)
        return (shares[:, None, :] @ stack)[:, 0]

    # Recurrent layers

    def short_conv(
        self, y: mx.array, history: mx.array | None, taps: mx.array
    ) -> tuple[mx.array, mx.array]:
        if history is None:
            history = mx.zeros((taps.shape[0] - 1, y.shape[1]), y.dtype)
        return self._convolve(y, history.astype(y.dtype), taps)

    def _convolve(
        self, y: mx.array, history: mx.array, taps: mx.array
    ) -> tuple[mx.array, mx.array]:
        rows, width = y.shape[0], taps.shape[0]
        padded = mx.concatenate([history, y])
        shifted = [padded[tap : tap + rows] for tap in range(width)]
        # A slice keeps all of `padded` alive.
        history = padded[1:] if rows == 1 else padded[mx.arange(rows, rows + width - 1)]
        # Evaluate the history with this pass, or it would keep the pass's arrays alive.
        return mx.depends(fused.silu_of_taps(shifted, fused.unstack(taps)), history), history

    def delta_rule(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        f: mx.array,
        beta: mx.array,
        rate: mx.array,
        bias: mx.array,
        lower_bound: float | None,
        state: mx.array | None,
    ) -> tuple[mx.array, mx.array]:
        _, heads, dim = v.shape
        if state is None:
            state = mx.zeros((heads, dim, dim), mx.float32)
        return self._recur(q, k, v, f, beta, rate, bias, lower_bound, state)

    @property
    def _recur(self) -> Callable[..., tuple[mx.array, mx.array]]:
        return delta.delta_rule

    # Residual streams

    def norm_streams(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        normed = mx.fast.rms_norm(wide(x).reshape(-1, *weight.shape), None, eps)
        return (normed * weight).astype(x.dtype).reshape(x.shape)

    def match_streams(self, keys: mx.array, queries: mx.array) -> mx.array:
        dots = (wide(keys) * wide(queries)).sum(2, keepdims=True) * keys.shape[2] ** -0.5
        return (mx.sign(dots) * mx.sqrt(mx.maximum(mx.abs(dots), LEAST_MATCH))).astype(keys.dtype)

    def stream_weights(
        self, logits: mx.array, streams: int, iterations: int, eps: float
    ) -> tuple[mx.array, mx.array]:
        gates = mx.sigmoid(logits[:, : 2 * streams])
        mixing = mx.softmax(logits[:, 2 * streams :].reshape(-1, streams, streams), 2) + eps
        for axis in [1, *[2, 1] * (iterations - 1)]:
            mixing = mixing / (mixing.sum(axis, keepdims=True) + eps)
        outward = mx.concatenate([mixing.swapaxes(1, 2), 2 * gates[:, streams:, None]], 2)
        return gates[:, None, :streams] + eps, outward

    def blend_streams(self, weights: mx.array, x: mx.array) -> mx.array:
        rows, _, streams = weights.shape
        return (weights @ wide(x).reshape(rows, streams, -1)).reshape(rows, -1).astype(x.dtype)

    # Attention. Assigned, since a method that passed its arguments on would cost decode a call.

    rotate = attention.rotate
    rotate_by = attention.rotate_by
    full_attention = attention.full_attention
    pool_keys = attention.pool_keys
    top_positions = attention.top_positions
    sparse_attention = attention.sparse_attention
    pooled_attention = attention.pooled_attention
    attention = attention.causal_attention  # last, as it hides the module
