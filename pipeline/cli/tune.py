"""`tune`: find the reader count and read size that suit each drive."""

import json
from pathlib import Path

import click

from deltafin_pipe.cli.options import FloatRange, Parsed, counts, drive_option, log_options
from deltafin_pipe.cli.output import echo
from deltafin_pipe.cli.progress import progress_bar
from deltafin_pipe.readers.drives import DEFAULT_READERS, MAX_READERS, Drive
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.logs import log


def _sizes(text: str) -> list[int | None]:
    from deltafin_pipe.planning.tuning_file import parse_read_size

    try:
        return [parse_read_size(part) for part in text.split(",")]
    except InputError:
        raise InputError(
            f"{text!r} is not a list of sizes of 16KiB or more: write it like whole,1MiB"
        ) from None


@click.command()
@click.argument("model", required=False)
@drive_option
@click.option(
    "--readers",
    type=counts(MAX_READERS),
    default="1,2,4,8,16,32",
    show_default=True,
    help=f"The reader counts to try, beside the default of {DEFAULT_READERS}.",
)
@click.option(
    "--read-sizes",
    type=Parsed("sizes", _sizes),
    default="whole,4MiB,1MiB,256KiB",
    show_default=True,
    help="The limits to try on the size of one read. whole sets none.",
)
@click.option(
    "--seconds",
    type=FloatRange(0.01, 600),
    default=0.5,
    show_default=True,
    help="The length of each measurement.",
)
@click.option(
    "--rounds",
    type=click.IntRange(1, 99),
    default=3,
    show_default=True,
    help="How often to measure each setting that is near the best.",
)
@click.option("--dry-run", is_flag=True, help="Measure, and save nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@log_options
def command(
    model: str | None,
    drives: tuple[Drive, ...],
    readers: list[int],
    read_sizes: list[int | None],
    seconds: float,
    rounds: int,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Find and save the best reader count and read size for each drive.

    It reads the model's own experts, past the page cache, and takes about a minute a drive. Later
    runs use the saved file, unless --drive has readers= or read_size=.
    """
    from deltafin_pipe.checkpoint.local_model import open_local_model
    from deltafin_pipe.planning import tuning_file
    from deltafin_pipe.planning.measuring.meter import DriveMeter
    from deltafin_pipe.tools.tuning import report, sweep

    if not dry_run:
        tuning_file.load()  # a bad file should stop us before the sweep, not after
    if not (opened := open_local_model(model, drives)):
        raise InputError("tune reads a model's own files: give MODEL, or drives that hold one")
    meter, tuned = DriveMeter(opened, seconds), opened.drives
    largest = meter.largest_reads()
    for number, drive in enumerate(tuned):
        if number not in largest:
            log.warning(f"{drive.path} holds no experts, so it is not tuned")
    grids = {n: sweep.grid(tuned[n], size, readers, read_sizes) for n, size in largest.items()}
    with progress_bar("Tuning") as progress:
        results = sweep.sweep(meter, grids, rounds, progress)

    if not as_json:
        echo(report.text(tuned, results))
    file: Path | None = None
    if not dry_run:
        for drive in (tuned[number] for number in results if tuned[number].limit):
            log.warning(f"{drive.path} has a limit=, so nothing is saved for it")
        if found := report.to_save(tuned, results):
            file = tuning_file.save(found)
    if as_json:
        facts = report.facts(tuned, results)
        echo(json.dumps({"model": opened.name, "file": file and str(file), **facts}))
    elif file:
        echo(f"Saved in {file}")
