"""Other people's figures for Kimi K3. They are kept apart from ours, and enter no ratio."""

from deltafin_pipe.tools.bench.tables import table

_RIGS = {
    "argonautlabsai/argodrive-ds4-kimi-k3.1": "K3.1, 8-bit trunk; RTX PRO 6000, 5 NVMe, 32–37 GB/s",
    "argonautlabsai/deltafin": "int8 trunk; M5 Max 128 GB, 4 SSDs, 33.5 GB/s",
    "gavamedia/deltafin": "int8 trunk, drafts; M1 Max 64 GB",
    "FareedKhan-dev/kimi-k3-in-c": "bfloat16 trunk; 124 cores, 179 GB",
    "sjdthree/kimi-k3-mlx-macmini": "MLX; M4 Pro 64 GB, 3.4 GB/s",
}
_HEADING = "## Published by others"
_CAVEAT = "Their authors' own figures, for real weights on other hardware. We did not rerun them."


def _quoted(title: str, *figures: str | None) -> tuple[str, ...]:
    rows = [
        [f"[{name}](https://github.com/{name})", rig, figure]
        for (name, rig), figure in zip(_RIGS.items(), figures, strict=True)
        if figure
    ]
    return _HEADING, _CAVEAT, table(["Engine", "Setup", title], rows)


SECTIONS = {
    "PREFILL": _quoted(
        "First token",
        "618 tokens in 32 s",
        "512 tokens in 376 s",
        None,
        None,
        "1,278 tokens in 1,360 s",
    ),
    "DECODE": _quoted(
        "Tok/s",
        "1.94; 3.11 with a draft model",
        "0.92; 1.00 with a draft model",
        "0.29",
        "0.18",
        "0.031",
    ),
    "SCALING": _quoted(
        "Of its four-drive speed, with 1, 2 and 3", None, "52%, 73%, 90%", None, None, None
    ),
}
