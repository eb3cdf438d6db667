"""`svip`: SVIP (arXiv 2411.18462), which takes the draft model's own uncertainty as a sign of rejection."""

from rayspec.protocol import MAX_DRAFT_LENGTH, DraftBudget
from rayspec.speculation.control.forecast import Forecast, Rounds
from rayspec.speculation.control.policies.policy import Policy


class Svip(Policy):
    """Ends a draft with the first token whose distribution has an entropy above the threshold."""

    default_max_length = MAX_DRAFT_LENGTH

    def budget(self, rounds: Rounds, forecast: Forecast) -> DraftBudget:
        return DraftBudget(max_entropy=self.settings.entropy_threshold)
