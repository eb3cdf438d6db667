"""Gives each HTTP response its request's id, and logs and counts each request when it ends."""

import json
import logging
import time
from collections.abc import Callable, Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rayspec.api.call import Call
from rayspec.serve.exchange import CLIENT_DISCONNECTED, Exchange

logger = logging.getLogger("rayspec")

_PROBE_PATHS = ("/health", "/metrics")
_MAX_QUOTED_CHARACTERS = 200


class AccessLog:
    """ASGI middleware. It calls `count` with each request's route and status. A path not in `routes` is `other`."""

    def __init__(self, app: ASGIApp, routes: Collection[str], count: Callable[[str, int], None]) -> None:
        self._app = app
        self._routes = routes
        self._count = count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        exchange = Exchange.of(scope)
        status = CLIENT_DISCONNECTED

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                id_header = (b"request-id", exchange.id.encode())
                message = {**message, "headers": [*message["headers"], id_header]}
            elif not message.get("more_body"):
                exchange.status = status
            await send(message)

        try:
            await self._app(scope, receive, send_and_note_status)
        finally:
            self._record(scope, exchange)

    def _record(self, scope: Scope, exchange: Exchange) -> None:
        path = scope["path"]
        route = path if path in self._routes else "other"
        self._count(route, exchange.status)

        level = logging.INFO
        if path in _PROBE_PATHS:
            level = logging.DEBUG
        elif exchange.is_server_failure:
            level = logging.ERROR
        if logger.isEnabledFor(level):
            logger.log(level, "%s", _log_line(scope, exchange))


def quoted(text: str) -> str:
    """Quote a client's text, so that the text cannot break its line of the log or pass for another field."""
    return json.dumps(text)


def _log_line(scope: Scope, exchange: Exchange) -> str:
    route = f"{scope['method']} {scope['path']}"
    fields: dict[str, object] = {
        "id": exchange.id,
        "route": quoted(route[:_MAX_QUOTED_CHARACTERS]),
        "status": exchange.status,
    }

    # If the client sent no such header, `Front` or Ray Serve's proxy has made one up.
    client_request_id = Headers(scope=scope).get("x-request-id")
    if client_request_id:
        fields["x_request_id"] = quoted(client_request_id[:_MAX_QUOTED_CHARACTERS])
    if exchange.call:
        fields.update(_usage_fields(exchange.call, exchange.num_gathered_tokens))
    fields["total"] = _seconds(time.perf_counter() - exchange.start_time)

    if exchange.error:
        # The message of a refusal can quote the request, so only its code is logged by default.
        if exchange.is_server_failure or logger.isEnabledFor(logging.DEBUG):
            fields["error"] = quoted(str(exchange.error))
        else:
            fields["error"] = quoted(exchange.error.code or "invalid_request")

    return "Request " + " ".join(f"{key}={value}" for key, value in fields.items())


def _usage_fields(call: Call, num_gathered_tokens: int) -> dict[str, object]:
    usage = call.usage
    fields: dict[str, object] = {
        "prompt_tokens": usage.prompt,
        "cached_tokens": usage.cached,
        "output_tokens": usage.generated or num_gathered_tokens,
    }
    if usage.reasoning:
        fields["reasoning_tokens"] = usage.reasoning
    if not usage.stats:  # No sequence of the call has finished.
        return fields

    fields["queue"] = _seconds(min(stats.queue_seconds for stats in usage.stats))
    fields["first_token"] = _seconds(min(stats.first_token_seconds for stats in usage.stats))
    fields["acceptance"] = f"{usage.accepted}/{usage.drafted}"
    num_replays = sum(stats.replays for stats in usage.stats)
    if num_replays:
        fields["replays"] = num_replays
    return fields


def _seconds(seconds: float) -> str:
    return f"{seconds:.3f}s"
