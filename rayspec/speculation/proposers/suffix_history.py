"""Stores earlier answers for suffix decoding, in a history of its own for each owner."""

from collections import OrderedDict

import numpy as np

from rayspec.protocol import Array
from rayspec.speculation.proposers.arena import Arena
from rayspec.speculation.proposers.ngram import LOOK_BACK, ngram_hashes

VOTERS = 4  # The index keeps this many of the latest occurrences of each n-gram.
END = -1  # This follows each answer, and so ends every match and every draft.

MAX_TOKENS = 1 << 19  # A history of this many tokens takes 18 MiB with its index.
_MIN_TOKENS = 1 << 9
_BUCKETS_PER_TOKEN = 8  # A small history has a sparse index. A full one has two buckets for each token.
_MAX_BYTES = 64 << 20
_MAX_HISTORIES = 1024


class Histories:
    """For each owner, a ring buffer of its latest answers and a hash table of where their n-grams end.

    Owners share no entry, so what one owner stores can neither be found by another nor push another's entries out.
    When all the histories together are too large, the one that was written longest ago is dropped whole. That depends
    on the number of owners and of their tokens, and never on their text.
    """

    def __init__(self, max_tokens: int = MAX_TOKENS) -> None:
        self.max_tokens = max_tokens
        self._numbers: OrderedDict[str, int] = OrderedDict()  # By owner, with the least recently written first.
        self._tokens = Arena(_MAX_HISTORIES)
        self._index = Arena(_MAX_HISTORIES, (VOTERS,))  # In each bucket, the latest occurrence comes first.
        self._heads = np.zeros(_MAX_HISTORIES, np.int64)  # Each history's next answer is written here.

    def __len__(self) -> int:
        return len(self._numbers)

    @property
    def num_bytes(self) -> int:
        return self._tokens.num_bytes + self._index.num_bytes

    def number_of(self, owner: str | None) -> int:
        """Return the number of an owner's history, or -1 if the owner has none."""
        if owner is None:
            return -1
        return self._numbers.get(owner, -1)

    def occurrences(self, numbers: Array, windows: Array) -> Array:
        """[windows, sizes, voters]: where each window's n-grams may end in its history. Some entries are stale."""
        return self._index.entries[self._buckets(numbers, windows)]

    def read(self, numbers: Array, positions: Array) -> Array:
        """Read tokens. The first axis of `positions` has an entry for each of `numbers`."""
        numbers = numbers.reshape(-1, *[1] * (positions.ndim - 1))
        offsets = positions & (self._tokens.sizes[numbers] - 1)
        return self._tokens.entries.take(self._tokens.starts[numbers] + offsets)

    def append(self, owner: str, tokens: Array, first: int) -> None:
        """Write tokens over the owner's oldest ones, and index the n-grams that the tokens from `first` on follow."""
        number = self._open(owner)
        head = int(self._heads[number])
        self._grow(number, head + len(tokens) + 1)

        ring = self._tokens.table(number)
        positions = (head + np.arange(len(tokens) + 1)) % len(ring)
        ring[positions] = np.append(tokens, END)
        self._heads[number] = positions[-1] + 1

        ends = positions[first:-1]
        numbers = np.full(len(ends), number)
        buckets = self._buckets(numbers, self.read(numbers, ends[:, None] - LOOK_BACK))
        index = self._index.entries
        index[buckets, 1:] = index[buckets, :-1]
        index[buckets, 0] = ends[:, None]

    def drop(self, owner: str) -> None:
        if owner in self._numbers:
            number = self._numbers.pop(owner)
            self._tokens.free(number)
            self._index.free(number)

    def _buckets(self, numbers: Array, windows: Array) -> Array:
        return self._index.starts[numbers, None] + ngram_hashes(windows, self._index.sizes[numbers])

    def _open(self, owner: str) -> int:
        """Return the number of the owner's history, which is made if need be, and mark it as the latest."""
        if owner not in self._numbers:
            if len(self._numbers) == _MAX_HISTORIES:
                self._drop_oldest()
            number = int(self._tokens.sizes.argmin())
            self._numbers[owner] = number
            self._heads[number] = 0
        self._numbers.move_to_end(owner)
        return self._numbers[owner]

    def _grow(self, number: int, needed: int) -> None:
        """Make a history large enough for this many tokens, or as large as one may be."""
        capacity = min(self.max_tokens, max(_MIN_TOKENS, 1 << (needed - 1).bit_length()))
        if capacity <= self._tokens.sizes[number]:
            return
        old_tokens = self._tokens.table(number)
        ring = self._tokens.allocate(number, capacity)
        ring[: len(old_tokens)] = old_tokens
        ring[len(old_tokens) :] = END

        old_index = self._index.table(number)
        num_buckets = min(_BUCKETS_PER_TOKEN * capacity, 2 * self.max_tokens)
        if num_buckets > len(old_index):
            index = self._index.allocate(number, num_buckets)
            if len(old_index):
                # A bucket splits into neighbours. Each gets all its entries, so nothing has to be hashed again.
                index.reshape(len(old_index), -1, VOTERS)[:] = old_index[:, None]

        while self.num_bytes > _MAX_BYTES:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        self.drop(next(iter(self._numbers)))
