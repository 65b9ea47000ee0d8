"""`deltafin-pipe serve`."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from typing import Any

import click

from deltafin_pipe.cli.live import show_status
from deltafin_pipe.cli.opening import open_engine
from deltafin_pipe.cli.options import FloatRange, Parsed
from deltafin_pipe.cli.output import notice
from deltafin_pipe.cli.progress import progress_bar
from deltafin_pipe.cli.serving import serving_options, take_defaults
from deltafin_pipe.engine.engine import Engine
from deltafin_pipe.planning.memory.workload import MOST_SEQUENCES
from deltafin_pipe.serving.access import KEY_VARIABLE, plan_access
from deltafin_pipe.serving.model import ServedModel
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.trace import tagged_trace
from deltafin_pipe.util.units import parse_size

_MOST_SEQUENCES = MOST_SEQUENCES["serve"]
_TEXT_REQUEST = 16_000_000
_IMAGE_REQUEST = 64_000_000  # clients send all of a conversation's images with every turn


def _parse_request_bytes(text: str) -> int:
    """The option's name gives the unit, so a bare number of any size counts bytes."""
    if not (size := parse_size(f"{text}B" if text.isdigit() else text)):
        raise InputError("0 would refuse every request: give a size like 16MB")
    return size


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="The port to listen on. 0 picks a free one.",
)
@click.option("--api-key", envvar=KEY_VARIABLE, show_envvar=True, help="Require this key.")
@click.option("--allow-no-key", is_flag=True, help="Listen beyond loopback without a key.")
@click.option(
    "--allow-host", multiple=True, metavar="NAME", help="Also answer requests for this host name."
)
@click.option(
    "--allow-origin", multiple=True, metavar="URL", help="Let this site's pages use the server."
)
@click.option(
    "--queue",
    type=click.IntRange(0, 1024),
    default=64,
    show_default=True,
    help="How many requests may wait. The next gets status 429.",
)
@click.option(
    "--max-request-bytes",
    type=Parsed("size", _parse_request_bytes),
    help="The size of the largest request. A larger one gets status 413.  "
    "[default: 16MB, or 64MB if the model takes images]",
)
@click.option(
    "--keep-alive",
    type=FloatRange(0.01, 86400),
    default=10.0,
    metavar="SECONDS",
    help="Keep a waiting response alive by sending something this often.  [default: 10]",
)
@click.option("--stats", is_flag=True, help="Show the live status, or log it without a terminal.")
@serving_options(_MOST_SEQUENCES)
def command(
    host: str,
    port: int,
    api_key: str | None,
    allow_no_key: bool,
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
    queue: int,
    max_request_bytes: int | None,
    keep_alive: float,
    stats: bool,
    sequences: int | None,
    model_name: str | None,
    **options: Any,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a web page with a chat and a monitor.

    Concurrent requests share every read. MODEL is a folder or a Hugging Face id. The sampling
    options are for requests that give none.
    """
    from deltafin_pipe.serving.app import HttpSettings
    from deltafin_pipe.serving.listening import Server, listen, resolve, root_url
    from deltafin_pipe.serving.service import Service

    address = resolve(host, port)
    settings = HttpSettings(
        access=plan_access(host, address.place[0], api_key, allow_no_key, allow_host, allow_origin),
        defaults=take_defaults(options),
        max_request_bytes=max_request_bytes or _TEXT_REQUEST,
        keep_alive_s=keep_alive,
    )
    with listen(address) as listener, open_engine(**options) as engine:
        served = ServedModel(engine, model_name)
        if served.core.takes_images and not max_request_bytes:
            settings = replace(settings, max_request_bytes=_IMAGE_REQUEST)
        with progress_bar("loading", in_bytes=True) as report:
            served.load(sequences, _MOST_SEQUENCES, report)

        restarts = count(1)

        def reload() -> ServedModel:
            changed: dict[str, Any] = {}
            if options["trace"]:  # keep the previous trace, which may show why the engine stopped
                changed["trace"] = tagged_trace(options["trace"], f"restart{next(restarts)}")
            again = ServedModel(Engine(**options | changed), served.name)
            again.load(sequences, _MOST_SEQUENCES)
            return again

        ready = (
            f"Serving {served.name} at {root_url(listener)}v1 "
            f"({served.sequences} at once, {served.context:,} tokens each). "
            f"Chat and monitor: {root_url(listener)}"
        )
        service = Service(served, reload, queue)
        with ExitStack() as shown:

            def announce() -> None:
                notice(ready)
                if stats:
                    shown.enter_context(show_status(lambda: service.served.core.status()))

            Server(service, settings, announce).run_until_stopped(listener)
