"""One request in the engine: a generation for each of its choices."""

import threading
import traceback
from collections.abc import Callable

from deltafin_pipe.engine.generation import Generation
from deltafin_pipe.readers.util.errors import EngineError, InputError, ModelError
from deltafin_pipe.readers.util.logs import log
from deltafin_pipe.serving.protocol.base import Api, Request, Update
from deltafin_pipe.serving.protocol.errors import ApiError
from deltafin_pipe.serving.served import Served, refusal

Event = Update | ApiError
"""Each choice gives its pieces, and then one result or one error."""


class Job:
    """Raises ApiError, or runs. `post` is called on a thread of each choice's own."""

    def __init__(
        self,
        served: Served,
        api: Api,
        request: Request,
        post: Callable[[Event], None],
        resume: bool = False,
    ) -> None:
        self._generations: list[Generation] = []
        self._request, self._post = request, post
        prompts = served.encode(request)
        self.response = api.response(request, served.model_info, prompts)
        try:
            for choice in range(request.choices):
                ids = prompts[choice // request.n]
                self._generations.append(served.generate(request, choice, ids, resume))
        except (InputError, EngineError) as error:
            self.cancel()
            raise self._explain(error) from None
        for choice in range(request.choices):
            threading.Thread(target=self._follow, args=(choice,), daemon=True).start()

    def cancel(self) -> None:
        for generation in self._generations:
            generation.cancel()

    def _follow(self, choice: int) -> None:
        last: Event
        try:
            with self._generations[choice] as generation:
                for piece in generation:
                    self._post(Update(choice, piece))
                last = Update(choice, generation.result())
        except Exception as error:  # whoever waits must hear of it
            last = self._explain(error)
        self._post(last)

    def _explain(self, error: Exception) -> ApiError:
        """A schema can turn out to be at fault in the middle of a reply."""
        return refusal(error, self._request) if isinstance(error, InputError) else failure(error)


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
