"""The compute process: owns the trunk and sequence state, and runs the passes on one thread."""

import gc
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from deltafin_pipe.compute.backends.base import Backend
from deltafin_pipe.compute.backends.choose import choose_hardware, make_backend
from deltafin_pipe.compute.backends.traced import trace_backend
from deltafin_pipe.compute.experts import StreamingExperts
from deltafin_pipe.compute.forward import Runtime
from deltafin_pipe.compute.generation.batcher import Batcher, Inbox
from deltafin_pipe.compute.generation.budget import MemoryBudget
from deltafin_pipe.compute.generation.heartbeat import report_activity
from deltafin_pipe.compute.messages import Load, Loaded, Order, Progress
from deltafin_pipe.compute.slabs import SlabClient
from deltafin_pipe.compute.trunk import StreamingTrunk
from deltafin_pipe.compute.vision import StreamingTower
from deltafin_pipe.readers.ipc.channel import Channel, channel_from
from deltafin_pipe.readers.ipc.child import child_main
from deltafin_pipe.readers.ipc.exiting import before_exit
from deltafin_pipe.readers.ipc.ring import Ring
from deltafin_pipe.util.errors import EngineError
from deltafin_pipe.util.trace import Tracer


def serve(main: Channel) -> None:
    hardware = choose_hardware(*main.receive())
    main.send(hardware)
    load: Load = main.receive()
    queue: SimpleQueue[Order] = SimpleQueue()
    inbox: Inbox = queue
    agree: Callable[[int], int] = int
    least: Callable[[int], int] = int
    experts: Callable[..., StreamingExperts] = StreamingExperts
    if load.share:
        from deltafin_pipe.compute.cluster.joining import join

        lockstep, experts = join(load.share, queue)
        inbox, agree, least = lockstep, lockstep.agree, lockstep.least
    ring = Ring(load.ring)
    ops = make_backend(hardware, ring, load.threads)
    before_exit(ops.close)

    def listen() -> None:
        while True:
            queue.put(main.receive())

    try:
        runtime = _load(load, ring, ops, main, experts)
        gc.freeze()  # a full collection would otherwise walk every weight's objects in mid-token
        main.send(Loaded(ops.device))
        threading.Thread(target=listen, daemon=True).start()
        memory = MemoryBudget(runtime, load, least)
        batcher = Batcher(runtime, load, memory, inbox, main.send, agree)
        reporting = (batcher, runtime.slabs, memory, main.send)
        threading.Thread(target=report_activity, args=reporting, daemon=True).start()
        batcher.run()
    except Exception as error:
        if message := ops.explain(error):
            raise EngineError(message) from error
        raise


def _load(
    load: Load, ring: Ring, ops: Backend, main: Channel, experts: Callable[..., StreamingExperts]
) -> Runtime:
    family = load.family
    tracer = Tracer(load.trace, "compute") if load.trace else None
    if tracer:
        trace_backend(ops, tracer)
    settle = ops.settle if ops.lazy else None
    router = channel_from(load.router_fd)
    slabs = SlabClient(router, ops.wave, ops.longest_wave, tracer, settle, load.poll_s)
    trunk = StreamingTrunk(family, ops, slabs, load.residency)
    next_report = 0.0

    def report(done: int, total: int) -> None:
        nonlocal next_report
        if time.monotonic() >= next_report:
            next_report = time.monotonic() + 0.1
            main.send(Progress(None, done, total))

    trunk.load(ring, report)
    routed = experts(family, ops, trunk, slabs, load.predict, load.preview)
    return Runtime(family, ops, slabs, trunk, routed, StreamingTower(family, ops, slabs, ring))


if __name__ == "__main__":
    child_main(serve)
