"""The interface of a draft-length policy. Left as it is, it drafts a constant length."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rayspec.protocol import MAX_TREE_SIZE, Array, DraftBudget
from rayspec.speculation.control.forecast import Forecast, Rounds

DEFAULT_LENGTH = 5

_HORIZON = 256  # tokens


@dataclass(slots=True, frozen=True)
class Speculation:
    """The `speculation` settings."""

    policy: str = "constant"
    length: int | None = None
    entropy_threshold: float = 0.6
    overlap: str = "none"
    token_budget: int | None = None
    lookups: tuple[str, ...] = ()  # the proposers to try before the draft model, if there is one
    tree: bool | str = False  # or auto


@dataclass(slots=True)
class Progress:
    """How far each of several decoding requests has come."""

    num_tokens: Array
    num_generated: Array
    tokens_left: Array
    draft_lag: Array  # the tokens that the draft model has yet to run
    draft_length: Array  # what `Policy.next_lengths` last gave, or 0
    has_prediction: Array

    @property
    def horizon(self) -> Array:
        """The tokens over which the draft model's catching up must pay for itself."""
        return np.minimum(self.tokens_left, _HORIZON)


class Policy:
    priced = False  # True if a draft token must be worth its time to be verified

    def __init__(self, settings: Speculation) -> None:
        self.settings = settings
        self.longest = DEFAULT_LENGTH if settings.length is None else settings.length

    @property
    def largest_tree(self) -> int:
        return min(self.longest, MAX_TREE_SIZE)

    def lengths(self) -> Sequence[int]:
        """The typical draft lengths for the controller to compare. It plans the one with the fastest forecast."""
        return [min(self.longest, DEFAULT_LENGTH) if self.settings.length is None else self.longest]

    def budget(self, rounds: Rounds, forecast: Forecast) -> DraftBudget:
        """A new budget that says when the draft model stops early."""
        return DraftBudget()

    def limits(self, requests: Progress) -> Array:
        """The most tokens in each request's next draft, whoever proposes it."""
        return np.where(requests.draft_length > 0, requests.draft_length, self.longest)

    def draft_lengths(self, requests: Progress, rounds: Rounds, forecast: Forecast) -> Array:
        """The most tokens that the draft model is to draft for each request now."""
        return self.limits(requests)

    def next_lengths(self, lengths: Array, num_drafted: Array, num_accepted: Array) -> Array:
        """Each request's own draft length after a verification. Zero leaves it at `longest`."""
        return lengths
