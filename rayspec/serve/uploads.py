"""Reads request bodies, within limits on their size, their time, their number and their memory together."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.requests import Request

from rayspec.api.errors import ApiError
from rayspec.serve.memory import EvictedError, MemoryPool, Share

MAX_BODY_BYTES = 16 << 20
SMALL_BODY_BYTES = 64 << 10

_DISCARDED_BYTES = 4 * MAX_BODY_BYTES
_READ_SECONDS = 300
_BASE_BYTES = 4 * MAX_BODY_BYTES
_BYTES_PER_PLACE = 512 << 10
_BASE_UPLOADS = 256


class Uploads:
    """Holds the bodies that are arriving or waiting to be parsed.

    A body takes no place in the queue while it arrives. At a limit, the upload that began first is refused, so slow
    uploads make way for new requests and cannot lock them out.
    """

    def __init__(self, places: int) -> None:
        self.memory = MemoryPool(_BASE_BYTES + places * _BYTES_PER_PLACE, SMALL_BODY_BYTES, lambda shares: shares[0])
        self._max_arriving = _BASE_UPLOADS + places

    @contextlib.asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytes]:
        """Read a body, and count its memory until the block ends."""
        self._limit_arriving()
        with self.memory.share() as share:
            try:
                async with asyncio.timeout(_READ_SECONDS), share.evictable():
                    body = await _read(request, share)
            except TimeoutError:
                raise ApiError(408, f"The body did not arrive in {_READ_SECONDS} s. Send it again.") from None
            except EvictedError:
                message = "Too many bodies are being sent at once. Try again shortly, or raise --max-queued."
                raise ApiError(429, message, "queue_full") from None
            yield body

    def _limit_arriving(self) -> None:
        arriving = [share for share in self.memory.shares if share.is_evictable]
        if len(arriving) >= self._max_arriving:
            arriving[0].evict()


async def _read(request: Request, share: Share) -> bytes:
    """Read a body, and refuse one that is too large.

    That one is still read on, up to a point, since a client that is still sending would miss the answer.
    """
    declared = request.headers.get("content-length", "")
    if declared.isdigit() and int(declared) > _DISCARDED_BYTES:
        raise _too_large()
    body = bytearray()
    size = 0
    try:
        async for part in request.stream():
            size += len(part)
            if size > _DISCARDED_BYTES:
                break
            if size <= MAX_BODY_BYTES:
                share.add(len(part))
                body += part
        if size > MAX_BODY_BYTES:
            raise _too_large()
        return bytes(body)
    finally:
        body.clear()  # An error's traceback would keep the buffer until the next garbage collection.


def _too_large() -> ApiError:
    return ApiError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Split the request.", "body_too_large")
