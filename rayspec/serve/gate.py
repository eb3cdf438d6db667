"""Admission to the server: checks the API key, and bounds the queue and the memory of the requests in it."""

import contextlib
import hashlib
import hmac
from collections.abc import Iterator

from starlette.requests import Request

from rayspec.api.errors import ApiError
from rayspec.serve.memory import MemoryPool, Share
from rayspec.serve.options import keys_from_environment
from rayspec.serve.uploads import Uploads

_BASE_ANSWER_BYTES = 1 << 30  # This fits the most logprobs that one call may ask for.
_ANSWER_BYTES_PER_PLACE = 2 << 20
_SMALL_ANSWER_BYTES = 1 << 20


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
        self.uploads = Uploads(max_sequences)
        answer_bytes = _BASE_ANSWER_BYTES + max_sequences * _ANSWER_BYTES_PER_PLACE
        self.answers = MemoryPool(answer_bytes, _SMALL_ANSWER_BYTES, _largest)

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

    def require_open(self) -> None:
        if self.closed:
            raise ApiError(503, "The server is shutting down. Send the request to another.", "shutting_down")

    def require_room(self) -> None:
        self.require_open()
        if self._sequences >= self.max_sequences:
            raise ApiError(429, "The server's queue is full. Try again shortly, or raise --max-queued.", "queue_full")

    @contextlib.contextmanager
    def holding_place(self) -> Iterator[None]:
        """Take one place in the queue for the duration of the context, or refuse the request."""
        self.require_room()
        with self.holding_more(1):
            yield

    @contextlib.contextmanager
    def holding_more(self, places: int) -> Iterator[None]:
        """Take further places for a call that has one.

        A call gets in whole while there is any room, so that a large one is not refused for ever.
        """
        self._sequences += places
        try:
            yield
        finally:
            self._sequences -= places

    @contextlib.contextmanager
    def answering(self, expected_bytes: int) -> Iterator[Share]:
        """Take a place in the queue and a share of the memory for answers, which last until the answer is sent."""
        with self.holding_place():
            if not self.answers.has_room(expected_bytes):
                message = "Other large answers fill the server's memory. Try again shortly, or raise --max-queued."
                raise ApiError(429, message, "queue_full")
            with self.answers.share(expected_bytes) as share:
                yield share


def _largest(shares: list[Share]) -> Share:
    return max(shares, key=lambda share: share.size)
