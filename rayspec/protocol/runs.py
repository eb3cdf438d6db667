"""A draft as it grows inside a job. Real and simulated drafters share this."""

from dataclasses import dataclass

from rayspec.protocol.draft_rule import DraftRule
from rayspec.protocol.jobs import Draft, DraftItem, Segment
from rayspec.protocol.requests import Sampling


@dataclass(slots=True)
class Run:
    item: DraftItem
    sampling: Sampling
    draft: Draft
    survival: float = 1.0  # the chance that every guess so far is accepted
    ended: bool = False

    @property
    def position(self) -> int:
        """Of the next guess."""
        return self.item.segment.start + len(self.item.segment.tokens) + len(self.draft.tokens)

    def history(self) -> list[int] | None:
        return self.item.history and self.item.history + self.draft.tokens

    def segment(self) -> Segment:
        return Segment(
            self.draft.tokens[-1:] or self.item.segment.tokens[-1:], self.position - 1, self.item.segment.block_table
        )

    def extend(self, rule: DraftRule, token: int, confidence: float, entropy: float, runner_up: int | None) -> None:
        """A negative token means that none is allowed."""
        draft = self.draft
        self.ended = token < 0 or len(draft.tokens) + 1 >= self.item.guesses or token in self.sampling.stop_token_ids
        if token < 0:
            return
        draft.tokens.append(token)
        draft.confidences.append(confidence)
        if runner_up is not None:
            draft.runners_up.append(runner_up)
        if len(draft.tokens) > self.item.lead:
            self.survival *= rule.chance(confidence)
            self.ended |= entropy > rule.max_entropy


def still_going(runs: list[Run], rule: DraftRule) -> list[Run]:
    open_runs = [run for run in runs if not run.ended]
    return [open_runs[index] for index in rule.going_on([run.survival for run in open_runs])]
