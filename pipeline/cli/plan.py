"""`plan`: what a model would do on a machine, before anything is bought or downloaded."""

import json
import math
from typing import Any

import click

from deltafin_pipe.cli.options import RATE, SIZE, Parsed, drive_option, log_options
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.util.errors import InputError

_COUNT = click.IntRange(1, 2**31)


def _positive(text: str) -> float:
    try:
        if 0 < (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise InputError(f"{text!r} is not a number above 0: write it like 0.5")


_NUMBER = Parsed("number", _positive)


@click.command()
@click.argument("model")
@drive_option
@click.option("--ram", type=SIZE, help="The machine's memory, like 128GiB.  [default: this one's]")
@click.option("--memory", type=SIZE, help="The budget, as for run.  [default: what --ram allows]")
@click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "metal", "cuda"]),
    default="auto",
    help="metal is a Mac. auto is this machine's.",
)
@click.option("--gpu-memory", type=SIZE, help="A CUDA card's memory, or a Mac's wired limit.")
@click.option("--backend", type=click.Choice(["auto", "mlx", "native"]), default="auto")
@click.option("--dtype", type=click.Choice(["auto", "float32", "bfloat16"]), default="auto")
@click.option("--trunk", type=click.Choice(["exact", "int8"]), default="exact", help="As for run.")
@click.option("--cache", type=SIZE, help="Experts kept for reuse.  [default: the rest of memory]")
@click.option("--predict/--no-predict", default=True, help="Prediction takes some memory.")
@click.option("--prefill-rows", type=_COUNT, metavar="N", help="Rows a pass.")
@click.option("--prompt-tokens", "prompt", type=_COUNT, metavar="N", default=512, show_default=True)
@click.option("--max-new", type=_COUNT, metavar="N", default=256, show_default=True)
@click.option("--context", type=_COUNT, metavar="N", help="Tokens reserved for each sequence.")
@click.option("--sequences", type=_COUNT, metavar="N", default=1, help="That decode together.")
@click.option("--memory-bandwidth", type=RATE, help="At which kernels read weights.")
@click.option("--tflops", type=_NUMBER, help="That matrix products reach.")
@click.option("--machines", type=click.IntRange(1, 256), default=1, help="Each with these drives.")
@click.option("--link-bandwidth", type=RATE, default="1.25GB/s", show_default=True)
@click.option("--link-latency", type=_NUMBER, metavar="MS", default="0.2", show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@log_options
def command(
    model: str,
    drives: tuple[Drive, ...],
    ram: int | None,
    memory: int | None,
    device: str,
    gpu_memory: int | None,
    backend: str,
    dtype: str,
    memory_bandwidth: int | None,
    tflops: float | None,
    machines: int,
    link_bandwidth: int,
    link_latency: float,
    as_json: bool,
    **work: Any,
) -> None:
    """Project memory use and speed, without the weights.

    MODEL is a folder, a config.json or a Hub id. A drive need not exist if it has a speed, as in
    --drive ssd1,limit=7GB/s. Other drives are taken as tuned, or else measured.
    """
    from deltafin_pipe.checkpoint.model import read_config
    from deltafin_pipe.compute.families import load_family
    from deltafin_pipe.planning.projection import Compute, Link, Target, machine, project, report

    family = load_family(read_config(model))
    hardware = machine.choose_target(device, backend, dtype, ram, gpu_memory)
    budget = machine.choose_budget(hardware, memory, ram)
    speeds = machine.drive_speeds(model, drives)
    target = Target(
        hardware=hardware,
        budget=budget,
        rates=[speed.rate for speed in speeds],
        compute=Compute(memory_bandwidth, tflops and tflops * 1e12),
        machines=machines,
        link=Link(link_bandwidth, link_latency / 1e3),
    )
    asked = {key: work[key] for key in ("trunk", "prompt", "sequences")}
    facts = report.facts(family, target, speeds, project(family, target, **work), **asked)
    click.echo(json.dumps({"model": model, **facts}) if as_json else "\n".join(report.lines(facts)))
