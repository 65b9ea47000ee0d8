"""The MLX backend's operations on positions: rotation and attention."""

import mlx.core as mx

from deltafin_pipe.compute.backends.mlx import query_block


class MlxAttention:
    def rope(self, x: mx.array, position: int, theta: float) -> mx.array:
        heads_first = x.swapaxes(0, 1)[None]
        rotated = mx.fast.rope(
            heads_first, x.shape[-1], traditional=False, base=theta, scale=1.0, offset=position
        )
        return rotated[0].swapaxes(0, 1)

    def attention(self, q: mx.array, k: mx.array, v: mx.array, scale: float) -> mx.array:
        rows, past, step = q.shape[0], k.shape[0] - q.shape[0], query_block(k.shape[0])
        q, k, v = (x.swapaxes(0, 1)[None] for x in (q, k, v))
        blocks = []
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            seen = k[:, :, : past + stop], v[:, :, : past + stop]
            mask = "causal" if stop - start > 1 else None
            block = q[:, :, start:stop]
            blocks.append(
                mx.fast.scaled_dot_product_attention(block, *seen, scale=scale, mask=mask)
            )
            if stop - start == step:  # or all blocks' scores could be alive at once
                mx.eval(blocks[-1])
        return mx.concatenate(blocks, 2)[0].swapaxes(0, 1)
