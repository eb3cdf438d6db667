"""`BackPressure` behind a real proxy of Ray Serve."""

import contextlib
import http.client
import urllib.request

import pytest
from ray import serve
from starlette.responses import PlainTextResponse, Response

from rayspec.serve.back_pressure import BackPressure
from tests.support.head import free_port
from tests.support.waiting import eventually

SIZE = 64 << 20


def application():
    ended = []

    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            for phase in "startup", "shutdown":
                await receive()
                await send({"type": f"lifespan.{phase}.complete"})
        elif scope["path"] == "/ended":
            await PlainTextResponse(str(len(ended)))(scope, receive, send)
        else:
            try:
                await Response(bytes(SIZE))(scope, receive, send)
            finally:
                ended.append(scope["path"])

    return BackPressure(app, stall_seconds=1)


@pytest.mark.slow
def test_a_client_that_has_stopped_reading_is_disconnected(cluster):
    @serve.deployment(ray_actor_options={"num_cpus": 0})
    @serve.ingress(application())
    class Sender:
        pass

    port = free_port()
    with contextlib.ExitStack() as stack:
        stack.callback(serve.shutdown)
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
        serve.run(Sender.bind())
        connection = stack.enter_context(contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)))
        connection.request("GET", "/large")
        eventually(lambda: urllib.request.urlopen(f"http://127.0.0.1:{port}/ended", timeout=60).read() == b"1")
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            connection.getresponse().read()
