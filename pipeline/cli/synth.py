"""`deltafin-pipe synth`."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from deltafin_pipe.cli.options import log_options
from deltafin_pipe.cli.output import echo
from deltafin_pipe.cli.progress import progress_bar
from deltafin_pipe.tools.synth.presets import LAYERS, PRESETS, flash_next_config, k3_config
from deltafin_pipe.util.home import user_path
from deltafin_pipe.util.units import format_size

# Each one's name, its configs, and their key for the number of experts that a token uses.
_MODELS: dict[str, tuple[str, Callable[..., dict[str, Any]], str]] = {
    "k3": ("K3", k3_config, "num_experts_per_token"),
    "k3.1": ("K3.1", partial(k3_config, indexer=True), "num_experts_per_token"),
    "flash-next": ("Flash-Next", flash_next_config, "num_experts_per_tok"),
}


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.option(
    "--preset",
    type=click.Choice(PRESETS),
    default="k3",
    show_default=True,
    help="The size. k3 has the real model's widths, medium is under 2 GB, and small is under 5 MB.",
)
@click.option(
    "--model",
    type=click.Choice(list(_MODELS)),
    default="k3",
    show_default=True,
    help="K3.1 adds an indexer to each MLA layer. flash-next is Qwen3.8-Flash-Next in FP8.",
)
@click.option(
    "--routing",
    type=click.Choice(["even", "k3"]),
    default="even",
    show_default=True,
    help="k3 favours some experts as the real model does, so that a cache hits as often.",
)
@click.option("--layers", type=click.IntRange(2, LAYERS), help="Write only the first N layers.")
@click.option(
    "--experts", type=click.IntRange(1, 4096), help="The experts in each layer. K3 has 896."
)
@click.option(
    "--linked",
    is_flag=True,
    help="Use Deltafin's layout, with layers sharing files, so that all of K3 takes 24 GB.",
)
@click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    help="The seed of the random weights.  [default: 0]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
@log_options
def command(
    folder: Path,
    preset: str,
    model: str,
    routing: str,
    layers: int | None,
    experts: int | None,
    linked: bool,
    seed: int,
    as_json: bool,
) -> None:
    """Write a checkpoint with a real model's shapes and random weights.

    It costs what that model costs to run, and its text is nonsense. FOLDER must be new or empty.
    """
    from deltafin_pipe.tools.synth.writer import write_checkpoint

    name, make_config, top_k = _MODELS[model]
    text = make_config(preset)["text_config"]
    layers, experts = layers or text["num_hidden_layers"], experts or text["num_experts"]
    changes = {"num_hidden_layers": layers, "num_experts": experts}
    config = make_config(preset, **changes, **{top_k: min(experts, text[top_k])})
    folder, started = user_path(folder), time.monotonic()
    with progress_bar("Writing", in_bytes=True) as report:
        written = write_checkpoint(folder, config, linked, seed, report, routing)
    seconds = round(time.monotonic() - started, 2)
    if as_json:
        summary: dict[str, Any] = {"folder": str(folder), "layers": layers, "experts": experts}
        echo(json.dumps(summary | written._asdict() | {"seconds": seconds}))
        return
    standing = f", standing for {format_size(written.model_bytes)}" if linked else ""
    echo(
        f"Wrote a synthetic {name} with {layers} layers of {experts} experts to {folder}: "
        f"{format_size(written.disk_bytes)}{standing}, in {seconds:.1f} s."
    )
