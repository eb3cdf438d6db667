"""`auto`: the draft lengths that give the most tokens a second, after SmartSpec (arXiv 2406.14066).

The best constant length gives a rate in tokens a second, so any time spent can be counted as tokens lost. A draft goes
on while its next token is expected to gain more than it loses. So confident drafts grow long, and others stop early.
"""

from collections.abc import Sequence

import numpy as np

from rayspec.protocol import MAX_TREE_SIZE, Array, DraftBudget
from rayspec.speculation.control.forecast import Forecast, Rounds
from rayspec.speculation.control.policies.policy import Policy, Progress, Speculation
from rayspec.speculation.control.pricing import set_drafting_prices

_CANDIDATE_LENGTHS = (0, 1, 2, 3, 4, 5, 6, 8, 11, 16)
_USUAL_LAG = 2  # A draft model that drafted in the last round lacks at most this many tokens.
_MIN_SAVED_SHARE = 0.05  # Once drafting has been chosen, it is taken to save at least this share of a token's time.
_PROBE_TIME_SHARE = 0.01  # While drafting is off, probes take this share of the time.
_PROBE_LENGTH = 3


class Goodput(Policy):
    """Lets the prices end each draft, and drafts only for the requests on which the draft model can catch up."""

    priced = True
    default_max_length = _CANDIDATE_LENGTHS[-1]

    def __init__(self, settings: Speculation) -> None:
        super().__init__(settings)
        self._probe_allowance_seconds = 0.0

    @property
    def max_tree_size(self) -> int:
        if self.settings.length is None:
            return MAX_TREE_SIZE
        return super().max_tree_size

    def candidate_lengths(self) -> Sequence[int]:
        return sorted({min(length, self.max_length) for length in _CANDIDATE_LENGTHS})

    def budget(self, rounds: Rounds, forecast: Forecast) -> DraftBudget:
        budget = DraftBudget()
        set_drafting_prices(budget, rounds, forecast)
        return budget

    def draft_lengths(self, requests: Progress, rounds: Rounds, forecast: Forecast) -> Array:
        assert rounds.draft is not None
        draft_row_seconds = rounds.draft.row
        # A new draft model is probed in every round, so that a bad start cannot keep drafting off for long.
        if forecast.length == 0 and not rounds.is_drafter_known:
            return self._probe_lengths(requests)
        if forecast.length == 0:
            return self._probe(requests, rounds, draft_row_seconds)

        is_worth_drafting = _catching_up_pays(requests, rounds, forecast, draft_row_seconds)
        if not is_worth_drafting.any():
            return self._probe(requests, rounds, draft_row_seconds)

        max_tokens = self.max_length
        if forecast.is_tree:
            max_tokens = self.max_tree_size
        if forecast.overlap != "none":  # With longer drafts, the target would have to wait for the draft model.
            max_tokens = min(max_tokens, forecast.size)
        return np.where(is_worth_drafting, max_tokens, 0)

    def _probe(self, requests: Progress, rounds: Rounds, draft_row_seconds: float) -> Array:
        """Let one request draft now and then while drafting is off, so that a change for the better is noticed.

        Each plain round adds a share of its time to an allowance. A probe runs once the allowance covers its time.
        """
        plain_round_seconds = rounds.verifying(rounds.requests, 0)
        self._probe_allowance_seconds += _PROBE_TIME_SHARE * plain_round_seconds

        catch_up_seconds = requests.draft_lag.min() * draft_row_seconds
        draft_seconds = rounds.drafting(1, _PROBE_LENGTH)
        verify_seconds = rounds.verifying(rounds.requests, _PROBE_LENGTH / rounds.requests) - plain_round_seconds

        if catch_up_seconds + draft_seconds + verify_seconds > self._probe_allowance_seconds:
            return np.zeros_like(requests.num_tokens)

        self._probe_allowance_seconds = 0.0
        rounds.rates.doubt_model()
        return self._probe_lengths(requests)

    def _probe_lengths(self, requests: Progress) -> Array:
        """Return a short draft for the request on which the draft model is least behind, and none for the others."""
        lengths = np.zeros_like(requests.num_tokens)
        lengths[requests.draft_lag.argmin()] = min(_PROBE_LENGTH, self.max_length)
        return lengths


def _catching_up_pays(requests: Progress, rounds: Rounds, forecast: Forecast, draft_row_seconds: float) -> Array:
    """Return, for each request, whether drafting will save more seconds than the draft model needs to catch up."""
    plain_seconds_per_token = 1 / rounds.forecast("none", 0).rate
    saved_seconds_per_token = max(plain_seconds_per_token - 1 / forecast.rate, _MIN_SAVED_SHARE / forecast.rate)

    # With two batches, catching up counts as free, because a request without drafts wastes its half of the round.
    if forecast.overlap == "batches":
        draft_row_seconds = 0.0
    catch_up_seconds = (requests.own_draft_lag - _USUAL_LAG) * draft_row_seconds
    return catch_up_seconds <= saved_seconds_per_token * requests.horizon
