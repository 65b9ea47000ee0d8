"""The Python API."""

import inspect
import operator
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from deltafin_pipe.cluster import group
from deltafin_pipe.compute.messages import CheckpointAt, Recording, Submit
from deltafin_pipe.compute.sampling import Sampling
from deltafin_pipe.engine.core import DEFAULT_MAX_NEW, UNLIMITED, EngineCore
from deltafin_pipe.engine.generation import Generation, Result
from deltafin_pipe.engine.saved_state import unrepeated_tokens
from deltafin_pipe.engine.settings import SETTINGS, SamplingFlags, Settings
from deltafin_pipe.readers.drives import Drive
from deltafin_pipe.text import ChatOptions, with_schema
from deltafin_pipe.text.image_processor import PromptIds, images_of
from deltafin_pipe.text.parts import user_message
from deltafin_pipe.util.declared import Count, describe_options
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.progress import OnProgress
from deltafin_pipe.util.trace import tagged_trace

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Raw text, token ids, or chat messages in OpenAI's shape."""
Images = Sequence[Any]
"""Paths, the bytes of files, data: URLs or Pillow's images."""

MOST_PROMPT_LOGPROBS = 100  # limits the result's size, since a prompt may have a million tokens


class Engine:
    """A model and the processes that run it. Several threads may generate at once.

    The constructor checks the model and the drives. The processes start with `load`, or with the
    first request, and end with `close` or the `with` block. With MLX_RANK and MLX_HOSTFILE set, it
    also waits for the other ranks. Rank 0 then takes the requests, and the others `follow`.

    model=None
        A folder or a Hugging Face id. By default it is a small demonstration model.
    drives=()
        Folders that hold all or part of it, as `Drive`s or as `--drive` takes them.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        drives: Sequence[Drive | str | os.PathLike[str]] = (),
        **given: Any,
    ) -> None:
        members, settings = group(), Settings(**given)
        if settings.trace and members and members.rank:
            # Ranks get the same arguments, and may share a file system.
            settings = replace(settings, trace=tagged_trace(settings.trace, f"rank{members.rank}"))
        if isinstance(drives, str | os.PathLike | Drive):
            drives = [drives]
        self._core = EngineCore(model, [_drive(drive) for drive in drives], settings, members)
        self._model, self._codec = self._core.model, self._core.codec

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._core.close()

    @property
    def context(self) -> int | None:
        """The tokens that a prompt and its reply may have together; None before loading."""
        return self._core.running.info.plan.context if self._core.running else None

    def encode(
        self,
        prompt: Prompt,
        chat: ChatOptions | None = None,
        *,
        controls: bool = False,
        images: Images = (),
    ) -> list[int]:
        """The ids that the model would be given.

        With `controls`, the spelling of a control token in raw text becomes that token. The list
        that is returned carries the prompt's images. A copy does not, so `generate` refuses it.
        """
        _check_kind("chat", chat, ChatOptions)
        prompt = _with_images(prompt, images)
        if isinstance(prompt, bytes | bytearray):  # they would pass for ids
            raise InputError("the prompt is bytes: decode it to text")
        if isinstance(prompt, str):
            if chat is None:
                return self._checked_prompt(self._codec.encode(prompt, controls))
            prompt = [{"role": "user", "content": prompt}]
        if _is_chat(prompt):
            if controls:
                raise InputError("controls is for raw text: a chat's messages always stay text")
            messages: Any = prompt
            room = self.context or self._core.settings.context or self._model.family.context
            prompt = self._codec.encode_chat(messages, chat or ChatOptions(), room)
        return self._checked_prompt(prompt)

    def decode(self, ids: Sequence[int], *, controls: bool = True) -> str:
        """The text of those ids, with the spellings of control tokens or without them."""
        if isinstance(ids, str | bytes | bytearray):  # they could pass for ids
            raise InputError("ids is text: give token ids, as `encode` returns them")
        checked = self._checked_ids(ids, "ids must be a list of whole numbers")
        return self._codec.decode(checked, controls)

    def load(
        self,
        prompt_tokens: int | None = None,
        max_new: int | None = DEFAULT_MAX_NEW,
        *,
        progress: OnProgress | None = None,
    ) -> None:
        """Start the processes and load the trunk, unless that is done.

        With `prompt_tokens`, first check that memory can hold such a prompt and `max_new` more.
        """
        work = self._core.workload()
        if tokens := _checked_count("prompt_tokens", prompt_tokens, 1):
            reply = _checked_count("max_new", max_new)
            work = work.for_prompt(tokens, DEFAULT_MAX_NEW if reply is None else reply)
        self._core.load(work, progress)

    def follow(self) -> None:
        """On a rank after the first: do its share of rank 0's requests, until rank 0 closes."""
        core = self._core
        if not core.rank or core.rank.leads:
            raise InputError("only the ranks after the first follow: use generate or stream")
        core.rank.follow(lambda: core.load(core.workload())[0])

    def score(
        self, prompt: Prompt, *, chat: ChatOptions | None = None, progress: OnProgress | None = None
    ) -> list[float]:
        """The log-probability of each token of the prompt after the first, from one prefill."""
        result = self.generate(prompt, max_new=0, prompt_logprobs=0, chat=chat, progress=progress)
        return [logprob for logprob, _ in result.prompt_logprobs or ()]

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Run a request to its end, and return the result. `stream` lists the options."""
        with self.stream(prompt, **options) as generation:
            return generation.result()

    def stream(
        self,
        prompt: Prompt,
        *,
        images: Images = (),
        max_new: int | None = None,
        sampling: Sampling | Literal["model"] | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
        schema: Mapping[str, Any] | None = None,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        chat: ChatOptions | None = None,
        progress: OnProgress | None = None,
        resume: bool = False,
        record_routes: bool = False,
    ) -> Generation:
        """Start a request. It also ends, with "length", when the context is full.

        images           paths, files' bytes or Pillow images, about which a text prompt asks
        max_new          by default a chat runs to its end, and raw text gets 256; 0 only prefills
        sampling         "model" is what the model recommends, and the default for a chat; raw text
                         is greedy by default, and so is `Sampling()`
        stop             strings that end the text, and are left out of it
        ignore_eos       go on past the model's own stop tokens
        schema           a JSON schema that the answer must match, after any thinking
        logprobs         report this many of the best tokens at each step
        prompt_logprobs  score the prompt too, with this many of the best tokens at each position
        chat             send text as a user's message, and separate thinking from the answer
        progress         is called with how much of the prefill is done, and the total
        resume           replay what the same request left unfinished in `state_dir`, and go on
        record_routes    keep the experts that were chosen, for `Generation.routes`
        """
        _check_kind("chat", chat, ChatOptions)
        max_new, logprobs = _checked_count("max_new", max_new), _checked_count("logprobs", logprobs)
        prompt_logprobs = _checked_count("prompt_logprobs", prompt_logprobs)
        if (prompt_logprobs or 0) > MOST_PROMPT_LOGPROBS:
            raise InputError(
                f"prompt_logprobs is {prompt_logprobs}: it must be {MOST_PROMPT_LOGPROBS} or less"
            )
        if resume and record_routes:
            raise InputError("a resumed answer has no routes to record: drop one of the two")
        if resume and not self._core.settings.state_dir:
            raise InputError("there is nothing to resume from without a state_dir: give one")
        prompt = _with_images(prompt, images)
        if chat is None and _is_chat(prompt):
            chat = ChatOptions()
        if chat is not None and schema is not None:
            chat, schema = with_schema(chat, schema), None
        ids = self.encode(prompt, chat)
        self._codec.check_images(ids)
        if max_new is None:
            max_new = default_max_new(chat, ignore_eos)
        submit = Submit(
            request=0,
            prompt=list(ids),
            images=images_of(ids),
            max_new=UNLIMITED if max_new is None else max_new,
            stop_ids=frozenset() if ignore_eos else self._codec.stop_ids,
            sampling=self._checked_sampling(sampling, chat is not None),
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            grammar=self._codec.grammar(ids, chat, schema),
            thinking=self._codec.thinking(ids, chat),
            drafts=True,
            spare_seed=secrets.randbits(63),
            checkpoint_at=self._checkpoint_at(ids, chat),
            resume=resume,
            record_routes=bool(record_routes),
        )
        reply = self._codec.reply(ids, chat, [stop] if isinstance(stop, str) else stop or ())
        return self._core.submit(submit, reply, progress)

    def _checkpoint_at(self, ids: Sequence[int], chat: ChatOptions | None) -> CheckpointAt:
        """Where to checkpoint a recurrent state. A KV cache can be cut back to any position."""
        keeps = self._core.settings.state_memory != 0 or self._core.settings.state_dir
        if chat is None or not keeps or not self._model.family.state_bytes(0, 4):
            return CheckpointAt()
        tail = unrepeated_tokens(lambda messages: self._codec.encode_chat(messages, chat))
        return CheckpointAt(self._codec.preamble_length(ids), max(0, len(ids) - tail))

    def _record(self, ids: Sequence[int], max_new: int = 1) -> Recording:
        """The logits and routes of every position, for tests and measurements."""
        submit = Submit(0, self.encode(ids), max_new, record_routes=True, record_logits=True)
        return self._submit(submit).recording()

    def _submit(self, submit: Submit) -> Generation:
        """A request with fields that `stream` does not offer, for tests and measurements."""
        return self._core.submit(submit, self._codec.reply(submit.prompt), None)

    def _checked_sampling(
        self, sampling: Sampling | Literal["model"] | None, is_chat: bool
    ) -> Sampling:
        if sampling is None or sampling == "model":
            return SamplingFlags(sampling).resolve(self._codec.recommended_sampling, is_chat)
        _check_kind("sampling", sampling, Sampling)
        self._check_known(sampling.logit_bias, "logit_bias: ")
        return sampling

    def _checked_prompt(self, prompt: Any) -> list[int]:
        ids = self._checked_ids(prompt, "a prompt must be text, token ids or chat messages")
        if not ids:
            raise InputError("the prompt is empty: give at least one token")
        if len(ids) >= (context := self._model.family.context):
            raise InputError(
                f"the prompt has {len(ids):,} tokens, and the model's context is "
                f"{context:,} with the reply: shorten it"
            )
        return PromptIds(ids, images) if (images := images_of(prompt)) else ids

    def _checked_ids(self, given: Any, wrong_kind: str) -> list[int]:
        try:
            ids = list(map(operator.index, given))
        except TypeError:
            raise InputError(wrong_kind) from None
        self._check_known(ids)
        return ids

    def _check_known(self, ids: Iterable[int], field: str = "") -> None:
        size = self._model.family.vocab_size
        if (bad := next((i for i in ids if not 0 <= i < size), None)) is not None:
            raise InputError(
                f"{field}token id {bad} is outside the vocabulary: use 0 to {size - 1}"
            )


def _show_settings(engine: Any) -> None:
    """Make `help` and `inspect.signature` list the settings, which are declared in `Settings`."""
    *own, _ = inspect.signature(engine.__init__).parameters.values()
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=setting.default)
        for name, setting in SETTINGS.items()
    ]
    engine.__init__.__signature__ = inspect.Signature([*own, *keywords])
    engine.__doc__ = f"{inspect.getdoc(engine)}\n{describe_options(Settings)}"


_show_settings(Engine)


def default_max_new(chat: ChatOptions | None, ignore_eos: bool) -> int | None:
    """A chat's reply ends by itself, so it gets no limit. Other text may never end."""
    return None if chat is not None and not ignore_eos else DEFAULT_MAX_NEW


