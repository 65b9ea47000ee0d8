"""The delta rule's recurrence, which no stock operation covers."""

import mlx.core as mx

from deltafin_pipe.compute.backends.mlx import device


def recur(
    q: mx.array, k: mx.array, v: mx.array, decay: mx.array, beta: mx.array, state: mx.array
) -> tuple[mx.array, mx.array]:
    """All float32: q, k, v, decay [T, H, d]; beta [T, H]; state [H, value, key]."""
    if device.kind() == "metal" and k.shape[-1] % 32 == 0:
        from mlx_lm.models.gated_delta import gated_delta_kernel

        out, state = gated_delta_kernel(*(x[None] for x in (q, k, v, decay, beta, state)))
        return out[0], state[0]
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
