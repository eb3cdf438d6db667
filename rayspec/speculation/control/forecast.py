"""Predicts the tokens a second of each overlap mode and draft length.

If each draft token is accepted with chance a, a draft of k tokens gives its request

    tokens(k) = 1 + a + a^2 + ... + a^k

tokens in a round. The 1 is the target's own token. With n requests, D seconds of drafting and V seconds of verifying,
the rate in tokens a second is about

    none:     n * tokens(k) / (D + V)
    batches:  n * tokens(k) / (2 * max(D, V)), where D and V are for half of the requests
    ahead:    n * tokens(k) / (max(D, V) + the seconds of drafting again for the outcomes that were not foreseen)
"""

from dataclasses import dataclass
from typing import NamedTuple

from rayspec.protocol import MAX_TREE_SIZE, PassCost, context_read
from rayspec.speculation.control.rates import AcceptanceRates

_TOKENS_PER_TREE_LEVEL = 3  # A typical tree has this many tokens for each level.
_LEAVES_PER_TREE_PASS = 2  # A draft pass runs this many leaves of each tree, on average.
_MAX_FORESEEN_REJECTIONS = 3  # Drafting ahead is forecast with branches for at most this many rejections a request.


class Mode(NamedTuple):
    """What forecasts must have in common for the controller to count them as the same way of running."""

    overlap: str
    has_drafts: bool
    redrafts: bool


@dataclass(slots=True, frozen=True)
class Forecast:
    """The predicted speed of one way to run a round."""

    overlap: str
    length: int  # A typical chain has this many tokens, or a typical tree this many levels. Plain decoding has 0.
    rate: float  # This is in tokens a second, over all requests.
    batch_size: float  # A step has this many requests.

    # One more second of drafting, or of verifying, lengthens the round by this many seconds.
    draft_weight: float = 1.0
    verify_weight: float = 1.0

    is_tree: bool = False
    num_siblings: int = 0  # A typical tree has this many tokens beyond its `length`.

    # When drafting ahead, the target waits for a new draft if a request's outcome was not foreseen. If this is false,
    # that request has a round without a draft instead.
    redrafts: bool = True
    drafted_share: float = 1.0  # This share of a request's rounds have a draft.

    @property
    def size(self) -> int:
        """The number of tokens in a typical draft."""
        return self.length + self.num_siblings

    @property
    def mode(self) -> Mode:
        return Mode(self.overlap, self.length > 0, self.redrafts)


