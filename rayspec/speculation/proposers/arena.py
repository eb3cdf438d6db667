"""Keeps many tables of different sizes in one array, so that one indexing operation reads from all of them."""

import numpy as np

from rayspec.protocol import Array


class Arena:
    """Numbered tables of int32. Entry `i` of table `n` is `entries[starts[n] + i]`."""

    def __init__(self, num_tables: int, entry_shape: tuple[int, ...] = ()) -> None:
        self.entries = np.zeros((0, *entry_shape), np.int32)
        self.starts = np.zeros(num_tables, np.int64)
        self.sizes = np.zeros(num_tables, np.int64)  # A table that does not exist has size 0.
        self._used = 0

    @property
    def num_bytes(self) -> int:
        """The size of the tables that exist. The array can be twice as large, since it has room for new tables."""
        return int(self.sizes.sum()) * self.entries.itemsize * int(np.prod(self.entries.shape[1:]))

    def table(self, number: int) -> Array:
        """Return a view of a table, which is valid until the next `allocate`."""
        start = self.starts[number]
        return self.entries[start : start + self.sizes[number]]

    def allocate(self, number: int, size: int) -> Array:
        """Replace a table by one of this size that holds zeros, and return a view of it."""
        self.free(number)
        if self._used + size > len(self.entries):
            self._compact(size)
        self.starts[number] = self._used
        self.sizes[number] = size
        self._used += size
        return self.table(number)

    def free(self, numbers: int | list[int] | Array) -> None:
        self.sizes[numbers] = 0

    def _compact(self, extra: int) -> None:
        """Move the tables to a new array, which has room for `extra` more entries and as many again as it holds."""
        capacity = 2 * (int(self.sizes.sum()) + extra)
        entries = np.zeros((capacity, *self.entries.shape[1:]), np.int32)
        self._used = 0
        for number in self.sizes.nonzero()[0].tolist():
            table = self.table(number)
            entries[self._used : self._used + len(table)] = table
            self.starts[number] = self._used
            self._used += len(table)
        self.entries = entries
