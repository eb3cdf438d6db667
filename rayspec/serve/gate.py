"""Admission to the server: checks the API key and the size of a body, and bounds the queue."""

import asyncio
import contextlib
import hashlib
import hmac
from collections.abc import Iterator

from starlette.requests import Request

from rayspec.api.errors import ApiError
from rayspec.serve.options import keys_from_environment

MAX_BODY_BYTES = 16 << 20
_DISCARDED_BYTES = 4 * MAX_BODY_BYTES
_READ_SECONDS = 300


def digest(key: str) -> bytes:
    """Hash an API key. Only the hash is kept, so that Ray's records of the deployment do not hold the key."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


class Gate:
    def __init__(self, keys: list[bytes], max_sequences: int) -> None:
        """`keys` are the hashes of the API keys."""
        # A cluster may give the secret to its nodes alone, and not to the program that deploys the server.
        self._keys = keys or [digest(key) for key in keys_from_environment()]
        self.max_sequences = max_sequences
        self._sequences = 0
        self.closed = False

    @property
    def busy(self) -> bool:
        return self._sequences > 0

    @property
    def has_key(self) -> bool:
        return bool(self._keys)

    def authenticate(self, request: Request) -> bytes:
        """Return the hash of the request's API key, which is empty if the server needs no key."""
        if not self._keys:
            return b""
        given = [request.headers.get("x-api-key", "")]
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            given.append(bearer)
        for key in given:
            hashed = digest(key.strip())
            if any(hmac.compare_digest(hashed, known) for known in self._keys):
                return hashed
        advice = "Send `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ApiError(401, f"The API key is missing or wrong. {advice}", "invalid_api_key")

    async def read(self, request: Request) -> bytes:
        try:
            async with asyncio.timeout(_READ_SECONDS):
                return await self._read(request)
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive in {_READ_SECONDS} s. Send it again.") from None

    async def _read(self, request: Request) -> bytes:
        """Read a body, and refuse one that is too large.

        That one is still read on, up to a point, since a client that is still sending would miss the answer.
        """
        declared, body, size = request.headers.get("content-length", ""), bytearray(), 0
        if declared.isdigit() and int(declared) > _DISCARDED_BYTES:
            size = int(declared)
        else:
            async for part in request.stream():
                size += len(part)
                if size > _DISCARDED_BYTES:
                    break
                body += part if size <= MAX_BODY_BYTES else b""
        if size > MAX_BODY_BYTES:
            message = f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Split the request."
            raise ApiError(413, message, "body_too_large")
        return bytes(body)

    def require_open(self) -> None:
        if self.closed:
            raise ApiError(503, "The server is shutting down. Send the request to another.", "shutting_down")

    def require_room(self) -> None:
        self.require_open()
        if self._sequences >= self.max_sequences:
            raise ApiError(429, "The server's queue is full. Try again shortly, or raise --max-queued.", "queue_full")

    @contextlib.contextmanager
    def holding(self, sequences: int) -> Iterator[None]:
        """Count a call's sequences in the queue for the duration of the context.

        A call gets in whole while there is any room, so that a large one is not refused for ever.
        """
        self.require_room()
        self._sequences += sequences
        try:
            yield
        finally:
            self._sequences -= sequences
