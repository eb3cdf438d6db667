"""Ragged tables: tables whose rows have different lengths, which are read and written many rows at a time."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

NO_SLOTS: Array = np.zeros(0, np.int64)


def flat_index(counts: Array) -> tuple[Array, Array]:
    """For rows of these lengths laid end to end, return each element's row and its offset in that row.

    For example, the counts [2, 0, 1] give the rows [0, 0, 2] and the offsets [0, 1, 0].
    """
    rows = np.arange(len(counts)).repeat(counts)
    row_starts = counts.cumsum() - counts
    offsets = np.arange(len(rows)) - row_starts[rows]
    return rows, offsets


def first_true(mask: Array) -> Array:
    """Return the column of the first true value in each row of a matrix, or the matrix's width if there is none."""
    is_before_first = np.logical_and.accumulate(~mask, axis=1)
    return is_before_first.sum(axis=1)


@dataclass(slots=True)
class Spans:
    """Values from some rows of a table. A span is a run of consecutive values in one row."""

    rows: Array  # [spans] The row that each span is in.
    starts: Array  # [spans] The column of each span's first value.
    counts: Array  # [spans] The number of values in each span.
    values: Array  # [sum of the counts] The values of all the spans, end to end.

    @classmethod
    def of_lists(cls, rows: ArrayLike, starts: ArrayLike, runs: list[list[int]]) -> "Spans":
        """Make a span of each list in `runs`."""
        return cls(
            rows=np.array(rows, np.int64),
            starts=np.array(starts, np.int64),
            counts=np.array([len(run) for run in runs], np.int64),
            values=np.array(list(itertools.chain.from_iterable(runs)), np.int32),
        )

    def lists(self) -> list[list[int]]:
        """Return each span's values as a list."""
        values = self.values.tolist()
        ends = self.counts.cumsum().tolist()
        return [values[start:end] for start, end in itertools.pairwise([0, *ends])]


class RowTable:
    """An int32 matrix that grows in both directions as it is written.

    The table does not know how long each row is. The table's user keeps those lengths.
    """

    def __init__(self) -> None:
        self.data: Array = np.zeros((1, 16), np.int32)

    def reserve(self, rows: int, width: int) -> None:
        """Grow the matrix to at least this shape. Growing replaces `data`, so earlier views of it become stale."""
        old_rows, old_width = self.data.shape
        if rows <= old_rows and width <= old_width:
            return

        shape = (_grown_size(old_rows, rows), _grown_size(old_width, width))
        grown = np.zeros(shape, np.int32)
        grown[:old_rows, :old_width] = self.data
        self.data = grown

    def read(self, rows: Array, starts: Array, counts: Array) -> Spans:
        """Copy these spans out of the table."""
        values = self.data.take(self.places(rows, starts, counts))
        return Spans(rows, starts, counts, values)

    def write(self, spans: Spans) -> None:
        """Copy spans into the table, which grows to hold them."""
        if len(spans.values) == 0:
            return

        ends = spans.starts + spans.counts
        self.reserve(rows=spans.rows.max() + 1, width=ends.max())
        indices = self.places(spans.rows, spans.starts, spans.counts)
        self.data.ravel()[indices] = spans.values

    def write_row(self, row: int, start: int, values: Any) -> None:
        """Write a list or an array into one row, from column `start` on."""
        end = start + len(values)
        self.reserve(rows=row + 1, width=end)
        self.data[row, start:end] = values

    def places(self, rows: Array, starts: Array, counts: Array) -> Array:
        """Return the index in the flattened matrix of every value of these spans."""
        starts_in_matrix = rows * self.data.shape[1] + starts
        starts_in_result = counts.cumsum() - counts
        shifts = (starts_in_matrix - starts_in_result).repeat(counts)
        return shifts + np.arange(len(shifts))


def _grown_size(size: int, needed: int) -> int:
    """Return the new size of a dimension. A dimension that grows is at least doubled, so that growing is rare."""
    if size >= needed:
        return size
    return max(2 * size, needed)
