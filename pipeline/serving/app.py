"""The routes."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from prometheus_client.exposition import choose_encoder
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deltafin_pipe.readers.util.logs import log
from deltafin_pipe.serving.access import Access
from deltafin_pipe.serving.delivery import Delivery, Events, error_response, json_response
from deltafin_pipe.serving.job import failure
from deltafin_pipe.serving.protocol.errors import ApiError
from deltafin_pipe.serving.protocol.fields import parse_object
from deltafin_pipe.serving.protocol.requests import CHAT, COMPLETIONS, Defaults, read_request
from deltafin_pipe.serving.service import Service

_HEALTH, _METRICS, _MODELS = "/health", "/metrics", "/v1/models"
_ROUTES = (CHAT, COMPLETIONS, _MODELS, _HEALTH, _METRICS)
_SILENCE_S = 60


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    access: Access
    defaults: Defaults
    max_request_bytes: int
    keep_alive_s: float


class App:
    """A request passes the Host and Origin checks, CORS and the key, in that order."""

    def __init__(self, service: Service, settings: HttpSettings) -> None:
        self._service, self._settings = service, settings
        self._created = int(time.time())
        self._intake = ThreadPoolExecutor(2, "intake")  # parses and tokenizes, off the loop
        self._router = Router(
            [
                Route(CHAT, partial(self._complete, CHAT), methods=["POST"]),
                Route(COMPLETIONS, partial(self._complete, COMPLETIONS), methods=["POST"]),
                Route(_MODELS, self._models),
                Route(_MODELS + "/{name:path}", self._model),
                Route(_HEALTH, self._health),
                Route(_METRICS, self._metrics),
            ],
            redirect_slashes=False,
        )
        self._inner: ASGIApp = self._route
        if origins := settings.access.origins:
            self._inner = CORSMiddleware(self._route, sorted(origins), ["GET", "POST"], ["*"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] = scope["path"].rstrip("/") or "/"
        scope["app"] = self  # makes the router raise its errors

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                route, status = path if path in _ROUTES else "other", message["status"]
                self._service.metrics.responses.labels(route, status).inc()
                log.info("response", route=route, status=status)
            await send(message)

        try:
            self._settings.access.check_source(Headers(scope=scope))
        except ApiError as error:
            await error_response(error)(scope, receive, counted)
        else:
            await self._inner(scope, receive, counted)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] != _HEALTH:
                self._settings.access.check_key(Headers(scope=scope))
            await self._router(scope, receive, send)
            return
        except ClientDisconnect:
            return
        except ApiError as error:
            response = error_response(error)
        except HTTPException as error:
            asked = f"{scope['method']} {scope['path'][:100]}"
            known = f"POST {CHAT}, POST {COMPLETIONS} or GET {_MODELS}"
            problem = f"this server has no {asked}: use {known}"
            response = error_response(ApiError(problem, error.status_code, "unknown_url"))
            response.headers.update(error.headers or {})
        except Exception as error:
            response = error_response(failure(error))
        await response(scope, receive, send)

    async def _complete(self, route: str, http: HttpRequest) -> Response:
        def start(data: bytes, events: Events) -> Delivery:
            body = parse_object(data, "the request's body")
            request = read_request(route, body, self._settings.defaults)
            job = self._service.start(request, events.post)
            return Delivery(job, events, request.stream, self._settings.keep_alive_s)

        with self._service.arrival():
            data = await read_body(http, self._settings.max_request_bytes)
            return await asyncio.wrap_future(self._intake.submit(start, data, Events()))

    async def _models(self, _http: HttpRequest) -> Response:
        return json_response({"object": "list", "data": [self._describe_model()]})

    async def _model(self, http: HttpRequest) -> Response:
        if http.path_params["name"] != (name := self._service.served.name):
            raise ApiError(f"the only model here is {name}", 404, "model_not_found", "model")
        return json_response(self._describe_model())

    def _describe_model(self) -> dict[str, Any]:
        return {
            "id": self._service.served.name,
            "object": "model",
            "created": self._created,
            "owned_by": "deltafin-pipe",
            "max_model_len": self._service.served.context,
        }

    async def _health(self, _http: HttpRequest) -> Response:
        service, state = self._service, self._service.state
        body = {"status": state, "running": service.running, "waiting": service.waiting}
        return json_response(body, 200 if state == "ok" else 503)

    async def _metrics(self, http: HttpRequest) -> Response:
        encode, kind = choose_encoder(http.headers.get("accept", ""))
        return Response(encode(self._service.metrics.registry), headers={"content-type": kind})


async def read_body(http: HttpRequest, limit: int, silence_s: float = _SILENCE_S) -> bytes:
    """A client that stalls is given up, or it would keep its place for ever."""
    data, chunks = bytearray(), http.stream()
    size = int(http.headers.get("content-length", 0))
    while max(size, len(data)) <= limit:
        try:
            async with asyncio.timeout(silence_s):
                data += await anext(chunks)
        except StopAsyncIteration:
            return bytes(data)
        except TimeoutError:
            problem = f"no more of the request's body came for {silence_s:g} s: send it again"
            raise ApiError(problem, 408, "request_timeout") from None
    raise ApiError(
        f"the request's body is larger than {limit:,} bytes: shorten it, or raise "
        "--max-request-bytes",
        413,
        "request_too_large",
    )
