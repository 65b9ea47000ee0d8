"""What a cold process can be asked to measure. Each job gives a flat mapping of figures."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

Figures = dict[str, Any]


class _Job(Struct, frozen=True, kw_only=True, tag_field="kind"):
    pass


class EngineJob(_Job, frozen=True, kw_only=True, tag="deltafin-pipe"):
    """One greedy request. Stop tokens are ignored.

    Drafts are off unless `options` turn them on: their gain depends on the text.
    """

    model: str | None
    prompt: list[int]
    new: int
    drives: list[str] = []
    options: dict[str, Any] = {}  # of Engine
    warm: bool = False  # make the same request once before, so that its experts are cached


class LlamaJob(_Job, frozen=True, kw_only=True, tag="llama.cpp"):
    gguf: str
    prompt: list[int]
    new: int
    threads: int
    warm: bool = False
    flash_attention: bool = True
    batch: int = 512
    kv_type: str = "f16"
    mapped: bool = True  # or else the file is read into memory of its own
    gpu_layers: int = 0


class MlxLmJob(_Job, frozen=True, kw_only=True, tag="mlx-lm"):
    """Stock mlx-lm, in float32."""

    folder: str
    prompt: list[int]
    new: int


class ReadersJob(_Job, frozen=True, kw_only=True, tag="readers"):
    """The router and readers with no compute, on a prefill's reads and then on decode's."""

    model: str | None
    drives: list[str] = []
    seconds: float = 1.0  # for each phase
    verify: bool = True


class KernelsJob(_Job, frozen=True, kw_only=True, tag="kernels"):
    shape: tuple[int, int]  # of each matrix
    weight_bytes: int  # that the matrix-vector product cycles through
    rows: list[int]
    threads: int
    seconds: float = 0.4  # for each figure


class ProgramJob(_Job, frozen=True, kw_only=True):
    """A peer that has its own benchmark program, and so needs no worker."""

    def measure(self, environment: Mapping[str, str]) -> Figures:
        raise NotImplementedError


PeerJob = LlamaJob | MlxLmJob | KernelsJob
"""The jobs that time someone else's code."""

Job = EngineJob | ReadersJob | PeerJob


def token_figures(
    prompt: Sequence[int], ids: Sequence[int], launched: float, asked: float, times: Sequence[float]
) -> Figures:
    """The same definitions for every engine. Times are `time.monotonic`."""
    decode_s = times[-1] - times[0]
    return {
        "prompt_tokens": len(prompt),
        "ids": list(ids),
        "ttft_s": times[0] - asked,
        "start_to_token_s": times[0] - launched,
        "prefill_tok_s": len(prompt) / (times[0] - asked),
        "decode_s": decode_s,
        "steady_tok_s": (len(times) - 1) / decode_s if decode_s else None,
        "inclusive_tok_s": len(times) / (times[-1] - launched),
    }
