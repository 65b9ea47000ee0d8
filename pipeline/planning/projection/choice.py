"""Whether `--backend auto` leaves a card unused. The engine, `plan` and `doctor` all ask here.

Beside a card, the CPU multiplies the part of the trunk that the card cannot hold. The CPU alone may
be faster if the card holds next to nothing, or if that part must be copied to the card instead.
The choice is made for one usual request, so that every command chooses alike.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from deltafin_pipe.checkpoint.model import Model
from deltafin_pipe.compute.backends.hardware import NATIVE, Hardware
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.planning.projection.compute_speed import own_compute
from deltafin_pipe.planning.projection.cost import Balance, Target
from deltafin_pipe.planning.projection.drives import measure_holders
from deltafin_pipe.planning.projection.speed import Projection, project
from deltafin_pipe.util.errors import InputError

_SETTINGS = ("trunk", "pack", "cache", "predict", "context")
_PROMPT, _LONG_PROMPT = 512, 8192
_USUAL_DRIVE = 7e9  # for a plan that names none


def may_leave_card(hardware: Hardware, backend: str, dtype: str) -> bool:
    """Whether there is a card, and these options also allow the native backend."""
    return hardware.profile.card and backend == "auto" and dtype in ("auto", NATIVE.dtype)


def holds_trunk(family: Family, card: Target, work: Mapping[str, Any]) -> bool:
    """Whether the card holds the whole trunk. `work` has options of `project`."""
    found = _project(family, card, _PROMPT, work)
    return found is not None and not (found.in_decode.trunk_copied or found.in_decode.trunk_hosted)


def why_native(family: Family, card: Target, work: Mapping[str, Any]) -> str | None:
    """For a card that does not hold the trunk: one line, or None if it is still the faster."""
    card = replace(card, rates=card.rates or [_USUAL_DRIVE])
    assert card.compute.cpu
    targets = card, replace(card, hardware=NATIVE, compute=card.compute.cpu)
    on_card, on_cpu = (_project(family, target, _PROMPT, work) for target in targets)
    if not (on_cpu and on_cpu.tok_s):
        return None
    if not (on_card and on_card.tok_s):
        return "using the CPU, because there is too little free memory to use the GPU"
    if on_card.tok_s >= on_cpu.tok_s:
        return None
    line = (
        "using the CPU, because the GPU cannot hold the trunk, and is projected to decode "
        f"{on_card.tok_s:.3g} tok/s against {on_cpu.tok_s:.3g}"
    )
    card_s, cpu_s = (
        (found := _project(family, target, _LONG_PROMPT, work)) and found.ttft_s
        for target in targets
    )
    if card_s and cpu_s and card_s < cpu_s:
        line += (
            f"; for long prompts, --backend mlx is faster: {card_s:,.0f} s against {cpu_s:,.0f} "
            f"for {_fitted(family, _LONG_PROMPT, work):,} tokens"
        )
    return line


def why_native_here(model: Model, card: Target, work: Mapping[str, Any]) -> str | None:
    """`why_native`, with the speeds that `plan` takes for this machine. They may take seconds."""
    drives = measure_holders(model)
    card = replace(
        card,
        rates=[speed.rate for speed in drives.speeds],
        balance=drives.balance or Balance(),
        compute=own_compute(card.hardware),
    )
    return why_native(model.family, card, work)


def _project(
    family: Family, target: Target, prompt: int, work: Mapping[str, Any]
) -> Projection | None:
    settings = {name: work[name] for name in _SETTINGS if name in work}
    try:
        return project(family, target, prompt=_fitted(family, prompt, work), **settings)
    except InputError:
        return None


def _fitted(family: Family, prompt: int, work: Mapping[str, Any]) -> int:
    return max(1, min(prompt, (work.get("context") or family.context) // 2))
