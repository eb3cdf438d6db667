"""The cost model of a forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_ROWS_A_READ = 16  # attention's arithmetic for this many rows costs as much as reading the cache once


@dataclass(slots=True)
class Shape:
    """The size of one forward pass."""

    rows: float
    logit_rows: float
    context: float  # cached tokens read, over all sequences


@dataclass(slots=True)
class PassCost:
    """A model of a forward pass's time, in seconds.

    It is a smooth maximum of streaming the weights and of the arithmetic, plus attention.
    """

    floor: float
    row: float
    context_token: float
    head_share: float  # of `row`; only rows that need logits pay it
    overhead: float = 0.0015  # of sending a step and getting its output

    def seconds(self, rows: Any, context: float = 0) -> Any:
        """Predict the time of a pass of `rows` rows, which may be an array, that reads `context` cached tokens."""
        return (self.floor**3 + (self.row * rows) ** 3) ** (1 / 3) + self.context_token * context

    def total_seconds(self, shapes: Sequence[Shape]) -> float:
        return sum(self.seconds(self.weighted_rows(shape), shape.context) for shape in shapes)

    def weighted_rows(self, shape: Shape) -> float:
        return shape.rows - self.head_share * (shape.rows - shape.logit_rows)

    def row_slope(self, rows: Any) -> Any:
        """The time that one more row adds to a pass of this many."""
        return self.seconds(rows + 1) - self.seconds(rows)

    def attention_slope(self, context: float) -> float:
        """The time that one more row of a sequence adds for its context."""
        return self.context_token * context / _ROWS_A_READ


def context_read(start: Any, rows: Any) -> Any:
    """What attention costs for `rows` tokens from position `start` on, in cached tokens read."""
    return (start + rows / 2) * (1 + (rows - 1) / _ROWS_A_READ)
