"""Stores earlier answers for suffix decoding, in a separate history for each `history_key`."""

from collections import OrderedDict

import numpy as np

from rayspec.protocol import Array
from rayspec.speculation.proposers.arena import Arena
from rayspec.speculation.proposers.ngram_hashing import WINDOW_OFFSETS, ngram_hashes

NUM_OCCURRENCES = 4  # The index keeps this many of the latest occurrences of each n-gram.
END_OF_ANSWER = -1  # This token follows each answer, and so ends every match and every draft.
NO_HISTORY = -1

MAX_HISTORY_TOKENS = 1 << 19  # A history of this many tokens takes 18 MiB with its index.
_MIN_HISTORY_TOKENS = 1 << 9
_BUCKETS_PER_TOKEN = 8  # A small history has a sparse index. A full-size history has two buckets for each token.
_MAX_BYTES = 64 << 20
_MAX_HISTORIES = 1024


class Histories:
    """For each key, a ring buffer of its latest answers and a hash table of where their n-grams end.

    Keys share no entry, so what is stored under one key cannot be found under another key, nor push out another key's
    entries. When all the histories together are too large, the history that was written longest ago is dropped whole.
    That depends on the numbers of keys and of tokens, and never on the text.
    """

    def __init__(self, max_tokens: int = MAX_HISTORY_TOKENS) -> None:
        self.max_tokens = max_tokens
        self._ids: OrderedDict[str, int] = OrderedDict()  # The key that was written longest ago comes first.
        self._rings = Arena(_MAX_HISTORIES)  # The size of each ring is a power of two.
        self._indexes = Arena(_MAX_HISTORIES, (NUM_OCCURRENCES,))  # In each bucket, the latest occurrence comes first.
        self._write_positions = np.zeros(_MAX_HISTORIES, np.int64)

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def num_bytes(self) -> int:
        return self._rings.num_bytes + self._indexes.num_bytes

    def id_of(self, key: str | None) -> int:
        """Return the id of a key's history, or `NO_HISTORY`."""
        if key is None:
            return NO_HISTORY
        return self._ids.get(key, NO_HISTORY)

    def occurrences(self, history_ids: Array, windows: Array) -> Array:
        """Return [windows, sizes, occurrences]: where each n-gram may end in its history. Some entries are stale."""
        return self._indexes.entries[self._buckets(history_ids, windows)]

    def read(self, history_ids: Array, positions: Array) -> Array:
        """Read tokens. The first axis of `positions` has an entry for each history id, and positions wrap around."""
        broadcast_shape = (-1,) + (1,) * (positions.ndim - 1)
        history_ids = history_ids.reshape(broadcast_shape)
        offsets = positions & (self._rings.sizes[history_ids] - 1)
        return self._rings.entries.take(self._rings.starts[history_ids] + offsets)

    def append(self, key: str, tokens: Array, num_context_tokens: int) -> None:
        """Write tokens over a history's oldest tokens. The leading context tokens can be matched, but not drafted."""
        history_id = self._open(key)
        start = int(self._write_positions[history_id])
        num_written = len(tokens) + 1
        self._grow(history_id, start + num_written)

        ring = self._rings.table(history_id)
        positions = (start + np.arange(num_written)) % len(ring)
        ring[positions] = np.append(tokens, END_OF_ANSWER)
        self._write_positions[history_id] = positions[-1] + 1

        ends = positions[num_context_tokens:-1]
        history_ids = np.full(len(ends), history_id)
        windows = self.read(history_ids, ends[:, None] - WINDOW_OFFSETS)
        buckets = self._buckets(history_ids, windows)
        index = self._indexes.entries
        index[buckets, 1:] = index[buckets, :-1]
        index[buckets, 0] = ends[:, None]

    def drop(self, key: str) -> None:
        """Forget a key's history, if the key has a history."""
        if key in self._ids:
            history_id = self._ids.pop(key)
            self._rings.free(history_id)
            self._indexes.free(history_id)

    def _buckets(self, history_ids: Array, windows: Array) -> Array:
        """Return [windows, sizes]: where each n-gram's bucket is in the arena."""
        return self._indexes.starts[history_ids, None] + ngram_hashes(windows, self._indexes.sizes[history_ids])

    def _open(self, key: str) -> int:
        """Return the id of a key's history, which is created if need be, and mark that history as the latest."""
        if key not in self._ids:
            if len(self._ids) == _MAX_HISTORIES:
                self._drop_oldest()
            unused_id = int(self._rings.sizes.argmin())
            self._ids[key] = unused_id
            self._write_positions[unused_id] = 0

        self._ids.move_to_end(key)
        return self._ids[key]

    def _grow(self, history_id: int, num_tokens: int) -> None:
        """Make a history large enough for this many tokens, or as large as a history may be."""
        next_power_of_two = 1 << (num_tokens - 1).bit_length()
        capacity = min(self.max_tokens, max(_MIN_HISTORY_TOKENS, next_power_of_two))
        if capacity <= self._rings.sizes[history_id]:
            return

        old_ring = self._rings.table(history_id)
        ring = self._rings.allocate(history_id, capacity)
        ring[: len(old_ring)] = old_ring
        ring[len(old_ring) :] = END_OF_ANSWER

        old_index = self._indexes.table(history_id)
        num_buckets = min(_BUCKETS_PER_TOKEN * capacity, 2 * self.max_tokens)
        if num_buckets > len(old_index):
            index = self._indexes.allocate(history_id, num_buckets)
            if len(old_index) > 0:
                # A bucket splits into adjacent buckets. Each of them gets all its entries, so nothing is hashed again.
                index.reshape(len(old_index), -1, NUM_OCCURRENCES)[:] = old_index[:, None]

        while self.num_bytes > _MAX_BYTES:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        self.drop(next(iter(self._ids)))
