"""`plan`: what a model would do on a machine, before anything is bought or downloaded."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import click

from deltafin_pipe.checkpoint.model import read_family, stored_dtypes
from deltafin_pipe.cli.flags import flag, setting_flags, state_memory_flag
from deltafin_pipe.cli.options import (
    RATE,
    Parsed,
    counts,
    group,
    list_of,
    log_options,
)
from deltafin_pipe.cli.output import echo
from deltafin_pipe.compute.backends.hardware import DEVICES, NATIVE
from deltafin_pipe.engine.settings import SETTINGS
from deltafin_pipe.planning.projection import Link, choice, machine, text
from deltafin_pipe.planning.projection.compute_speed import own_compute, preset_compute, with_given
from deltafin_pipe.planning.projection.drives import Drives, find_drives
from deltafin_pipe.planning.projection.facts import Facts, facts
from deltafin_pipe.planning.projection.outlook import MachineSpec, outlook
from deltafin_pipe.planning.projection.presets import PRESETS
from deltafin_pipe.planning.projection.speed import COMMANDS
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.units import parse_size

_MOST_ROWS = 100


def _positive(text: str) -> float:
    try:
        if 1e-6 <= (value := float(text)) <= 1e6:
            return value
    except ValueError:
        pass
    raise InputError(f"{text!r} is not a number above 0 and up to a million: write it like 0.5")


def _preset(text: str) -> str:
    if text.lower() not in PRESETS:
        raise InputError(f"{text!r} is not a machine: choose from {', '.join(PRESETS)}")
    return text.lower()


def _drive(text: str) -> tuple[Drive, int | None]:
    """A drive, and its capacity, which only a plan needs to be told."""
    if match := re.search(r",\s*capacity\s*=([^,]*)", text):
        return Drive.parse(text[: match.start()] + text[match.end() :]), parse_size(match[1])
    return Drive.parse(text), None


_NUMBER, _COUNT = Parsed("number", _positive), click.IntRange(1, 2**31)
_SIZES = list_of("size", parse_size)

_machine_options = group(
    click.option(
        "--drive",
        "drives",
        type=Parsed("drive", _drive),
        multiple=True,
        metavar="PATH[,limit=RATE][,capacity=SIZE]",
        help="A folder, or a name with a speed. Repeat it for each drive.",
    ),
    click.option(
        "--drive-count",
        type=counts(64),
        help="Plan for the first N drives. If there are fewer, the last one is repeated.",
    ),
    click.option(
        "--machine",
        "presets",
        type=list_of("name", _preset),
        help=f"Take the device, memory and compute speed from one of: {', '.join(PRESETS)}.  "
        "[default: this machine]",
    ),
    click.option(
        "--device",
        type=click.Choice(["auto", *DEVICES]),
        default="auto",
        help="The device that computes. metal is a Mac's GPU, and auto is the machine's own.",
    ),
    click.option("--ram", type=_SIZES, help="The machine's memory, like 128GiB or 64GiB,128GiB."),
    click.option("--memory", type=_SIZES, help="The budget, as for run.  [default: from --ram]"),
    click.option("--gpu-memory", type=_SIZES, help="A CUDA card's memory, or a Mac's wired limit."),
    click.option("--memory-bandwidth", type=RATE, help="The rate at which kernels read weights."),
    click.option("--tflops", type=_NUMBER, help="The TFLOP/s that matrix products reach."),
    click.option(
        "--host-time",
        type=_NUMBER,
        metavar="MS",
        help="The host's own time for each layer of a pass.",
    ),
    click.option(
        "--machines",
        type=click.IntRange(1, 256),
        default=1,
        help="How many such machines share the experts.",
    ),
    click.option(
        "--link-bandwidth",
        type=RATE,
        default="10Gb/s",
        show_default=True,
        help="The speed of the link between them.",
    ),
    click.option(
        "--link-latency",
        type=_NUMBER,
        metavar="MS",
        default="0.2",
        show_default=True,
        help="The latency of one hop on that link.",
    ),
    setting_flags("backend", "dtype"),
)

# These are the keyword arguments of `project`.
_work_options = group(
    click.option(
        "--for",
        "command",
        type=click.Choice(COMMANDS),
        default="run",
        show_default=True,
        help="The command to plan for, with its own defaults.",
    ),
    setting_flags("trunk", "pack", "cache", "predict", "prefill_rows", "context"),
    flag(
        SETTINGS["sequences"],
        default=None,
        help="Requests that decode together.  [default: 1; for batch, as many as it runs]",
    ),
    state_memory_flag,
    click.option(
        "--prompt-tokens",
        "prompt",
        type=counts(2**31),
        default="512",
        show_default=True,
        help="The length of the prompt.",
    ),
    click.option(
        "--max-new",
        type=_COUNT,
        metavar="N",
        default=256,
        show_default=True,
        help="The length of the reply.",
    ),
)


@click.command()
@click.argument("model")
@_machine_options
@_work_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@log_options
def command(
    model: str,
    drives: tuple[tuple[Drive, int | None], ...],
    drive_count: list[int] | None,
    presets: list[str] | None,
    device: str,
    ram: list[int] | None,
    memory: list[int] | None,
    gpu_memory: list[int] | None,
    memory_bandwidth: int | None,
    tflops: float | None,
    host_time: float | None,
    machines: int,
    link_bandwidth: int,
    link_latency: float,
    backend: str,
    dtype: str,
    as_json: bool,
    **work: Any,
) -> None:
    """Project memory use and speed, without the weights.

    MODEL is a folder, a config.json or a Hub id. A drive need not exist if it has a speed, as in
    --drive ssd1,limit=7GB/s. Other drives are taken as tuned, or else measured.

    Lists of machines, memory sizes, drive counts or prompts give a table of each combination.
    """
    family, has_weights = read_family(model), bool(stored_dtypes(model))
    capacities = {drive.path: size for drive, size in drives if size is not None}
    found_drives = find_drives(model, [drive for drive, _ in drives]).with_capacities(capacities)
    if drive_count and not found_drives.speeds:
        raise InputError(
            "--drive-count needs a drive to count: add one, like --drive a,limit=7GB/s"
        )
    given = {
        "bandwidth": memory_bandwidth,
        "flops": tflops and tflops * 1e12,
        "layer_s": host_time and host_time / 1e3,
    }
    link, setups = Link(link_bandwidth, link_latency / 1e3), {}
    for name in presets or [""]:
        setup = _machine(name, device, backend, dtype, found_drives)
        setups[name] = replace(
            setup,
            compute=with_given(setup.compute, **given),
            machines=machines,
            link=link,
            may_leave_card=choice.may_leave_card(setup.hardware, backend, dtype),
        )

    lists: dict[str, Any] = {"machine": list(setups), "ram": ram, "memory": memory}
    lists |= {"gpu_memory": gpu_memory, "drives": drive_count, "prompt": work["prompt"]}

    def plan(chosen: Mapping[str, Any]) -> Facts:
        values = {name: values[0] for name, values in lists.items() if values} | dict(chosen)
        setup, own = setups[values.pop("machine")], work | {"prompt": values.pop("prompt")}
        if "drives" in values:
            values["drives"] = setup.drives.first(values["drives"])
        return facts(family, outlook(family, replace(setup, **values), own), own, has_weights)

    if swept := {name: values for name, values in lists.items() if values and values[1:]}:
        points = _sweep(swept, plan)
        echo(json.dumps({"model": model, "sweep": points}) if as_json else text.sweep(points))
    else:
        found = plan({})
        echo(json.dumps({"model": model, **found}) if as_json else text.report(found))


def _machine(name: str, device: str, backend: str, dtype: str, drives: Drives) -> MachineSpec:
    if not name:
        hardware = machine.choose_backend(device, backend, dtype)
        usual = hardware.profile.usual_machine
        compute = own_compute(hardware) if device == "auto" else preset_compute(usual)
        return MachineSpec(hardware=hardware, compute=compute, drives=drives)
    preset = PRESETS[name]
    if device not in ("auto", preset.device):
        raise InputError(f"--machine {name} runs on {preset.device}: leave out --device {device}")
    compute = preset_compute(name)
    if backend == NATIVE.backend and compute.cpu:  # the same PC, without its card
        preset, compute = preset._replace(device=NATIVE.device, gpu_memory=None), compute.cpu
    hardware = machine.choose_backend(preset.device, backend, dtype)
    return MachineSpec(
        hardware=hardware._replace(integrated=preset.integrated),
        compute=compute,
        drives=drives,
        ram=preset.ram,
        gpu_memory=preset.gpu_memory,
    )


def _sweep(
    swept: Mapping[str, Sequence[object]], plan: Callable[[Mapping[str, Any]], Facts]
) -> list[Facts]:
    """A combination that is refused gets a row that says so, unless all of them are."""
    if (count := math.prod(map(len, swept.values()))) > _MOST_ROWS:
        raise InputError(f"the lists make {count:,} rows: give at most {_MOST_ROWS}")
    points: list[Facts] = []
    for combination in product(*swept.values()):
        values = dict(zip(swept, combination, strict=True))
        try:
            found = plan(values)
        except InputError as error:
            found = {"error": str(error)}
        points.append({"swept": values, **found})
    if all("error" in point for point in points):
        raise InputError(points[-1]["error"])
    return points
