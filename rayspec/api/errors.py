"""Errors with their HTTP status, in OpenAI's form and in Anthropic's."""

from typing import Any

from rayspec.errors import ContextLengthError, RayspecError, RequestError

_TYPE_BY_STATUS = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class ApiError(RayspecError):
    """An error as a client gets it: a status, a message, and for programs a code and the field that is wrong."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle every field. By default, an exception is rebuilt from its message alone."""
        return type(self), (self.status, str(self), self.code, self.param)

    @classmethod
    def of(cls, error: RayspecError) -> "ApiError":
        """Give an error its status: 400 if the request is at fault, and 503 if the engine is."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RequestError):
            return cls(400, str(error), code=error.code, param=error.param)
        return cls(503, str(error), code="engine_error")

    def body(self, path: str = "") -> dict[str, Any]:
        """Return the body that the clients of this route expect."""
        if path.startswith("/v1/messages"):
            return self.anthropic_body()
        return self.openai_body()

    def openai_body(self) -> dict[str, Any]:
        error = {
            "message": str(self),
            "type": self._type(server_error_type="server_error"),
            "param": self.param,
            "code": self.code,
        }
        return {"error": error}

    def anthropic_body(self) -> dict[str, Any]:
        message = str(self)
        if self.code == ContextLengthError.code:
            # This protocol has no codes, so its clients look for these words.
            message = f"prompt is too long: {message}"
        error = {"type": self._type(server_error_type="api_error"), "message": message}
        return {"type": "error", "error": error}

    def _type(self, server_error_type: str) -> str:
        """Return the error's type. The two protocols differ only in the type of a server's own error."""
        if self.status >= 500:
            return server_error_type
        return _TYPE_BY_STATUS.get(self.status, "invalid_request_error")
