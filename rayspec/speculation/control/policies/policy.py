"""The interface of a draft-length policy. The base class itself is the `constant` policy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rayspec.protocol import MAX_TREE_SIZE, Array, DraftBudget
from rayspec.speculation.control.forecast import Forecast, Rounds

DEFAULT_LENGTH = 5

_MAX_HORIZON_TOKENS = 256


@dataclass(slots=True, frozen=True)
class Speculation:
    """The `speculation` settings."""

    policy: str = "constant"
    length: int | None = None  # None stands for the policy's default.
    entropy_threshold: float = 0.6
    overlap: str = "none"
    token_budget: int | None = None
    lookups: tuple[str, ...] = ()  # These proposers are tried before the draft model.
    tree: bool | str = False  # It is true, false or "auto".


@dataclass(slots=True)
class Progress:
    """How far each of several decoding requests has come. Each array has an entry for each request."""

    num_tokens: Array
    num_generated: Array
    tokens_left: Array  # The request may generate at most this many more tokens.
    draft_context: Array  # The draft model reads this many of the request's tokens.
    draft_lag: Array  # The draft model has yet to run this many of those.
    num_prefix_hits: Array  # The target found this many of the prompt's tokens in its prefix cache.
    draft_length: Array  # This is the last result of `Policy.next_lengths`, or 0.
    has_prediction: Array  # The caller has sent a predicted output.

    @property
    def horizon(self) -> Array:
        """The number of tokens within which the draft model's catching up must pay for itself."""
        return np.minimum(self.tokens_left, _MAX_HORIZON_TOKENS)

    @property
    def own_draft_lag(self) -> Array:
        """The part of `draft_lag` that has to pay for itself within this request.

        A prefix that an earlier request had is left out. Either the draft model has that prefix cached as well, or its
        prefill will serve the later requests too, as in the turns of a conversation.
        """
        return np.minimum(self.draft_lag, self.num_tokens - self.num_prefix_hits)


class Policy:
    """Chooses how many tokens to draft. Unless a subclass changes that, every draft has `max_length` tokens."""

    priced = False  # If true, a draft token is verified only if it is worth its time. See `pricing.py`.
    default_max_length = DEFAULT_LENGTH

    def __init__(self, settings: Speculation) -> None:
        self.settings = settings
        self.max_length = self.default_max_length
        if settings.length is not None:
            self.max_length = settings.length

    @property
    def max_tree_size(self) -> int:
        return min(self.max_length, MAX_TREE_SIZE)

    def candidate_lengths(self) -> Sequence[int]:
        """Return the typical draft lengths to compare. The controller plans the length with the fastest forecast."""
        if self.settings.length is None:
            return [min(self.max_length, DEFAULT_LENGTH)]
        return [self.max_length]

    def budget(self, rounds: Rounds, forecast: Forecast) -> DraftBudget:
        """Return a new budget that says when the draft model stops early."""
        return DraftBudget()

    def limits(self, requests: Progress) -> Array:
        """Return the most tokens in each request's next draft, whichever proposer makes that draft."""
        return np.where(requests.draft_length > 0, requests.draft_length, self.max_length)

    def draft_lengths(self, requests: Progress, rounds: Rounds, forecast: Forecast) -> Array:
        """Return the most tokens that the draft model is to draft for each request in this round."""
        return self.limits(requests)

    def next_lengths(self, lengths: Array, num_drafted: Array, num_accepted: Array) -> Array:
        """Return each request's own draft length after a verification. A length of 0 stands for `max_length`."""
        return lengths
