"""The server's real routes in this process, without Ray."""

import asyncio
import json
from types import SimpleNamespace
from unittest import mock

from rayspec.serve.api_keys import ApiKeys, hash_api_key
from rayspec.serve.app import build_asgi_app
from rayspec.serve.gate import Gate
from rayspec.serve.options import read_options


class LocalServer:
    """`apieces` stands in for the engine, and has the signature of `Connection.apieces`."""

    def __init__(self, encoder, apieces, places=16, **options):
        handle = SimpleNamespace(model="tiny", encoder=encoder, sampling_defaults={}, fingerprint="fp", capacity=8)
        controls = SimpleNamespace(has_adapter=lambda _: False)
        self.connection = SimpleNamespace(handle=handle, encoder=encoder, controls=controls, apieces=apieces)
        checked = read_options({"api_key": None} | options)
        api_keys = ApiKeys([hash_api_key(key) for key in checked.api_key or ()])
        self.gate = Gate(places)
        with mock.patch("rayspec.serve.app.log_start"):
            self.app = build_asgi_app(self.connection, checked, api_keys, self.gate)

    @classmethod
    def on(cls, rig, **options):
        async def apieces(requests, window):
            for index, pieces in enumerate(rig.run(requests)):
                for piece in pieces:
                    yield index, piece

        return cls(rig.encoder, apieces, **options)

    def post(self, path, body, key=""):
        """Return the status and the JSON of an answer."""

        async def exchange():
            client = Client(self, path, body, key)
            await client.task
            return client.status, json.loads(client.received)

        return asyncio.run(exchange())


class Client:
    """One request, which starts at once. Without a `body`, call `upload`. Clear `reading` to stop reading."""

    def __init__(self, server, path, body=None, key=""):
        self.status = None
        self.received = bytearray()
        self.reading = asyncio.Event()
        self.reading.set()
        self._messages = asyncio.Queue()
        if body is not None:
            self.upload(json.dumps(body).encode(), last=True)
        headers = [(b"authorization", f"Bearer {key}".encode())]
        scope = {"type": "http", "method": "POST", "path": path, "headers": headers, "query_string": b""}
        self.task = asyncio.create_task(server.app(scope, self._messages.get, self._receive))

    def upload(self, data, last=False):
        self._messages.put_nowait({"type": "http.request", "body": data, "more_body": not last})

    def hang_up(self):
        self._messages.put_nowait({"type": "http.disconnect"})

    async def _receive(self, message):
        if message["type"] == "http.response.start":
            self.status = message["status"]
        else:
            await self.reading.wait()
            self.received += message["body"]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)
