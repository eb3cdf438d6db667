"""Keeps many tables of different sizes in one array, so that one indexing operation reads from all the tables."""

import numpy as np

from rayspec.protocol import Array


class Arena:
    """Numbered tables of int32. Entry `i` of the table with id `n` is `entries[starts[n] + i]`."""

    def __init__(self, num_tables: int, entry_shape: tuple[int, ...] = ()) -> None:
        self.entries = np.zeros((0, *entry_shape), np.int32)
        self.starts = np.zeros(num_tables, np.int64)
        self.sizes = np.zeros(num_tables, np.int64)  # A table that does not exist has size 0.
        self._entry_shape = entry_shape
        self._next_start = 0  # The entries from here on have never been used, so they hold zeros.

    @property
    def num_bytes(self) -> int:
        """The size of the tables that exist. The array can be twice as large, since it has room for new tables."""
        bytes_per_entry = self.entries.itemsize * int(np.prod(self._entry_shape))
        return int(self.sizes.sum()) * bytes_per_entry

    def table(self, table_id: int) -> Array:
        """Return a view of a table. After the next `allocate`, writes to the view may no longer reach the table."""
        start = self.starts[table_id]
        return self.entries[start : start + self.sizes[table_id]]

    def allocate(self, table_id: int, size: int) -> Array:
        """Replace a table with a table of this size that holds zeros, and return a view of the new table."""
        self.free(table_id)
        if self._next_start + size > len(self.entries):
            self._compact(num_extra_entries=size)

        self.starts[table_id] = self._next_start
        self.sizes[table_id] = size
        self._next_start += size
        return self.table(table_id)

    def free(self, table_ids: int | list[int] | Array) -> None:
        self.sizes[table_ids] = 0

    def _compact(self, num_extra_entries: int) -> None:
        """Move the tables to a new array, which is twice as large as the tables and the extra entries need."""
        capacity = 2 * (int(self.sizes.sum()) + num_extra_entries)
        entries = np.zeros((capacity, *self._entry_shape), np.int32)

        self._next_start = 0
        for table_id in self.sizes.nonzero()[0].tolist():
            table = self.table(table_id)
            entries[self._next_start : self._next_start + len(table)] = table
            self.starts[table_id] = self._next_start
            self._next_start += len(table)
        self.entries = entries
