"""Checks each request's API key."""

import hashlib
import hmac

from starlette.requests import Request

from rayspec.api.errors import ApiError
from rayspec.serve.options import keys_from_environment


def hash_api_key(key: str) -> bytes:
    """Hash an API key. The server keeps only hashes, so that Ray's records of a deployment do not hold the keys."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


class ApiKeys:
    """The keys that the server accepts. A server without keys accepts every request."""

    def __init__(self, key_hashes: list[bytes]) -> None:
        if not key_hashes:
            # A cluster may give the secret only to its nodes, and not to the program that deploys the server.
            key_hashes = [hash_api_key(key) for key in keys_from_environment()]
        self._key_hashes = key_hashes

    @property
    def are_required(self) -> bool:
        return bool(self._key_hashes)

    def authenticate(self, request: Request) -> bytes:
        """Return the hash of the request's API key, or raise a 401. The hash is empty if the server needs no key."""
        if not self.are_required:
            return b""

        for key in _keys_in(request):
            key_hash = hash_api_key(key.strip())
            if any(hmac.compare_digest(key_hash, accepted) for accepted in self._key_hashes):
                return key_hash

        message = "The API key is missing or wrong. Send `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ApiError(401, message, "invalid_api_key")


def _keys_in(request: Request) -> list[str]:
    """Return what a request gives as its key, in Anthropic's header and in OpenAI's."""
    keys = [request.headers.get("x-api-key", "")]
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        keys.append(token)
    return keys
