"""A KV cache that is managed beside its model and not by the scheduler, as a draft model's or a reward model's is."""

import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Iterator

import numpy as np

from rayspec.kv_cache.block_pool import extend_hashes
from rayspec.kv_cache.full_attention import FullAttentionCache
from rayspec.kv_cache.group import CacheGroup
from rayspec.protocol import BLOCK_SIZE, Array, ForwardBatch, RowTable, Spans

# `RowNames` remembers this many names, unless a single call has more.
_MAX_REMEMBERED_NAMES = 1024


class SequenceCache:
    """Remembers the tokens whose KV each row holds, so that only the tokens that have changed are run again."""

    def __init__(self, blocks: int, num_rows: int) -> None:
        self.group: CacheGroup = FullAttentionCache(blocks, num_rows)
        self.tokens = RowTable()
        # This many of a row's first tokens have KV. The caller raises the number after it has run more tokens.
        self.num_computed = np.zeros(num_rows, np.int64)

        self._last_use = np.zeros(num_rows, np.int64)
        self._use_counter = itertools.count(1)

        self._block_hashes: dict[int, list[bytes]] = {}  # The hashes of each row's first blocks.
        # This many of a row's first tokens have not changed since the row was hashed.
        self._num_hashed_tokens = np.zeros(num_rows, np.int64)

    def write(self, spans: Spans) -> None:
        """Set the rows' tokens. A row's KV becomes invalid from the first token that differs."""
        if len(spans.values) == 0:
            return
        self.tokens.reserve(spans.rows.max() + 1, (spans.starts + spans.counts).max())
        flat_tokens = self.tokens.data.ravel()
        flat_indices = self.tokens.places(spans.rows, spans.starts, spans.counts)

        changed_indices = flat_indices[flat_tokens[flat_indices] != spans.values]
        changed_rows, changed_positions = np.divmod(changed_indices, self.tokens.data.shape[1])
        np.minimum.at(self.num_computed, changed_rows, changed_positions)
        np.minimum.at(self._num_hashed_tokens, changed_rows, changed_positions)

        flat_tokens[flat_indices] = spans.values

    def end_at(self, rows: Array, lengths: Array) -> None:
        """Give up the KV beyond these lengths, so that the KV there can be overwritten."""
        num_valid = np.minimum(self.num_computed[rows], lengths)
        self.num_computed[rows] = self.group.roll_back(rows, num_valid)

    def reserve(self, rows: Array, lengths: Array) -> Array:
        """Allocate blocks for the rows, in order, and return whether each row has reached its length.

        Other rows are evicted if need be, so the first row always succeeds if it fits in the cache by itself.
        """
        self._last_use[rows] = next(self._use_counter)
        if not self.group.fits(rows, lengths):
            self._evict_for(rows, lengths)
        self.group.allocate(rows, lengths)
        return self.group.capacity(rows) >= lengths

    def forward_batch(self, rows: Array, starts: Array, counts: Array) -> ForwardBatch:
        """Build the inputs of a forward pass over `counts` tokens of each row, from `starts` on."""
        token_ids = self.tokens.read(rows, starts, counts).values
        return ForwardBatch(token_ids, starts, counts, self.block_tables(rows))

    def block_tables(self, rows: Array) -> Array:
        """Return the rows' block tables, as a matrix [rows, most blocks]."""
        width = self.group.num_blocks[rows].max()
        return self.group.block_tables.data[rows, :width]

    def share_prefix(self, row: int, salt: str, length: int) -> None:
        """Start a row that has no KV with the longest cached prefix of its first `length` tokens."""
        self.group.free(row)
        hashes = self._hash_blocks(row, salt, length)
        self.num_computed[row] = self.group.share_prefix(row, hashes)

    def publish(self, row: int, salt: str) -> None:
        """Enter the row's full, computed blocks in the prefix cache."""
        if self.num_computed[row] >= BLOCK_SIZE:
            hashes = self._hash_blocks(row, salt, self.num_computed[row])
            self.group.publish(row, hashes)

    def fork(self, source: int, row: int, length: int) -> list[tuple[int, int]] | None:
        """Make `row` a copy of the row `source`, which has `length` tokens.

        Returns the source and the destination of each block that must be copied, or None if there is no room.
        """
        num_computed = int(self.num_computed[source])
        num_shared = min(num_computed, length - 1)  # Either row may run the last token again.
        copies = self.group.fork(source, row, shared=num_shared, length=num_computed)
        if copies is None:
            return None

        tokens = self.tokens.data[source, : max(length, num_computed)].copy()
        self.tokens.write_row(row, 0, tokens)
        self.num_computed[row] = num_computed
        return copies

    def swap(self, one: int, other: int) -> None:
        """Exchange the tokens and the KV of two rows."""
        if one == other:
            return
        self.group.swap(one, other)
        for column in (self.tokens.data, self.num_computed):
            column[[one, other]] = column[[other, one]]
        self._num_hashed_tokens[[one, other]] = 0

    def free(self, row: int) -> None:
        self.group.free(row)
        self.num_computed[row] = 0
        self._num_hashed_tokens[row] = 0

    @contextlib.contextmanager
    def placed(self, rows: Array, sequences: list[list[int]], outputs: Array | int = 1) -> Iterator[ForwardBatch]:
        """Yield the forward batch that brings each row up to a whole sequence.

        The last `outputs` tokens of a sequence run even if they have KV. The sequences must fit in the cache together.
        Run the forward batch inside the `with` block, because an error there frees the rows.
        """
        spans = Spans.of_lists(rows, np.zeros_like(rows), sequences)
        lengths = spans.counts
        self.write(spans)
        self.end_at(rows, lengths - outputs)
        self.reserve(rows, lengths)

        starts = self.num_computed[rows]
        self.num_computed[rows] = lengths
        try:
            yield self.forward_batch(rows, starts, lengths - starts)
        except BaseException:
            for row in rows.tolist():
                self.free(row)
            raise

    def _evict_for(self, rows: Array, lengths: Array) -> None:
        """Free blocks until these rows can grow to these lengths, or at least until the first row can."""
        group = self.group

        # The rows' own spare blocks go first.
        group.shrink(rows, np.maximum(lengths, self.num_computed[rows]))

        # The other rows go next, from the least recently used on.
        other_rows = np.setdiff1d(group.num_blocks.nonzero()[0], rows)
        for row in other_rows[self._last_use[other_rows].argsort()].tolist():
            if group.fits(rows, lengths):
                break
            self.free(row)

        # At last, the later rows make way for the first row.
        for row in reversed(rows[1:].tolist()):
            if group.fits(rows[:1], lengths[:1]):
                break
            self.free(row)

    def _hash_blocks(self, row: int, salt: str, length: int) -> list[bytes]:
        """Hash the full blocks of a row's first `length` tokens. A row's salt may change only after `free`."""
        num_valid_hashes = min(length, self._num_hashed_tokens[row]) // BLOCK_SIZE
        hashes = self._block_hashes.get(row, [])[:num_valid_hashes]
        extend_hashes(hashes, salt, self.tokens.data[row, :length])
        self._block_hashes[row] = hashes
        self._num_hashed_tokens[row] = length
        return hashes


class RowNames:
    """Assigns a cache row to each name of a sequence.

    Once enough rows are in use, a new name takes the row of the least recently used name.
    """

    def __init__(self, num_rows: int) -> None:
        self._max_names = min(num_rows, _MAX_REMEMBERED_NAMES)
        self._row_by_name: OrderedDict[str, int] = OrderedDict()

    def rows(self, names: list[str]) -> Array:
        """Return each name's row, and assign a row to each new name. There must be no more names than `num_rows`."""
        row_by_name = self._row_by_name

        # The known names are marked as used first, so that no new name takes one of their rows.
        for name in names:
            if name in row_by_name:
                row_by_name.move_to_end(name)

        max_names = max(self._max_names, len(names))
        for name in names:
            if name in row_by_name:
                continue
            if len(row_by_name) >= max_names:
                _, row = row_by_name.popitem(last=False)
            else:
                row = len(row_by_name)
            row_by_name[name] = row

        return np.array([row_by_name[name] for name in names], np.int64)
