"""The set-up of a stage, from its log, as the page gives it."""

from deltafin_pipe.tools.bench import conditions
from deltafin_pipe.util.units import parse_rate
from suite.config import Table
from suite.parts import Logged, Section

_METHOD = (
    "This measures the pipeline, not K3 on a Mac. **The weights are synthetic, the drives are "
    "rate-limited memory, and the routing was tuned to statistics that others have published for "
    "the real model** ([how closely](DECODE.md#synthetic-routing)). The drives are folders of "
    "hard links to one set of files, and act as full mirrors. Prompts are random token ids, and "
    "decode is greedy and has no drafts, unless a section says otherwise.",
    "A drive moves bytes without a CPU and a folder in memory does not, so each reader has a core "
    "to itself. The kernel copies at 2 to 4 GB/s a thread, which is slower than the limits allow. "
    "The readers therefore get [a fast copy](../k3-public-bench/suite/rehearsal/fast_copy.c), "
    "which delivers the same bytes under the same limits. A real drive needs neither copy.",
    "The host's memory both stands in for the drives and serves the engine, so figures compare "
    "only on one host. The *read limit* is the drives' sum. With the kernel's copy, it is the rate "
    "at which plain threads copy the same files, if that is lower.",
)


def setup_of(logged: Logged) -> Table:
    return logged.results.of_type("rehearsal")[0]


def read_limit(setup: Table) -> float:
    drives = float(sum(map(parse_rate, setup["limits"])))
    return drives if setup["copy"] == "fast" else min(drives, setup["plain_copy"] or drives)


def gb(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.1f}"


def described(section: Section, logged: Logged) -> Section:
    setup = setup_of(logged)
    basis = ["synthetic weights", *(section.basis or conditions.basis(logged.results))]
    basis += ["**reduced widths**"] if setup["preset"] != "k3" else []
    basis += [f"**{setup['layers']} layers**"] if setup["layers"] else []
    basis += ["**slowed by tracing**"] if setup["traces"] else []
    basis += [] if setup["gpu"] else ["**no GPU**"]
    return section._replace(
        paragraphs=[*section.paragraphs, _about(setup, logged.results.of_type("machine")[0])],
        basis=list(dict.fromkeys(basis)),
        method=[*_METHOD, *section.method],
    )


def _about(setup: Table, machine: Table) -> str:
    synth, mlx = setup["synth"], machine["versions"].get("mlx")
    said = [
        setup["gpu"],
        mlx and f"MLX {mlx}",
        f"`synth {' '.join(synth['options'])}`, {gb(synth['disk_bytes'])} GB of files"
        + (f" on {setup['file_system']}" if setup["file_system"] else ""),
        setup["plain_copy"] and f"a plain copy of them at {gb(setup['plain_copy'])} GB/s",
        f"limits of {', '.join(setup['limits'])}",
        f"{', '.join(map(str, setup['readers']))} readers",
        "the fast copy" if setup["copy"] == "fast" else "the kernel's copy",
        f"{setup['engine_cores']} of the cores for the engine",
    ]
    return f"Set-up: {'; '.join(filter(None, said))}."
