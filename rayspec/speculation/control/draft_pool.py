"""Accounts for a draft model whose passes are shared with other replicas, as they are in the draft pool."""

import dataclasses

from rayspec.protocol import PassCost, Timing
from rayspec.speculation.control.costs import CostLearner

_SHARING_MEMORY = 16  # The sharing factor is an average over about this many draft steps.

# A model's first steps are slow, since they touch fresh memory and are recorded. Its first few tokens may all be
# rejected by chance. This many steps outweigh both.
_STEPS_UNTIL_KNOWN = 32


class SharedDraftCost:
    """Learns what a draft pass costs this replica.

    The other replicas are taken to draft as this replica does, so their rows grow with its rows. If a pass has
    `sharing` rows for each row of this replica, then a row and a cached token cost `sharing` times as much. Outside a
    pool, `sharing` stays 1.
    """

    def __init__(self, first_estimate: PassCost) -> None:
        self.cost = dataclasses.replace(first_estimate)  # It is updated in place, and includes the sharing.
        self._learner = CostLearner(first_estimate)
        self._sharing = 1.0
        self._num_steps = 0

    @property
    def is_known(self) -> bool:
        """Whether the model has run enough steps to justify turning drafting off."""
        return self._num_steps >= _STEPS_UNTIL_KNOWN

    def observe(self, timing: Timing, overhead: float | None, share: float) -> None:
        """Learn from a draft step in which this share of the rows were this replica's."""
        self._num_steps += 1
        self._learner.observe(timing.shapes, timing.seconds)
        if overhead is not None:
            self._learner.observe_overhead(overhead)
        self._sharing += (1 / share - self._sharing) / _SHARING_MEMORY

        unshared = self._learner.cost
        self.cost.floor = unshared.floor
        self.cost.overhead = unshared.overhead
        self.cost.row = self._sharing * unshared.row
        self.cost.context_token = self._sharing * unshared.context_token
