"""What a reward is asked."""

from collections.abc import Sequence
from typing import Protocol

from rayspec.protocol import RewardItem, Score


class Reward(Protocol):
    def score(self, items: Sequence[RewardItem]) -> list[Score]:
        """For each item, from 0 to 1, how good its last step is. It may not depend on the other items."""
