"""Attention and rotary positions, in MLX's stock operations.

`MlxBackend` takes the public functions as its methods, so each has the backend as its first
argument, and `Backend` describes them. Latent attention's expanded form is in `latent`.
"""

from collections.abc import Callable
from functools import cache, partial

import mlx.core as mx

from deltafin_pipe.compute.backends.base import FEW_ROWS, IMAGE_QUERIES, Backend, Rotation
from deltafin_pipe.compute.backends.mlx import query_block
from deltafin_pipe.compute.backends.mlx.fused import rotate_pairs, wide
from deltafin_pipe.util.stand_ins import replaceable

_GATHERED_ROWS = 16  # each has its own copy of the keys that it chose


def rotate(ops: Backend, x: mx.array, position: int, rotation: Rotation) -> mx.array:
    rotated = mx.fast.rope(
        x.swapaxes(0, 1)[None],
        x.shape[-1],
        traditional=rotation.interleaved,
        base=None,
        scale=1.0,
        offset=position,
        freqs=_positions_per_radian(rotation),
    )
    return rotated.squeeze(0).swapaxes(0, 1)


def rotate_by(ops: Backend, x: mx.array, turns: mx.array) -> mx.array:
    pairs = x.reshape(*x.shape[:2], -1, 2)
    rotated = rotate_pairs(*mx.split(pairs, 2, -1), *mx.split(turns[:, None], 2, -1))
    return mx.concatenate(rotated, -1).reshape(x.shape)


def full_attention(ops: Backend, q: mx.array, k: mx.array, v: mx.array, scale: float) -> mx.array:
    # Copied once here, or MLX might copy the keys and values for each block.
    q, k, v = (mx.contiguous(x.swapaxes(0, 1)[None]) for x in (q, k, v))

    def attend(start: int, stop: int) -> mx.array:
        o = mx.fast.scaled_dot_product_attention(q[:, :, start:stop], k, v, scale=scale)
        return o.squeeze(0).swapaxes(0, 1)

    return _in_blocks(ops, attend, 0, q.shape[2], IMAGE_QUERIES)


@replaceable("attention", hot=True)
def causal_attention(
    ops: Backend,
    q: mx.array,
    k: mx.array,
    v: mx.array,
    scale: float,
    window: int = 0,
    sinks: mx.array | None = None,
) -> mx.array:
    rows, past, step = q.shape[0], k.shape[0] - q.shape[0], query_block(k.shape[0])
    if k.shape[1] == 1 and not window and sinks is None:
        # The values may be a slice of the keys, which CUDA would copy for each block.
        v = mx.contiguous(v) if rows > step else v
        shared = partial(_attend_to_shared, q * scale, k.squeeze(1), v.squeeze(1))
        return _in_blocks(ops, shared, 0, rows, step)
    q, k, v = (x.swapaxes(0, 1)[None] for x in (q, k, v))
    sinks = None if sinks is None else sinks.astype(q.dtype)

    def attend(start: int, stop: int) -> mx.array:
        first, end = max(0, past + start + 1 - window) if window else 0, past + stop
        mask: str | mx.array | None = "causal" if stop - start > 1 else None
        if 0 < window < end - first:
            ages = mx.arange(past + start, end)[:, None] - mx.arange(first, end)
            mask = (ages >= 0) & (ages < window)
        block, seen = q[:, :, start:stop], (k[:, :, first:end], v[:, :, first:end])
        o = mx.fast.scaled_dot_product_attention(block, *seen, scale=scale, mask=mask, sinks=sinks)
        return o.squeeze(0).swapaxes(0, 1)

    return _in_blocks(ops, attend, 0, rows, step)


def pool_keys(ops: Backend, keys: mx.array, gates: mx.array, bias: mx.array) -> mx.array:
    return (mx.softmax(wide(gates) + bias, 1) * wide(keys)).sum(1).astype(keys.dtype)


