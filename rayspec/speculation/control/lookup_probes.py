"""Verifies a match now and then while lookups seem not to pay, so that a wrong estimate cannot stop them for good."""

# The interval is the number of rounds without a draft after which a probe is due.
_MIN_INTERVAL = 8
_MAX_INTERVAL = 256

# A probe that finds no match is tried again after this many rounds.
_RETRY_ROUNDS = 2


class LookupProbes:
    """Decides when to probe with a lookup. Probes come less and less often, for as long as they show nothing new."""

    def __init__(self) -> None:
        self._rounds_without_draft = 0
        self._interval = _MIN_INTERVAL

    def take(self) -> bool:
        """Return whether the step that is being made should probe. The step queued behind it then does not probe."""
        is_due = self._rounds_without_draft >= self._interval
        if is_due:
            self._rounds_without_draft = self._interval - _RETRY_ROUNDS
        return is_due

    def note_round(self, drafted: bool) -> None:
        if drafted:
            self._rounds_without_draft = 0
        else:
            self._rounds_without_draft += 1

    def note_probe(self) -> None:
        """Wait twice as long for the next probe."""
        self._rounds_without_draft = 0
        self._interval = min(_MAX_INTERVAL, 2 * self._interval)

    def note_surprise(self) -> None:
        """Probe again soon, because a probe went better than predicted."""
        self._interval = _MIN_INTERVAL
