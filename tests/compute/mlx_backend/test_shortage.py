"""A GPU that runs out of memory is the user's to mend, so the error says how."""

import pytest

from deltafin_pipe import Engine, EngineError
from support.faults import inject

pytest.importorskip("mlx.core")

FROM_CUDA = "cudaMallocAsync(&data, size, stream) failed: out of memory"
FROM_METAL = "[METAL] Command buffer execution failed: Insufficient Memory"
ADVICE = r"ran out of memory, with [\d.]+ \w?B in use.*lower --cache"


@pytest.mark.parametrize(
    ("operation", "message", "said"),
    [
        ("gather", FROM_CUDA, ADVICE),
        ("linear", FROM_METAL, ADVICE),
        ("linear", "an illegal memory access", "illegal memory access.*please report it"),
    ],
)
def test_in_loading_or_in_a_pass(small_k3, monkeypatch, operation, message, said):
    inject(monkeypatch, {"kind": "mlx_error", "operation": operation, "message": message})
    with pytest.raises(EngineError, match=said), Engine(small_k3, backend="mlx") as engine:
        engine.generate([1, 2, 3], max_new=1)
