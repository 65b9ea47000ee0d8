"""Sending a request's response while it runs, and cancelling the request if the client leaves.

A prefill can outlast any idle timeout, so a keep-alive is written after each interval of silence.
A stream gets an event that adds nothing, and any other response gets white space before its JSON.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from deltafin_pipe.serving.protocol.base import Api
from deltafin_pipe.serving.protocol.base import Response as ApiResponse
from deltafin_pipe.serving.protocol.errors import ApiError, Json
from deltafin_pipe.serving.running import Event, RunningRequest

_UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}
STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", **_UNBUFFERED}
_JSON_HEADERS = {"content-type": "application/json", **_UNBUFFERED}
_RETRY_AFTER_S = "5"


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, "application/json")


def error_response(api: Api, error: ApiError) -> Response:
    headers = {}
    if error.status in (429, 503):
        headers["retry-after"] = _RETRY_AFTER_S
    elif error.status == 401:
        headers["www-authenticate"] = "Bearer"
    return json_response(api.error_body(error), error.status, headers)


class EventQueue:
    """Carries a request's events from its threads to the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[Event] = asyncio.Queue()

    def post(self, event: Event) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._queue.put_nowait, event)

    async def next(self, deadline: float) -> Event | None:
        """The next event, or None once the deadline has passed, even if events are queued."""
        if self._loop.time() < deadline:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    return await self._queue.get()
        return None


async def stream_events(
    response: ApiResponse, queue: EventQueue, keep_alive_s: float
) -> AsyncIterator[list[Json]]:
    """All the events of a stream, from its opening to its end or its failure."""
    now, events = asyncio.get_running_loop().time, response.opening()
    deadline = now() + keep_alive_s
    while True:
        if events:
            yield events
            deadline = now() + keep_alive_s
        if response.finished:
            return
        if isinstance(event := await queue.next(deadline), ApiError):
            yield response.failure(event)
            return
        events = [response.keep_alive()] if event is None else response.take(event)


def frames(events: list[Json], named: bool = True) -> bytes:
    return b"".join(
        (b"event: %s\n" % event["type"].encode() if named else b"")
        + b"data: %s\n\n" % _encode(event)
        for event in events
    )


class LiveResponse(Response):
    def __init__(
        self, api: Api, running: RunningRequest, events: EventQueue, keep_alive_s: float
    ) -> None:
        self._api, self._running, self._events = api, running, events
        self._stream, self._keep_alive_s = running.request.stream, keep_alive_s
        self._begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        self._reset_deadline()
        sending = self._send_stream() if self._stream else self._send_whole(scope, receive)
        tasks = [asyncio.create_task(sending), asyncio.create_task(_wait_for_disconnect(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            self._running.cancel()
            for task in tasks:
                task.cancel()

    async def _send_stream(self) -> None:
        response = self._running.response
        async for events in stream_events(response, self._events, self._keep_alive_s):
            await self._write(frames(events, response.names_events))
        await self._write(response.stream_ending if response.finished else b"", last=True)

    async def _send_whole(self, scope: Scope, receive: Receive) -> None:
        response = self._running.response
        while not response.finished:
            event = await self._events.next(self._deadline)
            if event is None:
                await self._write(b"\n")
            elif not isinstance(event, ApiError):
                response.take(event)
            elif self._begun:
                # Status 200 is already sent, so signal the failure by leaving the body unfinished.
                await self._write(_encode(self._api.error_body(event)))
                return
            else:
                await error_response(self._api, event)(scope, receive, self._send)
                return
        if self._begun:
            await self._write(_encode(response.whole()), last=True)
        else:
            await json_response(response.whole())(scope, receive, self._send)

    async def _write(self, data: bytes, last: bool = False) -> None:
        if not self._begun:
            self._begun = True
            headers = Headers(STREAM_HEADERS if self._stream else _JSON_HEADERS).raw
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        self._reset_deadline()
        await asyncio.sleep(0)  # let the loop notice a disconnect during a backlog of events

    def _reset_deadline(self) -> None:
        self._deadline = asyncio.get_running_loop().time() + self._keep_alive_s


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _encode(body: Any) -> bytes:
    """JSON in ASCII, because some clients split a stream at Unicode line ends such as U+2028."""
    return json.dumps(body, separators=(",", ":")).encode()
