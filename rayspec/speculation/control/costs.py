"""Learns what a model's forward pass costs, from the steps that run.

`PassCost` predicts the seconds of a pass from three parameters:

    seconds = cbrt(floor^3 + (row * rows)^3) + context_token * cached tokens read

`floor` is the seconds for reading the weights once, `row` is the seconds of arithmetic for one token, and
`context_token` is the seconds of attention for one cached token. The cube root is a smooth maximum: a small pass is
limited by memory, and a large pass by arithmetic.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from rayspec.protocol import PassCost, Shape

# The size of a step's log error is limited to max(_ERROR_LIMIT, _FIRST_ERROR_LIMIT / steps so far). So a bad first
# estimate is corrected quickly, and later a single stall cannot undo what is known.
_ERROR_LIMIT = 0.3
_FIRST_ERROR_LIMIT = 6

_MIN_SECONDS = 1e-9
_MIN_PROBE_FACTOR = 0.5  # One probe at most halves the seconds for a row.


@dataclass(slots=True)
class CostLearner:
    """Fits a `PassCost` to measured steps, online and in place.

    Each step's error is shared among the three parameters, by how much of the prediction each parameter made:

        error = log(measured seconds / predicted seconds)
        share = the parameter's seconds / predicted seconds
        evidence = min(memory, evidence + share^2)
        parameter *= exp(error * share / max(1, evidence))

    So a parameter that has seldom mattered moves fast, and a well-known parameter is an average over `memory` steps.
    """

    cost: PassCost
    memory: float = 12  # This is a number of steps.
    _num_steps: int = 0
    _evidence: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])  # The order is floor, row, context_token.

    def observe(self, shapes: Sequence[Shape], seconds: float) -> None:
        """Learn from a step that took this many seconds to run passes of these shapes."""
        seconds_by_parameter = self._attribute_seconds(shapes)
        predicted_seconds = sum(seconds_by_parameter)

        self._num_steps += 1
        error_limit = max(_ERROR_LIMIT, _FIRST_ERROR_LIMIT / self._num_steps)
        error = math.log(max(seconds, _MIN_SECONDS) / predicted_seconds)
        error = max(-error_limit, min(error_limit, error))

        factors = []
        for index, parameter_seconds in enumerate(seconds_by_parameter):
            share = parameter_seconds / predicted_seconds
            evidence = min(self.memory, self._evidence[index] + share**2)
            self._evidence[index] = evidence
            factors.append(math.exp(error * share / max(1, evidence)))

        floor_factor, row_factor, context_factor = factors
        self.cost.floor *= floor_factor
        self.cost.row *= row_factor
        self.cost.context_token *= context_factor

    def observe_probe(self, shape: Shape, num_drafted: int, seconds: float) -> None:
        """Learn from a pass that had a few draft tokens, while the other passes have no draft tokens.

        Passes of one size cannot tell `floor` from `row`, so a wrong split between the two would last. If this pass was
        faster than predicted, time moves from `row` to `floor`. The predicted time of a plain pass stays as it is.
        """
        cost = self.cost
        plain_rows = cost.weighted_rows(shape) - num_drafted
        plain_seconds = cost.seconds(plain_rows)
        measured_to_predicted = seconds / cost.total_seconds([shape])

        if measured_to_predicted < 1 and plain_rows > 0:
            cost.row *= max(_MIN_PROBE_FACTOR, measured_to_predicted)
            cost.floor = (plain_seconds**3 - (cost.row * plain_rows) ** 3) ** (1 / 3)

    def observe_overhead(self, seconds: float) -> None:
        """Add a step's seconds outside its passes to a running average. A stall counts as about three averages."""
        max_seconds = 3 * self.cost.overhead + 1e-4
        seconds = min(max(seconds, 0), max_seconds)
        self.cost.overhead += (seconds - self.cost.overhead) / self.memory

    def _attribute_seconds(self, shapes: Sequence[Shape]) -> list[float]:
        """Split the predicted seconds of these passes among `floor`, `row` and `context_token`."""
        cost = self.cost
        floor_seconds = 0.0
        row_seconds = 0.0
        context_seconds = 0.0
        for shape in shapes:
            rows = cost.weighted_rows(shape)
            matmul_seconds = cost.seconds(rows)
            # The true gradient has the exponent 3, under which a parameter that is far too small is never noticed.
            memory_seconds = matmul_seconds / (1 + (cost.row * rows / cost.floor) ** 1.5)
            floor_seconds += memory_seconds
            row_seconds = row_seconds + matmul_seconds - memory_seconds
            context_seconds += cost.context_token * shape.context
        return [floor_seconds, row_seconds, context_seconds]
