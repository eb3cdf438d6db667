"""Learns how often draft tokens are accepted, by their source and by their proposer's confidence in them.

A trial is a draft token whose ancestors were all accepted. Every rate here is a share of such trials.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rayspec.protocol import CONFIDENCE_BINS, FIRST_LOOKUP, MODEL, SIBLING, AcceptanceStats, Array

_MAX_LOOKUPS = 3  # An engine has at most this many proposers without a model.

# These are the rates before anything has been learnt. The arrays have an entry for each confidence bin.
_MODEL_PRIORS = 0.15 + 0.83 * np.array(CONFIDENCE_BINS)
_SIBLING_PRIORS = np.minimum(np.square(CONFIDENCE_BINS), 0.35)
_LOOKUP_PRIORS = np.minimum(CONFIDENCE_BINS, 0.85)
_MEAN_PRIOR = 0.7
_RUNNER_UP_PRIOR = 0.45

_PRIOR_TRIALS = 4.0  # A prior counts as much as this many trials.
_BIN_MEMORY = 100  # A bin's rate is an average over about this many trials.
_MEAN_MEMORY = 200
_SIBLING_TRIALS_FACTOR = 10  # Siblings are seldom right, so their rates need this many times the trials.

# Doubting a rate keeps this share of the trials that the rate rests on.
_KEPT_OF_MEAN = 0.7
_KEPT_OF_MODEL_BINS = 0.95
_KEPT_OF_LOOKUP_BINS = 0.5


@dataclass(slots=True)
class _RunningRate:
    """The share of successes in about the latest `memory` trials. Each field is a number, or an array of numbers."""

    value: Any
    memory: Any
    num_trials: Any = _PRIOR_TRIALS  # The value rests on this many trials.

    def add(self, num_trials: Any, num_successes: Any) -> None:
        self.num_trials = np.minimum(self.num_trials + num_trials, self.memory)
        unexpected_successes = num_successes - num_trials * self.value
        self.value = self.value + unexpected_successes / np.maximum(self.num_trials, num_trials)

    def doubt(self, kept_share: Any) -> None:
        """Keep the value, but let it rest on fewer trials, so that the next trials move it further."""
        self.num_trials = np.maximum(_PRIOR_TRIALS, self.num_trials * kept_share)


class AcceptanceRates:
    """The acceptance rates of one replica, which calibrate the proposers' scores."""

    def __init__(self) -> None:
        lookup_priors = [_LOOKUP_PRIORS] * _MAX_LOOKUPS
        self.priors = np.stack([_MODEL_PRIORS, _SIBLING_PRIORS, *lookup_priors])  # `chances` starts with these values.

        sources = np.arange(len(self.priors))[:, None]
        trials_factors = np.where(sources == SIBLING, _SIBLING_TRIALS_FACTOR, 1)
        self._is_model_source = sources < FIRST_LOOKUP
        self._bins = _RunningRate(
            self.priors, memory=trials_factors * _BIN_MEMORY, num_trials=trials_factors * _PRIOR_TRIALS
        )
        self._mean = _RunningRate(_MEAN_PRIOR, memory=_MEAN_MEMORY)
        self._runner_up = _RunningRate(_RUNNER_UP_PRIOR, memory=_BIN_MEMORY)

    @property
    def chances(self) -> Array:
        """[source, confidence bin]: the chance that a token is accepted, given that its ancestors were accepted."""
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
        """Learn from the draft tokens of one step."""
        self._bins.add(acceptance_stats.trials, acceptance_stats.accepted)

        num_model_trials = acceptance_stats.trials[MODEL].sum()
        if num_model_trials:
            self._mean.add(num_model_trials, acceptance_stats.accepted[MODEL].sum())
        if acceptance_stats.runner_up_trials:
            self._runner_up.add(acceptance_stats.runner_up_trials, acceptance_stats.runner_up_hits)

    def doubt_model(self) -> None:
        """Let the draft model's next trials count for more. When a probe is due, the known rates are old."""
        self._mean.doubt(_KEPT_OF_MEAN)
        self._bins.doubt(np.where(self._is_model_source, _KEPT_OF_MODEL_BINS, 1))

    def doubt_lookups(self) -> None:
        """Let the lookups' next trials count for more."""
        self._bins.doubt(np.where(self._is_model_source, 1, _KEPT_OF_LOOKUP_BINS))
