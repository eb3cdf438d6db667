"""What the server knows of one HTTP request and its response."""

import logging
import time
from dataclasses import dataclass, field

from starlette.types import Scope

from rayspec.api.call import Call, new_id
from rayspec.api.errors import ApiError

logger = logging.getLogger("rayspec")

CLIENT_DISCONNECTED = 499  # This is nginx's status for a client that left before the answer was complete.

_SCOPE_KEY = "rayspec.exchange"


@dataclass(slots=True)
class Exchange:
    """One request's record. The endpoints fill it in, and the access log writes it out."""

    fallback_id: str = field(default_factory=lambda: new_id("req_"))  # It names a request that makes no call.
    call: Call | None = None
    error: ApiError | None = None
    status: int = CLIENT_DISCONNECTED  # The response's own status replaces this once the response has been sent.
    # The tokens so far of an answer that is not streamed. The call's usage counts them only once the answer is whole.
    num_gathered_tokens: int = 0
    start_time: float = field(default_factory=time.perf_counter)

    @classmethod
    def of(cls, scope: Scope) -> "Exchange":
        """Return the record that is kept in this request's ASGI scope, and make it on first use."""
        if _SCOPE_KEY not in scope:
            scope[_SCOPE_KEY] = cls()
        return scope[_SCOPE_KEY]

    @property
    def id(self) -> str:
        if self.call:
            return self.call.id
        return self.fallback_id

    @property
    def is_server_failure(self) -> bool:
        if self.error is None:
            return False
        return self.error.status >= 500 and self.error.code != "shutting_down"

    def log_stall(self, seconds: float) -> None:
        logger.warning("Request %s is disconnected, because its client has not read on for %g s.", self.id, seconds)
