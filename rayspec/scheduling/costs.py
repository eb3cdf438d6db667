"""What a model's pass costs, learnt from the jobs that run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rayspec.protocol import DraftJob, DraftReply, Job, Reply, VerifyJob

_ROWS_A_READ = 16  # attention's arithmetic for this many rows costs as much as reading the cache once


class Shape(NamedTuple):
    rows: float
    logit_rows: float
    context: float  # cached tokens read, over all sequences


@dataclass(slots=True)
class PassCost:
    """Seconds. A pass takes a smooth maximum of streaming the weights and of its arithmetic, plus attention."""

    floor: float
    row: float
    context_token: float
    head_share: float  # of `row`; only rows that need logits pay it
    overhead: float = 0.0015  # of a job: the call there and back

    def seconds(self, rows: float, context: float = 0) -> float:
        return (self.floor**3 + (self.row * rows) ** 3) ** (1 / 3) + self.context_token * context

    def job_seconds(self, shapes: Sequence[Shape]) -> float:
        return sum(self.seconds(self.weighed_rows(shape), shape.context) for shape in shapes)

    def weighed_rows(self, shape: Shape) -> float:
        return shape.rows - self.head_share * (shape.rows - shape.logit_rows)

    def row_slope(self, rows: float) -> float:
        return self.seconds(rows + 1) - self.seconds(rows)


@dataclass(slots=True)
class CostLearner:
    """Each job's error, in logarithms, is shared among the terms by how much of the prediction each made."""

    cost: PassCost
    memory: float = 12  # in jobs
    _jobs: int = 0
    _evidence: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])

    def observe(self, shapes: Sequence[Shape], seconds: float) -> None:
        cost, parts = self.cost, [0.0, 0.0, 0.0]
        for shape in shapes:
            weights = cost.seconds(cost.weighed_rows(shape))
            # Softer than the true gradient, under which a term that is far too small would never be noticed.
            streaming = weights / (1 + (cost.row * cost.weighed_rows(shape) / cost.floor) ** 1.5)
            parts = [
                parts[0] + streaming,
                parts[1] + weights - streaming,
                parts[2] + cost.context_token * shape.context,
            ]
        self._jobs += 1
        bound = max(0.3, 6 / self._jobs)  # one stall must not undo what is known
        error = max(-bound, min(bound, math.log(max(seconds, 1e-9) / sum(parts))))
        shares = [part / sum(parts) for part in parts]
        self._evidence = [min(self.memory, old + share) for old, share in zip(self._evidence, shares, strict=True)]
        floor, row, context = (math.exp(error * s / max(1, e)) for s, e in zip(shares, self._evidence, strict=True))
        cost.floor, cost.row, cost.context_token = cost.floor * floor, cost.row * row, cost.context_token * context

    def observe_probe(self, shape: Shape, guesses: int, seconds: float) -> None:
        """Learn from a pass that had a few guesses, when the others have none.

        Passes of one size cannot tell the floor from the time a row, so a wrong split would last. If this pass was
        faster than predicted, move time from the rows to the floor, leaving the time of a plain pass as it is.
        """
        cost, rows = self.cost, self.cost.weighed_rows(shape) - guesses
        plain, ratio = cost.seconds(rows), seconds / cost.job_seconds([shape])
        if ratio < 1 and rows > 0:
            cost.row *= max(0.5, ratio)
            cost.floor = (plain**3 - (cost.row * rows) ** 3) ** (1 / 3)

    def observe_overhead(self, seconds: float) -> None:
        self.cost.overhead += (min(max(seconds, 0), 3 * self.cost.overhead + 1e-4) - self.cost.overhead) / self.memory


def shapes_of(job: Job, reply: Reply) -> list[Shape]:
    """One for each pass of the job."""
    rows = sum(len(item.segment.tokens) for item in job.items)
    context = sum(read_cost(item.segment.start, len(item.segment.tokens)) for item in job.items)
    if isinstance(job, VerifyJob):
        return [Shape(rows, sum(item.picks + len(item.labels) for item in job.items), context)]
    assert isinstance(job, DraftJob) and isinstance(reply, DraftReply)
    shapes = [Shape(rows, sum(item.guesses > 0 for item in job.items), context)]
    going = [(item.segment.start, len(draft.tokens)) for item, draft in zip(job.items, reply.drafts, strict=True)]
    while going := [(start, length) for start, length in going if length > len(shapes)]:
        shapes.append(Shape(len(going), len(going), sum(start for start, _ in going)))
    return shapes


def read_cost(start: float, rows: float) -> float:
    return (start + rows / 2) * (1 + (rows - 1) / _ROWS_A_READ)
