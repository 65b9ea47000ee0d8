"""An engine's model, settings and processes: what lies behind the Python API.

The server and the tools work with this directly, through `core_of`.
"""

import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from deltafin_pipe.checkpoint.model import Model, open_model
from deltafin_pipe.checkpoint.usage import record_usage
from deltafin_pipe.cluster.hosts import Membership
from deltafin_pipe.compute.messages import Submit
from deltafin_pipe.engine.forks import unless_forked
from deltafin_pipe.engine.generation import Generation
from deltafin_pipe.engine.saved_state import prepare_root
from deltafin_pipe.engine.settings import Settings
from deltafin_pipe.engine.stats import EngineInfo
from deltafin_pipe.engine.status import Status, read_status
from deltafin_pipe.engine.supervisor import Supervisor
from deltafin_pipe.engine.vision import NO_TOWER, open_image_processor
from deltafin_pipe.planning.memory.plan import Workload
from deltafin_pipe.planning.tuning_file import with_tuning
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.ipc.messages import DriveState
from deltafin_pipe.text import ReplyStream, load_codec
from deltafin_pipe.text.image_processor import ImageProcessor
from deltafin_pipe.util.errors import EngineError, InputError
from deltafin_pipe.util.progress import OnProgress, ignore_progress

if TYPE_CHECKING:
    from deltafin_pipe.engine.rank import Rank

DEFAULT_MAX_NEW = 256
UNLIMITED = 2**62  # as a `max_new`, which is then what the context leaves
_RECORD_USAGE_S = 600


class Running(NamedTuple):
    supervisor: Supervisor
    info: EngineInfo


