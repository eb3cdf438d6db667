"""The HTTP routes."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from rayspec.api.call import Call
from rayspec.api.errors import ApiError
from rayspec.api.requests import parse_json
from rayspec.api.service import Json, Service
from rayspec.connection import Connection
from rayspec.errors import RayspecError
from rayspec.outputs import Output
from rayspec.serve.gate import Gate
from rayspec.serve.metrics import Metrics
from rayspec.serve.responses import CallResponse, error_response, json_response
from rayspec.version import __version__

_Endpoint = Callable[[Request], Awaitable[Response]]


def build_routes(connection: Connection, served_names: list[str], gate: Gate) -> Starlette:
    service = Service(connection.launched, served_names)
    server = _Endpoints(connection, service, gate)
    routes = [
        *(Route(path, server.generation(prepare), methods=["POST"]) for path, prepare in service.routes.items()),
        Route("/tokenize", server.lookup(service.tokenize), methods=["POST"]),
        Route("/detokenize", server.lookup(service.detokenize), methods=["POST"]),
        Route("/v1/models", server.models),
        Route("/v1/models/{name:path}", server.models),
        Route("/health", server.health),
        Route("/metrics", server.metrics),
    ]
    handlers = dict.fromkeys((RayspecError, HTTPException, ClientDisconnect, Exception), _refuse)
    return Starlette(routes=routes, exception_handlers=handlers)


class _Endpoints:
    def __init__(self, connection: Connection, service: Service, gate: Gate) -> None:
        self._connection = connection
        self._service = service
        self._gate = gate
        self._metrics = Metrics(service.names[0])

    def generation(self, prepare: Callable[[Json], Call]) -> _Endpoint:
        async def endpoint(request: Request) -> Response:
            self._gate.authenticate(request)
            self._gate.require_room()  # before the work of tokenizing
            call = await self._prepared(request, prepare)
            return CallResponse(call, self._run(call))

        return endpoint

    def lookup(self, answer: Callable[[Json], Json]) -> _Endpoint:
        async def endpoint(request: Request) -> Response:
            self._gate.authenticate(request)
            return json_response(await self._prepared(request, answer))

        return endpoint

    async def models(self, request: Request) -> Response:
        self._gate.authenticate(request)
        if name := request.path_params.get("name"):
            return json_response(self._service.model_card(name))
        return json_response({"object": "list", "data": [*map(self._service.model_card, self._service.names)]})

    async def health(self, _: Request) -> Response:
        self._gate.require_open()
        status = await self._connection.status()
        body = {"status": status.state, "version": __version__, "replicas": [*map(dataclasses.asdict, status.replicas)]}
        return json_response(body | ApiError(503, status.error).body(), 503) if status.error else json_response(body)

    async def metrics(self, _: Request) -> Response:
        status = None
        with contextlib.suppress(RayspecError):
            status = await self._connection.status()
        return Response(self._metrics.render(status), media_type=CONTENT_TYPE_LATEST)

    async def _prepared(self, request: Request, prepare: Callable[[Json], Any]) -> Any:
        """Tokenizing and compiling a schema run on a thread, so that they hold up no stream."""
        data = await self._gate.read(request)
        return await asyncio.to_thread(lambda: prepare(parse_json(data)))

    async def _run(self, call: Call) -> AsyncGenerator[tuple[int, Output], None]:
        with self._gate.holding(len(call.submissions)), self._metrics.watching(len(call.submissions)) as observe:
            async with contextlib.aclosing(self._connection.apieces(call.submissions)) as pieces:
                async for index, piece in pieces:
                    observe(index, piece)
                    yield index, piece


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        advice = "The routes for generation are POST /v1/chat/completions and POST /v1/completions."
        error = ApiError(error.status_code, f"{request.method} {request.url.path:.200}: {error.detail}. {advice}")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(400, "The connection closed before the body was whole.")
    return error_response(error if isinstance(error, RayspecError) else ApiError(500, f"The server failed: {error!r}"))
