"""One request in the engine: a generation for each of its choices."""

import threading
import traceback
from collections.abc import Callable
from dataclasses import replace

from deltafin_pipe.engine.generation import Generation
from deltafin_pipe.readers.util.errors import EngineError, InputError, ModelError
from deltafin_pipe.readers.util.logs import log
from deltafin_pipe.serving.protocol.errors import ApiError
from deltafin_pipe.serving.protocol.requests import Request
from deltafin_pipe.serving.protocol.responses import Response, Update
from deltafin_pipe.serving.served import Served, refusal

Event = Update | ApiError
"""Each choice gives its pieces, and then one result or one error."""


class Job:
    """Raises ApiError, or runs. `post` is called on a thread of each choice's own."""

    def __init__(
        self, served: Served, request: Request, post: Callable[[Event], None], resume: bool = False
    ) -> None:
        self._generations: list[Generation] = []
        prompts = [served.encode(prompt, request.chat) for prompt in request.prompts]
        self.response = Response(request, served.name, served.tokens)
        try:
            for ids in prompts:
                for number in range(request.n):
                    self._generations.append(_generate(served, request, ids, number, resume))
        except (InputError, EngineError) as error:
            self.cancel()
            raise refusal(error) if isinstance(error, InputError) else failure(error) from None
        for index, generation in enumerate(self._generations):
            threading.Thread(target=_follow, args=(index, generation, post), daemon=True).start()

    def cancel(self) -> None:
        for generation in self._generations:
            generation.cancel()


def failure(error: Exception) -> ApiError:
    """An error that is no fault of the request's."""
    if isinstance(error, EngineError):
        return ApiError(f"the engine stopped: {error}", 503, "engine_stopped")
    if isinstance(error, ModelError):
        log.error(str(error))
        return ApiError(str(error), 500, "model_error")
    log.debug("".join(traceback.format_exception(error)))
    message = f"a request failed ({type(error).__name__}: {error})"
    log.error(f"{message}: please report it, with --log-level debug")
    return ApiError(message, 500, "internal_error")


def _generate(
    served: Served, request: Request, ids: list[int], number: int, resume: bool
) -> Generation:
    sampling = request.sampling
    if sampling.seed is not None:  # or all of a prompt's choices would be the same
        sampling = replace(sampling, seed=sampling.seed + number)
    return served.engine.stream(
        ids,
        max_new=request.max_tokens or served.context,
        sampling=sampling,
        stop=request.stop,
        ignore_eos=request.ignore_eos,
        logprobs=request.logprobs,
        chat=request.chat,
        resume=resume,
    )


def _follow(index: int, generation: Generation, post: Callable[[Event], None]) -> None:
    last: Event
    try:
        with generation:
            for piece in generation:
                post(Update(index, piece))
            last = Update(index, generation.result())
    except Exception as error:  # whoever waits must hear of it
        last = failure(error)
    post(last)
