"""What a scheduler has done since it started."""

import itertools
from dataclasses import dataclass, field, fields, replace

import numpy as np

from rayspec.protocol import Array


@dataclass(slots=True)
class Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafts: int = 0  # that were verified
    drafted_tokens: int = 0
    accepted_by_position: list[int] = field(default_factory=list)
    ahead_rounds: int = 0
    ahead_hits: int = 0
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    peak_swap_bytes: int = 0  # of host memory, on the one replica that used most

    def count_drafts(self, num_drafted: Array, num_accepted: Array) -> None:
        self.drafts += int(np.count_nonzero(num_drafted))
        self.drafted_tokens += int(num_drafted.sum())
        by_length = np.bincount(num_accepted, minlength=num_drafted.max(initial=0) + 1)
        self._add_accepted((len(num_accepted) - by_length.cumsum())[:-1].tolist())

    def copy(self) -> "Totals":
        return replace(self, accepted_by_position=list(self.accepted_by_position))

    def add(self, other: "Totals") -> None:
        for name in {each.name for each in fields(self)} - {"accepted_by_position", "peak_swap_bytes"}:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.peak_swap_bytes = max(self.peak_swap_bytes, other.peak_swap_bytes)
        self._add_accepted(other.accepted_by_position)

    def _add_accepted(self, by_position: list[int]) -> None:
        both = itertools.zip_longest(self.accepted_by_position, by_position, fillvalue=0)
        self.accepted_by_position = [sum(pair) for pair in both]
