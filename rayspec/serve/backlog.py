"""Buffers the pieces of an answer between the engine and the client, and counts their memory."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass

from rayspec.api.errors import ApiError
from rayspec.frontend.outputs import Output
from rayspec.serve.answer_sizes import piece_bytes
from rayspec.serve.memory import EvictedError, Share

# A call's pieces as they come, each with the index of its sequence.
Pieces = AsyncGenerator[tuple[int, Output], None]

# An evicted answer that had more than this fraction of the memory for answers would not fit on a second try either.
_TOO_LARGE_FRACTION = 0.9


@dataclass(slots=True)
class _QueuedPiece:
    sequence_index: int
    piece: Output
    num_bytes: int


class Backlog:
    """The pieces of one call that have not been sent yet.

    The engine does not wait for a client, so the pieces are taken as they come. If the server runs out of memory for
    answers and this backlog is the largest, then its call is aborted.
    """

    def __init__(self, share: Share, memory_limit: int) -> None:
        self._share = share
        self._memory_limit = memory_limit
        self._queue: deque[_QueuedPiece] = deque()
        # For each sequence, the bytes of the pieces that `read` has yielded and that have not been sent.
        self._unsent_bytes: Counter[int] = Counter()
        self._changed = asyncio.Event()
        self._is_finished = False
        self._error: Exception | None = None

    async def fill(self, pieces: Pieces) -> None:
        """Take in all of a call's pieces. If that fails, the error is kept for `read` to raise."""
        try:
            async with contextlib.aclosing(pieces), self._share.evictable():
                async for sequence_index, piece in pieces:
                    num_bytes = piece_bytes(piece)
                    self._share.add(num_bytes)
                    self._queue.append(_QueuedPiece(sequence_index, piece, num_bytes))
                    self._changed.set()
        except EvictedError as eviction:
            self._queue.clear()
            self._finish(self._eviction_error(eviction.num_bytes))
        except Exception as error:  # noqa: BLE001 (`read` raises the error.)
            self._finish(error)
        else:
            self._finish(error=None)

    def abort(self, error: ApiError) -> None:
        """Make `read` raise this error after the pieces so far, unless the call has finished already."""
        self._finish(error)

    async def read(self) -> AsyncIterator[tuple[int, Output]]:
        """Yield each piece with its sequence's index, and then raise the call's error if it has one."""
        while True:
            while self._queue:
                queued = self._queue.popleft()
                self._unsent_bytes[queued.sequence_index] += queued.num_bytes
                yield queued.sequence_index, queued.piece
            if self._error:
                raise self._error
            if self._is_finished:
                return
            self._changed.clear()
            await self._changed.wait()

    def mark_sent(self, sequence_index: int) -> None:
        """Stop counting the pieces of this sequence that `read` has yielded."""
        self._share.remove(self._unsent_bytes.pop(sequence_index))

    def mark_encoded(self, num_bytes: int) -> None:
        """Count only this many bytes from now on. A whole response is far smaller as JSON than as pieces."""
        self._share.expected_bytes = 0
        self._share.remove(self._share.num_bytes)
        self._share.add(num_bytes)

    def _finish(self, error: Exception | None) -> None:
        if self._is_finished:
            return
        self._error = error
        self._is_finished = True
        self._changed.set()

    def _eviction_error(self, num_bytes: int) -> ApiError:
        """Return a 400, which clients do not retry, if the answer filled the memory by itself. Otherwise a 429."""
        cause = (
            f"The unsent answer reached {num_bytes >> 20} MiB, "
            f"and the server has {self._memory_limit >> 20} MiB for answers."
        )
        if num_bytes > _TOO_LARGE_FRACTION * self._memory_limit:
            advice = "Split the request, read it as a stream, or raise --max-queued."
            return ApiError(400, f"{cause} {advice}", "answer_too_large")
        return ApiError(429, f"{cause} Try again shortly, or raise --max-queued.", "queue_full")
