"""`heuristic`: the rule of transformers' assisted generation."""

import numpy as np

from rayspec.protocol import MAX_DRAFT_LENGTH, Array
from rayspec.speculation.control.policies.policy import Policy


class Heuristic(Policy):
    """Gives a request two more draft tokens after a fully accepted draft, and one fewer after any other draft."""

    def next_lengths(self, lengths: Array, num_drafted: Array, num_accepted: Array) -> Array:
        last_lengths = np.where(lengths > 0, lengths, self.max_length)
        changes = np.where(num_accepted == num_drafted, 2, -1)
        new_lengths = (last_lengths + changes).clip(1, MAX_DRAFT_LENGTH)
        return np.where(num_drafted > 0, new_lengths, lengths)
