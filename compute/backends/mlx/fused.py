"""Element-wise steps in float32. On a GPU each is one kernel, for any number of rows.

Arrays are always arguments: a compiled function would freeze one that it captured.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import mlx.core as mx

from deltafin_pipe.compute.backends.mlx import device

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _fused(function: _Function) -> _Function:
    """Not on the CPU, where MLX would need a C++ compiler."""
    return function if device.kind() == "cpu" else mx.compile(function, shapeless=True)


def wide(x: mx.array) -> mx.array:
    return x.astype(mx.float32)


@_fused
def swiglu(gate: mx.array, up: mx.array) -> mx.array:
    g = wide(gate)
    return (g * mx.sigmoid(g) * wide(up)).astype(gate.dtype)


@_fused
def situ(gate: mx.array, up: mx.array, a: float, b: float) -> mx.array:
    g, u = wide(gate), wide(up)
    return (a * mx.tanh(g / a) * mx.sigmoid(g) * (b * mx.tanh(u / b))).astype(gate.dtype)


@_fused
def sigmoid_gate(x: mx.array, gate: mx.array) -> mx.array:
    """In the gate's dtype."""
    return (wide(x) * mx.sigmoid(wide(gate))).astype(gate.dtype)


@_fused
def silu_of_taps(rows: Sequence[mx.array], taps: Sequence[mx.array]) -> mx.array:
    z = wide(rows[0]) * taps[0]
    for row, tap in zip(rows[1:], taps[1:], strict=True):
        z = z + wide(row) * tap
    return (z * mx.sigmoid(z)).astype(rows[0].dtype)


@_fused
def decay(f: mx.array, rate: mx.array, bias: mx.array, lower_bound: float) -> mx.array:
    return mx.exp(lower_bound * mx.sigmoid(rate * (wide(f) + bias)))
