"""Learns how often draft tokens are accepted, by their proposer and its confidence in them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rayspec.protocol import CONFIDENCE_BINS, FIRST_LOOKUP, MODEL, SIBLING, AcceptanceStats, Array

_MAX_LOOKUPS = 3  # proposers without a model in one engine
_MODEL_PRIORS = 0.15 + 0.83 * np.array(CONFIDENCE_BINS)
_SIBLING_PRIORS = np.minimum(np.square(CONFIDENCE_BINS), 0.35)
_LOOKUP_PRIORS = np.minimum(CONFIDENCE_BINS, 0.85)
_PRIOR_TRIALS = 4.0
_BIN_MEMORY = 100  # trials
_MEAN_MEMORY = 200
_RARE = 10  # siblings are seldom right, so their rates need this many times the trials


@dataclass(slots=True)
class _Average:
    """A running average of about the latest `memory` trials, or an array of such averages."""

    value: Any
    memory: Any
    trials: Any = _PRIOR_TRIALS

    def add(self, trials: Any, successes: Any) -> None:
        self.trials = np.minimum(self.trials + trials, self.memory)
        self.value = self.value + (successes - trials * self.value) / np.maximum(self.trials, trials)

    def fade(self, kept: Any) -> None:
        self.trials = np.maximum(_PRIOR_TRIALS, self.trials * kept)


class AcceptanceRates:
    def __init__(self) -> None:
        priors = np.stack([_MODEL_PRIORS, _SIBLING_PRIORS, *[_LOOKUP_PRIORS] * _MAX_LOOKUPS])
        self.priors = priors  # What `chances` holds before anything is learnt.
        sources = np.arange(len(priors))[:, None]
        weights = np.where(sources == SIBLING, _RARE, 1)
        self._bins = _Average(priors, weights * _BIN_MEMORY, weights * _PRIOR_TRIALS)
        self._is_model = sources < FIRST_LOOKUP
        self._mean = _Average(0.7, _MEAN_MEMORY)
        self._runner_up = _Average(0.45, _BIN_MEMORY)

    @property
    def chances(self) -> Array:
        """[source, confidence bin]: the chance that a token is accepted, given that those before it were."""
        return self._bins.value

    @property
    def mean(self) -> float:
        """The chance of acceptance for a token that the draft model has yet to draft."""
        return float(self._mean.value)

    @property
    def runner_up(self) -> float:
        """The chance that the target, having rejected a token, samples one of the draft model's other choices."""
        return float(self._runner_up.value)

    def observe(self, acceptance_stats: AcceptanceStats) -> None:
        self._bins.add(acceptance_stats.trials, acceptance_stats.accepted)
        if drafted := acceptance_stats.trials[MODEL].sum():
            self._mean.add(drafted, acceptance_stats.accepted[MODEL].sum())
        if acceptance_stats.runner_up_trials:
            self._runner_up.add(acceptance_stats.runner_up_trials, acceptance_stats.runner_up_hits)

    def doubt_model(self) -> None:
        """Let the next evidence on the draft model count for more. Before a probe, what is known is old."""
        self._mean.fade(0.7)
        self._bins.fade(np.where(self._is_model, 0.95, 1))

    def doubt_lookups(self) -> None:
        """Let the next evidence on the other proposers count for more."""
        self._bins.fade(np.where(self._is_model, 1, 0.5))