@dataclass(slots=True, frozen=True)
class Rounds:
    """Predicts the seconds and the tokens of a round, for a given load."""

    target: PassCost
    draft: PassCost | None  # It is None if no draft model can draft now.
    rates: AcceptanceRates
    requests: int  # This many requests are decoding.
    context: float  # They have this many tokens each, on average.
    draft_context: float  # The draft model reads this many of those.
    is_drafter_known: bool = True  # See `SharedDraftCost.is_known`.
    pricing_gain: float = 0.0  # Accepted tokens are expected to exceed those of a constant length by this share.
    max_tree_size: int = MAX_TREE_SIZE
    block_tokens: int = 0  # If the draft model drafts a whole chain in one pass, a chain has at most this many tokens.

    def forecast(self, overlap: str, length: int, is_tree: bool = False) -> Forecast:
        """Forecast rounds with drafts of this length, in this overlap mode."""
        if overlap == "batches" and length > 0 and self.requests > 1:
            return self._forecast_two_batches(length, is_tree)
        if overlap == "ahead" and length > 0:
            return self._forecast_ahead(length)

        size = self._draft_size(length, is_tree)
        draft_seconds = self.drafting(self.requests * _draft_rows_per_request(is_tree), length)
        verify_seconds = self.verifying(self.requests, size)
        rate = self.requests * self.tokens(length, is_tree) / (draft_seconds + verify_seconds)
        return Forecast(overlap, length, rate, self.requests, is_tree=is_tree, num_siblings=size - length)

    def without_waiting(self, length: int) -> Forecast:
        """Forecast drafting ahead, with a target that never waits for a draft to be made again.

        A request with a draft loses it with chance 1 - hit. A request without a draft gets one back with chance a,
        when the draft model foresees the target's one token. So a / (a + 1 - hit) of the rounds have a draft.
        """
        acceptance = self.rates.mean
        forecasts = []
        for num_branches in _branch_counts(length):
            drafted_share = acceptance / (acceptance + 1 - self._hit_chance(length, num_branches))
            draft_rows = self.requests * (1 + drafted_share * (num_branches - 1))
            draft_seconds = self.drafting(draft_rows, length + 1)
            verify_seconds = self.verifying(self.requests, drafted_share * length)

            num_tokens = self.requests * (1 + drafted_share * (self.tokens(length) - 1))
            rate = num_tokens / max(verify_seconds, draft_seconds)
            forecasts.append((rate, drafted_share))

        rate, drafted_share = max(forecasts)
        return Forecast("ahead", length, rate, self.requests, redrafts=False, drafted_share=drafted_share)

    def drafting(self, rows: float, steps: int) -> float:
        """Return the seconds for the draft model to extend `rows` drafts by `steps` tokens each."""
        if steps == 0 or self.draft is None:
            return 0.0

        cached_tokens = rows * self.draft_context
        if self.block_tokens:
            return self.draft.overhead + self.draft.seconds(rows * self.block_tokens, cached_tokens)
        return self.draft.overhead + steps * self.draft.seconds(rows, cached_tokens)

    def verifying(self, requests: float, length: float) -> float:
        """Return the seconds for the target to verify a draft of `length` tokens for each of `requests` requests."""
        rows_per_request = length + 1
        cached_tokens = requests * context_read(self.context, rows_per_request)
        return self.target.overhead + self.target.seconds(requests * rows_per_request, cached_tokens)

    def level_chance(self, is_tree: bool) -> float:
        """Return the chance that one more level of a draft has the target's token."""
        acceptance = self.rates.mean
        if is_tree:
            return acceptance + (1 - acceptance) * self.rates.runner_up
        return acceptance

    def tokens(self, length: int, is_tree: bool = False) -> float:
        """Return the tokens that a round gives one request whose draft has this length."""
        if self.block_tokens:
            length = min(length, self.block_tokens)

        chance = self.level_chance(is_tree)
        num_accepted: float = length
        if chance < 0.999:  # Closer to 1, the closed form of a + a^2 + ... + a^k would divide by nearly 0.
            num_accepted = chance * (1 - chance**length) / (1 - chance)
        return 1 + (1 + self.pricing_gain) * num_accepted

    def _forecast_two_batches(self, length: int, is_tree: bool) -> Forecast:
        """Forecast drafting for one half of the requests while the target verifies the other half."""
        batch_size = self.requests / 2
        size = self._draft_size(length, is_tree)
        draft_seconds = self.drafting(batch_size * _draft_rows_per_request(is_tree), length)
        verify_seconds = self.verifying(batch_size, size)

        # Steps vary, so even the slower model waits now and then. The 6-norm is a maximum with a margin for that, and
        # the weights are its derivatives.
        step_seconds = (draft_seconds**6 + verify_seconds**6) ** (1 / 6)
        return Forecast(
            overlap="batches",
            length=length,
            rate=self.requests * self.tokens(length, is_tree) / (2 * step_seconds),
            batch_size=batch_size,
            draft_weight=(draft_seconds / step_seconds) ** 5,
            verify_weight=(verify_seconds / step_seconds) ** 5,
            is_tree=is_tree,
            num_siblings=size - length,
        )

    def _forecast_ahead(self, length: int) -> Forecast:
        """Forecast drafting ahead, with the best number of branches, and a full or a one-token draft after a miss."""
        verify_seconds = self.verifying(self.requests, length)
        best_rate = 0.0
        for num_branches in _branch_counts(length):
            hit_chance = self._hit_chance(length, num_branches)
            any_miss_chance = 1 - hit_chance**self.requests
            num_misses = max(1, self.requests * (1 - hit_chance))
            draft_seconds = self.drafting(self.requests * num_branches, length + 1)

            for redraft_length in {1, length}:
                redraft_seconds = any_miss_chance * self.drafting(num_misses, redraft_length)
                tokens_each = hit_chance * self.tokens(length) + (1 - hit_chance) * self.tokens(redraft_length)
                rate = self.requests * tokens_each / (max(verify_seconds, draft_seconds) + redraft_seconds)
                best_rate = max(best_rate, rate)
        return Forecast("ahead", length, best_rate, self.requests)

    def _hit_chance(self, length: int, num_branches: int) -> float:
        """Return the chance that one of a request's branches foresees the outcome of its verification.

        The first branch expects the whole draft to be accepted, and guesses the target's next token. Each further
        branch expects the runner-up in place of one of the draft's first tokens.
        """
        acceptance = self.rates.mean
        covered_rejection_chance = 1 - acceptance ** (num_branches - 1)
        return acceptance ** (length + 1) + self.rates.runner_up * covered_rejection_chance

    def _draft_size(self, length: int, is_tree: bool) -> int:
        """Return the number of tokens in a typical draft of this length."""
        if is_tree:
            return min(_TOKENS_PER_TREE_LEVEL * length, self.max_tree_size)
        return length


def _draft_rows_per_request(is_tree: bool) -> int:
    return _LEAVES_PER_TREE_PASS if is_tree else 1


def _branch_counts(length: int) -> range:
    """Return the numbers of branches for each request that are worth comparing, when drafting ahead."""
    max_branches = 1 + min(length, _MAX_FORESEEN_REJECTIONS)
    return range(1, max_branches + 1)
