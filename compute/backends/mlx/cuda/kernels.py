"""Our CUDA kernels, which MLX compiles at their first use."""

from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np

_BLOCK, _WARP = 128, 32
_ROWS = 4  # of a head's state, for each warp

_HEADER = """
__device__ inline float warp_sum(float x) {
  for (int step = 16; step; step >>= 1) x += __shfl_xor_sync(0xffffffffu, x, step);
  return x;
}
__device__ inline float logistic(float x) { return 1.0f / (1.0f + expf(-x)); }
"""

# Each kernel's inputs, outputs and body.
SOURCES = {
    "allocate": (
        ["address"],
        ["out"],
        "*reinterpret_cast<const void**>(address[0]) = out;",
    ),
    "load": (
        ["address", "count"],
        ["out"],
        """
        const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < count[0]) out[i] = reinterpret_cast<const volatile unsigned*>(address[0])[i];
        """,
    ),
    "store": (
        ["address", "count", "values"],
        ["done"],
        """
        const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < count[0]) reinterpret_cast<float*>(address[0])[i] = values[i];
        """,
    ),
    # A warp keeps ROWS rows of one head's state in registers for all the steps, and its lanes
    # share the key channels. Rows do not depend on each other, so warps never wait.
    "delta": (
        ["q", "k", "v", "f", "beta", "rate", "bias", "bound", "before"],
        ["out", "after"],
        """
        constexpr int EACH = (D + 31) / 32;
        const int steps = beta_shape[0], heads = beta_shape[1], head = blockIdx.y;
        const int lane = threadIdx.x % 32;
        const int first = (blockIdx.x * blockDim.x + threadIdx.x) / 32 * ROWS;
        if (first >= D) return;
        const float speed = rate[head], lower = bound[0];
        const size_t origin = (size_t(head) * D + first) * D;
        float state[ROWS][EACH], shift[EACH];
        #pragma unroll
        for (int i = 0; i < EACH; i++) {
          const int c = i * 32 + lane;
          shift[i] = c < D ? bias[head * D + c] : 0.0f;
          #pragma unroll
          for (int r = 0; r < ROWS; r++)
            state[r][i] = c < D && first + r < D ? before[origin + r * D + c] : 0.0f;
        }
        for (int t = 0; t < steps; t++) {
          const size_t row = size_t(t) * heads + head, at = row * D;
          const float share = logistic(float(beta[row]));
          float query[EACH], key[EACH], decay[EACH], value[ROWS], qq = 0.0f, kk = 0.0f;
          #pragma unroll
          for (int r = 0; r < ROWS; r++) value[r] = float(v[at + min(first + r, D - 1)]);
          #pragma unroll
          for (int i = 0; i < EACH; i++) {
            const int c = i * 32 + lane;
            query[i] = c < D ? float(q[at + c]) : 0.0f;
            key[i] = c < D ? float(k[at + c]) : 0.0f;
            decay[i] = c < D ? expf(lower * logistic(speed * (float(f[at + c]) + shift[i]))) : 0.0f;
            qq += query[i] * query[i];
            kk += key[i] * key[i];
          }
          const float query_scale = rsqrtf((warp_sum(qq) + 1e-6f) * D);
          const float key_scale = rsqrtf(warp_sum(kk) + 1e-6f);
          #pragma unroll
          for (int r = 0; r < ROWS; r++) {
            float recalled = 0.0f, result = 0.0f;
            #pragma unroll
            for (int i = 0; i < EACH; i++) {
              state[r][i] *= decay[i];
              recalled += state[r][i] * key[i];
            }
            const float change = (value[r] - warp_sum(recalled) * key_scale) * share * key_scale;
            #pragma unroll
            for (int i = 0; i < EACH; i++) {
              state[r][i] += change * key[i];
              result += state[r][i] * query[i];
            }
            result = warp_sum(result) * query_scale;
            if (lane == 0 && first + r < D) out[at + first + r] = T(result);
          }
        }
        #pragma unroll
        for (int i = 0; i < EACH; i++) {
          const int c = i * 32 + lane;
          #pragma unroll
          for (int r = 0; r < ROWS; r++)
            if (c < D && first + r < D) after[origin + r * D + c] = state[r][i];
        }
        """,
    ),
}


@cache
def _kernel(name: str) -> Any:
    inputs, outputs, source = SOURCES[name]
    return mx.fast.cuda_kernel(f"deltafin_{name}", inputs, outputs, source, _HEADER)


def _scalar(value: float, dtype: type) -> mx.array:
    """MLX keeps arrays of up to 8 bytes in a pool that never migrates."""
    return mx.array(np.array([value], dtype))


def allocate(shape: tuple[int, int], address: int, stream: mx.Stream) -> mx.array:
    """Bytes on the card, not initialised. Evaluating them writes their address to `address`."""
    return _kernel("allocate")(
        inputs=[_scalar(address, np.uint64)],
        output_shapes=[shape],
        output_dtypes=[mx.uint8],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
        stream=stream,
    )[0]


def load(address: int, count: int) -> mx.array:
    """32-bit words from pinned host memory."""
    return _kernel("load")(
        inputs=[_scalar(address, np.uint64), _scalar(count, np.uint32)],
        output_shapes=[(count,)],
        output_dtypes=[mx.uint32],
        grid=(count, 1, 1),
        threadgroup=(_BLOCK, 1, 1),
    )[0]


def store(address: int, values: mx.array) -> mx.array:
    """Evaluating the result writes flat float32 values to pinned host memory."""
    return _kernel("store")(
        inputs=[_scalar(address, np.uint64), _scalar(values.size, np.uint32), values],
        output_shapes=[(1,)],
        output_dtypes=[mx.uint8],
        grid=(values.size, 1, 1),
        threadgroup=(_BLOCK, 1, 1),
    )[0]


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
    _, heads, dim = q.shape
    out, state = _kernel("delta")(
        inputs=[q, k, v, f, beta, rate, bias, _scalar(lower_bound, np.float32), state],
        template=[("T", q.dtype), ("D", dim), ("ROWS", _ROWS)],
        output_shapes=[q.shape, state.shape],
        output_dtypes=[q.dtype, mx.float32],
        grid=(-(-dim // _ROWS) * _WARP, heads, 1),
        threadgroup=(_BLOCK, 1, 1),
    )
    return out, state
