"""Running a comparison: its arms take turns, and every run is a new process."""

import hashlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import psutil

from deltafin_pipe.tools.bench.jobs import EngineJob, Figures, Job, PeerJob, ProgramJob
from deltafin_pipe.tools.bench.log import Log
from deltafin_pipe.util.errors import EngineError

Report = Callable[[float, float, str], None]
"""Takes the runs done, their total, and the arm that is next."""

# Variables that choose a numeric library's kernels or threads, and so could hold a peer back.
_PEER_SETTINGS = (
    *("OPENBLAS_", "GOTO_", "MKL_", "BLIS_", "VECLIB_", "NVPL_", "NPY_"),
    *("OMP_", "GOMP_", "KMP_", "GGML_", "LLAMA_", "MLX_"),
)


@dataclass(frozen=True)
class Arm:
    """One thing to measure.

    readers      the arm whose rates give this one's read floor
    in_memory    the arm whose times are this one's compute floor
    facts        anything else that a report needs to know about the arm
    before       a function that is called before each of the arm's runs
    after        a function from a run's figures to more of them
    """

    name: str
    job: Job | ProgramJob
    readers: str | None = None
    in_memory: str | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)
    before: Callable[[], None] | None = None
    after: Callable[[Figures], Figures] | None = None
    environment: Mapping[str, str] = field(default_factory=dict)


def run_arms(arms: Sequence[Arm], repeats: int, log: Log, report: Report | None = None) -> None:
    """Each round runs every arm once. A run that fails is logged, and its arm is dropped.

    The first run of each request is its reference, whose logits later runs must match.
    """
    for arm in arms:
        floors = {"readers": arm.readers, "in_memory": arm.in_memory}
        job, cleared = _describe(arm.job), _cleared(arm.job)
        log.write("arm", name=arm.name, job=job, facts=arm.facts, cleared=cleared, **floors)
    turns = [(n, arm) for n in range(repeats) for arm in arms]
    references: dict[object, str] = {}
    failed: set[str] = set()
    for done, (number, arm) in enumerate(turns):
        if arm.name in failed:
            continue
        if report:
            report(done, len(turns), arm.name)
        if arm.before:
            arm.before()
        began, stolen_s = time.monotonic(), _stolen_seconds()
        try:
            figures = run_job(arm.job, arm.environment)
        except EngineError as error:
            failed.add(arm.name)
            log.write("failure", arm=arm.name, reason=str(error))
            continue
        logits = (
            _compare_logits(arm.job, figures, references)
            if isinstance(arm.job, EngineJob)
            else None
        )
        wall_s = time.monotonic() - began
        figures |= {"wall_s": wall_s, "stolen": (_stolen_seconds() - stolen_s) / wall_s}
        figures |= arm.after(figures) if arm.after else {}
        log.write("run", arm=arm.name, round=number, logits=logits, **figures)


def _stolen_seconds() -> float:
    """For how long a virtual machine's average core has been kept waiting by its host."""
    return getattr(psutil.cpu_times(), "steal", 0.0) / (psutil.cpu_count() or 1)


def _cleared(job: Job | ProgramJob) -> list[str]:
    """The variables of our own environment that the job does not get."""
    if not isinstance(job, PeerJob | ProgramJob):
        return []
    return sorted(name for name in os.environ if name.startswith(_PEER_SETTINGS))


def run_job(job: Job | ProgramJob, environment: Mapping[str, str] | None = None) -> Figures:
    cleared = _cleared(job)
    inherited = {name: value for name, value in os.environ.items() if name not in cleared}
    variables = {**inherited, **(environment or {})}
    if isinstance(job, ProgramJob):
        return job.measure(variables)
    done = subprocess.run(
        [sys.executable, "-P", "-m", "deltafin_pipe.tools.bench.worker"],
        input=msgspec.json.encode((time.monotonic(), job)),
        capture_output=True,
        env=variables,
    )
    if done.returncode < 0:
        raise EngineError(f"it was killed by signal {-done.returncode}: check that memory suffices")
    if done.returncode:
        raise EngineError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return msgspec.json.decode(done.stdout, type=Figures)


def _compare_logits(job: EngineJob, figures: Figures, references: dict[object, str]) -> str | None:
    """Compares a run's logits with those of the first run that has the same key.

    The key has all that may change the logits. Drives, readers, cache and prediction may not.
    """
    if figures["logits_sha256"] is None:
        return None
    arithmetic = [figures["stats"][name] for name in ("backend", "dtype", "trunk")]
    key = (job.model, _digest([job.prompt]), job.new, figures["rows_per_pass"], *arithmetic)
    if key not in references:
        references[key] = figures["logits_sha256"]
        return "reference"
    return "same" if references[key] == figures["logits_sha256"] else "differs"


def _describe(job: Job | ProgramJob) -> dict[str, Any]:
    """The job's fields for the log, with a digest in place of the prompt's ids."""
    fields: dict[str, Any] = msgspec.to_builtins(job)
    if prompt := fields.pop("prompt", None):
        fields |= {"prompt_tokens": [len(prompt)], "prompts_sha256": _digest([prompt])}
    return fields


def _digest(prompts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(prompts)).hexdigest()
