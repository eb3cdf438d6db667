"""SVIP (arXiv 2411.18462): a draft ends with the first guess that the drafter made from a flat distribution."""

from rayspec.protocol import DraftRule
from rayspec.scheduling.policies.policy import MAX_LENGTH, Policy, Speculation
from rayspec.scheduling.rounds import Forecast, Rounds


class Svip(Policy):
    def __init__(self, settings: Speculation) -> None:
        super().__init__(settings)
        self.longest = MAX_LENGTH if settings.length is None else settings.length

    def rule(self, rounds: Rounds, forecast: Forecast) -> DraftRule:
        return DraftRule(max_entropy=self.settings.entropy_threshold)
