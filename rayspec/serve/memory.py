"""Counts the memory that requests hold, and ends a request when they hold too much together."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator


class EvictedError(Exception):
    """A request had to give up its share of a pool."""

    def __init__(self, size: int) -> None:
        super().__init__(f"It held {size} bytes.")
        self.size = size


class MemoryPool:
    """The bytes that all requests may hold for one purpose.

    A share of up to `small` bytes is never refused or evicted, so large requests cannot lock out small ones. The number
    of shares must be limited elsewhere. `choose` picks the share to evict from a list that has the oldest first.
    """

    def __init__(self, limit: int, small: int, choose: Callable[[list["Share"]], "Share"]) -> None:
        self.limit = limit
        self.small = small
        self.used = 0
        self.shares: list[Share] = []
        self._choose = choose

    def has_room(self, expected: int) -> bool:
        """Whether a request of this size would fit, once the others have reached the sizes that they expect."""
        if expected <= self.small:
            return True
        promised = sum(max(share.size, share.expected) for share in self.shares)
        return promised + expected <= self.limit

    @contextlib.contextmanager
    def share(self, expected: int = 0) -> Iterator["Share"]:
        share = Share(self, expected)
        self.shares.append(share)
        try:
            yield share
        finally:
            self.shares.remove(share)
            self.used -= share.size

    def evict_to_fit(self) -> None:
        while self.used > self.limit:
            candidates = [share for share in self.shares if share.is_evictable and share.size > self.small]
            if not candidates:
                return
            self._choose(candidates).evict()


class Share:
    """The bytes that one request holds in a pool."""

    def __init__(self, pool: MemoryPool, expected: int) -> None:
        self.size = 0
        self.expected = expected
        self._pool = pool
        self._interruption: asyncio.Timeout | None = None
        self._evicted_size: int | None = None

    @property
    def is_evictable(self) -> bool:
        return self._interruption is not None and self._evicted_size is None

    @contextlib.asynccontextmanager
    async def evictable(self) -> AsyncIterator[None]:
        """Let an eviction interrupt this block, which then raises EvictedError. The caller must free what it holds."""
        try:
            async with asyncio.timeout(None) as self._interruption:
                yield
        except TimeoutError:
            if self._evicted_size is None:
                raise
        finally:
            self._interruption = None
        self._raise_if_evicted()

    def add(self, size: int) -> None:
        """Count more bytes. This can evict any share of the pool, and raises EvictedError if it evicts this one."""
        self._raise_if_evicted()
        self.size += size
        self._pool.used += size
        self._pool.evict_to_fit()
        self._raise_if_evicted()

    def remove(self, size: int) -> None:
        size = min(size, self.size)  # An eviction has removed everything already.
        self.size -= size
        self._pool.used -= size

    def evict(self) -> None:
        assert self._interruption is not None
        self._evicted_size = self.size
        self.expected = 0
        self.remove(self.size)
        self._interruption.reschedule(0)

    def _raise_if_evicted(self) -> None:
        if self._evicted_size is not None:
            raise EvictedError(self._evicted_size)
