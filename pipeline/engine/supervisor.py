"""Starting the processes, passing on their messages, and stopping all when one fails."""

import selectors
import signal
import socket
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain
from queue import SimpleQueue
from typing import Any

from deltafin_pipe.checkpoint.model import Model
from deltafin_pipe.checkpoint.usage import usage_by_slab
from deltafin_pipe.compute.backends.hardware import NATIVE, Hardware
from deltafin_pipe.compute.messages import (
    Activity,
    AnswerNow,
    Cancel,
    Choose,
    Finished,
    Load,
    Loaded,
    PrefixCacheLimits,
    Share,
    Submit,
)
from deltafin_pipe.engine.idle import IdleSummer
from deltafin_pipe.engine.monitor import Monitor
from deltafin_pipe.engine.saved_state import open_saved_state
from deltafin_pipe.engine.settings import Settings, drafts_on
from deltafin_pipe.planning import limits
from deltafin_pipe.planning.memory.plan import (
    MemoryPlan,
    Workload,
    owned_slabs,
    plan_memory,
    run_budget,
    usable_memory,
)
from deltafin_pipe.planning.projection import Target, choice
from deltafin_pipe.readers.ipc.channel import channel_pair
from deltafin_pipe.readers.ipc.child import Child
from deltafin_pipe.readers.ipc.messages import DriveStates, Failed, SetReaders, Traffic
from deltafin_pipe.readers.ipc.ring import create_ring, free_ring, shared_memory
from deltafin_pipe.router.launch import RouterSetup, start_router
from deltafin_pipe.util.awake import Awake
from deltafin_pipe.util.errors import EngineError
from deltafin_pipe.util.logs import log
from deltafin_pipe.util.progress import OnProgress
from deltafin_pipe.util.trace import begin_trace, end_trace
from deltafin_pipe.util.units import format_size

Sink = Callable[[Any], None]
"""Takes one request's messages, on the supervisor's thread. The last is Finished or Failed."""

_UNWIRE_S = 30  # on Metal, the longest wait for compute to unwire and exit before it is killed


