"""`place`: stripe a model over drives, or move it when they change."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from deltafin_pipe import cluster
from deltafin_pipe.cli.options import DRIVE, Parsed, drive_option, group, log_options
from deltafin_pipe.cli.output import echo
from deltafin_pipe.cli.progress import progress_bar
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.units import format_rate, format_size, parse_size

if TYPE_CHECKING:
    from deltafin_pipe.stores.migration import PlaceResult
    from deltafin_pipe.stores.planning import PlaceOptions

_ALL = 2**62

# The first four are the fields of PlaceOptions.
plan_options = group(
    click.option(
        "--copies", type=click.IntRange(1), help="How many drives hold each byte.  [default: 1]"
    ),
    click.option(
        "--spare",
        type=Parsed("size", lambda text: _ALL if text.lower() == "all" else parse_size(text)),
        metavar="SIZE|all",
        help="Room on each drive for extra copies of the most used experts.  [default: 0]",
    ),
    click.option(
        "--whole-experts/--striped",
        default=None,
        help="Keep each expert on one drive, which is slower.  [default: striped]",
    ),
    click.option(
        "--replan",
        is_flag=True,
        help="Measure the drives again, and read the usage record again. In a cluster, each rank "
        "deletes the experts that are not in its new share.",
    ),
    click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing."),
    click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON."),
    log_options,
)


@click.command()
@click.argument("model", required=False)
@drive_option
@click.option("--add", type=DRIVE, multiple=True, help="Add this drive to the model's drives.")
@click.option(
    "--retire",
    type=DRIVE,
    multiple=True,
    help="Move the model off this drive, then delete its store.",
)
@click.option(
    "--from", "sources", type=DRIVE, multiple=True, help="Another folder with files of MODEL."
)
@click.option("--forget", is_flag=True, help="Forget MODEL's drives, and keep its stores.")
@plan_options
def command(
    model: str | None,
    drives: tuple[Drive, ...],
    add: tuple[Drive, ...],
    retire: tuple[Drive, ...],
    sources: tuple[Drive, ...],
    forget: bool,
    dry_run: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Stripe a model over drives, by their speed.

    MODEL is a checkpoint, a Deltafin installation or a model that is already placed. It is never
    changed. If this is interrupted, run it again. Options that are left out stay as they were.
    """
    from deltafin_pipe.checkpoint import known
    from deltafin_pipe.stores.placing import place

    if forget:
        if model is None or drives or add or retire or dry_run:
            raise click.UsageError("--forget takes MODEL and nothing else")
        if not known.forget(model):
            raise InputError(f"no drives are remembered for {model}: check the name")
        return
    outcome = place(
        model,
        drives,
        planning_options(options),
        add=add,
        retire=[drive.path for drive in retire],
        sources=[drive.path for drive in sources],
        dry_run=dry_run,
        stage=partial(progress_bar, in_bytes=True),
    )
    show(outcome, dry_run, as_json)


def planning_options(options: dict[str, Any]) -> "PlaceOptions":
    """The options for planning a placement. In a cluster, each rank writes only its share."""
    from deltafin_pipe.stores.planning import PlaceOptions

    if not (members := cluster.group()):
        return PlaceOptions(**options)
    from deltafin_pipe.cluster.placing import agree_on_share

    return PlaceOptions(
        **options, experts=partial(agree_on_share, members, replan=options["replan"])
    )


def show(outcome: "PlaceResult", dry_run: bool, as_json: bool) -> None:
    from deltafin_pipe.readers.store.manifest import WHOLE
    from deltafin_pipe.util.durable import free_bytes

    plan = outcome.plan
    drives: list[dict[str, Any]] = [
        {
            "path": member.path,
            "rate": member.rate or None,
            "share": member.share / WHOLE,
            "extra_experts": member.spare,
            "bytes": size,
            "bytes_to_write" if dry_run else "bytes_written": lacked,
            "bytes_free": free_bytes(Path(member.path)),
        }
        for member, size, lacked in zip(plan.members, outcome.sizes, outcome.to_write, strict=True)
    ]
    if as_json:
        facts = {"copies": plan.copies, "whole_experts": plan.whole_experts, "drives": drives}
        facts["experts"] = plan.experts
        echo(json.dumps({"model": outcome.name, "dry_run": dry_run, **facts}))
        return
    rows = [["Drive", "Speed", "Share", "Extra", "Store", "To write" if dry_run else "Written"]]
    rows[0].append("Free")
    for path, rate, share, extra, *sizes in (drive.values() for drive in drives):
        speed = format_rate(rate) if rate else "-"
        rows.append([path, speed, f"{share:.1%}", f"{extra:,}", *map(format_size, sizes)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for path, *cells in rows:
        echo("  ".join([path.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
    copies = "one copy" if plan.copies == 1 else f"{plan.copies} copies"
    form = "whole experts" if plan.whole_experts else "striped"
    if plan.experts is not None:
        form += f", {len(plan.experts)} of each layer's experts"
    state = "would be placed" if dry_run else "is placed"
    echo(f"{outcome.name} {state}: {copies}, {form}.")
