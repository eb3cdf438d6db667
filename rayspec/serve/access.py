"""Gives each HTTP request an id, and a line in the log and a count in the metrics when it ends."""

import json
import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rayspec.api.call import Call, new_id
from rayspec.api.errors import ApiError

logger = logging.getLogger("rayspec")

HUNG_UP = 499  # nginx's status for a client that left before the answer

_PROBES = ("/health", "/metrics")
_LONGEST_TEXT = 200


@dataclass(slots=True)
class Exchange:
    """What is known of a request so far. The routes add to it."""

    own_id: str = field(default_factory=lambda: new_id("req_"))
    call: Call | None = None
    error: ApiError | None = None
    status: int = HUNG_UP
    gathered_tokens: int = 0  # of an answer that is not streamed, whose usage is counted only once it is whole
    began: float = field(default_factory=time.perf_counter)

    @classmethod
    def of(cls, scope: Scope) -> "Exchange":
        return scope.setdefault("rayspec.exchange", cls())

    @property
    def id(self) -> str:
        return self.call.id if self.call else self.own_id


class AccessLog:
    """ASGI middleware. `count` is given each request's route, or `other` if it is none of `routes`, and its status."""

    def __init__(self, app: ASGIApp, routes: Collection[str], count: Callable[[str, int], None]) -> None:
        self._app, self._routes, self._count = app, routes, count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        exchange, status = Exchange.of(scope), HUNG_UP
        # Ray Serve's proxy returns the client's header, or makes one up.
        given = Headers(scope=scope).get("x-request-id", "")[:_LONGEST_TEXT]

        async def send_and_note(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message = {**message, "headers": [*message["headers"], (b"request-id", exchange.id.encode())]}
            elif not message.get("more_body"):
                exchange.status = status
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            path = scope["path"]
            self._count(path if path in self._routes else "other", exchange.status)
            level = logging.DEBUG if path in _PROBES else logging.ERROR if _failed(exchange) else logging.INFO
            if logger.isEnabledFor(level):
                logger.log(level, "%s", _line(exchange, f"{scope['method']} {path}", given))


def quoted(text: str) -> str:
    """Quote a client's text, so that it cannot break its line or pass for another field."""
    return json.dumps(text)


def _failed(exchange: Exchange) -> bool:
    return bool(exchange.error and exchange.error.status >= 500 and exchange.error.code != "shutting_down")


def _line(exchange: Exchange, route: str, given_id: str) -> str:
    fields: dict[str, object] = {"id": exchange.id, "route": quoted(route[:_LONGEST_TEXT]), "status": exchange.status}
    if given_id:
        fields["x_request_id"] = quoted(given_id)
    if exchange.call:
        usage = exchange.call.usage
        generated = usage.generated or exchange.gathered_tokens
        fields |= {"prompt_tokens": usage.prompt, "cached_tokens": usage.cached, "output_tokens": generated}
        fields |= {"reasoning_tokens": usage.reasoning} if usage.reasoning else {}
        if usage.stats:
            fields["queue"] = f"{min(each.queue_seconds for each in usage.stats):.3f}s"
            fields["first_token"] = f"{min(each.first_token_seconds for each in usage.stats):.3f}s"
            fields["acceptance"] = f"{usage.accepted}/{usage.drafted}"
            fields |= {"replays": replays} if (replays := sum(each.replays for each in usage.stats)) else {}
    fields["total"] = f"{time.perf_counter() - exchange.began:.3f}s"
    if error := exchange.error:  # a refusal's message can quote the request
        shown = _failed(exchange) or logger.isEnabledFor(logging.DEBUG)
        fields["error"] = quoted(str(error) if shown else error.code or "invalid_request")
    return "Request " + " ".join(f"{key}={value}" for key, value in fields.items())
