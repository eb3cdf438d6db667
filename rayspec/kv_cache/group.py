"""The interface of one kind of cached state."""

from abc import ABC, abstractmethod

from rayspec.protocol import MAX_DRAFT_LENGTH, Array, RowTable, Snapshots


class CacheGroup(ABC):
    """Allocates, shares, rolls back and frees the state of a table's rows. Lengths are in tokens.

    The scheduler has one for the target. A proposer with a model has its own, in its worker.

    Full attention lies in blocks. Other kinds of state lie in pages, which come from a second pool. So what a row lacks
    or holds is given as two counts: blocks, and pages.
    """

    size: int  # in blocks
    block_tables: RowTable
    num_blocks: Array  # by row
    hybrid_tables: RowTable
    num_hybrid_blocks: Array  # by row: the length of its table of pages
    max_lookahead = MAX_DRAFT_LENGTH  # the draft tokens that can be rolled back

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
    def fits(self, rows: Array, lengths: Array) -> bool:
        """Whether all the rows can grow to these lengths."""

    @abstractmethod
    def shortage(self, hashes: list[bytes], length: int) -> Array:
        """What a new row would take beyond what is free, after sharing the longest cached prefix of `hashes`."""

    @abstractmethod
    def freed_by(self, row: int, length: int) -> Array:
        """What freeing a row would give back, of what it holds for its first `length` tokens."""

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

    # The rest is for a group with pages.

    def chunk_end(self, row: int, start: int, end: int) -> int:
        """Where a chunk of prefill that could run up to `end` is to stop."""
        return end

    def prepare(self, rows: Array, starts: Array, ends: Array) -> None:
        """Give the rows the pages for a step that runs, at the most, these tokens of theirs."""
        return

    def end_step(self, rows: Array, computed: Array) -> Snapshots | None:
        """Note that the step is complete, and how far its prefills will get. Returns the copies that it must make."""
        return None

    def hybrid_blocks_to_save(self, row: int, length: int) -> list[int]:
        """The pages without which a row cannot go on after `length` tokens."""
        return []

    def hybrid_blocks_to_load(self, row: int, length: int) -> list[int]:
        """Give a row that has just started pages of its own, for those that `hybrid_blocks_to_save` named."""
        return []
