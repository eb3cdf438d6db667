"""The interface of one kind of cached state."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from rayspec.protocol import MAX_DRAFT_LENGTH, Array, RowTable, Snapshots


@dataclass(slots=True)
class BlockCounts:
    """A number of blocks from each of a cache's two pools."""

    full_attention: int
    hybrid: int = 0

    @property
    def any_positive(self) -> bool:
        return self.full_attention > 0 or self.hybrid > 0

    def subtract(self, other: "BlockCounts") -> None:
        self.full_attention -= other.full_attention
        self.hybrid -= other.hybrid


class CacheGroup(ABC):
    """Allocates, shares, rolls back and frees the cached state of a table's rows. Lengths are in tokens.

    The scheduler has a cache group for the target. A proposer with a model has its own, in its worker.

    Every cache group has a pool of full-attention blocks, which are called just blocks here. A hybrid model has a
    second pool, of hybrid blocks. A hybrid block is either a window block or a slot for a recurrent state.
    """

    size: int  # The number of full-attention blocks.
    block_tables: RowTable
    num_blocks: Array  # The length of each row's block table.
    hybrid_tables: RowTable
    num_hybrid_blocks: Array  # The length of each row's table of hybrid blocks.
    max_lookahead = MAX_DRAFT_LENGTH  # The most draft tokens that can be rolled back.

    @property
    @abstractmethod
    def num_free(self) -> int:
        """The number of blocks that no row holds."""

    @property
    def usage(self) -> float:
        """The fraction of the cache that is in use."""
        return 1 - self.num_free / self.size

    @abstractmethod
    def capacity(self, rows: Array) -> Array:
        """Return the length that each row can reach without more blocks."""

    @abstractmethod
    def blocks_needed(self, rows: Array, lengths: Array) -> Array:
        """Count the blocks that each row lacks for its length. The count is negative if a row has blocks to spare."""

    @abstractmethod
    def fits(self, rows: Array, lengths: Array) -> bool:
        """Return whether all the rows can grow to these lengths."""

    @abstractmethod
    def shortage(self, hashes: list[bytes], length: int) -> BlockCounts:
        """Count the blocks that a new row would need beyond the free blocks. A count is negative if some are left.

        The new row is taken to share the longest cached prefix of `hashes`.
        """

    @abstractmethod
    def freed_by(self, row: int, length: int) -> BlockCounts:
        """Count the blocks that freeing a row would give back, among the blocks of its first `length` tokens."""

    @abstractmethod
    def allocate(self, rows: Array, lengths: Array) -> None:
        """Grow the rows towards these lengths, in order, for as long as there are free blocks."""

    @abstractmethod
    def share_prefix(self, row: int, hashes: list[bytes]) -> int:
        """Start an empty row with the longest cached prefix, and return that prefix's length."""

    @abstractmethod
    def publish(self, row: int, hashes: list[bytes]) -> None:
        """Enter the row's first blocks in the prefix cache, one block for each hash."""

    @abstractmethod
    def fork(self, source: int, row: int, shared: int, length: int) -> list[tuple[int, int]] | None:
        """Start an empty row with the first `length` tokens of the row `source`.

        Neither row will change the first `shared` tokens. Returns the source and the destination of each block that
        must be copied, or None if there is no room.
        """

    @abstractmethod
    def swap(self, one: int, other: int) -> None:
        """Exchange the state of two rows."""

    @abstractmethod
    def roll_back(self, rows: Array, lengths: Array) -> Array:
        """Make the rows writable from these lengths on. Returns the lengths that stay valid, which can be shorter."""

    @abstractmethod
    def shrink(self, rows: Array, lengths: Array) -> None:
        """Free the blocks that the rows hold beyond these lengths."""

    @abstractmethod
    def free(self, row: int) -> None:
        """Free all the blocks of a row."""

    @abstractmethod
    def clear_prefix_cache(self) -> None:
        """Forget every cached prefix. The rows keep their blocks."""

    # Only a cache group with hybrid blocks overrides the methods below.

    def chunk_end(self, row: int, start: int, end: int) -> int:
        """Return where a prefill chunk must stop, if the token budget lets it run from `start` up to `end`."""
        return end

    def prepare(self, rows: Array, starts: Array, ends: Array) -> None:
        """Give the rows the hybrid blocks for a step that runs, at the most, their tokens from `starts` to `ends`."""
        return

    def end_step(self, rows: Array, num_computed: Array) -> Snapshots | None:
        """Note that the step is fully scheduled, and that it will prefill these rows up to `num_computed`.

        Returns the copies of recurrent state that the step must make, if there are any.
        """
        return None

    def hybrid_blocks_to_save(self, row: int, length: int) -> list[int]:
        """Return the hybrid blocks without which a row cannot go on after `length` tokens."""
        return []

    def hybrid_blocks_to_load(self, row: int, length: int) -> list[int]:
        """Give a row that has just started its own hybrid blocks, one for each of `hybrid_blocks_to_save`."""
        return []