def core_of(engine: Engine) -> EngineCore:
    """For this package's own commands, which need more than the public API."""
    return engine._core


def _check_kind(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{name} is {value!r}: give a deltafin_pipe.{kind.__name__}")


def _checked_count(name: str, value: object, least: int = 0) -> int | None:
    """A plain int, which is all that the other ranks can decode, or None."""
    counts = Count(least)
    if (count := counts.convert(value)) is None and value is not None:
        raise InputError(f"{name} is {value!r}: it must be {counts.expected}")
    return count


def _with_images(prompt: Prompt, images: Images) -> Prompt:
    """With any images, text becomes a user's message that begins with them."""
    images = images if isinstance(images, list | tuple) else [images]
    if not images:
        return prompt
    if not isinstance(prompt, str):
        raise InputError(
            "images go with a text prompt: in a message, give each as a part of its content, "
            "{'type': 'image', 'image': Path(...)}"
        )
    sources = (Path(i) if isinstance(i, str) and not i.startswith("data:") else i for i in images)
    return [user_message(prompt, sources)]


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(m, Mapping) for m in prompt[:1])


def _drive(drive: Drive | str | os.PathLike[str]) -> Drive:
    if isinstance(drive, Drive):
        return drive
    return Drive.parse(drive) if isinstance(drive, str) else Drive(Path(drive))
