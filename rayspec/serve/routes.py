"""The HTTP routes."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Awaitable, Callable

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from rayspec.actors.client.connection import Connection
from rayspec.actors.client.trace import by_replica, trace_of
from rayspec.api.bodies import Json
from rayspec.api.call import Call
from rayspec.api.errors import ApiError
from rayspec.api.limits import MAX_CHOICES
from rayspec.api.service import Service
from rayspec.errors import RayspecError, RequestError
from rayspec.frontend.structured_output.grammars import compiling_for
from rayspec.protocol.version import __version__
from rayspec.sampling.token_table import load_token_table
from rayspec.serve.access import HUNG_UP, AccessLog, Exchange, quoted
from rayspec.serve.back_pressure import BackPressure
from rayspec.serve.backlog import Pieces
from rayspec.serve.callers import Caller
from rayspec.serve.controls import control_routes
from rayspec.serve.gate import Gate
from rayspec.serve.metrics import Metrics
from rayspec.serve.options import ServerOptions
from rayspec.serve.preparation import Preparer
from rayspec.serve.responses import CallResponse, CountedResponse, error_response, json_response
from rayspec.serve.start_log import log_start

logger = logging.getLogger("rayspec")

_Endpoint = Callable[[Request], Awaitable[Response]]
_TRACE_SECONDS, _LONGEST_TRACE = 5, 120


def build_routes(connection: Connection, options: ServerOptions, gate: Gate) -> ASGIApp:
    service = Service(connection.handle, options.served_model_name, options.parsers(), connection.controls.has_adapter)
    load_token_table(connection.encoder.vocabulary)
    metrics = Metrics(service.names[0], options.metric_prefix)
    server = _Endpoints(connection, service, gate, metrics, options.share_between_callers)
    routes = [
        *(Route(path, server.generation(prepare), methods=["POST"]) for path, prepare in service.routes.items()),
        Route("/v1/messages/count_tokens", server.lookup(service.count_tokens), methods=["POST"]),
        Route("/tokenize", server.lookup(service.tokenize), methods=["POST"]),
        Route("/detokenize", server.lookup(service.detokenize), methods=["POST"]),
        Route("/v1/models", server.models),
        Route("/v1/models/{name:path}", server.models),
        Route("/health", server.health),
        Route("/metrics", server.metrics),
        Route("/trace", server.trace),
        *(control_routes(connection.controls, service.names, gate) if options.enable_controls else ()),
    ]
    handlers = dict.fromkeys((RayspecError, HTTPException, ClientDisconnect, Exception), _refuse)
    app: ASGIApp = Starlette(routes=routes, exception_handlers=handlers)
    if options.allowed_origins:
        exposed = ["x-request-id", "request-id", "retry-after"]
        app = CORSMiddleware(app, options.allowed_origins, ["GET", "POST"], ["*"], expose_headers=exposed)
    log_start(connection.handle, service)
    return BackPressure(AccessLog(app, {route.path for route in routes}, metrics.count_status))


class _Endpoints:
    def __init__(
        self, connection: Connection, service: Service, gate: Gate, metrics: Metrics, share_between_callers: bool
    ) -> None:
        self._share_between_callers = share_between_callers
        self._connection = connection
        self._service = service
        self._gate = gate
        self._preparer = Preparer(gate)
        self._metrics = metrics
        # Of one call's sequences, this many are in the engine at a time: enough to keep it full.
        self._window = max(MAX_CHOICES, 2 * connection.handle.capacity)

    def generation(self, prepare: Callable[[Json], Call]) -> _Endpoint:
        def prepare_and_log(key_hash: bytes, body: Json) -> Call:
            if self._share_between_callers:
                call = prepare(body)
            else:
                call = Caller.of(key_hash, body).prepare_call(prepare, body)
            if logger.isEnabledFor(logging.DEBUG):
                prompt = self._service.detokenize({"tokens": call.requests[0].prompt})["prompt"]
                logger.debug("Prompt id=%s text=%s", call.id, quoted(prompt))
            return call

        async def endpoint(request: Request) -> Response:
            key_hash = self._gate.authenticate(request)
            self._gate.require_room()  # before the work of tokenizing
            call = await self._preparer.run(request, functools.partial(prepare_and_log, key_hash))
            Exchange.of(request.scope).call = call
            return CallResponse(call, self._run(call), self._gate)

        return endpoint

    def lookup(self, answer: Callable[[Json], Json]) -> _Endpoint:
        def respond(key_hash: bytes, body: Json) -> Response:
            with compiling_for(Caller.of(key_hash, body).id):  # Rendering a chat can try its tools' grammars.
                return json_response(answer(body))

        async def endpoint(request: Request) -> Response:
            key_hash = self._gate.authenticate(request)
            response = await self._preparer.run(request, functools.partial(respond, key_hash))
            return CountedResponse(response, self._gate)

        return endpoint

    async def models(self, request: Request) -> Response:
        self._gate.authenticate(request)
        if name := request.path_params.get("name"):
            return json_response(self._service.model_card(await asyncio.to_thread(self._service.model_name, name)))
        names = [*self._service.names, *await asyncio.to_thread(self._connection.controls.adapters)]
        return json_response({"object": "list", "data": [*map(self._service.model_card, names)]})

    async def health(self, _: Request) -> Response:
        self._gate.require_open()
        status = await self._connection.status()
        body = {"status": status.state, "version": __version__, "weights_version": status.weights_version}
        body |= {"replicas": [*map(dataclasses.asdict, status.replicas)]}
        return json_response(body | ApiError(503, status.error).body(), 503) if status.error else json_response(body)

    async def metrics(self, _: Request) -> Response:
        try:
            status = await self._connection.status()
        except RayspecError:
            logger.warning("The metrics lack the engine's figures, because it did not answer.", exc_info=True)
            status = None
        return Response(self._metrics.render(status), media_type=CONTENT_TYPE_LATEST)

    async def trace(self, request: Request) -> Response:
        self._gate.authenticate(request)
        seconds = float("nan")
        with contextlib.suppress(ValueError):
            seconds = float(request.query_params.get("seconds", _TRACE_SECONDS))
        if not 0 < seconds <= _LONGEST_TRACE or set(request.query_params) - {"seconds"}:
            raise RequestError(f"seconds: give only that, above 0 and up to {_LONGEST_TRACE}, like /trace?seconds=5.")
        with self._gate.holding_place():
            timelines = by_replica(await self._connection.trace(seconds))
            response = await asyncio.to_thread(lambda: json_response(trace_of(timelines)))
        return CountedResponse(response, self._gate)

    async def _run(self, call: Call) -> Pieces:
        count = len(call.requests)
        further_places = min(count, self._window) - 1  # The response holds the first.
        with self._gate.holding_more(further_places), self._metrics.watching(count, call.stream) as observe:
            async with contextlib.aclosing(self._connection.apieces(call.requests, self._window)) as pieces:
                async for index, piece in pieces:
                    observe(index, piece)
                    yield index, piece


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        advice = "To generate, POST to /v1/chat/completions, /v1/completions, /v1/responses or /v1/messages."
        error = ApiError(error.status_code, f"{request.method} {request.url.path:.200}: {error.detail}. {advice}")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(HUNG_UP, "The connection closed before the answer.", "hung_up")
    elif not isinstance(error, RayspecError):
        logger.error("Request %s failed", Exchange.of(request.scope).id, exc_info=error)
        error = ApiError(500, f"The server failed: {error!r}")
    return error_response(error, request.scope)
