"""The ladder: the same request from the first drive, the first two, and so on, with no cache."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from deltafin_pipe.checkpoint.finding import gather, remembered_stores
from deltafin_pipe.checkpoint.model import Model, checkpoint_root, open_model
from deltafin_pipe.compute.families.base import Family
from deltafin_pipe.engine.settings import PLANNED, Settings
from deltafin_pipe.planning.projection import Target, project
from deltafin_pipe.planning.projection.compute_speed import own_compute
from deltafin_pipe.planning.projection.machine import choose_backend
from deltafin_pipe.planning.tuning_file import with_tuning
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.stores.placing import check_targets, place
from deltafin_pipe.stores.planning import PlaceOptions
from deltafin_pipe.tools.bench.arms import Arm, Report, run_arms
from deltafin_pipe.tools.bench.jobs import EngineJob, ReadersJob
from deltafin_pipe.tools.bench.log import Log
from deltafin_pipe.tools.bench.results import Results
from deltafin_pipe.tools.bench.sweep import RequestShape, drive_text, fits_in_memory
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.progress import Stage, no_stages
from deltafin_pipe.util.units import format_count


class Rung(NamedTuple):
    placement: str  # "striped", "whole experts" or "in place"
    drives: Sequence[Drive]

    @property
    def name(self) -> str:
        return f"{format_count(len(self.drives), 'drive')}, {self.placement}"


@contextmanager
def scratch_stores(
    model: Model, drives: Sequence[Drive], options: PlaceOptions, stage: Stage = no_stages
) -> Iterator[list[Drive]]:
    """Place a checkpoint in new folders on `drives`, which are deleted afterwards."""
    root = checkpoint_root(model.name)
    if root is None or remembered_stores(str(root)).stores:  # `place` would move existing stores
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
                model, drives[:count], PlaceOptions(whole_experts=whole_experts), stage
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
    request: RequestShape,
    options: Mapping[str, Any],
    repeats: int,
    log: Log,
    report: Report | None = None,
) -> None:
    """Also logs what `plan` projects for each rung."""
    asked: dict[str, Any] = {"model": model.name, "prompt": request.prompt, "new": request.new}
    arms, in_memory = [], None
    if fits_in_memory(model, options.get("memory")):
        in_memory, own = "in memory", list(map(drive_text, model.drives))
        arms.append(Arm(in_memory, EngineJob(**asked, drives=own, options={**options}, warm=True)))
    for rung in rungs:
        log_manifests(log, rung.name, rung.drives)
        drives, alone = list(map(drive_text, rung.drives)), f"{rung.name}, readers alone"
        rates = [drive.limit or 0 for drive in rung.drives]
        facts = {"placement": rung.placement, "limits": rates if all(rates) else None}
        job = EngineJob(**asked, drives=drives, options={**options, "cache": 0})
        verify = options.get("verify_reads", True)
        arms.append(Arm(alone, ReadersJob(model=model.name, drives=drives, verify=verify)))
        arms.append(Arm(rung.name, job, alone, in_memory, facts=facts))
    run_arms(arms, repeats, log, report)
    _log_projections(model.family, request, options, log)


def _log_projections(
    family: Family, request: RequestShape, options: Mapping[str, Any], log: Log
) -> None:
    results, settings = Results(log.records), Settings(**{**options, "cache": 0})
    for arm in results:
        if not arm.runs or arm.facts.get("placement") in (None, "whole experts"):
            continue
        stats = arm.runs[0]["stats"]
        hardware = choose_backend("auto", stats["backend"], stats["dtype"])
        rates = arm.facts["limits"] or [results[arm.readers].median("prefill_rate") or 0]
        compute, budget = own_compute(hardware), stats["memory"]["budget"]
        found = project(
            family,
            Target(hardware=hardware, budget=budget, rates=rates, compute=compute),
            prompt=len(request.prompt),
            max_new=request.new,
            trunk=stats["trunk"],
            **{name: getattr(settings, name) for name in PLANNED},
        )
        used = {"bandwidth": compute.bandwidth, "flops": compute.flops, "source": compute.source}
        log.write("projection", name=arm.name, tok_s=found.tok_s, ttft_s=found.ttft_s, compute=used)
