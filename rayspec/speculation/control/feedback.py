"""Corrects each mode's forecasts by what it has really delivered."""

from collections import defaultdict

from rayspec.speculation.control.forecast import Forecast, Mode

_PRIOR_ROUNDS = 10
_MEMORY_ROUNDS = 100  # after which a mode that is out of use is believed again, and so gets another try


class Feedback:
    def __init__(self) -> None:
        self._sums: defaultdict[Mode, list[float]] = defaultdict(lambda: [0.0, 0.0])  # delivered, forecast
        self._last: tuple[Mode, float] | None = None

    def corrected(self, forecast: Forecast) -> float:
        delivered, expected = self._sums[forecast.mode]
        return forecast.rate * (delivered + _PRIOR_ROUNDS) / (expected + _PRIOR_ROUNDS)

    def skip_round(self) -> None:
        self._last = None

    def observe(self, forecast: Forecast, tokens: int | None, now: float) -> None:
        """Compare a verification's tokens with the forecast.

        `tokens` is None if the step also prefilled, which no forecast covers.
        """
        last, self._last = self._last, (forecast.mode, now)
        if tokens is None or last is None or last[0] != forecast.mode:
            return
        for sums in self._sums.values():
            sums[:] = [each * (1 - 1 / _MEMORY_ROUNDS) for each in sums]
        unit = forecast.batch * (1 + forecast.length / 2)  # about a round's tokens
        self._sums[forecast.mode][0] += tokens / unit
        self._sums[forecast.mode][1] += min(3.0, forecast.rate * (now - last[1]) / unit)  # a stall is no mode's fault
