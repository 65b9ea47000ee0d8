"""A request's statistics, as `--json` prints them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.compute.messages import Counts
from deltafin_pipe.planning.memory.plan import MemoryPlan
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.ipc.messages import DriveState


class EngineInfo(NamedTuple):
    """What is the same for every request to an engine."""

    hardware: Hardware
    device: str
    trunk: str
    synthetic: bool
    plan: MemoryPlan
    drives: Sequence[Drive]
    load_s: float
    owners: Sequence[int] = ()  # in a cluster, the rank that owns each expert


class Timing(NamedTuple):
    """Readings of `time.monotonic`."""

    process_started: float
    submitted: float
    tokens: Sequence[float]


def build_stats(
    info: EngineInfo,
    counts: Counts,
    timing: Timing,
    states: Sequence[DriveState],
    replayed: int = 0,
    image_tokens: Sequence[int] = (),
) -> dict[str, Any]:
    def total(name: str) -> float:
        return counts.totals.get(name, 0)

    def phase(account: str, *names: str) -> dict[str, float]:
        names = (*names, "cache_hits", "expert_reads", "bytes_read")
        wait_s = total(f"{account}.wait_experts_s") + total(f"{account}.wait_trunk_s")
        return {name: total(f"{account}.{name}") for name in names} | {"wait_s": wait_s}

    times = timing.tokens
    return {
        "backend": info.hardware.backend,
        "device": info.device,
        "dtype": info.hardware.dtype,
        "trunk": info.trunk,
        "synthetic": info.synthetic,
        "load_s": info.load_s,
        "ttft_s": times[0] - timing.submitted if times else None,
        "steady_tok_s": ratio(len(times) - 1, times[-1] - times[0]) if times else None,
        "inclusive_tok_s": ratio(len(times), times[-1] - timing.process_started) if times else None,
        "replayed_tokens": replayed,
        "prefill": {
            "rows_per_pass": info.plan.rows_per_pass,
            **phase("prefill", "passes", "layer_passes", "distinct_experts", "cached_tokens"),
        },
        "images": {
            "tokens": list(image_tokens),
            **{name: total(f"images.{name}") for name in ("encoded", "encode_s")},
        },
        "decode": {
            **phase("decode", "passes", "expert_uses"),
            "of_read_limit": _of_read_limit(info.drives, total),
        },
        "draft": {name: total(f"draft.{name}") for name in ("blocks", "proposed", "accepted")},
        "prediction": {
            "recall": ratio(total("prediction.found"), total("prediction.sought")),
            "precision": ratio(total("prediction.used"), total("prediction.fetched")),
            "wasted_bytes": total("prefill.wasted_bytes") + total("decode.wasted_bytes"),
            "previews": total("prediction.previews"),
            "fetched": total("prediction.fetched"),
            "cancelled": total("prediction.cancelled"),
        },
        "experts_by_rank": _by_rank(info.owners),
        "reads_moved": total("reads_moved"),
        "drives": [
            {
                "path": str(drive.path),
                "readers": states[index].readers,
                "limit": drive.limit,
                "bytes_read": total(f"drive.{index}.bytes_read"),
                "direct_io": counts.direct[index] if counts.direct else None,
                "finished_last": total(f"drive.{index}.finished_last"),
                "problem": states[index].problem,
                "losses": states[index].losses,
                "failed_reads": states[index].failed_reads,
            }
            for index, drive in enumerate(info.drives)
        ],
        "absent_drives": [state.path for state in states[len(info.drives) :]],
        "memory": memory_of(info.plan),
        "lent": {name: total(f"memory.{name}_lent") for name in ("cache", "trunk")},
        "gpu_memory": dict(info.plan.card) or None,
    }


def summary(stats: dict[str, Any], prompt_tokens: int, new_tokens: int) -> dict[str, Any]:
    """The main figures, for a line of the log."""
    return {
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        "passes": stats["prefill"]["passes"],
        "cache_lent": stats["lent"]["cache"],
        **{name: stats[name] for name in ("ttft_s", "steady_tok_s")},
    }


def memory_of(plan: MemoryPlan) -> dict[str, int]:
    return {"budget": plan.budget, **plan.parts, "trunk_streamed": plan.streamed_bytes}


def _of_read_limit(drives: Sequence[Drive], total: Callable[[str], float]) -> float | None:
    """Decode's speed over what the drives allow, were they always busy and no read wasted.

    A drive without a limit counts at the rate that it reached while it had reads to do.
    """
    rates = [
        drive.limit or ratio(total(f"drive.{n}.bytes_read"), total(f"drive.{n}.busy_s")) or 0
        for n, drive in enumerate(drives)
    ]
    seconds = sum(total(f"decode.{n}_s") for n in ("compute", "wait_experts", "wait_trunk"))
    useful = max(0, total("decode.bytes_read") - total("decode.wasted_bytes"))
    return ratio(useful, sum(rates) * seconds)


def _by_rank(owners: Sequence[int]) -> list[int] | None:
    counts = Counter(owners)
    return [counts[rank] for rank in range(max(owners) + 1)] if owners else None


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
