"""Reads request bodies, within limits on their size, their time, their number and their total memory."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.requests import Request

from rayspec.api.errors import ApiError
from rayspec.serve.memory import EvictedError, MemoryPool, Share, oldest_share
from rayspec.serve.options import MAX_BODY_BYTES, MAX_DISCARDED_BYTES

SMALL_BODY_BYTES = 64 << 10

_READ_SECONDS = 300
_BASE_BYTES = 4 * MAX_BODY_BYTES
_BYTES_PER_PLACE = 512 << 10
_BASE_NUM_UPLOADS = 256


class Uploads:
    """Holds the bodies that are arriving, or are waiting to be parsed.

    A body takes no place in the queue while it arrives. At a limit, the upload that began first is refused, so slow
    uploads make way for new requests and cannot lock them out.
    """

    def __init__(self, num_places: int) -> None:
        self.memory = MemoryPool(
            limit=_BASE_BYTES + num_places * _BYTES_PER_PLACE,
            small_share_bytes=SMALL_BODY_BYTES,
            choose_victim=oldest_share,
        )
        self._max_num_uploads = _BASE_NUM_UPLOADS + num_places

    @contextlib.asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytes]:
        """Read a request's body, and count its memory until the block ends."""
        self._make_way_for_upload()
        with self.memory.share() as share:
            try:
                async with asyncio.timeout(_READ_SECONDS), share.evictable():
                    body = await _read_body(request, share)
            except TimeoutError:
                raise ApiError(408, f"The body did not arrive in {_READ_SECONDS} s. Send it again.") from None
            except EvictedError:
                message = "Too many bodies are being sent at once. Try again shortly, or raise --max-queued."
                raise ApiError(429, message, "queue_full") from None
            yield body

    def _make_way_for_upload(self) -> None:
        arriving = [share for share in self.memory.shares if share.is_evictable]
        if len(arriving) >= self._max_num_uploads:
            oldest_share(arriving).evict()


async def _read_body(request: Request, share: Share) -> bytes:
    """Read a body, and refuse it if it is too large.

    A body that is too large is still read and discarded, up to a limit. A client that is still sending would otherwise
    miss the refusal.
    """
    declared_length = request.headers.get("content-length", "")
    if declared_length.isdigit() and int(declared_length) > MAX_DISCARDED_BYTES:
        raise _too_large()

    body = bytearray()
    num_bytes = 0
    try:
        async for chunk in request.stream():
            num_bytes += len(chunk)
            if num_bytes > MAX_DISCARDED_BYTES:
                break
            if num_bytes <= MAX_BODY_BYTES:
                share.add(len(chunk))
                body += chunk
        if num_bytes > MAX_BODY_BYTES:
            raise _too_large()
        return bytes(body)
    finally:
        body.clear()  # An error's traceback would keep the buffer until the next garbage collection.


def _too_large() -> ApiError:
    return ApiError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Split the request.", "body_too_large")
