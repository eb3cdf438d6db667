"""Counts the memory that requests use, and ends a request when all of them together use too much."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator


class EvictedError(Exception):
    """A request had to give up its share of a pool."""

    def __init__(self, num_bytes: int) -> None:
        super().__init__(f"The request held {num_bytes} bytes.")
        self.num_bytes = num_bytes


class MemoryPool:
    """The bytes that all requests together may use for one purpose.

    A share of up to `small_share_bytes` is never refused or evicted, so large requests cannot lock out small ones. The
    number of shares must therefore be limited elsewhere. `choose_victim` picks the share to evict, from a list that has
    the oldest share first.
    """

    def __init__(self, limit: int, small_share_bytes: int, choose_victim: Callable[[list["Share"]], "Share"]) -> None:
        self.limit = limit
        self.used = 0
        self.shares: list[Share] = []
        self._small_share_bytes = small_share_bytes
        self._choose_victim = choose_victim

    def has_room(self, expected_bytes: int) -> bool:
        """Return whether a new request of this size would fit, once the other requests reach their expected sizes."""
        if expected_bytes <= self._small_share_bytes:
            return True
        promised_bytes = sum(max(share.num_bytes, share.expected_bytes) for share in self.shares)
        return promised_bytes + expected_bytes <= self.limit

    @contextlib.contextmanager
    def share(self, expected_bytes: int = 0) -> Iterator["Share"]:
        """Open an empty share for the duration of the block."""
        share = Share(self, expected_bytes)
        self.shares.append(share)
        try:
            yield share
        finally:
            self.shares.remove(share)
            self.used -= share.num_bytes

    def evict_to_fit(self) -> None:
        """Evict shares until the pool is within its limit, or until no share is left that may be evicted."""
        while self.used > self.limit:
            candidates = [share for share in self.shares if self._may_evict(share)]
            if not candidates:
                return
            self._choose_victim(candidates).evict()

    def _may_evict(self, share: "Share") -> bool:
        return share.is_evictable and share.num_bytes > self._small_share_bytes


class Share:
    """The bytes that one request uses in a pool."""

    def __init__(self, pool: MemoryPool, expected_bytes: int) -> None:
        self.num_bytes = 0
        self.expected_bytes = expected_bytes
        self._pool = pool
        # An eviction interrupts the `evictable` block by making this timeout expire.
        self._interruption: asyncio.Timeout | None = None
        self._num_evicted_bytes: int | None = None

    @property
    def is_evictable(self) -> bool:
        return self._interruption is not None and self._num_evicted_bytes is None

    @contextlib.asynccontextmanager
    async def evictable(self) -> AsyncIterator[None]:
        """Let an eviction interrupt this block, which then raises EvictedError. The caller must free its memory."""
        try:
            async with asyncio.timeout(None) as interruption:
                self._interruption = interruption
                yield
        except TimeoutError:
            if self._num_evicted_bytes is None:
                raise
        finally:
            self._interruption = None
        self._raise_if_evicted()

    def add(self, num_bytes: int) -> None:
        """Count more bytes. That can evict any share of the pool, and raises EvictedError if it evicts this share."""
        self._raise_if_evicted()
        self.num_bytes += num_bytes
        self._pool.used += num_bytes
        self._pool.evict_to_fit()
        self._raise_if_evicted()

    def remove(self, num_bytes: int) -> None:
        num_bytes = min(num_bytes, self.num_bytes)  # An eviction may have removed everything already.
        self.num_bytes -= num_bytes
        self._pool.used -= num_bytes

    def evict(self) -> None:
        """Stop counting this share's bytes, and interrupt its `evictable` block."""
        assert self._interruption is not None
        self._num_evicted_bytes = self.num_bytes
        self.expected_bytes = 0
        self.remove(self.num_bytes)
        self._interruption.reschedule(0)

    def _raise_if_evicted(self) -> None:
        if self._num_evicted_bytes is not None:
            raise EvictedError(self._num_evicted_bytes)


def oldest_share(shares: list[Share]) -> Share:
    return shares[0]


def largest_share(shares: list[Share]) -> Share:
    return max(shares, key=lambda share: share.num_bytes)
