"""The cost model of a forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# Attention's arithmetic for this many rows of one sequence costs as much as reading that sequence's KV once.
_ROWS_PER_KV_READ = 16


@dataclass(slots=True)
class Shape:
    """The size of one forward pass."""

    rows: float  # The number of tokens that the pass runs.
    logit_rows: float  # The number of those tokens for which logits are computed.
    context: float  # The number of cached tokens that attention reads, over all sequences. See `context_read`.


@dataclass(slots=True)
class PassCost:
    """A model of the seconds that a forward pass takes.

    The time is a smooth maximum of the time to stream the weights and the time for the arithmetic, plus the time for
    attention: cbrt(floor^3 + (row * rows)^3) + context_token * context.
    """

    floor: float  # The seconds to stream the weights once.
    row: float  # The seconds of arithmetic for one row.
    context_token: float  # The seconds for attention to read one cached token.
    head_share: float  # The fraction of `row` that is the output head's. Only rows that need logits pay it.
    overhead: float = 0.0015  # The seconds to send a step to a worker and to get its output back.

    def seconds(self, rows: Any, context: float = 0) -> Any:
        """Predict the time of a pass that reads `context` cached tokens. `rows` is a number or an array."""
        arithmetic_seconds = self.row * rows
        matmul_seconds = (self.floor**3 + arithmetic_seconds**3) ** (1 / 3)
        return matmul_seconds + self.context_token * context

    def total_seconds(self, shapes: Sequence[Shape]) -> float:
        """Predict the time of several passes, one after another."""
        return sum(self.seconds(self.weighted_rows(shape), shape.context) for shape in shapes)

    def weighted_rows(self, shape: Shape) -> float:
        """Count a pass's rows, with a discount for each row that skips the output head."""
        rows_without_logits = shape.rows - shape.logit_rows
        return shape.rows - self.head_share * rows_without_logits

    def row_slope(self, rows: Any) -> Any:
        """Return the time that one more row adds to a pass of `rows` rows, which is a number or an array."""
        return self.seconds(rows + 1) - self.seconds(rows)

    def attention_slope(self, context: float) -> float:
        """Return the time that one more row adds to attention, if the row's sequence has `context` cached tokens."""
        return self.context_token * context / _ROWS_PER_KV_READ


def context_read(start: Any, rows: Any) -> Any:
    """Return the cost of attention for `rows` tokens from position `start` on, as a number of cached tokens read.

    The arguments are numbers or arrays.
    """
    mean_context = start + rows / 2
    num_reads = 1 + (rows - 1) / _ROWS_PER_KV_READ
    return mean_context * num_reads
