"""Corrects each mode's forecasts by what that mode has really delivered.

    corrected rate = forecast rate * (delivered + prior) / (expected + prior)

`delivered` sums the tokens of the mode's rounds, and `expected` sums the tokens that the forecasts promised for the
same seconds. Both are counted in typical rounds, so that a large batch does not outweigh a small batch.
"""

from collections import defaultdict
from dataclasses import dataclass

from rayspec.speculation.control.forecast import Forecast, Mode

_PRIOR_ROUNDS = 10
# The sums fade over this many rounds. The forecast of an unused mode is then believed again, so it gets another try.
_MEMORY_ROUNDS = 100
# One round adds at most this much to `expected`, because a stall is no mode's fault.
_MAX_EXPECTED_ROUNDS = 3.0


@dataclass(slots=True)
class _TrackRecord:
    delivered: float = 0.0
    expected: float = 0.0


class Feedback:
    """Keeps the track record of each mode."""

    def __init__(self) -> None:
        self._records: defaultdict[Mode, _TrackRecord] = defaultdict(_TrackRecord)
        self._last_mode: Mode | None = None  # It is None if the next round's time cannot be measured.
        self._last_round_end = 0.0

    def corrected_rate(self, forecast: Forecast) -> float:
        """Return the tokens a second to expect of this forecast."""
        record = self._records[forecast.mode]
        return forecast.rate * (record.delivered + _PRIOR_ROUNDS) / (record.expected + _PRIOR_ROUNDS)

    def skip_round(self) -> None:
        """Learn nothing from the present round."""
        self._last_mode = None

    def observe(self, forecast: Forecast, num_tokens: int | None, now: float) -> None:
        """Compare the tokens of a round that has just ended with its forecast.

        `num_tokens` is None if the round also prefilled, which no forecast covers.
        """
        mode = forecast.mode
        follows_same_mode = mode == self._last_mode
        seconds = now - self._last_round_end
        self._last_mode = mode
        self._last_round_end = now
        if num_tokens is None or not follows_same_mode:
            return

        for record in self._records.values():
            record.delivered *= 1 - 1 / _MEMORY_ROUNDS
            record.expected *= 1 - 1 / _MEMORY_ROUNDS

        typical_round_tokens = forecast.batch_size * (1 + forecast.length / 2)
        record = self._records[mode]
        record.delivered += num_tokens / typical_round_tokens
        record.expected += min(_MAX_EXPECTED_ROUNDS, forecast.rate * seconds / typical_round_tokens)
