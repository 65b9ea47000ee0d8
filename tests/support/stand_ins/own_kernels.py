"""Metal with our kernels, which `support.emulation` runs on the CPU."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
from deltafin_pipe.compute.backends import choose
from deltafin_pipe.compute.backends.mlx import delta
from deltafin_pipe.compute.backends.mlx.kernels import launch
from support import emulation


def install(check=False, plant=None, slow=False, fallback=False):
    """`plant` is a source file's name, some of its text, and a fault to put in its place.

    With `slow`, our product is timed as slow. With `fallback`, MLX lacks a kernel that we count on.
    """
    emulation.install("metal")
    if plant:
        file, right, wrong = plant
        read = launch.source
        assert right in read(file)
        launch.source = lambda name: (
            read(name).replace(right, wrong) if name == file else read(name)
        )
    if not check:
        choose._unusable_kernels = lambda hardware: ()
    elif sys.orig_argv[4] == "backend":
        from deltafin_pipe.compute.backends.mlx.kernels import trials

        trials.WIDTH, trials.TILES, trials.HEADS = 256, 2, 1
        # An emulation's time means nothing. Stock is timed first, and the product first of all.
        times = iter([1.0, 2.0] * (3 if slow else 2))  # two lost races may be noise
        trials.seconds_of = lambda case: next(times, 1.0)
        if fallback:
            delta._METAL_HEADS = (3,)
