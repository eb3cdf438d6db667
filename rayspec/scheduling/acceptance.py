"""Learns how often guesses are accepted, by the evidence that came with each."""

import bisect
import itertools
import operator
from dataclasses import dataclass, field

from rayspec.protocol import CONFIDENCE_BINS

_MATCH_LENGTHS = (2, 3, 4, 6, 9, 16)
_MATCH_PRIORS = (0.25, 0.4, 0.5, 0.6, 0.72, 0.85)
_PRIORS = (*(0.15 + 0.83 * confidence for confidence in CONFIDENCE_BINS), *_MATCH_PRIORS)
_MODEL_BINS = len(CONFIDENCE_BINS)
_PRIOR_TRIALS = 4
_BIN_MEMORY = 100  # trials
_MEAN_MEMORY = 200


def match_bin(length: int) -> int:
    """The bin of a guess that continues an earlier occurrence of the last `length` tokens."""
    return _MODEL_BINS + max(0, bisect.bisect(_MATCH_LENGTHS, length) - 1)


@dataclass(slots=True)
class _Average:
    value: float
    memory: float
    trials: float = _PRIOR_TRIALS

    def add(self, value: float) -> None:
        self.trials = min(self.trials + 1, self.memory)
        self.value += (value - self.value) / self.trials

    def fade(self, kept: float) -> None:
        self.trials = max(_PRIOR_TRIALS, self.trials * kept)


@dataclass(slots=True)
class Acceptance:
    """A guess counts as a trial only if the guesses before it were accepted."""

    chances: list[float] = field(default_factory=lambda: list(_PRIORS))  # by bin: confidences, then match lengths
    _bins: list[_Average] = field(default_factory=lambda: [_Average(prior, _BIN_MEMORY) for prior in _PRIORS])
    _mean: _Average = field(default_factory=lambda: _Average(0.7, _MEAN_MEMORY))
    _runner_up: _Average = field(default_factory=lambda: _Average(0.45, _BIN_MEMORY))

    @property
    def mean(self) -> float:
        """For a guess of the draft model that is yet to be made."""
        return self._mean.value

    @property
    def runner_up(self) -> float:
        """The chance that the target, having rejected a guess, picks the drafter's second choice."""
        return self._runner_up.value

    def survivals(self, bins: list[int]) -> list[float]:
        """For each guess, the chance that it and all before it are accepted."""
        return list(itertools.accumulate((self.chances[each] for each in bins), operator.mul))

    def observe(self, bins: list[int], verified: int, accepted: int) -> None:
        """`bins` includes the guesses that were drafted and then left out. Leaving those out would flatter the mean."""
        for position, each in enumerate(bins[: accepted + 1]):
            if position < verified:
                self._bins[each].add(position < accepted)
                self.chances[each] = self._bins[each].value
            if each < _MODEL_BINS:
                self._mean.add(position < accepted if position < verified else self.chances[each])

    def observe_runner_up(self, right: bool) -> None:
        self._runner_up.add(right)

    def doubt(self) -> None:
        """Before a probe: what is known is old, so let the new evidence count for more."""
        self._mean.fade(0.7)
        for average in self._bins[:_MODEL_BINS]:
            average.fade(0.95)

    def doubt_matches(self) -> None:
        """The same before a probe of lookup."""
        for average in self._bins[_MODEL_BINS:]:
            average.fade(0.5)
