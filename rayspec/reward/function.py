"""A reward that the user has written."""

import logging
import pkgutil
from collections.abc import Callable, Sequence

from rayspec.errors import ConfigError
from rayspec.protocol import RewardItem, Score

logger = logging.getLogger("rayspec")

# A reward function takes the problem and the steps so far, and returns the last step's reward.
RewardFunction = Callable[[str, list[str]], float]

_IMPORT_ADVICE = "Give module:name, of a module that every node can import."
_SIGNATURE_ADVICE = "It must take the problem and the list of steps, and return a number from 0 to 1."


class FunctionReward:
    """Scores steps with the user's function. If the function fails on a step, only that step's request fails."""

    def __init__(self, function: RewardFunction | str) -> None:
        """Take a function, or a string `module:name` from which to import the function."""
        self._function = _import_function(function) if isinstance(function, str) else function
        if not callable(self._function):
            raise ConfigError(f"reward.function {function} cannot be called. {_IMPORT_ADVICE}")

    def score(self, items: Sequence[RewardItem]) -> list[Score]:
        return [self._score(item) for item in items]

    def _score(self, item: RewardItem) -> Score:
        try:
            reward = float(self._function(item.problem, item.steps))
        except Exception as error:
            logger.exception("reward.function failed")
            return Score(error=f"reward.function failed with {error!r:.300}. {_SIGNATURE_ADVICE}")

        if not 0 <= reward <= 1:
            return Score(error=f"reward.function returned {reward}. {_SIGNATURE_ADVICE}")
        return Score(reward)


def _import_function(name: str) -> RewardFunction:
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:  # Importing runs the user's code, which can raise anything.
        raise ConfigError(f"Cannot import reward.function {name} ({error!r}). {_IMPORT_ADVICE}") from error
