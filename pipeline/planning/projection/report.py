"""A projection for programs and for people, always with what it assumes."""

from collections.abc import Sequence
from typing import Any

from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.planning.projection import routing
from deltafin_pipe.planning.projection.machine import Speed
from deltafin_pipe.planning.projection.speed import Cost, Projection, Target
from deltafin_pipe.readers.util.units import format_size

_PARTS = {
    "processes": "Processes",
    "state": "Sequence state",
    "working": "Working space",
    "ring": "Ring",
    "trunk": "Trunk",
    "cache": "Expert cache",
}


def facts(
    family: Family,
    target: Target,
    speeds: Sequence[Speed],
    result: Projection,
    *,
    trunk: str,
    prompt: int,
    sequences: int,
) -> dict[str, Any]:
    layout, memory = family.layout, result.memory
    return {
        "projected": True,
        "family": family.name,
        "trunk": trunk,
        "weight_bytes": layout.trunk_bytes + layout.expert_slabs * layout.expert_bytes,
        **target.hardware._asdict(),
        "machines": target.machines,
        "drives": [
            {"path": str(d.path) if d.path.exists() else d.path.name, "rate": rate, "source": how}
            for d, rate, how in speeds
        ],
        "memory": {
            "budget": memory.budget,
            "parts": memory.parts,
            "trunk_streamed": memory.streamed_bytes,
            "gpu_memory": memory.card,
            "cached_experts": memory.cache_slots + memory.frames,
            "context": memory.context,
        },
        "decode": {
            "sequences": sequences,
            "tok_s": result.tok_s,
            "bytes_per_token": round(result.bytes_per_token),
            "hit_rate": result.hit_rate,
            "step": result.step._asdict(),
        },
        "prefill": {
            "tokens": prompt,
            "ttft_s": result.ttft_s,
            "bytes_read": round(result.prefill.nbytes),
            "passes": result.passes,
            "rows_per_pass": memory.rows_per_pass,
            **result.prefill._asdict(),
        },
        "load_s": result.load_s,
        "assumptions": _assumptions(target, result, trunk),
    }


def lines(found: dict[str, Any]) -> list[str]:
    """Of `facts`."""
    memory, decode, prefill = found["memory"], found["decode"], found["prefill"]
    machines = f"each of {found['machines']} machines" if found["machines"] > 1 else "one machine"
    text = [
        f"{found['family']}, {format_size(found['weight_bytes'])} as published, with the "
        f"{found['trunk']} trunk, on {machines}: {found['backend']}, {found['device']}, "
        f"{found['dtype']}",
        *_memory_lines(memory, decode["sequences"]),
    ]
    if found["drives"]:
        text += ["", f"Drives: {_rate(sum(drive['rate'] for drive in found['drives']))} together"]
        text += [
            _row(d["source"].capitalize(), _rate(d["rate"]), d["path"]) for d in found["drives"]
        ]

    step, count = Cost(**decode["step"]), decode["sequences"]
    trunk = f", {format_size(step.trunk_bytes / count)} of it trunk" if step.trunk_bytes else ""
    passes = "1 pass" if prefill["passes"] == 1 else f"{prefill['passes']:,} passes"
    text += [
        "",
        "Projected, not measured",
        _row(
            "Read per token",
            format_size(decode["bytes_per_token"]),
            f"{decode['hit_rate']:.0%} cache hits{trunk}",
        ),
        _row(
            "Read in prefill",
            format_size(prefill["bytes_read"]),
            f"{prefill['tokens']:,} tokens in {passes}",
        ),
    ]
    if not found["drives"]:
        text.append("  For speeds, name the drives, like --drive ssd1,limit=7GB/s")
    else:
        text += [
            _decode_row(decode["tok_s"], count, step),
            _row("First token", _seconds(prefill["ttft_s"]), _spent(prefill)),
            _row("Loading", _seconds(found["load_s"]), "once, before that"),
        ]
    return [*text, "", "Assumptions", *(f"  - {line}" for line in found["assumptions"])]


def _memory_lines(memory: dict[str, Any], sequences: int) -> list[str]:
    pools = {"Memory": {"budget": memory["budget"], **memory["parts"]}}
    if memory["gpu_memory"]:
        pools = {"Host memory": pools["Memory"], "GPU memory": memory["gpu_memory"]}
    notes = {
        "state": f"{sequences} x {memory['context']:,} tokens",
        "cache": f"{memory['cached_experts']:,} experts"
        + (" in all" if memory["gpu_memory"] else ""),
    }
    text = []
    for name, parts in pools.items():
        text += ["", f"{name}: a budget of {format_size(parts['budget'])}"]
        for part, label in _PARTS.items():
            if size := parts.get(part):
                text.append(_row(label, format_size(size), notes.get(part, "")))
    if memory["trunk_streamed"]:
        size = format_size(memory["trunk_streamed"])
        text.append(f"  {size} of the trunk does not fit, and is read on every pass.")
    return text


def _decode_row(tok_s: float | None, sequences: int, step: Cost) -> str:
    if tok_s is None:
        return _row("Decode", "-", "nothing is read, so compute decides: give --memory-bandwidth")
    notes = [f"{tok_s / sequences:.2f} for each of {sequences} sequences"] if sequences > 1 else []
    notes += filter(None, [_spent(step._asdict())])
    return _row("Decode", f"{tok_s:.2f} tok/s", "; ".join(notes))


def _spent(cost: dict[str, Any]) -> str:
    names = {"read_s": "reads", "compute_s": "compute", "link_s": "link"}
    parts = [f"{name} {_seconds(cost[key])}" for key, name in names.items() if cost[key]]
    return ", ".join(parts) if cost["compute_s"] or cost["link_s"] else ""


def _row(label: str, value: str, note: str) -> str:
    return f"  {label:<16}{value:>11}  {note}".rstrip()


def _rate(rate: float) -> str:
    return f"{format_size(rate)}/s"


def _seconds(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"


def _assumptions(target: Target, result: Projection, trunk: str) -> list[str]:
    bandwidth, flops = target.compute
    given = [_rate(bandwidth)] if bandwidth else []
    given += [f"{flops / 1e12:g} TFLOP/s"] if flops else []
    said = [
        f"Compute is the matrix products at {' and '.join(given)}; only prefill overlaps it."
        if given
        else "Reads alone: compute takes no time (see --memory-bandwidth and --tflops).",
        f"Routing is as skewed as published K3 figures: one token's worth of experts gets "
        f"{routing.FAVOURED:.0%} of uses.",
    ]
    if len(target.rates) > 1:
        said.append("The drives' speeds add up, as with stripes from `place` or `pull`.")
    if 0 < result.hit_rate < 1:
        said.append("The cache is warm, and holds the most used experts of each layer.")
    if target.hardware.device == "metal" and not target.hardware.device_bytes:
        said.append("Metal may use the whole budget. For a Mac's real share, give --ram instead.")
    elif target.hardware.device == "metal" and target.budget > (target.hardware.device_bytes or 0):
        said.append("The budget is more than Metal may use: a run needs a raised wired limit.")
    if target.hardware.device == "cuda":
        said.append("Copies from host memory to the GPU take no time.")
    if target.machines > 1:
        said += [
            "Like machines own equal shares of the experts; a layer waits for the busiest.",
            f"Outputs cross the link once a layer, at {_rate(target.link.bandwidth)} and "
            f"{target.link.latency * 1e3:g} ms a hop.",
        ]
    if trunk == "int8":
        said.append("The int8 trunk is lossy: this is not exactly the published model.")
    return said
