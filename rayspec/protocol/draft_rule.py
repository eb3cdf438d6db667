"""When a drafter stops. It runs inside the draft job, so that no step waits for the scheduler."""

import bisect
import math
from dataclasses import dataclass, field

_EDGES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97)
CONFIDENCE_BINS = (0.05, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.93, 0.99)  # a typical value of each


def confidence_bin(confidence: float) -> int:
    return bisect.bisect(_EDGES, confidence)


@dataclass(slots=True)
class DraftRule:
    """The default never stops a draft early. Prices are in tokens: what the same time would have yielded otherwise."""

    max_entropy: float = math.inf  # stop after a guess from a flatter distribution
    acceptance: list[float] = field(default_factory=list)  # by confidence bin
    mean_acceptance: float = 1.0
    guess_price: float = 0.0  # of drafting and verifying one more guess
    step_price: float = 0.0  # of one more pass of the drafter, however few drafts it extends

    def chance(self, confidence: float) -> float:
        return self.acceptance[confidence_bin(confidence)] if self.acceptance else 1.0

    def going_on(self, survivals: list[float]) -> list[int]:
        """Which drafts to extend, given each one's chance of being accepted whole."""
        gains = [survival * self.mean_acceptance - self.guess_price for survival in survivals]
        going = [index for index, gain in enumerate(gains) if gain >= 0]
        return going if sum(gains[index] for index in going) >= self.step_price else []
