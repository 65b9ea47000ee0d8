"""Stock mlx-lm, with the whole model in memory as float32."""

import time
from pathlib import Path

from deltafin_pipe.tools.bench.jobs import Figures, MlxLmJob, token_figures
from deltafin_pipe.tools.bench.peers import require


def measure_mlx_lm(job: MlxLmJob, launched: float) -> Figures:
    require("mlx_lm")
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.utils import load_model

    model, _ = load_model(Path(job.folder), lazy=True)
    model.set_dtype(mx.float32)
    mx.eval(model.parameters())
    mx.eval(model(mx.array([job.prompt[:1]])))  # compiles its fused operations

    # mlx-lm's generator works a token ahead, which would blur the times of a short run.
    cache, ids, times, asked = make_prompt_cache(model), list[int](), [], time.monotonic()
    for _ in range(job.new):
        logits = model(mx.array([ids[-1:] or job.prompt]), cache=cache)
        ids.append(logits[0, -1].argmax().item())
        times.append(time.monotonic())
    figures = token_figures(job.prompt, ids, launched, asked, times)
    return figures | {"device": str(mx.default_device())}
