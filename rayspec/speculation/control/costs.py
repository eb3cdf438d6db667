"""Learns what a model's forward pass costs, from the steps that run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from rayspec.protocol import PassCost, Shape


@dataclass(slots=True)
class CostLearner:
    """Fits a `PassCost` to measured steps, online.

    Each step's error, in logarithms, is shared among the cost's terms by how much of the prediction each made.
    """

    cost: PassCost
    memory: float = 12  # in steps
    _steps: int = 0
    _evidence: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])

    def observe(self, shapes: Sequence[Shape], seconds: float) -> None:
        """Learn from a step that ran passes of these shapes."""
        cost, parts = self.cost, [0.0, 0.0, 0.0]  # the predicted seconds of the floor, the rows and the context
        for shape in shapes:
            weights = cost.seconds(cost.weighted_rows(shape))
            # Softer than the true gradient, under which a term that is far too small would never be noticed.
            streaming = weights / (1 + (cost.row * cost.weighted_rows(shape) / cost.floor) ** 1.5)
            parts = [
                parts[0] + streaming,
                parts[1] + weights - streaming,
                parts[2] + cost.context_token * shape.context,
            ]
        self._steps += 1
        bound = max(0.3, 6 / self._steps)  # one stall must not undo what is known
        error = max(-bound, min(bound, math.log(max(seconds, 1e-9) / sum(parts))))
        shares = [part / sum(parts) for part in parts]
        self._evidence = [min(self.memory, old + share**2) for old, share in zip(self._evidence, shares, strict=True)]
        floor, row, context = (math.exp(error * s / max(1, e)) for s, e in zip(shares, self._evidence, strict=True))
        cost.floor, cost.row, cost.context_token = cost.floor * floor, cost.row * row, cost.context_token * context

    def observe_probe(self, shape: Shape, num_drafted: int, seconds: float) -> None:
        """Learn from a pass that had a few draft tokens, when the others have none.

        Passes of one size cannot tell the floor from the time a row, so a wrong split would last. If this pass was
        faster than predicted, move time from the rows to the floor, leaving the time of a plain pass as it is.
        """
        cost, rows = self.cost, self.cost.weighted_rows(shape) - num_drafted
        plain, ratio = cost.seconds(rows), seconds / cost.total_seconds([shape])
        if ratio < 1 and rows > 0:
            cost.row *= max(0.5, ratio)
            cost.floor = (plain**3 - (cost.row * rows) ** 3) ** (1 / 3)

    def observe_overhead(self, seconds: float) -> None:
        self.cost.overhead += (min(max(seconds, 0), 3 * self.cost.overhead + 1e-4) - self.cost.overhead) / self.memory
