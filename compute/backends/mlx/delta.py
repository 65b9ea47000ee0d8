"""The delta rule: our own kernel on CUDA, and MLX's elsewhere."""

from functools import cache

import mlx.core as mx

from deltafin_pipe.compute.backends.base import FEW_ROWS
from deltafin_pipe.compute.backends.mlx import device, fused
from deltafin_pipe.compute.backends.mlx.cuda import kernels
from deltafin_pipe.compute.backends.mlx.fused import wide

_METAL_WIDTH = 128  # of K3's heads


def delta_rule(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    f: mx.array,
    beta: mx.array,
    rate: mx.array,
    bias: mx.array,
    lower_bound: float,
    state: mx.array,
) -> tuple[mx.array, mx.array]:
    if device.kind() == "cuda":
        return kernels.delta_rule(q, k, v, f, beta, rate, bias, lower_bound, state)
    dim = q.shape[-1]
    # rms_norm divides by the root of a mean where the rule has a sum.
    query = mx.fast.rms_norm(wide(q), _filled(dim, 1 / dim), 1e-6 / dim)
    key = mx.fast.rms_norm(wide(k), _filled(dim, dim**-0.5), 1e-6 / dim)
    decay = fused.decay(f, rate[:, None], bias, lower_bound)
    inputs = [x[None] for x in (query, key, wide(v), decay, mx.sigmoid(wide(beta)))]
    # Where MLX has no kernel, it makes a state for every row, and they could all be alive at once.
    step = q.shape[0] if device.kind() == "metal" and dim == _METAL_WIDTH else FEW_ROWS
    outputs: list[mx.array] = []
    state = state[None]
    for start in range(0, q.shape[0], step):
        if outputs:
            mx.eval(outputs[-1], state)
        out, state = mx.fast.gated_delta_update(
            *(x[:, start : start + step] for x in inputs), state
        )
        outputs.append(out.squeeze(0))
    return mx.concatenate(outputs).astype(q.dtype), state.squeeze(0)


@cache
def _filled(size: int, value: float) -> mx.array:
    return mx.array([value] * size, mx.float32)
