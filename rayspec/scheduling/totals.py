"""What a scheduler has done since it started."""

from dataclasses import dataclass, field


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
