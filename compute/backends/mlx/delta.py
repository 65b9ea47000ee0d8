"""The delta rule: a kernel on either kind of GPU, and a loop on the CPU."""

import mlx.core as mx

from deltafin_pipe.compute.backends.mlx import device, fused
from deltafin_pipe.compute.backends.mlx.cuda import kernels
from deltafin_pipe.compute.backends.mlx.fused import wide

_SIMD_WIDTH = 32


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
    query = mx.fast.rms_norm(wide(q), None, 1e-6 / dim) / dim
    key = mx.fast.rms_norm(wide(k), None, 1e-6 / dim) * dim**-0.5
    decay = fused.decay(f, rate[:, None], bias, lower_bound)
    recur = _on_metal if device.kind() == "metal" else _row_by_row
    out, state = recur(query, key, wide(v), decay, mx.sigmoid(wide(beta)), state)
    return out.astype(q.dtype), state


def _on_metal(
    q: mx.array, k: mx.array, v: mx.array, decay: mx.array, beta: mx.array, state: mx.array
) -> tuple[mx.array, mx.array]:
    from mlx_lm.models.gated_delta import gated_delta_kernel

    dim = k.shape[-1]
    if spare := -dim % _SIMD_WIDTH:  # the kernel needs whole groups of keys; zeros change nothing
        widths = [(0, 0), (0, 0), (0, spare)]
        q, k, decay, state = (mx.pad(x, widths) for x in (q, k, decay, state))
    out, state = gated_delta_kernel(*(x[None] for x in (q, k, v, decay, beta, state)))
    return out[0], state[0, :, :, :dim]


def _row_by_row(
    q: mx.array, k: mx.array, v: mx.array, decay: mx.array, beta: mx.array, state: mx.array
) -> tuple[mx.array, mx.array]:
    """All float32: q, k, v, decay [T, H, d]; beta [T, H]; state [H, value, key]."""
    outputs = []
    for t in range(q.shape[0]):
        key = k[t][:, None, :]
        state = state * decay[t][:, None, :]
        error = (v[t] - (state * key).sum(-1)) * beta[t][:, None]
        state = state + error[..., None] * key
        outputs.append((state * q[t][:, None, :]).sum(-1))
        if t % 16 == 15:  # or every step's state would be alive at once
            mx.eval(state, outputs[-16:])
    return mx.stack(outputs), state
