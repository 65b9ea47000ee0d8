"""Keys, foreign headers and hostile bodies. Nothing here binds or calls anything but loopback."""

import asyncio
import json
import socket
from contextlib import closing

import openai
import pytest
from starlette.requests import Request

from deltafin_pipe.serving.access import plan_access
from deltafin_pipe.serving.protocol.errors import ApiError
from deltafin_pipe.serving.uploads import Uploads
from support.cli import refusal
from support.server import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Server, user

KEY = {"Authorization": "Bearer sesame"}
PAGE = "http://localhost:3000"


@pytest.fixture(scope="module")
def guarded(model):
    options = ("--allow-host", "LLM.example", "--allow-origin", PAGE, "--max-request-bytes", 1000)
    with Server(model, *options, env={"DELTAFIN_PIPE_API_KEY": "sesame"}) as running:
        yield running


def test_a_key_guards_all_but_health(guarded):
    with pytest.raises(openai.AuthenticationError):
        guarded.complete("Hello")
    for path in ("/v1/models", "/metrics", "/nowhere"):
        for value in ("", "sesame", "Bearer ", "Bearer sesam", "Basic sesame", "Bearer sésame"):
            status, error = guarded.refusal(path, headers={"Authorization": value})
            assert (status, error["code"]) == (401, "invalid_api_key")
    assert guarded.health()["status"] == "ok"
    client = guarded.client.with_options(api_key="sesame")
    assert client.chat.completions.create(model="any", messages=user("Hi"), max_tokens=1).choices
    assert "sesame" not in guarded.log


def test_every_route_is_behind_the_same_guards(guarded):
    counts = (f"{MESSAGES}/count_tokens", f"{RESPONSES}/input_tokens")
    for path in (MESSAGES, RESPONSES, *counts, "/tokenize", "/detokenize"):
        limit = "max_output_tokens" if path.startswith(RESPONSES) else "max_tokens"
        body = {"messages": user("Hi"), "input": "Hi", "tokens": [], limit: 1}
        for headers, padding, status in (
            ({"x-api-key": "sesame"}, "", 200),
            ({"x-api-key": "sesam"}, "", 401),
            ({"Host": "evil.example", **KEY}, "", 403),
            (KEY, " " * 1000, 413),
        ):
            response = guarded.fetch(path, body | {"padding": padding}, headers)
            assert response.status == status
            in_anthropics_form = json.loads(response.data).get("type") == "error"
            assert in_anthropics_form == (status != 200 and path.startswith(MESSAGES))


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        *(("Host", host, 200) for host in ("localhost:80", "LOCALHOST.", "[::1]:8", "127.0.0.1")),
        *(("Host", host, 403) for host in ("evil.example", "localhost.evil.example", "")),
        *(("Host", host, 403) for host in ("evil.example@localhost", "192.0.2.1", "[")),
        *(("Origin", origin, 403) for origin in ("https://evil.example", "null", PAGE)),
    ],
)
def test_foreign_hosts_and_origins_are_refused_by_default(server, header, value, status):
    assert server.fetch("/health", headers={header: value}).status == status
    assert server.fetch(COMPLETIONS, {"prompt": "a"}, {header: value}).status == status


def test_named_hosts_and_origins_are_let_in(guarded):
    assert guarded.fetch("/health", headers={"Host": "llm.example:443"}).status == 200
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-any"}
    preflight = guarded.fetch(CHAT, headers={"Origin": PAGE, **asks}, method="OPTIONS")
    assert preflight.status == 200
    for headers, status in (({}, 401), (KEY, 200)):
        response = guarded.fetch("/v1/models", headers={"Origin": PAGE, **headers})
        assert (response.status, response.headers["access-control-allow-origin"]) == (status, PAGE)
    status, error = guarded.refusal("/v1/models", headers={"Origin": PAGE + "1", **KEY})
    assert status == 403 and "--allow-origin" in error["message"]


def test_listening_beyond_loopback_needs_a_key_or_the_waiver():
    with pytest.raises(ValueError, match="--allow-no-key"):
        plan_access("0.0.0.0", "0.0.0.0", None)
    keyless = plan_access("::", "::", None, allow_no_key=True)
    for access in (plan_access("::", "::", "key"), keyless):
        access.check_source({"host": "192.0.2.1:8000"})
        with pytest.raises(ApiError, match="--allow-host"):
            access.check_source({"host": "evil.example:8000"})


def test_the_command_refuses_before_it_listens(model):
    assert "--allow-no-key" in refusal("serve", model, "--host", "0.0.0.0", "--port", 0)
    assert "API key is empty" in refusal("serve", model, "--api-key", " ", "--port", 0)
    assert "nan is not a number" in refusal("serve", model, "--keep-alive", "nan", "--port", 0)
    assert "every request" in refusal("serve", model, "--max-request-bytes", 0, "--port", 0)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in refusal("serve", model, "--port", taken.getsockname()[1])


@pytest.mark.parametrize(
    ("header", "value", "start"),
    [("Content-Length", 10**12, b""), ("Transfer-Encoding", "chunked", b"7d0\r\n" + b" " * 2000)],
)
def test_an_oversized_body_is_refused_before_it_has_arrived(guarded, header, value, start):
    with closing(guarded.connect()) as connection:
        connection.putrequest("POST", CHAT)
        for name, text in {header: value, **KEY}.items():
            connection.putheader(name, text)
        connection.endheaders(start)
        response = connection.getresponse()
        assert response.status == 413
        assert "--max-request-bytes" in json.loads(response.read())["error"]["message"]


def test_a_body_that_stalls_is_given_up():
    stalled = Request({"type": "http", "headers": []}, asyncio.Event().wait)
    with pytest.raises(ApiError, match="send it again") as caught:
        asyncio.run(Uploads(1000, silence_s=0).body(stalled).__aenter__())
    assert caught.value.status == 408


def test_the_client_hears_why_its_large_body_was_refused(server):
    with pytest.raises(openai.APIStatusError, match="--max-request-bytes"):
        server.complete("a" * 17_000_000)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        pytest.param(b"[" * 2_000_000, "nested", id="brackets"),
        pytest.param(b'{"prompt": "a", "x":' + b"[" * 200 + b"]" * 200 + b"}", "nested", id="deep"),
        pytest.param(b'{"seed": ' + b"9" * 100_000 + b"}", "not valid JSON", id="digits"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b"", "not valid JSON"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
        (b"[]", "must be a JSON object"),
    ],
)
def test_bodies_that_are_not_requests(server, body, cause):
    status, error = server.refusal(COMPLETIONS, body)
    assert status == 400 and cause in error["message"]


def test_unknown_routes_and_methods(server):
    assert server.refusal("/v1/embeddings", {})[0] == 404
    status, error = server.refusal(CHAT)
    assert status == 405 and f"POST {CHAT}" in error["message"]
