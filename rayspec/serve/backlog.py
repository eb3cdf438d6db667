"""Holds the pieces of an answer between the engine and the client, and counts their memory."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import AsyncGenerator, AsyncIterator

from rayspec.api.errors import ApiError
from rayspec.frontend.outputs import Output
from rayspec.serve.answer_sizes import size_of
from rayspec.serve.memory import EvictedError, Share

Pieces = AsyncGenerator[tuple[int, Output], None]


class Backlog:
    """The engine does not wait for a client, so its pieces are taken as they come and are counted here.

    If the server runs out of memory for answers and this backlog is the largest, its call is aborted.
    """

    def __init__(self, share: Share, limit: int) -> None:
        self._share = share
        self._limit = limit
        self._pieces: deque[tuple[int, Output, int]] = deque()  # The sequence's index, the piece and its size.
        self._taken: Counter[int] = Counter()  # By sequence: the size of the pieces that are taken but not sent.
        self._changed = asyncio.Event()
        self._ended = False
        self._error: Exception | None = None

    async def fill(self, pieces: Pieces) -> None:
        """Take in all of a call's pieces. An error is kept, and `read` raises it."""
        try:
            async with contextlib.aclosing(pieces), self._share.evictable():
                async for index, piece in pieces:
                    size = size_of(piece)
                    self._share.add(size)
                    self._pieces.append((index, piece, size))
                    self._changed.set()
        except EvictedError as eviction:
            self._pieces.clear()
            self._error = self._refusal(eviction.size)
        except Exception as error:  # noqa: BLE001 (`read` raises it.)
            self._error = error
        self._ended = True
        self._changed.set()

    async def read(self) -> AsyncIterator[tuple[int, Output]]:
        """Yield each piece with its sequence's index, and then raise the call's error if it has one."""
        while True:
            while self._pieces:
                index, piece, size = self._pieces.popleft()
                self._taken[index] += size
                yield index, piece
            if self._error:
                raise self._error
            if self._ended:
                return
            self._changed.clear()
            await self._changed.wait()

    def mark_sent(self, index: int) -> None:
        """Stop counting the pieces of a sequence that have been read."""
        self._share.remove(self._taken.pop(index))

    def mark_encoded(self, size: int) -> None:
        """Count only this many bytes from now on. A whole response is far smaller as JSON than as pieces."""
        self._share.expected = 0
        self._share.remove(self._share.size)
        self._share.add(size)

    def _refusal(self, size: int) -> ApiError:
        """A call that took most of the memory by itself would fail again, so its client must not retry."""
        cause = f"The unsent answer reached {size >> 20} MiB, and the server has {self._limit >> 20} MiB for answers."
        if size > 0.9 * self._limit:
            advice = "Split the request, read it as a stream, or raise --max-queued."
            return ApiError(400, f"{cause} {advice}", "answer_too_large")
        return ApiError(429, f"{cause} Try again shortly, or raise --max-queued.", "queue_full")