def top_positions(
    ops: Backend,
    q: mx.array,
    weights: mx.array | None,
    keys: mx.array,
    past: int,
    count: int,
    pool: int,
) -> mx.array:
    rows, width = q.shape[0], count + pool - 1
    without_choice = min(rows, max(0, width - past))
    padding = mx.full((without_choice, width), -1, mx.int32)
    if without_choice == rows:
        return padding
    keys = wide(keys)

    def choose(start: int, stop: int) -> mx.array:
        seen = mx.arange(past + start + 1, past + stop + 1)[:, None]
        pools, candidates = seen // pool, keys[: (past + stop) // pool]
        heads = mx.maximum(wide(q[start:stop]) @ candidates.T, 0)
        if weights is None:
            scores = heads.sum(1)
        else:
            scores = (wide(weights[start:stop, None]) @ heads)[:, 0]
        costs = mx.where(mx.arange(candidates.shape[0]) < pools, -scores, mx.inf)
        best = mx.argpartition(costs, count // pool - 1)[:, : count // pool].astype(mx.int32)
        if pool == 1:
            return best
        whole = (best[..., None] * pool + mx.arange(pool)).reshape(stop - start, count)
        rest = pools * pool + mx.arange(pool - 1)
        return mx.concatenate([whole, mx.where(rest < seen, rest, -1)], 1)

    chosen = _in_blocks(ops, choose, without_choice, rows, query_block(keys.shape[0]))
    return mx.concatenate([padding, chosen]) if without_choice else chosen


def sparse_attention(
    ops: Backend,
    q: mx.array,
    keys: mx.array,
    positions: mx.array,
    values: mx.array | int,
    scale: float,
) -> mx.array:
    def attend(start: int, stop: int) -> mx.array:
        # Rows are the batch, and a group's heads stand in for queries, as they share its keys.
        chosen, rows = mx.maximum(positions[start:stop], 0), stop - start
        k, mask = keys[chosen].swapaxes(1, 2), positions[start:stop, None, None] >= 0
        v = k[..., :values] if isinstance(values, int) else values[chosen].swapaxes(1, 2)
        grouped = q[start:stop].reshape(rows, keys.shape[1], -1, q.shape[2])
        o = mx.fast.scaled_dot_product_attention(grouped, k, v, scale=scale, mask=mask)
        return o.reshape(rows, q.shape[1], -1)

    return _in_blocks(ops, attend, 0, q.shape[0], _GATHERED_ROWS)


def pooled_attention(
    ops: Backend,
    q: mx.array,
    recent: mx.array,
    pools: mx.array | None,
    chosen: mx.array | None,
    past: int,
    pool: int,
    window: int,
    scale: float,
    sinks: mx.array,
) -> mx.array:
    rows, before = q.shape[0], recent.shape[0] - q.shape[0]
    dense = rows if chosen is None else (chosen.shape[1] + 1) * pool - 1 - past
    dense, step = max(0, min(rows, dense)), _GATHERED_ROWS if rows > FEW_ROWS else 1

    def attend(start: int, stop: int) -> mx.array:
        first, own = max(0, before + start + 1 - window), mx.arange(start, stop)[:, None]
        keys = recent[first : before + stop].swapaxes(0, 1)
        ages = own + before - mx.arange(first, before + stop)
        mask = (ages >= 0) & (ages < window)
        if pools is not None and chosen is not None and start >= dense:
            picked = pools.squeeze(1)[chosen[start:stop]]
            keys = mx.broadcast_to(keys, (stop - start, *keys.shape[1:]))
            keys = mx.concatenate([picked, keys], 1)
            mask = mx.concatenate([mx.ones(picked.shape[:2], mx.bool_), mask], 1)
        elif pools is not None and (count := (past + stop) // pool):
            keys = mx.concatenate([pools[:count].swapaxes(0, 1), keys], 1)
            mask = mx.concatenate([mx.arange(count) < (own + past + 1) // pool, mask], 1)
        # One row sees all of its keys, and then its mask is never computed.
        return _attend_with_sinks(q[start:stop], keys, mask if step > 1 else None, scale, sinks)

    spans = (0, dense), (dense, rows)
    return mx.concatenate([_in_blocks(ops, attend, a, b, step) for a, b in spans if a < b])


def _in_blocks(
    ops: Backend, run: Callable[[int, int], mx.array], first: int, end: int, step: int
) -> mx.array:
    """Each block of rows ends before the next starts, so that few scores exist at once."""
    blocks = []
    for start in range(first, end, step):
        blocks.append(run(start, min(start + step, end)))
        if end - first >= step:
            ops.pace(blocks[-1])
    return blocks[0] if len(blocks) == 1 else mx.concatenate(blocks)


@cache
def _positions_per_radian(rotation: Rotation) -> mx.array:
    return mx.array([1 / frequency for frequency in rotation.frequencies], mx.float32)


def _attend_to_shared(q: mx.array, k: mx.array, v: mx.array, start: int, stop: int) -> mx.array:
    """Those rows' attention, where all heads share k [S, d] and v [S, e], as two plain products.

    MLX has no kernel for latents this wide, and its fallback masks every score. Here only the last
    T positions' scores are written again. Every block has all S, so each reuses the last's buffer.
    """
    (rows, heads, width), count = q.shape, stop - start
    queries = q[start:stop].reshape(-1, width)
    scores = queries @ k.T
    if rows > 1:
        own = (queries @ k[-rows:].T).reshape(count, heads, rows)
        visible = mx.arange(rows) <= mx.arange(start, stop)[:, None, None]
        scores[:, -rows:] = mx.where(visible, own, mx.finfo(own.dtype).min).reshape(-1, rows)
    return (mx.softmax(scores, -1, precise=True) @ v).reshape(count, heads, -1)


def _attend_with_sinks(
    q: mx.array, keys: mx.array, mask: mx.array | None, scale: float, sinks: mx.array
) -> mx.array:
    """q [T, H, d] to keys [T or 1, K, d], which are the values too, where mask [T, K] is true."""
    scores = wide(q) @ wide(keys).swapaxes(1, 2) * scale
    if mask is not None:
        scores = mx.where(mask[:, None], scores, -mx.inf)
    with_sinks = mx.concatenate([scores, mx.broadcast_to(sinks[:, None], (*q.shape[:2], 1))], 2)
    return (mx.softmax(with_sinks, 2)[..., :-1] @ wide(keys)).astype(q.dtype)
