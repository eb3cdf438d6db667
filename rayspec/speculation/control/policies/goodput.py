"""`auto`: the draft lengths that give the most tokens a second, after SmartSpec (arXiv 2406.14066).

The best constant length gives a rate in tokens a second, so any time spent can be counted as tokens lost. A draft goes
on while its next token is expected to gain more than it loses. Sure drafts thus grow long, and unsure ones stop early.
"""

from collections.abc import Sequence

import numpy as np

from rayspec.protocol import MAX_TREE_SIZE, Array, DraftBudget
from rayspec.speculation.control.forecast import Forecast, Rounds
from rayspec.speculation.control.policies.policy import Policy, Progress, Speculation

_LENGTHS = (0, 1, 2, 3, 4, 5, 6, 8, 11, 16)
_LEAST_SAVING = 0.05  # of a token's time, once drafting has been chosen
_PROBE_SHARE = 0.01  # of the time, while drafting is off
_PROBE_LENGTH = 3


class Goodput(Policy):
    priced = True

    def __init__(self, settings: Speculation) -> None:
        super().__init__(settings)
        self.longest = _LENGTHS[-1] if settings.length is None else settings.length
        self._probe_seconds = 0.0

    @property
    def largest_tree(self) -> int:
        return MAX_TREE_SIZE if self.settings.length is None else super().largest_tree

    def lengths(self) -> Sequence[int]:
        return sorted({min(length, self.longest) for length in _LENGTHS})

    def budget(self, rounds: Rounds, forecast: Forecast) -> DraftBudget:
        draft, batch = rounds.draft, forecast.batch
        if not (draft and forecast.length):
            return DraftBudget()
        draft_row = draft.row_slope(batch) + draft.context_token * rounds.context
        draft_pass = draft.seconds(batch, batch * rounds.context) - batch * draft_row
        longer, shorter = rounds.verifying(batch, forecast.size + 0.5), rounds.verifying(batch, forecast.size - 0.5)
        verify_row = (longer - shorter) / batch
        return DraftBudget(
            mean_chance=rounds.level_chance(forecast.tree),
            token_price=forecast.rate * (forecast.draft_weight * draft_row + forecast.verify_weight * verify_row),
            pass_price=0.0 if forecast.overlap == "batches" else forecast.rate * draft_pass,
        )

    def draft_lengths(self, requests: Progress, rounds: Rounds, forecast: Forecast) -> Array:
        row_seconds = rounds.draft.row if rounds.draft else 0.0
        longest = self.largest_tree if forecast.tree else self.longest
        if forecast.overlap != "none":  # or the drafter would fall behind
            longest = min(longest, forecast.size)
        plain = 1 / rounds.forecast("none", 0).rate  # seconds a token
        saved = max(plain - 1 / forecast.rate, _LEAST_SAVING / forecast.rate)
        catch_up = 0.0 if forecast.overlap == "batches" else row_seconds  # half a batch is wasted without drafts
        worth = (requests.draft_lag - 2) * catch_up <= saved * requests.horizon
        return longest * worth if forecast.length and worth.any() else self._probe(requests, rounds, row_seconds)

    def _probe(self, requests: Progress, rounds: Rounds, row_seconds: float) -> Array:
        """Let one request draft now and then while drafting is off, so that a change for the better is noticed."""
        plain, lengths = rounds.verifying(rounds.requests, 0), np.zeros_like(requests.num_tokens)
        self._probe_seconds += _PROBE_SHARE * plain
        chosen = requests.draft_lag.argmin()
        verifying = rounds.verifying(rounds.requests, _PROBE_LENGTH / rounds.requests) - plain
        seconds = requests.draft_lag[chosen] * row_seconds + rounds.drafting(1, _PROBE_LENGTH) + verifying
        if seconds <= self._probe_seconds:
            self._probe_seconds, lengths[chosen] = 0.0, min(_PROBE_LENGTH, self.longest)
            rounds.rates.doubt_model()
        return lengths
