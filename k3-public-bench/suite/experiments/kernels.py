"""The native kernels at the shape of K3's experts."""

from deltafin_pipe.compute.families import load_family
from deltafin_pipe.readers.util.units import parse_size
from deltafin_pipe.tools.bench import tables
from deltafin_pipe.tools.bench.jobs import KernelsJob
from deltafin_pipe.tools.bench.log import Log
from deltafin_pipe.tools.bench.results import ratio
from deltafin_pipe.tools.bench.sweep import kernels_arm
from deltafin_pipe.tools.synth.presets import k3_config
from suite.config import Table
from suite.parts import Chart, Experiment, Logged, Section, Target
from suite.rig import Rig

_KINDS = {"MXFP4": "mxfp4", "bfloat16": "bf16"}


def run(rig: Rig, settings: Table, log: Log) -> None:
    form = load_family(k3_config(rig.config["models"]["k3_preset"])).expert_form.gate
    job = KernelsJob(
        shape=(form.rows, form.cols),
        weight_bytes=parse_size(settings["weights"]),
        rows=settings["rows"],
        threads=rig.threads,
    )
    rig.run([kernels_arm(job)], settings, log)


def report(logged: Logged) -> list[Section]:
    arm = logged.results["kernels"]
    (rows, cols), counts = arm.job["shape"], list(map(str, arm.job["rows"]))
    basis = ["synthetic weights"]
    shape = (
        f"Matrices of {rows:,} × {cols:,}, on {arm.job['threads']} threads of {arm.runs[0]['isa']}"
    )
    cycled = (
        f"{shape}, cycling through {tables.size(arm.median('mxfp4', 'pool_bytes'))} of weights."
    )
    ours = arm.median("mxfp4", "matvec_rate")
    of_memory, over_mlx = (ratio(ours, arm.median("mxfp4", k)) for k in ("memory_rate", "mlx_rate"))
    vector_targets = [
        Target("MXFP4 matrix-vector: of memory bandwidth", of_memory, 0.7, show=tables.percent),
        Target("MXFP4 matrix-vector: over MLX's CPU kernel", over_mlx, 25),
    ]
    vectors = [f"{cycled} MLX's CPU kernel uses one thread.", tables.vector_table(arm)]
    product_targets = [
        Target(
            f"{name} product, {n} rows: of NumPy's float32",
            ratio(arm.median(kind, n), arm.median("numpy", n)),
            0.7,
            show=tables.percent,
        )
        for name, kind in _KINDS.items()
        for n in counts
    ]
    products = [f"{cycled} NumPy has as many threads.", tables.product_table(arm)]
    series = {
        name: [ratio(arm.median(kind, n), 1e9) for n in counts]
        for name, kind in (_KINDS | {"NumPy, float32": "numpy"}).items()
    }
    chart = Chart("GFLOP/s", [f"{n} rows" for n in counts], series)
    return [
        Section("DECODE", "The matrix-vector kernels", vectors, vector_targets, None, basis),
        Section("PREFILL", "The kernels for many rows", products, product_targets, chart, basis),
    ]


EXPERIMENTS = [
    Experiment("kernels", "The kernels beside memory, NumPy and MLX", "DECODE", run, report)
]
