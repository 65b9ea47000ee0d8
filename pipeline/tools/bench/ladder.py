"""The ladder: the same request from the first drive, the first two, and so on, with no cache."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from deltafin_pipe.checkpoint.finding import gather, recalled
from deltafin_pipe.checkpoint.model import Model, checkpoint_root, open_model
from deltafin_pipe.compute import kernels
from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.planning import limits
from deltafin_pipe.planning.projection import Compute, Target, project
from deltafin_pipe.planning.tuning_file import with_tuning
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.util.errors import InputError
from deltafin_pipe.stores.placing import check_targets, place
from deltafin_pipe.stores.planning import Options
from deltafin_pipe.stores.progress import Stage, no_stages
from deltafin_pipe.tools.bench.arms import Arm, Report, run_arms
from deltafin_pipe.tools.bench.jobs import EngineJob, KernelsJob, ReadersJob
from deltafin_pipe.tools.bench.log import Log
from deltafin_pipe.tools.bench.results import Results
from deltafin_pipe.tools.bench.sweep import Request, drive_text, kernels_arm

_KERNEL_BYTES = 1 << 28
_KERNEL_ROWS = 128


class Rung(NamedTuple):
    placement: str  # "striped", "whole experts" or "in place"
    drives: Sequence[Drive]

    @property
    def name(self) -> str:
        count = len(self.drives)
        return f"{count} drive{'s' * (count > 1)}, {self.placement}"


@contextmanager
def scratch_stores(
    model: Model, drives: Sequence[Drive], options: Options, stage: Stage = no_stages
) -> Iterator[list[Drive]]:
    """Place a checkpoint in new folders on `drives`, which are deleted afterwards."""
    root = checkpoint_root(model.name)
    if root is None or recalled(str(root)).stores:  # placing those again would move them
        raise InputError(
            f"{model.name} is already placed, and the ladder places a checkpoint afresh: give one "
            "that is not, such as from `synth --layers 4`, or use --in-place with mirrors"
        )
    with ExitStack() as stack:
        scratch = []
        for drive in with_tuning(replace(model, drives=tuple(drives))).drives:
            folder = tempfile.TemporaryDirectory(prefix="deltafin-pipe-bench-", dir=drive.path)
            scratch.append(replace(drive, path=Path(stack.enter_context(folder))))
        place(root, scratch, options, remember=False, stage=stage)
        yield scratch


@contextmanager
def placed_rungs(
    model: Model, drives: Sequence[Drive], whole: Sequence[int], stage: Stage = no_stages
) -> Iterator[list[Rung]]:
    """A striped copy for each rung, and one of whole experts for each count in `whole`."""
    check_targets([drive.path for drive in drives])
    wanted = [(count, False) for count in range(1, len(drives) + 1)] + [(n, True) for n in whole]
    with ExitStack() as stack:
        rungs = []
        for count, whole_experts in wanted:
            stores = scratch_stores(
                model, drives[:count], Options(whole_experts=whole_experts), stage
            )
            placement = "whole experts" if whole_experts else "striped"
            rungs.append(Rung(placement, stack.enter_context(stores)))
        yield rungs


def rungs_in_place(model: Model, drives: Sequence[Drive]) -> list[Rung]:
    """The first drive must hold the whole model."""
    if len(open_model(model.name, drives[:1]).drives) > 1:
        raise InputError(f"{drives[0].path} holds only part of the model: leave out --in-place")
    return [Rung("in place", drives[:count]) for count in range(1, len(drives) + 1)]


def log_manifests(log: Log, name: str, drives: Sequence[Drive]) -> None:
    stores = gather([drive.path for drive in drives]).stores
    log.write("placement", name=name, manifests=[msgspec.to_builtins(s.manifest) for s in stores])


def run_ladder(
    model: Model,
    rungs: Sequence[Rung],
    request: Request,
    options: Mapping[str, Any],
    repeats: int,
    log: Log,
    report: Report | None = None,
) -> None:
    """Also logs what `plan` projects for each rung, given the kernels' speed in this run."""
    arms = []
    for rung in rungs:
        log_manifests(log, rung.name, rung.drives)
        drives, alone = list(map(drive_text, rung.drives)), f"{rung.name}, readers alone"
        rates = [drive.limit or 0 for drive in rung.drives]
        facts = {"placement": rung.placement, "limits": rates if all(rates) else None}
        job = EngineJob(
            model=model.name,
            prompts=[request.prompt],
            new=request.new,
            drives=drives,
            options={**options, "cache": 0},
        )
        verify = options.get("verify_reads", False)
        arms.append(Arm(alone, ReadersJob(model=model.name, drives=drives, verify=verify)))
        arms.append(Arm(rung.name, job, alone, facts=facts))
    if kernels.available():
        arms.append(_kernels_arm(model.family, options.get("threads")))
    run_arms(arms, repeats, log, report)
    _log_projections(model.family, request, log)


def _kernels_arm(family: Family, threads: int | None) -> Arm:
    form = family.expert_form.gate
    job = KernelsJob(
        shape=(form.rows, -(-form.cols // 32) * 32),
        weight_bytes=min(_KERNEL_BYTES, family.layout.expert_slabs * family.layout.expert_bytes),
        rows=[_KERNEL_ROWS],
        threads=threads or limits.usable_cores(),
        seconds=0.2,
        against_mlx=False,
    )
    return replace(kernels_arm(job), repeats=1)


def _log_projections(family: Family, request: Request, log: Log) -> None:
    results = Results(log.records)
    kind = "bf16" if family.expert_form.gate.encoding.kind == "float" else "mxfp4"
    speeds = [results["kernels"].median(kind, key) for key in ("matvec_rate", str(_KERNEL_ROWS))]
    for arm in results:
        if not arm.runs or arm.facts.get("placement") in (None, "whole experts"):
            continue
        stats = arm.runs[0]["stats"]
        native = stats["backend"] == "native"
        target = Target(
            hardware=Hardware(
                stats["backend"], stats["dtype"], "cpu" if native else stats["device"]
            ),
            budget=stats["memory"]["budget"],
            rates=arm.facts["limits"]
            or list(filter(None, [results[arm.readers].median("prefill_rate")])),
            compute=Compute(*speeds) if native else Compute(),
        )
        work = {"prompt": len(request.prompt), "max_new": request.new, "cache": 0}
        found = project(family, target, trunk=stats["trunk"], **work)  # type: ignore[arg-type]
        log.write(
            "projection",
            name=arm.name,
            tok_s=found.tok_s,
            ttft_s=found.ttft_s,
            compute=target.compute._asdict(),
        )
