"""A projection's facts for people: one in full, or a sweep of them in a table."""

from collections.abc import Sequence
from itertools import starmap

from numpy import format_float_positional

from deltafin_pipe.planning.projection.cost import Balance
from deltafin_pipe.planning.projection.facts import Facts
from deltafin_pipe.planning.projection.outlook import WORTHWHILE
from deltafin_pipe.util.tables import table
from deltafin_pipe.util.units import format_count, format_rate, format_size

_PARTS = {
    "processes": "Processes",
    "state": "Sequence state",
    "kept_state": "Prefix cache",
    "working": "Working space",
    "ring": "Ring",
    "trunk": "Trunk",
    "cache": "Expert cache",
}
_PROJECTED = "Projected, not measured"
_NO_DRIVES = "For speeds, name the drives, like --drive ssd1,limit=7GB/s"


def report(found: Facts) -> str:
    sections = [
        [_title([found]), *_why_native([found])],
        *_memory(found["memory"]),
        _loans(found),
        _drives(found),
        _speeds(found),
        _changes(found),
        _assumptions([found]),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _title(plans: Sequence[Facts]) -> str:
    found, backends = plans[0], set(map(_backend, plans))
    machines = f"each of {found['machines']} machines" if found["machines"] > 1 else "one machine"
    return (
        f"{found['family']}, {format_size(found['weight_bytes'])} as published, with the "
        f"{found['trunk']} trunk, for `{found['command']}` on {machines}"
    ) + (f": {_backend(found)}" if len(backends) == 1 else "")


def _why_native(plans: Sequence[Facts]) -> list[str]:
    """Of several plans, the first that leaves a card unused stands for the rest."""
    for found in plans:
        if why := found["why_native"]:
            row = ", ".join(starmap(_swept, found.get("swept", {}).items()))
            return [f"{f'With {row}, a' if row else 'A'} run would be {why}."]
    return []


def _backend(found: Facts) -> str:
    return f"{found['backend']}, {found['device']}, {found['dtype']}"


def _memory(memory: Facts) -> list[list[str]]:
    pools = {"Memory": {"budget": memory["budget"], **memory["parts"]}}
    if memory["gpu_memory"]:
        pools = {"Host memory": pools["Memory"], "GPU memory": memory["gpu_memory"]}
    notes = {
        "state": "for one short request",
        "cache": f"{memory['cached_experts']:,} experts"
        + (" in all" if memory["gpu_memory"] else ""),
    }
    sections = [
        [f"{name}: a budget of {format_size(parts['budget'])}"]
        + [
            _row(label, format_size(parts[part]), notes.get(part, ""))
            for part, label in _PARTS.items()
            if parts.get(part)
        ]
        for name, parts in pools.items()
    ]
    if size := memory["trunk_packed"]:
        sections[-1].append(
            f"  Trunk matrices that took {format_size(size)} are packed smaller, with no loss."
        )
    if size := memory["trunk_streamed"]:
        sections[-1].append(
            f"  {format_size(size)} of the trunk does not fit, and is read on every pass."
        )
    return sections


def _loans(found: Facts) -> list[str]:
    memory, count = found["memory"], found["decode"]["sequences"]
    limits = f"up to {memory['context']:,} tokens, {memory['sequences']} at once"
    if size := memory["prefix_cache_limit"]:
        limits += f", and a prefix cache of up to {format_size(size)}"
    lines = [f"Requests borrow from the expert cache: {limits}"]
    for label, loan in (
        ("In the prefill", found["prefill"]["memory"]),
        ("In decode" + f", {count}" * (count > 1), found["decode"]["memory"]),
    ):
        notes = [f"{format_size(loan['cache'])} of expert cache is left"]
        if size := loan["prefix_cache"]:
            notes.append(f"beside {format_size(size)} of prefix cache")
        if size := loan["trunk_streamed"] - memory["trunk_streamed"]:
            notes.append(f"and {format_size(size)} of the trunk gives way")
        lines.append(_row(label, format_size(loan["requests"]), ", ".join(notes)))
    if images := found["images"]:
        note = f"for 1920 × 1080, which is {images['tokens']:,} tokens"
        read = f"{format_size(images['bytes_read'])} is read for each image"
        note += f"; {read if images['fits'] else 'that does not fit, so use --image-tokens'}"
        lines.append(_row("Vision tower", format_size(images["working"]), note))
    return lines


def _drives(found: Facts) -> list[str]:
    if not found["drives"]:
        return []
    lines = [f"Drives: {format_rate(sum(drive['rate'] for drive in found['drives']))} together"]
    for drive in found["drives"]:
        note = f"{drive['path']}: its stripe needs {format_size(drive['room'])}"
        if drive["capacity"] is not None:
            note += f" of its {format_size(drive['capacity'])}"
        elif drive["free"] is not None and drive["free"] < drive["room"]:
            note += f", and only {format_size(drive['free'])} is free"
        lines.append(_row(drive["source"].capitalize(), format_rate(drive["rate"]), note))
    if (balance := Balance(**found["placement"] or {})).poor:
        lines.append(
            f"  As the model lies on them, decode can use {balance.decode:.0%} of that. "
            "`place --replan` stripes it by these speeds."
        )
    return lines


def _speeds(found: Facts) -> list[str]:
    decode, prefill = found["decode"], found["prefill"]
    step, count = decode["step"], decode["sequences"]
    notes = [f"{decode['hit_rate']:.0%} cache hits"]
    if step["trunk_bytes"]:
        notes.append(f"{format_size(step['trunk_bytes'] / count)} of it trunk")
    notes.append("with prediction" if decode["predict"] else "no prediction")
    passes = format_count(prefill["passes"], "pass", "passes")
    lines = [
        _PROJECTED,
        _row("Read per token", format_size(decode["bytes_per_token"]), ", ".join(notes)),
        _row(
            "Read in prefill",
            format_size(prefill["bytes_read"]),
            f"{prefill['tokens']:,} tokens in {passes}",
        ),
    ]
    if not found["drives"]:
        return [*lines, f"  {_NO_DRIVES}"]
    each = f"{_tok_s(decode['tok_s'] / count)} for each of {count} sequences; " if count > 1 else ""
    return [
        *lines,
        _row("Decode", f"{_tok_s(decode['tok_s'])} tok/s", each + _busy(step)),
        _row("First token", _seconds(prefill["ttft_s"]), _busy(prefill)),
        _row("Loading", _seconds(found["load_s"]), "once, before that"),
        f"  Bottleneck: {step['bottleneck']} in decode, {prefill['bottleneck']} in prefill.",
    ]


def _busy(cost: Facts) -> str:
    return ", ".join(f"{name} {_seconds(seconds)}" for name, seconds in cost["busy_s"].items())


def _changes(found: Facts) -> list[str]:
    rows = [
        f"  {_tok_s(change['tok_s']):>10} tok/s{_seconds(change['ttft_s']):>11}  {change['change']}"
        for change in found["changes"]
    ]
    return (
        ["Decode and first token after one change, the largest gain first", *rows] if rows else []
    )


def _assumptions(plans: Sequence[Facts]) -> list[str]:
    said = dict.fromkeys(line for found in plans for line in found["assumptions"])
    return ["Assumptions", *(f"  - {line}" for line in said)]


def sweep(points: Sequence[Facts]) -> str:
    """Each point has the values that were `swept`, and a plan's facts or an `error`."""
    plans = [point for point in points if "error" not in point]
    titles = {"ram": "RAM", "memory": "Budget", "gpu_memory": "GPU memory", "drives": "Drives"}
    titles |= {"machine": "Machine", "prompt": "Prompt"}
    header = [titles[name] for name in points[0]["swept"]]
    mixed = len(set(map(_backend, plans))) > 1
    header += ["Runs on"] * mixed
    header += ["Passes", "Trunk read", "Cache hits"]
    if with_drives := bool(plans[0]["drives"]):
        header += ["Decode, tok/s", "First token", "Most room on a drive"]
        header += ["Decode bottleneck", "Gains most"]
    rows = []
    for point in points:
        row = [_swept(name, value) for name, value in point["swept"].items()]
        if "error" in point:
            row.append("does not fit")
        else:
            row += [point["device"]] * mixed + _sweep_cells(point)
        rows.append(row + ["-"] * (len(header) - len(row)))
    refusals = [point["error"] for point in points if "error" in point]
    # The two ends of a list may be refused for opposite reasons.
    notes = [f"Does not fit: {error}." for error in dict.fromkeys(refusals[:1] + refusals[-1:])]
    notes += [] if with_drives else [_NO_DRIVES]
    sections = [_title(plans), _PROJECTED, table(header, rows), *_why_native(plans), *notes]
    return "\n\n".join([*sections, "\n".join(_assumptions(plans))])


def _swept(name: str, value: int | str) -> str:
    if isinstance(value, str):
        return value
    if name in ("drives", "prompt"):
        return f"{value:,}"
    return format_size(value) if value % 2**30 else f"{value // 2**30} GiB"


def _sweep_cells(found: Facts) -> list[str]:
    decode = found["decode"]
    streamed = format_size(decode["memory"]["trunk_streamed"])
    cells = [f"{found['prefill']['passes']:,}", streamed, f"{decode['hit_rate']:.0%}"]
    if not found["drives"]:
        return cells
    return [
        *cells,
        _tok_s(decode["tok_s"]),
        _seconds(found["prefill"]["ttft_s"]),
        format_size(max(drive["room"] for drive in found["drives"])),
        decode["step"]["bottleneck"],
        _best_change(found),
    ]


def _best_change(found: Facts) -> str:
    if not found["changes"]:
        return "-"
    best = found["changes"][0]
    speeds_decode = best["tok_s"] > WORTHWHILE * found["decode"]["tok_s"]
    return f"{best['change']}{'' if speeds_decode else ' (first token only)'}"


def _row(label: str, value: str, note: str) -> str:
    return f"  {label:<16}{value:>11}  {note}".rstrip()


def _tok_s(speed: float) -> str:
    if speed < 0.05:
        return _significant(speed, 2)
    return f"{speed:,.0f}" if speed >= 99.995 else f"{speed:.2f}"


def _seconds(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 99.95 else f"{_significant(seconds, 3)} s"


def _significant(value: float, digits: int) -> str:
    return format_float_positional(value, digits, fractional=False, trim="-")
