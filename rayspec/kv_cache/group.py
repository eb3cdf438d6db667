"""The interface of one kind of cached state."""

from abc import ABC, abstractmethod

from rayspec.protocol import Array, RowTable


class CacheGroup(ABC):
    """Allocates, shares, rolls back and frees the state of a table's rows. Lengths are in tokens.

    The scheduler has one for the target. A proposer with a model has its own, in its worker.
    """

    size: int  # in blocks
    block_tables: RowTable
    num_blocks: Array  # by row

    @property
    @abstractmethod
    def num_free(self) -> int:
        """The blocks that no row holds."""

    @property
    def usage(self) -> float:
        return 1 - self.num_free / self.size

    @abstractmethod
    def capacity(self, rows: Array) -> Array:
        """The length that each row can reach without more blocks."""

    @abstractmethod
    def blocks_needed(self, rows: Array, lengths: Array) -> Array:
        """The blocks that each row lacks for its length. It is negative for a row that has some to spare."""

    @abstractmethod
    def blocks_to_start(self, hashes: list[bytes], length: int) -> int:
        """The free blocks that a new row would take, after sharing the longest cached prefix of `hashes`."""

    @abstractmethod
    def num_unshared(self, row: int, length: int) -> int:
        """Of the blocks of a row's first `length` tokens, those that no other row holds."""

    @abstractmethod
    def allocate(self, rows: Array, lengths: Array) -> None:
        """Grow the rows towards these lengths, in order, for as long as there are free blocks."""

    @abstractmethod
    def share_prefix(self, row: int, hashes: list[bytes]) -> int:
        """Start an empty row with the longest cached prefix, and return that prefix's length."""

    @abstractmethod
    def publish(self, row: int, hashes: list[bytes]) -> None:
        """Offer the row's first blocks, one for each hash, to later rows."""

    @abstractmethod
    def fork(self, source: int, row: int, shared: int, length: int) -> list[tuple[int, int]] | None:
        """Start an empty row with another's first `length` tokens, of which `shared` will change in neither.

        Returns the blocks to copy, source and destination, or None if there is no room.
        """

    @abstractmethod
    def swap(self, one: int, other: int) -> None:
        """Exchange the state of two rows."""

    @abstractmethod
    def roll_back(self, rows: Array, lengths: Array) -> Array:
        """Make the rows writable from these lengths on. Returns the lengths that stay valid, which can be shorter."""

    @abstractmethod
    def shrink(self, rows: Array, lengths: Array) -> None:
        """Free what the rows hold beyond these lengths."""

    @abstractmethod
    def free(self, row: int) -> None: ...

    @abstractmethod
    def clear_prefix_cache(self) -> None: ...
