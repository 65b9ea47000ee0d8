"""The live status for `--stats`: a panel on a terminal, and otherwise periodic lines."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from deltafin_pipe.cli.footer import Footer, Line
from deltafin_pipe.engine.status import DriveStatus, RequestStatus, Status
from deltafin_pipe.util.logs import log
from deltafin_pipe.util.units import (
    format_count,
    format_duration,
    format_number,
    format_rate,
    format_share,
    format_size,
)

_LOG_S, _LOOK_S = 10.0, 1.0
_MOST_REQUESTS = 4
_BAR, _LONGEST_NAME = 10, 20
_COLORS = {"slow": "yellow", "failing": "red", "absent": "red"}


@contextmanager
def show_status(
    read: Callable[[], Status] | None, more_lines: Callable[[], Sequence[Line]] | None = None
) -> Iterator[Footer]:
    """Shows no status without `read`. Text that is written meanwhile goes through the footer."""

    def lines() -> list[Line]:
        return [*(more_lines() if more_lines else ()), *(panel(read()) if read else ())]

    on_terminal, done = sys.stderr.isatty() and not log.settings.json, threading.Event()
    if read and not on_terminal:
        threading.Thread(target=_keep_log, args=(read, done), daemon=True).start()
    try:
        with Footer(lines if on_terminal and (read or more_lines) else None) as footer:
            yield footer
    finally:
        done.set()


def panel(status: Status) -> list[Line]:
    drives, requests, memory = status.drives, status.requests, status.memory
    width = min(_LONGEST_NAME, max(len("drive"), *(len(drive.name) for drive in drives)))
    scale = max(max(drive.rate, drive.best_speed or 0) for drive in drives)
    kept = ", ".join(f"{part} {format_size(memory[part])}" for part in ("trunk", "cache"))
    spent = "-"
    if shares := status.time:
        spent = (
            f"{shares.compute:.0%} computing, {shares.experts:.0%} waiting for experts, "
            f"{shares.trunk:.0%} for the trunk"
        )
    lines = [
        Line(f"Bottleneck: {status.bottleneck}" if status.time else status.bottleneck, "cyan"),
        Line(f"{_summary(status)}; in memory: {kept}"),
        Line(f"time: {spent}"),
        Line(f"{'drive':{width}} {'rate':>{_BAR + 11}}  busy  latency  last  readers  health"),
        *(Line(_drive_row(drive, width, scale), _COLORS.get(drive.health)) for drive in drives),
        *(Line(f"{_bar(each.progress)} {_describe(each)}") for each in requests[:_MOST_REQUESTS]),
    ]
    if len(requests) > _MOST_REQUESTS:
        lines.append(Line(f"and {format_count(len(requests) - _MOST_REQUESTS, 'more request')}"))
    return lines


def log_line(status: Status) -> str:
    drives = (
        f"{drive.name} {format_rate(drive.rate)}, {drive.busy:.0%} busy"
        + ("" if drive.health == "ok" else f", {drive.health}")
        for drive in status.drives
    )
    requests = [_describe(request) for request in status.requests[:1]]
    if len(status.requests) > 1:
        requests.append(format_count(len(status.requests) - 1, "more request"))
    return " | ".join([_summary(status), *drives, *requests, f"bottleneck: {status.bottleneck}"])


def _keep_log(read: Callable[[], Status], done: threading.Event) -> None:
    """A line every ten seconds while there is work, and at once when a drive's health changes."""
    due = time.monotonic() + _LOG_S
    unwell: list[tuple[str, str]] = []
    while not done.wait(_LOOK_S):
        status, before = read(), unwell
        unwell = [(drive.path, drive.health) for drive in status.drives if drive.health != "ok"]
        if unwell != before or (status.requests and time.monotonic() >= due):
            due = time.monotonic() + _LOG_S
            log.report(log_line(status), status=asdict(status))


def _summary(status: Status) -> str:
    return (
        f"{format_number(status.tokens_per_second)} tok/s, "
        f"cache hits {format_share(status.cache_hits)}, recall {format_share(status.recall)}"
    )


def _drive_row(drive: DriveStatus, width: int, scale: float) -> str:
    latency = "-" if drive.latency_s is None else f"{drive.latency_s * 1e3:.1f} ms"
    return (
        f"{drive.name[-width:]:{width}} {_bar(drive.rate / scale if scale else 0)} "
        f"{format_rate(drive.rate):>10} {drive.busy:5.0%} {latency:>8} "
        f"{format_share(drive.finished_last):>5} {drive.readers:8}  {drive.health}"
    )


def _describe(request: RequestStatus) -> str:
    left = "" if request.seconds_left is None else format_duration(request.seconds_left)
    if request.phase == "queued":
        return f"queued for {format_duration(request.seconds)}"
    if request.phase == "prefill":
        rows = request.prompt_tokens - request.cached_tokens
        return f"prefill {request.progress:.0%} of {rows:,} tokens" + (left and f", {left} left")
    made = f"decode {request.generated_tokens:,} of up to {request.max_tokens:,} tokens"
    return made + (left and f", at most {left} left")


def _bar(share: float) -> str:
    return ("█" * round(share * _BAR)).ljust(_BAR, "·")