class EngineCore:
    """The processes end with `close`, or when the core and its generations are all collected."""

    def __init__(
        self,
        model: str | os.PathLike[str] | None,
        drives: Sequence[Drive],
        settings: Settings,
        members: Membership | None,
    ) -> None:
        began, self.settings = time.monotonic(), settings
        self.model = with_tuning(open_model(model, drives, share=bool(members)))
        codec = load_codec(self.model.folder, self.model.config)
        self.codec = replace(
            codec, image_processor=open_image_processor(self.model, settings.image_tokens)
        )
        if (settings.context or 0) > self.model.family.context:
            raise InputError(
                f"a context of {settings.context:,} tokens is more than the model's "
                f"{self.model.family.context:,}: lower it"
            )
        if settings.state_dir:
            prepare_root(settings.state_dir)
        self.running: Running | None = None
        self._usage_recorded = began
        self._open_s = time.monotonic() - began
        self._shut_down: Callable[[], object] = lambda: None
        self._closed = False
        self._loading = threading.Lock()
        self._requests = count()
        self.rank: Rank | None = None
        if members:
            from deltafin_pipe.engine import rank

            self.rank = rank.Rank(members, self.model, settings)
            self._shut_down = weakref.finalize(self, unless_forked(self.rank.leave))
            if self.takes_images and not self.rank.all_have_tower:
                self.codec = replace(codec, image_processor=NO_TOWER)

    def close(self) -> None:
        self._closed = True
        self._shut_down()

    @property
    def takes_images(self) -> bool:
        """Whether prompts may have images."""
        return isinstance(self.codec.image_processor, ImageProcessor)

    @property
    def failure(self) -> str | None:
        """Why the processes stopped, if they have."""
        return self.running.supervisor.failure if self.running else None

    @property
    def drives(self) -> tuple[DriveState, ...]:
        """Each drive's current state, also between requests. Empty until the model is loaded."""
        return self.running.supervisor.monitor.drives if self.running else ()

    def status(self) -> Status:
        """What the engine is doing now. The model must be loaded."""
        supervisor = self._supervisor()
        return read_status(supervisor.monitor, supervisor.plan)

    def totals(self) -> Counter[str]:
        """The router's and compute's counters since the engine started, by dotted name."""
        return self._supervisor().monitor.totals()

    def set_readers(self, path: str, readers: int) -> None:
        """Change how many reads a drive has in flight, while the engine runs."""
        drives = self.model.drives
        if path not in (paths := [str(drive.path) for drive in drives]):
            raise InputError(f"{path!r} is not a drive in use: give one of {', '.join(paths)}")
        replace(drives[paths.index(path)], readers=readers)  # checks the count
        self._supervisor().set_readers(paths.index(path), readers)

    def stop_summing(self) -> None:
        """Make no page sums while idle, so that the drives stay quiet for a measurement."""
        self._supervisor().summer.close()

    def workload(self) -> Workload:
        """The workload that the settings imply, before any request is known."""
        return replace(self.settings.workload(), drives=len(self.model.drives))

    def load(self, work: Workload, progress: OnProgress | None = None) -> Running:
        """Start the processes, unless that is done. `work` describes the requests to plan for."""
        with self._loading:
            if self.running is None and not self._closed:
                self.running = self._start(work, progress or ignore_progress)
            if self.running is None or self._closed:
                self._shut_down()  # another thread may have closed the engine during the load
                raise EngineError("the engine was closed: make a new one")
            return self.running

    def submit(self, submit: Submit, reply: ReplyStream, progress: OnProgress | None) -> Generation:
        if self.rank and not self.rank.leads:
            raise InputError("only rank 0 takes requests: on the others, call follow")
        tokens = len(submit.prompt)
        reply_tokens = DEFAULT_MAX_NEW if submit.max_new == UNLIMITED else submit.max_new
        supervisor, info = self.load(replace(self.workload(), at_least=tokens + reply_tokens))
        if tokens + min(submit.max_new, 1) > info.plan.context:
            raise InputError(
                f"the prompt has {tokens:,} tokens, and this engine has room for "
                f"{info.plan.context:,} with the reply: {self.context_advice()}"
            )
        largest = max((image.tokens for image in submit.images), default=0)
        if largest and not info.plan.holds_image(largest, tokens):
            raise InputError(
                f"an image of {largest:,} tokens needs more memory than this engine has: lower "
                "--image-tokens, or raise --memory"
            )
        submit = submit._replace(
            request=next(self._requests),
            max_new=min(submit.max_new, info.plan.context - tokens),
            drafts=submit.drafts and supervisor.drafts,
        )
        if time.monotonic() - self._usage_recorded > _RECORD_USAGE_S:
            self._usage_recorded = time.monotonic()
            record_usage(self.model, supervisor.take_usage())
        generation = Generation(supervisor, info, submit, reply, progress)
        weakref.finalize(generation, id, self)  # a generation keeps the processes alive
        return generation

    def context_advice(self) -> str:
        """What to do about a prompt that is too long."""
        context = self.running.info.plan.context if self.running else self.settings.context
        if context in (None, self.model.family.context):
            return "shorten it"
        return f"shorten it, or raise {'--context' if self.settings.context else '--memory'}"

    def _supervisor(self) -> Supervisor:
        if not self.running:
            raise EngineError("the model is not loaded yet")
        return self.running.supervisor

    def _start(self, work: Workload, progress: OnProgress) -> Running:
        began, settings, model = time.monotonic(), self.settings, self.model
        if settings.trunk == "int8":
            from deltafin_pipe.checkpoint.int8.trunk import with_int8_trunk

            model = with_int8_trunk(model, progress)
        supervise = self.rank.supervise if self.rank else Supervisor
        supervisor = supervise(model, settings, work, progress)
        self._shut_down = weakref.finalize(self, unless_forked(_shut_down), supervisor, self.model)
        info = EngineInfo(
            hardware=supervisor.hardware,
            device=supervisor.device,
            trunk=settings.trunk,
            synthetic=bool(model.config.get("synthetic")),
            plan=supervisor.plan,
            drives=model.drives,
            load_s=self._open_s + time.monotonic() - began,
            owners=self.rank.owners if self.rank else (),
        )
        return Running(supervisor, info)


def _shut_down(supervisor: Supervisor, model: Model) -> None:
    supervisor.close()
    record_usage(model, supervisor.take_usage())
