"""What a scheduler has done since it started."""

import itertools
from dataclasses import dataclass, field, fields


@dataclass(slots=True)
class Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafts: int = 0  # proposals that were verified
    drafted_tokens: int = 0
    accepted_by_position: list[int] = field(default_factory=list)
    ahead_rounds: int = 0
    ahead_hits: int = 0
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0

    def count_proposal(self, guesses: int, accepted: int) -> None:
        self.drafts += guesses > 0
        self.drafted_tokens += guesses
        self.accepted_by_position += [0] * (guesses - len(self.accepted_by_position))
        for position in range(accepted):
            self.accepted_by_position[position] += 1

    def add(self, other: "Totals") -> None:
        for name in (each.name for each in fields(self) if each.name != "accepted_by_position"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        both = itertools.zip_longest(self.accepted_by_position, other.accepted_by_position, fillvalue=0)
        self.accepted_by_position = [sum(pair) for pair in both]
