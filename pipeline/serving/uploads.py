"""Reading requests' bodies, within one memory budget for them all.

An upload is charged only for the bytes received so far, so a stalled client blocks no other. When
the budget is spent, the upload that has been silent for longest is aborted.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from starlette.requests import Request

from deltafin_pipe.serving.protocol.errors import ApiError

_SILENCE_S = 60
_BUDGET_IN_BODIES = 4  # of the largest size


@dataclass(eq=False)
class _Upload:
    timeout: asyncio.Timeout
    data: bytearray = field(default_factory=bytearray)
    crowded_out: bool = False


class Uploads:
    def __init__(self, limit: int, silence_s: float = _SILENCE_S) -> None:
        self._limit, self._silence_s = limit, silence_s
        self._budget = _BUDGET_IN_BODIES * limit
        self._held = 0  # bytes, of uploads and of whole bodies that are still in use
        self._arriving: dict[_Upload, None] = {}  # the longest silent comes first

    @asynccontextmanager
    async def body(self, http: Request) -> AsyncIterator[bytes]:
        """The body counts against the budget until the block ends."""
        data = await self._read(http)
        self._held += len(data)
        try:
            yield data
        finally:
            self._held -= len(data)

    async def _read(self, http: Request) -> bytes:
        self._check_size(int(http.headers.get("content-length", 0)))
        upload = _Upload(asyncio.timeout(self._silence_s))
        try:
            async with upload.timeout:
                async for chunk in http.stream():
                    self._add(upload, chunk)
            return bytes(upload.data)
        except TimeoutError:
            if upload.crowded_out:
                raise _busy() from None
            problem = f"no more of the request's body came for {self._silence_s:g} s: send it again"
            raise ApiError(problem, 408, "request_timeout") from None
        finally:
            self._forget(upload)

    def _add(self, upload: _Upload, chunk: bytes) -> None:
        if upload.crowded_out:
            raise _busy()
        self._check_size(len(upload.data) + len(chunk))
        self._arriving.pop(upload, None)
        while self._held + len(chunk) > self._budget:
            if not (silent := next(iter(self._arriving), None)):
                raise _busy()
            self._forget(silent)
            silent.crowded_out = True
            _end_in(silent.timeout, 0)
        self._arriving[upload] = None
        self._held += len(chunk)
        upload.data += chunk
        _end_in(upload.timeout, self._silence_s)

    def _forget(self, upload: _Upload) -> None:
        self._arriving.pop(upload, None)
        self._held -= len(upload.data)
        upload.data.clear()

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise ApiError(
                f"the request's body is larger than {self._limit:,} bytes: shorten it, or raise "
                "--max-request-bytes",
                413,
                "request_too_large",
            )


def _end_in(timeout: asyncio.Timeout, seconds: float) -> None:
    if not timeout.expired():
        timeout.reschedule(asyncio.get_running_loop().time() + seconds)


def _busy() -> ApiError:
    problem = "the server is receiving too many large requests at once: send this one again"
    return ApiError(problem, 429, "queue_full")
