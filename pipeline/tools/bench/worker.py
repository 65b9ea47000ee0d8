"""The cold process: one job in on standard input, and its figures out on standard output."""

import os
import sys

import msgspec

from deltafin_pipe.tools.bench.jobs import (
    EngineJob,
    Figures,
    Job,
    LlamaJob,
    MlxLmJob,
    PeerJob,
    ReadersJob,
)
from deltafin_pipe.util.errors import DeltafinError


def measure(job: Job, launched: float) -> Figures:
    """Each kind imports only what it needs, because start-up is part of some figures."""
    if isinstance(job, EngineJob):
        from deltafin_pipe.tools.bench.requests import measure_engine

        return measure_engine(job, launched)
    if isinstance(job, LlamaJob):
        from deltafin_pipe.tools.bench.peers.llama import measure_llama

        return measure_llama(job, launched)
    if isinstance(job, MlxLmJob):
        from deltafin_pipe.tools.bench.peers.stock_mlx import measure_mlx_lm

        return measure_mlx_lm(job, launched)
    if isinstance(job, ReadersJob):
        from deltafin_pipe.tools.bench.reading import measure_readers

        return measure_readers(job)
    from deltafin_pipe.tools.bench.kernels import measure_kernels

    return measure_kernels(job)


def _numeric_libraries() -> list[Figures]:
    """Each BLAS and OpenMP library in use, with its threads and the kernel that it chose."""
    from threadpoolctl import threadpool_info

    wanted = ("internal_api", "version", "architecture", "num_threads")
    return [{key: library.get(key) for key in wanted} for library in threadpool_info()]


def main() -> None:
    launched, job = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[float, Job])
    with os.fdopen(os.dup(1), "wb") as out:
        os.dup2(2, 1)  # whatever a library prints
        try:
            figures = measure(job, launched)
            if isinstance(job, PeerJob):
                figures["libraries"] = _numeric_libraries()
            out.write(msgspec.json.encode(figures))
        except DeltafinError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
