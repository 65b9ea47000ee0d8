"""The Python API."""

import operator
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deltafin_pipe.checkpoint.model import Model, open_model
from deltafin_pipe.checkpoint.usage import record_usage
from deltafin_pipe.cluster import group
from deltafin_pipe.compute.messages import Recording, Submit
from deltafin_pipe.compute.sampling import Sampling
from deltafin_pipe.engine.forks import unless_forked
from deltafin_pipe.engine.generation import Generation, Result
from deltafin_pipe.engine.kept_state import passing_tokens, prepare_root
from deltafin_pipe.engine.settings import Settings, check_count
from deltafin_pipe.engine.stats import Setup
from deltafin_pipe.engine.supervisor import Supervisor
from deltafin_pipe.planning.memory import Workload
from deltafin_pipe.planning.tuning_file import with_tuning
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.readers.util.errors import EngineError, InputError
from deltafin_pipe.readers.util.home import user_path
from deltafin_pipe.readers.util.trace import tagged_trace
from deltafin_pipe.readers.util.units import parse_size
from deltafin_pipe.text import ChatOptions, load_codec

if TYPE_CHECKING:
    from deltafin_pipe.engine.rank import Rank

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Raw text, token ids, or chat messages in OpenAI's shape."""
Progress = Callable[[int, int], None]
"""Takes how much is done, and the total."""

DEFAULT_MAX_NEW = 256
_STATE_DISK = 20_000_000_000
_RECORD_USAGE_S = 600


