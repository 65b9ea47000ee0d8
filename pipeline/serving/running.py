"""One request in the engine: a generation for each of its choices."""

import threading
import time
import traceback
from collections.abc import Callable

from deltafin_pipe.engine.generation import Generation
from deltafin_pipe.serving.model import ServedModel, refusal
from deltafin_pipe.serving.protocol.base import Api, PromptProgress, Request, Update
from deltafin_pipe.serving.protocol.errors import ApiError
from deltafin_pipe.serving.scores import fit_scores
from deltafin_pipe.util.errors import EngineError, InputError, ModelError
from deltafin_pipe.util.logs import log
from deltafin_pipe.util.progress import OnProgress

Event = Update | ApiError
"""Each choice gives its pieces, and then one result or one error."""

_PROGRESS_S = 0.25  # the least time between two reports of a prefill's progress


class RunningRequest:
    """The constructor starts the request, or raises ApiError.

    Each choice has a thread of its own, which calls `post` with the choice's events.
    """

    def __init__(
        self,
        served: ServedModel,
        api: Api,
        request: Request,
        post: Callable[[Event], None],
        resume: bool = False,
    ) -> None:
        self._generations: list[Generation] = []
        prompts = served.encode(request)
        request = fit_scores(request, prompts, served.budget, served.sequences)
        self.request, self._post = request, post
        self.response = api.response(request, served.model_info, prompts)
        try:
            for choice in range(request.choices):
                ids = prompts[choice // request.n]
                report = self._reporter(choice, len(ids)) if request.return_progress else None
                self._generations.append(served.generate(request, choice, ids, resume, report))
        except (InputError, EngineError) as error:
            self.cancel()
            raise self._as_api_error(error) from None
        for choice in range(request.choices):
            threading.Thread(target=self._follow, args=(choice,), daemon=True).start()

    def cancel(self) -> None:
        for generation in self._generations:
            generation.cancel()

    def answer_now(self) -> None:
        for generation in self._generations:
            generation.answer_now()

    def _reporter(self, choice: int, tokens: int) -> OnProgress:
        times: list[float] = []  # of the first report and the last

        def report(done: int, total: int) -> None:
            now, cached = time.monotonic(), self._generations[choice].cached_tokens
            if not times or now >= times[-1] + _PROGRESS_S or done == total:
                times[1:] = [now]
                processed = cached + (tokens - cached) * done // total
                elapsed_ms = round((now - times[0]) * 1000)
                self._post(Update(choice, PromptProgress(tokens, cached, processed, elapsed_ms)))

        return report

    def _follow(self, choice: int) -> None:
        last: Event
        try:
            with self._generations[choice] as generation:
                for piece in generation:
                    self._post(Update(choice, piece))
                last = Update(choice, generation.result())
        except Exception as error:  # the consumer waits for a last event, whatever went wrong
            last = self._as_api_error(error)
        self._post(last)

    def _as_api_error(self, error: Exception) -> ApiError:
        """An InputError is the request's fault even in mid-reply, where a schema can still fail."""
        return refusal(error, self.request) if isinstance(error, InputError) else failure(error)


def failure(error: Exception) -> ApiError:
    """The 5xx error for an exception that the request did not cause."""
    if isinstance(error, EngineError):
        return ApiError(f"the engine stopped: {error}", 503, "engine_stopped")
    if isinstance(error, ModelError):
        log.error(str(error))
        return ApiError(str(error), 500, "model_error")
    log.debug("".join(traceback.format_exception(error)))
    message = f"a request failed ({type(error).__name__}: {error})"
    log.error(f"{message}: please report it, with --log-level debug")
    return ApiError(message, 500, "internal_error")
