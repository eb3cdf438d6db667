"""Errors with their HTTP status, in OpenAI's form and in Anthropic's."""

import re
from typing import Any

from rayspec.errors import RayspecError, RequestError

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_TOO_LONG = "context_length_exceeded"


class ApiError(RayspecError):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: RayspecError) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        message = str(error)
        if not isinstance(error, RequestError):
            return cls(503, message, "engine_error")
        key = re.match(r"([\w.]+): ", message)
        return cls(400, message, _TOO_LONG if "maximum context length" in message else None, key and key[1])

    def body(self, path: str = "") -> dict[str, Any]:
        """The body that the clients of this route expect."""
        if path.startswith("/v1/messages"):
            message = "prompt is too long: " * (self.code == _TOO_LONG) + str(self)  # they look for these words
            return {"type": "error", "error": {"type": self._type("api_error"), "message": message}}
        kind = self._type("server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def _type(self, of_server: str) -> str:
        return _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else of_server)
