"""Builds the ASGI app. `rayspec serve` and the Ray Serve deployment both run this one app."""

import logging

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp

from rayspec.actors.client.connection import Connection
from rayspec.api.errors import ApiError
from rayspec.api.service import Service
from rayspec.errors import RayspecError
from rayspec.sampling.token_table import load_token_table
from rayspec.serve.access_log import AccessLog
from rayspec.serve.api_keys import ApiKeys
from rayspec.serve.back_pressure import BackPressure
from rayspec.serve.controls import ControlEndpoints
from rayspec.serve.endpoints import Endpoints
from rayspec.serve.exchange import CLIENT_DISCONNECTED, Exchange
from rayspec.serve.gate import Gate
from rayspec.serve.metrics import Metrics
from rayspec.serve.options import ServerOptions
from rayspec.serve.responses import error_response
from rayspec.serve.start_log import log_start

logger = logging.getLogger("rayspec")


def build_asgi_app(connection: Connection, options: ServerOptions, api_keys: ApiKeys, gate: Gate) -> ASGIApp:
    """Build the routes for a running engine, and wrap them in the middleware."""
    service = Service(connection.handle, options.served_model_name, options.parsers(), connection.controls.has_adapter)
    metrics = Metrics(service.names[0], options.metric_prefix)
    load_token_table(connection.encoder.vocabulary)

    endpoints = Endpoints(
        connection, service, api_keys, gate, metrics, share_between_callers=options.share_between_callers
    )
    routes = endpoints.routes()
    if options.enable_controls:
        routes += ControlEndpoints(connection.controls, service.names, api_keys, gate.uploads).routes()

    # Starlette raises an exception again after the handler for `Exception`, so the expected kinds are named too.
    handlers = dict.fromkeys((RayspecError, HTTPException, ClientDisconnect, Exception), _respond_to_error)
    app: ASGIApp = Starlette(routes=routes, exception_handlers=handlers)
    if options.allowed_origins:
        app = CORSMiddleware(
            app,
            allow_origins=options.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after"],
        )
    app = AccessLog(app, routes={route.path for route in routes}, count=metrics.count_http_request)
    app = BackPressure(app)

    log_start(connection.handle, service)
    return app


async def _respond_to_error(request: Request, error: Exception) -> Response:
    return error_response(_as_rayspec_error(request, error), request.scope)


def _as_rayspec_error(request: Request, error: Exception) -> RayspecError:
    if isinstance(error, RayspecError):
        return error
    if isinstance(error, HTTPException):  # The request has an unknown path or the wrong method.
        advice = "To generate, POST to /v1/chat/completions, /v1/completions, /v1/responses or /v1/messages."
        return ApiError(error.status_code, f"{request.method} {request.url.path:.200}: {error.detail}. {advice}")
    if isinstance(error, ClientDisconnect):
        return ApiError(CLIENT_DISCONNECTED, "The connection closed before the answer.", "hung_up")

    logger.error("Request %s failed", Exchange.of(request.scope).id, exc_info=error)
    return ApiError(500, f"The server failed: {error!r}")
