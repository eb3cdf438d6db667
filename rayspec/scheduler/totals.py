"""What a scheduler has done since it started."""

import itertools
from dataclasses import dataclass, field, fields, replace

import numpy as np

from rayspec.protocol import Array


@dataclass(slots=True)
class Totals:
    """The counters of one replica, or their sums over several replicas."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafts: int = 0  # Only the drafts that were verified count.
    drafted_tokens: int = 0
    accepted_by_position: list[int] = field(default_factory=list)  # Entry i counts the drafts with over i accepted.
    ahead_rounds: int = 0
    ahead_hits: int = 0
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    peak_swap_bytes: int = 0  # The most host memory that any one replica has used.

    def count_drafts(self, num_drafted: Array, num_accepted: Array) -> None:
        """Count the drafts of one step. Both arrays have an entry for each request."""
        self.drafts += int(np.count_nonzero(num_drafted))
        self.drafted_tokens += int(num_drafted.sum())

        longest_draft = num_drafted.max(initial=0)
        requests_by_num_accepted = np.bincount(num_accepted, minlength=longest_draft + 1)
        requests_that_accepted_more = len(num_accepted) - requests_by_num_accepted.cumsum()
        self._add_accepted(requests_that_accepted_more[:-1].tolist())

    def copy(self) -> "Totals":
        return replace(self, accepted_by_position=list(self.accepted_by_position))

    def add(self, other: "Totals") -> None:
        """Add another replica's counters to these counters."""
        for counter in fields(self):
            if counter.name not in ("accepted_by_position", "peak_swap_bytes"):
                total = getattr(self, counter.name) + getattr(other, counter.name)
                setattr(self, counter.name, total)
        self.peak_swap_bytes = max(self.peak_swap_bytes, other.peak_swap_bytes)
        self._add_accepted(other.accepted_by_position)

    def _add_accepted(self, accepted_by_position: list[int]) -> None:
        pairs = itertools.zip_longest(self.accepted_by_position, accepted_by_position, fillvalue=0)
        self.accepted_by_position = [old + new for old, new in pairs]