class Engine:
    """A model and the processes that run it. Several threads may generate at once.

    The constructor checks the model and the drives. The processes start with `load`, or with the
    first request, and end with `close` or the `with` block. With MLX_RANK and MLX_HOSTFILE set, it
    also waits for the other ranks. Rank 0 then takes the requests, and the others `follow`.

    model          a folder or a Hugging Face id; by default a small demonstration model
    drives         folders that hold all or part of it, as `Drive`s or as `--drive` takes them
    memory         the budget for all processes, in bytes or like "8GB"; by default what is free
    cache          how much of it may keep experts for reuse; by default all that is left
    ring           the slots for reads and read-ahead; by default up to 1 GB
    backend        "auto", "mlx" or "native"
    dtype          of activations: "auto", "float32" or "bfloat16"
    trunk          "exact", or the lossy "int8"
    predict        read the next layer's likely experts early
    prefill_rows   rows a pass; by default the whole prompt, if it fits
    threads        of the native backend; by default one a core
    context        tokens to reserve for each sequence; by default 8,192, or the first request's
    sequences      how many requests may share a pass; the others wait
    state_memory   for the state of past requests, so that a prompt that goes on from one prefills
                   only what is new; 0 keeps none, and None chooses a size
    state_dir      also keep that state in this folder, and save long generations there as they go
    state_disk     the most that `state_dir` may hold; by default 20 GB
    read_deadline  seconds to wait for a silent drive that no other can replace, or a silent rank
    verify_reads   check a store's sums as reads arrive
    trace          write a Perfetto trace to this file; rank N adds `.rankN` before its suffix
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        drives: Sequence[Drive | str | os.PathLike[str]] = (),
        *,
        memory: int | str | None = None,
        cache: int | str | None = None,
        ring: int | str | None = None,
        backend: str = "auto",
        dtype: str = "auto",
        trunk: str = "exact",
        predict: bool = True,
        prefill_rows: int | None = None,
        threads: int | None = None,
        context: int | None = None,
        sequences: int = 1,
        state_memory: int | str | None = 0,
        state_dir: str | os.PathLike[str] | None = None,
        state_disk: int | str | None = None,
        read_deadline: float = 30.0,
        verify_reads: bool = False,
        trace: str | os.PathLike[str] | None = None,
    ) -> None:
        began, members = time.monotonic(), group()
        self._settings = Settings(
            memory=_size(memory),
            cache=_size(cache),
            ring=_size(ring),
            backend=backend,
            dtype=dtype,
            trunk=trunk,
            predict=predict,
            prefill_rows=prefill_rows,
            threads=threads,
            context=context,
            sequences=sequences,
            state_memory=_size(state_memory),
            state_dir=None if state_dir is None else user_path(state_dir),
            state_disk=_STATE_DISK if (disk := _size(state_disk)) is None else disk,
            read_deadline=read_deadline,
            verify_reads=verify_reads,
            trace=None if trace is None else _trace_file(trace, members.rank if members else 0),
        )
        if isinstance(drives, str | os.PathLike | Drive):
            drives = [drives]
        drives = [_drive(drive) for drive in drives]
        self._model = with_tuning(open_model(model, drives, share=bool(members)))
        self._codec = load_codec(self._model.folder, self._model.config)
        if context is not None and context > self._model.family.context:
            raise InputError(
                f"a context of {context:,} tokens is more than the model's "
                f"{self._model.family.context:,}: lower it"
            )
        if self._settings.state_dir:
            prepare_root(self._settings.state_dir)
        self._usage_recorded = began
        self._open_s = time.monotonic() - began
        self._running: tuple[Supervisor, Setup] | None = None
        self._shut_down: Callable[[], object] = lambda: None
        self._closed = False
        self._loading = threading.Lock()
        self._requests = count()
        self._rank: Rank | None = None
        if members:
            from deltafin_pipe.engine import rank

            self._rank = rank.Rank(members, self._model, self._settings)
            self._shut_down = weakref.finalize(self, unless_forked(self._rank.leave))

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        self._shut_down()

    @property
    def context(self) -> int | None:
        """The tokens that a prompt and its reply may have together; None before loading."""
        return self._running[1].plan.context if self._running else None

    def encode(self, prompt: Prompt, chat: ChatOptions | None = None) -> list[int]:
        """The ids that the model would be given."""
        _check_kind("chat", chat, ChatOptions)
        if isinstance(prompt, bytes | bytearray):  # they would pass for ids
            raise InputError("the prompt is bytes: decode it to text")
        if isinstance(prompt, str):
            if chat is None:
                return self._checked(self._codec.encode(prompt))
            prompt = [{"role": "user", "content": prompt}]
        if _is_chat(prompt):
            messages: Any = prompt
            return self._checked(self._codec.encode_chat(messages, chat or ChatOptions()))
        return self._checked(prompt)

    def load(
        self,
        prompt_tokens: int | None = None,
        max_new: int = DEFAULT_MAX_NEW,
        *,
        progress: Progress | None = None,
    ) -> None:
        """Start the processes and load the trunk, unless that is done.

        With `prompt_tokens`, reserve memory for just a prompt of that size and `max_new` more,
        and leave the rest to the trunk and the cache.
        """
        context = self._settings.context
        if prompt_tokens is not None:
            check_count("prompt_tokens", prompt_tokens, 1)
            check_count("max_new", max_new, 1)
            context = context or min(prompt_tokens + max_new, self._model.family.context)
        self._load(context, prompt_tokens, 0, progress)

    def follow(self) -> None:
        """On a rank after the first: do its share of rank 0's requests, until rank 0 closes."""
        if not self._rank or self._rank.leads:
            raise InputError("only the ranks after the first follow: use generate or stream")
        self._rank.follow(lambda: self._load(None, None, 0, None)[0])

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """The whole of `stream`, which lists the options."""
        with self.stream(prompt, **options) as generation:
            return generation.result()

    def stream(
        self,
        prompt: Prompt,
        *,
        max_new: int = DEFAULT_MAX_NEW,
        sampling: Sampling | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
        logprobs: int | None = None,
        chat: ChatOptions | None = None,
        progress: Progress | None = None,
        resume: bool = False,
        _live: bool = False,
    ) -> Generation:
        """Start a request. It also ends, with "length", when the context is full.

        stop        strings that end the text, and are left out of it
        ignore_eos  go on past the model's own stop tokens
        logprobs    report this many of the best tokens at each step
        chat        send text as a user's message, and part the reply's thinking from its answer
        progress    is told how far the prefill is
        resume      replay what the same request left unfinished in `state_dir`, and go on
        """
        _check_kind("sampling", sampling, Sampling)
        if chat is None and _is_chat(prompt):
            chat = ChatOptions()
        stop_ids = frozenset() if ignore_eos else self._codec.stop_ids
        ids = self.encode(prompt, chat)
        submit = Submit(0, ids, max_new, stop_ids, sampling or Sampling(), logprobs, _live)
        if resume and not self._settings.state_dir:
            raise InputError("there is nothing to resume from without a state_dir: give one")
        submit = submit._replace(
            spare_seed=secrets.randbits(63), keep_at=self._keep_at(ids, chat), resume=resume
        )
        return self._submit(submit, chat, [stop] if isinstance(stop, str) else stop or (), progress)

    def _keep_at(self, ids: Sequence[int], chat: ChatOptions | None) -> int:
        """Where the next turn will part from this prompt, if state cannot be rewound to there."""
        keeps = self._settings.state_memory != 0 or self._settings.state_dir
        if chat is None or not keeps or not self._model.family.state_bytes(0, 4):
            return 0
        passing = passing_tokens(lambda messages: self._codec.encode_chat(messages, chat))
        return max(0, len(ids) - passing)

    def _record(self, ids: Sequence[int], max_new: int = 1) -> Recording:
        """The logits and routes of every position, for tests and measurements."""
        submit = Submit(0, self.encode(ids), max_new, record_routes=True, record_logits=True)
        return self._submit(submit)._recording()

    def _submit(
        self,
        submit: Submit,
        chat: ChatOptions | None = None,
        stop: Sequence[str] = (),
        progress: Progress | None = None,
    ) -> Generation:
        if self._rank and not self._rank.leads:
            raise InputError("only rank 0 takes requests: on the others, call follow")
        check_count("max_new", submit.max_new, 1)
        if submit.logprobs is not None:
            check_count("logprobs", submit.logprobs, 0)
        reply, tokens = self._codec.reply(submit.prompt, chat, stop), len(submit.prompt)
        supervisor, setup = self._load(self._settings.context, None, tokens + submit.max_new, None)
        if tokens >= setup.plan.context:
            raise InputError(
                f"the prompt has {tokens:,} tokens, and this engine has room for "
                f"{setup.plan.context:,} with the reply: shorten it, or raise the context"
            )
        max_new = min(submit.max_new, setup.plan.context - tokens)
        submit = submit._replace(request=next(self._requests), max_new=max_new)
        if time.monotonic() - self._usage_recorded > _RECORD_USAGE_S:
            self._usage_recorded = time.monotonic()
            record_usage(self._model, supervisor.take_usage())
        generation = Generation(supervisor, setup, submit, reply, progress)
        weakref.finalize(generation, id, self)  # a generation keeps its engine alive
        return generation

    def _checked(self, prompt: Any) -> list[int]:
        family = self._model.family
        try:
            ids = list(map(operator.index, prompt))
        except TypeError:
            raise InputError("a prompt must be text, token ids or chat messages") from None
        if not ids:
            raise InputError("the prompt is empty: give at least one token")
        if (bad := next((i for i in ids if not 0 <= i < family.vocab_size), None)) is not None:
            raise InputError(
                f"token id {bad} is outside the vocabulary: use 0 to {family.vocab_size - 1}"
            )
        if len(ids) >= family.context:
            raise InputError(
                f"the prompt has {len(ids):,} tokens, and the model's context is "
                f"{family.context:,} with the reply: shorten it"
            )
        return ids

    def _load(
        self,
        context: int | None,
        prompt: int | None,
        at_least: int,
        progress: Progress | None,
        sequences: int | None = None,
    ) -> tuple[Supervisor, Setup]:
        with self._loading:
            if self._running is None and not self._closed:
                most = sequences or self._settings.sequences
                work = Workload(context=context, at_least=at_least, prompt=prompt, sequences=most)
                self._running = self._start(work, progress or (lambda done, total: None))
            if self._running is None or self._closed:
                self._shut_down()  # another thread may have closed it while it loaded
                raise EngineError("the engine was closed: make a new one")
            return self._running

    def _start(self, work: Workload, progress: Progress) -> tuple[Supervisor, Setup]:
        began, settings, model = time.monotonic(), self._settings, self._model
        if settings.trunk == "int8":
            from deltafin_pipe.checkpoint.int8.trunk import with_int8_trunk

            model = with_int8_trunk(model, progress)
        work = replace(
            work,
            prefill_rows=settings.prefill_rows,
            cache=settings.cache,
            ring=settings.ring,
            predict=settings.predict,
            drives=len(model.drives),
        )
        supervise = self._rank.supervise if self._rank else Supervisor
        supervisor = supervise(model, settings, work, progress)
        self._shut_down = weakref.finalize(self, unless_forked(_shut_down), supervisor, self._model)
        return supervisor, Setup(
            hardware=supervisor.hardware,
            device=supervisor.device,
            trunk=settings.trunk,
            synthetic=bool(model.config.get("synthetic")),
            plan=supervisor.plan,
            drives=model.drives,
            load_s=self._open_s + time.monotonic() - began,
            owners=self._rank.owners if self._rank else (),
        )


def _shut_down(supervisor: Supervisor, model: Model) -> None:
    supervisor.close()
    record_usage(model, supervisor.take_usage())


def _check_kind(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{name} is {value!r}: give a deltafin_pipe.{kind.__name__}")


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(m, Mapping) for m in prompt[:1])


def _size(size: int | str | None) -> int | None:
    return parse_size(size) if isinstance(size, str) else size


def _trace_file(trace: str | os.PathLike[str], rank: int) -> Path:
    """Ranks get the same arguments, and may share a file system."""
    path = user_path(trace)
    return tagged_trace(path, f"rank{rank}") if rank else path


def _drive(drive: Drive | str | os.PathLike[str]) -> Drive:
    if isinstance(drive, Drive):
        return drive
    return Drive.parse(drive) if isinstance(drive, str) else Drive(Path(drive))
