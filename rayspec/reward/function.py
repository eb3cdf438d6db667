"""A reward that the user has written."""

import logging
import pkgutil
from collections.abc import Callable, Sequence

from rayspec.errors import ConfigError
from rayspec.protocol import RewardItem, Score

logger = logging.getLogger("rayspec")

RewardFunction = Callable[[str, list[str]], float]


class FunctionReward:
    def __init__(self, function: RewardFunction | str) -> None:
        """Take a function, or a string `module:name` from which to import one."""
        advice = "Give module:name, of a module that every node can import."
        try:
            self._function = pkgutil.resolve_name(function) if isinstance(function, str) else function
        except Exception as error:  # importing runs the user's code
            raise ConfigError(f"Cannot import reward.function {function} ({error!r}). {advice}") from error
        if not callable(self._function):
            raise ConfigError(f"reward.function {function} cannot be called. {advice}")

    def score(self, items: Sequence[RewardItem]) -> list[Score]:
        return [*map(self._score, items)]

    def _score(self, item: RewardItem) -> Score:
        advice = "It must take the problem and the list of steps, and return a number from 0 to 1."
        try:
            reward = float(self._function(item.problem, item.steps))
        except Exception as error:
            logger.exception("reward.function failed")
            return Score(error=f"reward.function failed with {error!r:.300}. {advice}")
        return Score(reward) if 0 <= reward <= 1 else Score(error=f"reward.function returned {reward}. {advice}")
