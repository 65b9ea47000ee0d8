"""Asking about the backend in a child process, since only a child may import MLX."""

import os
import select
from typing import NamedTuple

from deltafin_pipe.compute.backends.hardware import Hardware
from deltafin_pipe.readers.ipc.channel import Channel
from deltafin_pipe.readers.ipc.child import Child, child_main
from deltafin_pipe.readers.ipc.messages import Failed
from deltafin_pipe.readers.ipc.ring import Ring, create_ring
from deltafin_pipe.readers.util.errors import EngineError
from deltafin_pipe.readers.util.logs import log
from deltafin_pipe.readers.util.units import PAGE

_DEADLINE_S = 120  # a GPU's first kernels are compiled


class Probed(NamedTuple):
    hardware: Hardware
    device: str = ""  # as the backend names it
    aliases: bool | None = None  # whether Metal reads the ring in place


def probe(backend: str, dtype: str, exercise: bool = False) -> Probed:
    """What a run would choose. With `exercise`, the backend also starts and computes."""
    child = Child("backend", __name__)
    try:
        child.channel.send((backend, dtype, exercise))
        if not select.select([child.channel], [], [], _DEADLINE_S)[0]:
            raise EngineError(f"the backend did not start in {_DEADLINE_S} s: check the GPU")
        answer: Probed | Failed = child.channel.receive()
    except EOFError:
        raise EngineError(f"{child.obituary()}: reinstall deltafin-pipe and MLX") from None
    finally:
        child.stop()
    if isinstance(answer, Failed):
        raise EngineError(answer.reason)
    return answer


def _serve(parent: Channel) -> None:
    # This module runs as __main__, whose classes the parent could not unpickle.
    from deltafin_pipe.compute.backends.choose import choose_hardware
    from deltafin_pipe.planning import probe

    backend, dtype, exercise = parent.receive()
    hardware = choose_hardware(backend, dtype)
    parent.send(probe._exercise(hardware) if exercise else probe.Probed(hardware))


def _exercise(hardware: Hardware) -> Probed:
    import numpy as np

    from deltafin_pipe.compute.backends.choose import make_backend

    log.settings = log.settings._replace(level="error")  # its warnings are our findings
    spec = create_ring(1, PAGE)
    ring = Ring(spec)
    os.close(spec.fd)
    ops, values = make_backend(hardware, ring, 1), np.linspace(-2, 2, 64, dtype=np.float32)[None]
    (found,) = ops.to_host(ops.sigmoid_gate(ops.activations(values), ops.activations(values)))
    if not np.allclose(found, values / (1 + np.exp(-values)), atol=0.05):
        raise EngineError(
            f"the {hardware.backend} backend computes wrong values on {ops.device}: reinstall "
            "deltafin-pipe, or choose another --backend"
        )
    if hardware.device != "metal":
        return Probed(hardware, ops.device)
    from deltafin_pipe.compute.backends.mlx.handover import AliasedSlots

    return Probed(hardware, ops.device, AliasedSlots(ring).works())


if __name__ == "__main__":
    child_main(_serve)