class Supervisor:
    """Owns the compute and router processes. The constructor returns once the model is loaded."""

    hardware: Hardware
    plan: MemoryPlan
    drafts: bool  # whether requests may use drafts
    device: str
    share: Share | None = None

    def __init__(
        self, model: Model, settings: Settings, work: Workload, report: OnProgress
    ) -> None:
        self._settings = settings
        self._children: list[Child] = []
        self._after_children = ExitStack()
        self._lock = threading.Lock()
        self._loading: SimpleQueue[Any] = SimpleQueue()
        self._sinks: dict[int | None, Sink] = {None: self._loading.put}
        self._watcher: threading.Thread | None = None
        self._is_wired = False
        self.failure: str | None = None
        self.monitor = Monitor(model.drives)
        self.usage: Counter[int] = Counter()
        self._awake = Awake()
        self.summer = IdleSummer(chain.from_iterable(model.placement.files), self._interrupt)
        self._after_children.callback(self.summer.close)
        if settings.trace:
            begin_trace(settings.trace)
            self._after_children.callback(end_trace, settings.trace)
        self._set_busy(True)
        try:
            self._load(model, work, report)
        except BaseException:
            self.close()
            raise
        with self._lock:
            self._sinks.pop(None, None)
            self._set_busy(False)
        if settings.verify_reads:
            self.summer.start()

    def submit(self, submit: Submit, sink: Sink) -> None:
        self.listen(submit.request, sink)
        self.monitor.observe(submit)
        self._send(submit)

    def listen(self, request: int, sink: Sink) -> None:
        with self._lock:
            if self.failure:
                raise EngineError(self.failure)
            self._sinks[request] = sink
            self._set_busy(True)

    def cancel(self, request: int, answered: bool = False) -> None:
        self._send(Cancel(request, answered))

    def answer_now(self, request: int) -> None:
        self._send(AnswerNow(request))

    def set_readers(self, drive: int, readers: int) -> None:
        with suppress(EOFError):  # the watcher reports a death
            self._router.channel.send(SetReaders(drive, readers))

    def take_usage(self) -> Counter[int]:
        with self._lock:
            usage, self.usage = self.usage, Counter()
        return usage

    def close(self) -> None:
        self._fail("the engine was closed")
        if self._watcher is None:
            self._stop_children()
        elif self._watcher is not threading.current_thread():
            self._wake_watcher()
            self._watcher.join()

    def _set_busy(self, busy: bool) -> None:
        self._awake.hold(busy)
        self.summer.set_busy(busy)

    def _interrupt(self, reason: str) -> None:
        """Stop the engine from another thread than the watcher's."""
        self._fail(reason)
        self._wake_watcher()

    def _wake_watcher(self) -> None:
        with suppress(OSError):
            self._compute.channel.socket.shutdown(socket.SHUT_RDWR)

    def _load(self, model: Model, work: Workload, report: OnProgress) -> None:
        self._start(model, work)
        while not isinstance(message := self._loading.get(), Loaded):
            if isinstance(message, Failed):
                raise EngineError(message.reason)
            report(message.done, message.total)
        self.device = message.device

    def _complete_workload(self, work: Workload) -> Workload:
        """Add to the workload what depends on the hardware."""
        return replace(work, drafts=drafts_on(self._settings.draft, [self.hardware]))

    def _plan(self, model: Model, budget: int, work: Workload) -> MemoryPlan:
        family = model.family
        plan = plan_memory(family, self.hardware, budget, work)
        _log_plan(plan, work, family.layout.slot_bytes, owned_slabs(family, work))
        return plan

    def _start(self, model: Model, work: Workload) -> None:
        settings, family = self._settings, model.family
        with ExitStack() as ours:
            ring_fd = shared_memory()
            self._after_children.callback(free_ring, ring_fd)
            to_router, to_compute = channel_pair()
            ours.callback(to_router.close)
            ours.callback(to_compute.close)
            fds, available = [ring_fd, to_router.fileno()], limits.available_memory()
            self._start_compute(fds, settings.backend)
            budget = _budget(settings.memory, usable_memory(available, self.hardware))
            self._leave_a_slow_card(model, budget, work, fds)
            self._settle_dtype(fds)
            work = self._complete_workload(work)
            plan = self._plan(model, budget, work)
            self.plan, self.drafts = plan, work.drafts
            saved = open_saved_state(model, self.hardware, settings)
            ring = create_ring(plan.slots, family.layout.slot_bytes, ring_fd)
            cores = limits.usable_cores()
            # Where the CPU multiplies hosted matrices, they need every core.
            multiplies = plan.residency.hosted and self.hardware.has_relay
            poll_s = 0 if multiplies else limits.polling_seconds(self.hardware, cores)
            self._send(
                Load(
                    family=family,
                    ring=ring,
                    router_fd=to_router.fileno(),
                    residency=plan.residency,
                    needs=plan.lender.needs,
                    pools=plan.lender.pools,
                    prefill_rows=work.prefill_rows,
                    sequences=plan.sequences,
                    threads=settings.threads or cores,
                    predict=plan.predict,
                    preview=settings.preview,
                    trace=settings.trace,
                    prefix_cache=PrefixCacheLimits(plan.state_memory, plan.checkpoints, saved),
                    share=self.share,
                    poll_s=poll_s,
                )
            )
            owned = self.share.owned if self.share else None
            setup = RouterSetup(
                family=family,
                placement=model.placement,
                drives=model.drives,
                ring=ring,
                compute_fd=to_compute.fileno(),
                cache_slots=plan.cache_slots,
                frames=plan.frames,
                owned=owned,
                usage=usage_by_slab(model, owned),
                predict=plan.predict,
                verify=settings.verify_reads,
                report_drives=True,
                read_deadline=settings.read_deadline,
                trace=settings.trace,
                poll_s=poll_s,
            )
            self._router = start_router(setup)
            self._add_child(self._router)
        watcher = threading.Thread(target=self._watch, name="deltafin-pipe", daemon=True)
        watcher.start()
        self._watcher = watcher

    def _add_child(self, child: Child) -> None:
        child.deadline = self._settings.read_deadline
        self._children.append(child)

    def _leave_a_slow_card(self, model: Model, budget: int, work: Workload, fds: list[int]) -> None:
        settings, why = self._settings, None
        card = Target(hardware=self.hardware, budget=budget, machines=self._count_ranks())
        may_leave = choice.may_leave_card(self.hardware, settings.backend, settings.dtype)
        if may_leave and not choice.holds_trunk(model.family, card, vars(work)):
            self._children.pop().stop()  # which frees the card, and the memory of its libraries
            why = choice.why_native_here(model, card, vars(work))
        # Ranks must share a dtype, so none leaves its card unless all end up with native's.
        if not self._all_ranks(bool(why) or self.hardware.dtype == NATIVE.dtype):
            why = None
        if why:
            log.warning(why)
        if not self._children:
            self._start_compute(fds, NATIVE.backend if why else settings.backend)

    def _settle_dtype(self, fds: list[int]) -> None:
        """Ranks must share a dtype, so a CPU that would choose bfloat16 yields to the others."""
        hardware, is_auto = self.hardware, self._settings.dtype == "auto"
        rounds = hardware.dtype != NATIVE.dtype
        if not self._all_ranks(rounds) and rounds and is_auto and not hardware.profile.gpu:
            self._children.pop().stop()
            self._start_compute(fds, hardware.backend, NATIVE.dtype)

    def _count_ranks(self) -> int:
        return 1

    def _all_ranks(self, holds: bool) -> bool:
        """Whether a condition holds on every rank. All ranks must ask at the same points."""
        return holds

    def _start_compute(self, fds: list[int], backend: str, dtype: str = "") -> None:
        self._compute = Child("compute", "deltafin_pipe.compute.process", fds)
        self._add_child(self._compute)
        self._send(Choose(backend, dtype or self._settings.dtype))
        try:
            answer: Hardware | Failed = self._compute.channel.receive()
        except EOFError:
            raise EngineError(_describe_death(self._compute)) from None
        if isinstance(answer, Failed):
            raise EngineError(answer.reason)
        self.hardware, self._is_wired = answer, answer.profile.wired

    def _send(self, message: object) -> None:
        with suppress(EOFError):  # the watcher reports a death
            self._compute.channel.send(message)

    def _watch(self) -> None:
        try:
            with selectors.DefaultSelector() as selector:
                for child in self._children:
                    selector.register(child.channel, selectors.EVENT_READ, child)
                while not self.failure:
                    for key, _ in selector.select():
                        self._dispatch(key.data)
        finally:
            self._fail("the engine stopped unexpectedly: please report it")
            self._stop_children()

    def _dispatch(self, child: Child) -> None:
        try:
            messages = child.channel.drain()
        except EOFError:
            messages = [] if self.failure else [Failed(_describe_death(child))]
        for message in messages:
            if isinstance(message, Failed):
                self._fail(message.reason)
                return
            self.monitor.observe(message)
            if isinstance(message, Activity | DriveStates | Traffic):
                continue
            request = getattr(message, "request", None)
            with self._lock:
                sink = self._sinks.get(request)
                if isinstance(message, Finished):
                    self._sinks.pop(request, None)
                    self.usage.update(message.usage)
                    self._set_busy(bool(self._sinks))
            if sink:
                sink(message)

    def _fail(self, reason: str) -> None:
        with self._lock:
            self.failure = self.failure or reason
            sinks, self._sinks = self._sinks, {}
            self._set_busy(False)
        self.monitor.forget_requests()
        for sink in sinks.values():
            sink(Failed(self.failure))

    def _stop_children(self) -> None:
        children, self._children = self._children, []
        with self._after_children:
            if children:
                self._compute.ask_to_exit()
                if self._is_wired:
                    self._compute.wait(_UNWIRE_S)
            for child in children:
                child.stop()


def _describe_death(child: Child) -> str:
    ending = child.describe_exit()
    if child.stopped_s or child.process.returncode in (-signal.SIGINT, -signal.SIGTERM):
        return f"{ending}: run again"
    return f"{ending}: if the system ran out of memory, lower --memory; else run again"


def _budget(asked: int | None, available: int) -> int:
    if asked is not None and asked > available:
        log.warning(f"only {format_size(available)} of memory is free, so that is the budget")
    return run_budget(asked, available)


def _log_plan(plan: MemoryPlan, work: Workload, slot_bytes: int, experts: int) -> None:
    log.info("memory plan", budget=plan.budget, streamed=plan.streamed_bytes, **plan.parts)
    if plan.card:
        log.info("GPU memory plan", **plan.card)
    kept = plan.cache_slots + plan.frames
    if work.cache and kept < min(work.cache // slot_bytes, experts):
        log.warning(f"the memory budget leaves only {format_size(kept * slot_bytes)} of cache")
