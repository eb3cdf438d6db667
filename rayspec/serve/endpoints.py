"""The HTTP routes that every server has."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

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
from rayspec.serve.access_log import quoted
from rayspec.serve.api_keys import ApiKeys
from rayspec.serve.backlog import Pieces
from rayspec.serve.callers import Caller
from rayspec.serve.exchange import Exchange
from rayspec.serve.gate import Gate
from rayspec.serve.metrics import Metrics
from rayspec.serve.preparation import Preparer
from rayspec.serve.responses import CallResponse, CountedResponse, json_response

logger = logging.getLogger("rayspec")

_DEFAULT_TRACE_SECONDS = 5
_MAX_TRACE_SECONDS = 120


class Endpoints:
    """Connects HTTP requests to `Service`, which checks their bodies, and to the engine."""

    def __init__(
        self,
        connection: Connection,
        service: Service,
        api_keys: ApiKeys,
        gate: Gate,
        metrics: Metrics,
        share_between_callers: bool,
    ) -> None:
        self._connection = connection
        self._service = service
        self._api_keys = api_keys
        self._gate = gate
        self._metrics = metrics
        self._share_between_callers = share_between_callers
        self._preparer = Preparer(gate)
        # At most this many of one call's sequences are in the engine at a time, which is enough to keep it full.
        self._max_sequences_in_engine = max(MAX_CHOICES, 2 * connection.handle.capacity)

    def routes(self) -> list[Route]:
        routes = []
        for path, prepare in self._service.routes.items():
            routes.append(Route(path, functools.partial(self._generate, prepare), methods=["POST"]))

        tokenizer_routes = {
            "/v1/messages/count_tokens": self._service.count_tokens,
            "/tokenize": self._service.tokenize,
            "/detokenize": self._service.detokenize,
        }
        for path, answer in tokenizer_routes.items():
            routes.append(Route(path, functools.partial(self._use_tokenizer, answer), methods=["POST"]))

        routes.append(Route("/v1/models", self._models))
        routes.append(Route("/v1/models/{name:path}", self._models))
        routes.append(Route("/health", self._health))
        routes.append(Route("/metrics", self._render_metrics))
        routes.append(Route("/trace", self._trace))
        return routes

    async def _generate(self, prepare: Callable[[Json], Call], request: Request) -> Response:
        """Answer a chat, a completion, or a call of the Responses or the Messages API."""
        key_hash = self._api_keys.authenticate(request)
        self._gate.require_room()  # A full server refuses before it does the work of tokenizing.

        call = await self._preparer.run(request, functools.partial(self._prepare_call, prepare, key_hash))
        Exchange.of(request.scope).call = call
        return CallResponse(call, self._run_call(call), self._gate)

    def _prepare_call(self, prepare: Callable[[Json], Call], key_hash: bytes, body: Json) -> Call:
        if self._share_between_callers:
            call = prepare(body)
        else:
            caller = Caller.of(key_hash, body)
            call = caller.prepare_call(prepare, body)

        if logger.isEnabledFor(logging.DEBUG):
            detokenized = self._service.detokenize({"tokens": call.requests[0].prompt})
            logger.debug("Prompt id=%s text=%s", call.id, quoted(detokenized["prompt"]))
        return call

    async def _run_call(self, call: Call) -> Pieces:
        """Run a call's sequences in the engine. Closing the generator aborts the sequences that have not finished."""
        num_sequences = len(call.requests)
        num_places = min(num_sequences, self._max_sequences_in_engine)
        with (
            self._gate.taking_more_places(num_places - 1),  # `CallResponse` has taken the first place.
            self._metrics.observing_call(num_sequences, is_streamed=call.stream) as observe,
        ):
            pieces = self._connection.apieces(call.requests, self._max_sequences_in_engine)
            async with contextlib.aclosing(pieces):
                async for sequence_index, piece in pieces:
                    observe(sequence_index, piece)
                    yield sequence_index, piece

    async def _use_tokenizer(self, answer: Callable[[Json], Json], request: Request) -> Response:
        """Answer a request that needs the tokenizer or the chat template, but no model."""
        key_hash = self._api_keys.authenticate(request)

        def respond(body: Json) -> Response:
            caller = Caller.of(key_hash, body)
            with compiling_for(caller.id):  # Rendering a chat can compile the grammars of its tools.
                return json_response(answer(body))

        response = await self._preparer.run(request, respond)
        return CountedResponse(response, self._gate)

    async def _models(self, request: Request) -> Response:
        """Describe the model that the path names, or else list all the served names and the adapters."""
        self._api_keys.authenticate(request)

        asked_name = request.path_params.get("name")
        if asked_name:
            name = await asyncio.to_thread(self._service.model_name, asked_name)
            return json_response(self._service.model_card(name))

        adapters = await asyncio.to_thread(self._connection.controls.adapters)
        cards = [self._service.model_card(name) for name in [*self._service.names, *adapters]]
        return json_response({"object": "list", "data": cards})

    async def _health(self, _request: Request) -> Response:
        self._gate.require_open()
        status = await self._connection.status()
        body = {
            "status": status.state,
            "version": __version__,
            "weights_version": status.weights_version,
            "replicas": [dataclasses.asdict(replica) for replica in status.replicas],
        }
        if status.error:
            error = ApiError(503, status.error)
            return json_response(body | error.body(), error.status)
        return json_response(body)

    async def _render_metrics(self, _request: Request) -> Response:
        try:
            status = await self._connection.status()
        except RayspecError:
            logger.warning("The metrics lack the engine's figures, because it did not answer.", exc_info=True)
            status = None
        return Response(self._metrics.render(status), media_type=CONTENT_TYPE_LATEST)

    async def _trace(self, request: Request) -> Response:
        self._api_keys.authenticate(request)
        seconds = _trace_seconds(request)

        with self._gate.taking_place():
            timelines = by_replica(await self._connection.trace(seconds))
            response = await asyncio.to_thread(lambda: json_response(trace_of(timelines)))
        return CountedResponse(response, self._gate)


def _trace_seconds(request: Request) -> float:
    """Read the length of a trace from the request's query."""
    advice = f"seconds: give only that, above 0 and up to {_MAX_TRACE_SECONDS}, like /trace?seconds=5."
    try:
        seconds = float(request.query_params.get("seconds", _DEFAULT_TRACE_SECONDS))
    except ValueError:
        raise RequestError(advice) from None

    unknown_keys = set(request.query_params) - {"seconds"}
    if unknown_keys or not 0 < seconds <= _MAX_TRACE_SECONDS:
        raise RequestError(advice)
    return seconds
