"""`HttpServer` by itself, with small ASGI apps in place of the engine's."""

import contextlib
import http.client
import json
import socket
import threading

import pytest
from starlette.responses import PlainTextResponse, Response

from rayspec.errors import ResourceError
from rayspec.serve.back_pressure import BackPressure
from rayspec.serve.standalone import http_server
from rayspec.serve.standalone.http_server import HttpServer
from tests.support.head import free_port
from tests.support.server import Server

LARGE = 64 << 20


@pytest.fixture
def started():
    with contextlib.closing(HttpServer("127.0.0.1", free_port())) as server:
        yield server


def serve(server, app):
    server.serve(app, abort_answers=lambda error: None)


def test_a_request_that_comes_too_early_is_told_to_try_again(started):
    client = Server(started.port)
    status, headers, text = client.request("/v1/completions", {"prompt": "a"})
    assert (status, headers["retry-after"], json.loads(text)["error"]["code"]) == (503, "2", "starting")
    assert json.loads(client.request("/health")[2])["status"] == "starting"
    assert client.request("/-/healthz")[0] == 503

    serve(started, PlainTextResponse("ready"))
    answers = [client.request(path)[2] for path in ("/health", "/-/healthz", "/-/routes")]
    assert answers == ["ready", "success", '{"/":"rayspec"}']


def test_a_client_that_is_still_sending_gets_its_refusal(started):
    """urllib asks to close the connection, and reads nothing until it has sent the whole body."""
    serve(started, PlainTextResponse("refused", 401))
    status, _, text = Server(started.port).request("/", bytes(16 << 20))
    assert (status, text) == (401, "refused")


def test_a_port_is_not_shared_with_another_server_that_allows_it():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other, pytest.raises(ResourceError, match="--port"):
        HttpServer("127.0.0.1", other.getsockname()[1])


def test_an_unread_answer_stays_with_the_app_until_its_client_is_disconnected(started, monkeypatch, caplog):
    monkeypatch.setattr(http_server, "STALL_SECONDS", 0.3)
    log_at_the_end = []
    ended = threading.Event()

    async def app(scope, receive, send):
        await Response(bytes(LARGE))(scope, receive, send)
        log_at_the_end.append(caplog.text)
        ended.set()

    serve(started, BackPressure(app))
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", started.port, timeout=60)) as connection:
        connection.request("GET", "/")
        assert ended.wait(60)
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            connection.getresponse().read()
    assert "has not read on" in log_at_the_end[0]


def test_a_large_answer_that_is_read_arrives_whole(started):
    text = "0123456789" * 1_000_000
    serve(started, BackPressure(PlainTextResponse(text)))
    assert Server(started.port).request("/")[2] == text
