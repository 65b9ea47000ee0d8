"""`pull`: download a model from the Hub straight into stores."""

from functools import partial
from typing import Any

import click

from deltafin_pipe.cli.options import drive_option
from deltafin_pipe.cli.place import plan_options, planning_options, show
from deltafin_pipe.cli.progress import progress_bar
from deltafin_pipe.readers.drives import Drive


@click.command()
@click.argument("repo")
@drive_option
@click.option("--revision", help="A branch, tag or commit.  [default: the stores', or else main]")
@click.option(
    "--check-share/--no-check-share",
    default=True,
    help="In a cluster, check this rank's share against the Hub's hashes. Those are of whole "
    "shards, so the other ranks' experts are downloaded too, and discarded.",
)
@plan_options
def command(
    repo: str,
    drives: tuple[Drive, ...],
    revision: str | None,
    check_share: bool,
    dry_run: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Download a model from the Hub, striped over drives.

    No disk gets a second copy. If this is interrupted, run it again. HF_TOKEN and HF_ENDPOINT
    apply as usual.
    """
    from deltafin_pipe.stores.pulling import pull

    stage = partial(progress_bar, in_bytes=True)
    outcome = pull(
        repo,
        drives,
        planning_options(options),
        revision=revision,
        dry_run=dry_run,
        check_share=check_share,
        stage=stage,
    )
    show(outcome, dry_run, as_json)
