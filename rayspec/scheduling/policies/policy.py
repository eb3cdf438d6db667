"""What every policy is asked. Left as it is, it drafts a constant length."""

from collections.abc import Sequence
from dataclasses import dataclass

from rayspec.protocol import DraftRule
from rayspec.scheduling.request import Request
from rayspec.scheduling.rounds import Forecast, Rounds

MAX_LENGTH = 40
DEFAULT_LENGTH = 5


@dataclass(slots=True, frozen=True)
class Speculation:
    """The `speculation` settings."""

    policy: str = "constant"
    length: int | None = None
    entropy_threshold: float = 0.6
    overlap: str = "none"
    token_budget: int | None = None
    lookup: bool = False  # try n-grams, before the draft model if there is one


class Policy:
    priced = False  # True if a guess must be worth its time to be verified

    def __init__(self, settings: Speculation) -> None:
        self.settings = settings
        self.longest = DEFAULT_LENGTH if settings.length is None else settings.length

    def lengths(self) -> Sequence[int]:
        """The typical lengths to forecast. The fastest is planned."""
        return [min(self.longest, DEFAULT_LENGTH) if self.settings.length is None else self.longest]

    def rule(self, rounds: Rounds, forecast: Forecast) -> DraftRule:
        return DraftRule()

    def limit(self, request: Request) -> int:
        """The most guesses for this request's next draft."""
        return self.longest

    def guesses(self, requests: list[Request], rounds: Rounds, forecast: Forecast) -> list[int]:
        """The most guesses that the draft model is to make for each, now."""
        return [self.limit(request) for request in requests]

    def observe(self, request: Request, accepted: int) -> None:
        """The request's proposal has been verified."""
