"""`auto`: the lengths with the most tokens a second, after SmartSpec (arXiv 2406.14066).

The best constant length gives a rate, which prices time in tokens. A draft then goes on for as long as its
next guess is expected to yield more than it costs, so sure drafts grow long and unsure ones stop early.
"""

from collections.abc import Sequence

from rayspec.protocol import CONFIDENCE_BINS, DraftRule
from rayspec.scheduling.policies.policy import Policy, Speculation
from rayspec.scheduling.request import Request
from rayspec.scheduling.rounds import Forecast, Rounds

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

    def lengths(self) -> Sequence[int]:
        return sorted({min(length, self.longest) for length in _LENGTHS})

    def rule(self, rounds: Rounds, forecast: Forecast) -> DraftRule:
        draft, batch = rounds.draft, forecast.batch
        if not (draft and forecast.length):
            return DraftRule()
        draft_row = draft.row_slope(batch) + draft.context_token * rounds.context
        step = draft.seconds(batch, batch * rounds.context) - batch * draft_row
        verify_row = (
            rounds.verifying(batch, forecast.length + 0.5) - rounds.verifying(batch, forecast.length - 0.5)
        ) / batch
        return DraftRule(
            acceptance=rounds.acceptance.chances[: len(CONFIDENCE_BINS)],
            mean_acceptance=rounds.acceptance.mean,
            guess_price=forecast.rate * (forecast.draft_weight * draft_row + forecast.verify_weight * verify_row),
            step_price=0.0 if forecast.overlap == "batches" else forecast.rate * step,
        )

    def guesses(self, requests: list[Request], rounds: Rounds, forecast: Forecast) -> list[int]:
        if not (rounds.draft and requests):
            return [0] * len(requests)
        longest = self.longest if forecast.overlap == "none" else forecast.length  # or the drafter would fall behind
        plain = 1 / rounds.forecast("none", 0).rate  # seconds a token
        saved = max(plain - 1 / forecast.rate, _LEAST_SAVING / forecast.rate)
        catch_up = 0.0 if forecast.overlap == "batches" else rounds.draft.row  # half a batch is wasted without guesses
        worth = [forecast.length > 0 and (each.draft_lag - 2) * catch_up <= saved * each.horizon for each in requests]
        return [longest * each for each in worth] if any(worth) else self._probe(requests, rounds, rounds.draft.row)

    def _probe(self, requests: list[Request], rounds: Rounds, row_seconds: float) -> list[int]:
        """Drafting is off. One request drafts now and then, so that a change for the better is noticed."""
        plain = rounds.verifying(rounds.requests, 0)
        self._probe_seconds += _PROBE_SHARE * plain
        chosen = min(requests, key=lambda each: each.draft_lag)
        verifying = rounds.verifying(rounds.requests, _PROBE_LENGTH / rounds.requests) - plain
        seconds = chosen.draft_lag * row_seconds + rounds.drafting(1, _PROBE_LENGTH) + verifying
        if seconds > self._probe_seconds:
            return [0] * len(requests)
        self._probe_seconds = 0.0
        rounds.acceptance.doubt()
        return [min(_PROBE_LENGTH, self.longest) * (each is chosen) for each in requests]
