"""A projection as `plan --json` prints it, always with what it assumes."""

from collections.abc import Mapping
from typing import Any

from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.planning.memory.loans import Loan
from deltafin_pipe.planning.memory.plan import MemoryPlan
from deltafin_pipe.planning.projection import routing
from deltafin_pipe.planning.projection.cost import Cost
from deltafin_pipe.planning.projection.outlook import Outlook, bottleneck, spent
from deltafin_pipe.util.durable import free_bytes
from deltafin_pipe.util.units import format_rate

Facts = dict[str, Any]


def facts(family: Family, found: Outlook, work: Mapping[str, Any], has_weights: bool) -> Facts:
    setup, target, result, changes, why_native = found
    layout, memory, compute = family.layout, result.memory, target.compute
    rooms = setup.drives.rooms(layout, target.machines)
    unplaced = setup.drives.balance is None
    return {
        "projected": True,
        "family": family.name,
        "command": work["command"],
        "trunk": work["trunk"],
        "weight_bytes": family.published_bytes,
        **target.hardware._asdict(),
        "why_native": why_native,
        "machines": target.machines,
        "compute": {
            name: getattr(compute, name) for name in ("source", "bandwidth", "flops", "layer_s")
        },
        "drives": [
            {
                "path": str(drive.path) if drive.path.exists() else drive.path.name,
                "rate": rate,
                "source": source,
                "room": room,
                "capacity": capacity,
                "free": free_bytes(drive.path) if unplaced and drive.path.is_dir() else None,
            }
            for (drive, rate, source, capacity), room in zip(
                setup.drives.speeds, rooms, strict=True
            )
        ],
        "placement": setup.drives.balance and setup.drives.balance._asdict(),
        "memory": {
            "budget": memory.budget,
            "parts": memory.parts,
            "trunk_streamed": memory.streamed_bytes,
            "trunk_packed": sum(layout.trunk[name].form.nbytes for name in memory.residency.packed),
            "gpu_memory": memory.card,
            "cached_experts": min(memory.cache_slots + memory.frames, family.layout.expert_slabs),
            "context": memory.context,
            "sequences": memory.sequences,
            "prefix_cache_limit": memory.state_memory,
        },
        "decode": {
            "sequences": result.sequences,
            "memory": _loan(result.in_decode, layout.slot_bytes),
            "tok_s": result.tok_s,
            "bytes_per_token": round(result.bytes_per_token),
            "hit_rate": result.hit_rate,
            "predict": memory.predict,
            "step": _cost(result.step, prefill=False),
        },
        "prefill": {
            "tokens": work["prompt"],
            "ttft_s": result.ttft_s,
            "bytes_read": round(result.prefill.nbytes),
            "passes": result.passes,
            "rows_per_pass": result.rows_per_pass,
            "memory": _loan(result.in_prefill, layout.slot_bytes),
            **_cost(result.prefill, prefill=True),
        },
        "images": _images(family, memory),
        "load_s": result.load_s,
        "changes": [change._asdict() for change in changes],
        "assumptions": _assumptions(family, found, work["trunk"], has_weights),
    }


def _images(family: Family, memory: MemoryPlan) -> Facts | None:
    """What the vision tower needs for an image of 1920 × 1080."""
    if not (tower := family.tower):
        return None
    tokens = -(-1920 // tower.side) * -(-1080 // tower.side)
    return {
        "tokens": tokens,
        "working": memory.lender.needs.tower(tokens),
        "bytes_read": family.layout.tower_bytes,
        "fits": memory.holds_image(tokens, tokens),
    }


def _loan(loan: Loan, slot_bytes: int) -> Facts:
    return {
        "requests": loan.requests,
        "prefix_cache": loan.prefix_cache,
        "cache": (loan.cache_slots + loan.frames) * slot_bytes,
        "trunk_streamed": loan.trunk_read,
    }


def _cost(cost: Cost, prefill: bool) -> Facts:
    return cost._asdict() | {
        "compute_s": cost.compute_s,
        "busy_s": spent(cost),
        "bottleneck": bottleneck(cost, prefill),
    }


def _assumptions(family: Family, found: Outlook, trunk: str, has_weights: bool) -> list[str]:
    setup, target, result, *_ = found
    compute, hardware = target.compute, target.hardware
    said = [
        f"Compute is that of {compute.source}: {format_rate(compute.bandwidth)}, "
        f"{compute.flops / 1e12:.3g} TFLOP/s, and {compute.layer_s * 1e3:.2g} ms of host time a "
        "layer.",
        f"Routing is as skewed as published K3 figures: one token's worth of experts gets "
        f"{routing.FAVOURED:.0%} of uses.",
    ]
    if (encoding := family.expert_form.gate.encoding).kind == "float" and not has_weights:
        said.append(
            f"The experts are unquantised, in {encoding.dtype}. Without the weights, that rests on "
            "config.json, in which some quantised forms, such as NVFP4, leave no trace."
        )
    if target.balance.poor and not setup.drives.balance:
        said.append(
            "A drive is too small for the stripe that its speed calls for, so the drives give "
            f"{target.balance.decode:.0%} of their summed speed."
        )
    elif len(target.rates) > 1 and not setup.drives.balance:
        said.append("The drives' speeds add up, as with stripes from `place` or `pull`.")
    if 0 < result.hit_rate < 1:
        said.append("The cache is warm, and holds the most used experts of each layer.")
    if hardware.profile.wired and not hardware.device_bytes:
        said.append("Metal may use the whole budget. For a Mac's real share, give --ram instead.")
    elif hardware.profile.wired and target.budget > (hardware.device_bytes or 0):
        said.append("The budget is more than Metal may use: a run needs a raised wired limit.")
    if hardware.profile.staged:
        said.append(f"Copies from host memory to the GPU run at {format_rate(compute.copy_rate)}.")
    if hardware.has_relay and compute.cpu:
        rate = format_rate(compute.cpu.bandwidth)
        said.append(f"In decode, the CPU multiplies weights in host memory at {rate}.")
    if hardware.profile.slow:
        said.append("MLX's CPU kernels are far slower than the native ones: use --backend native.")
    if target.machines > 1:
        said += [
            "Like machines own equal shares of the experts; a layer waits for the busiest.",
            f"Outputs cross the link once a layer, at {format_rate(target.link.bandwidth)} and "
            f"{target.link.latency * 1e3:g} ms a hop.",
        ]
    if trunk == "int8":
        said.append("The int8 trunk is lossy: this is not exactly the published model.")
    return said
