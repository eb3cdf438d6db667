"""Predicts the tokens a second of each overlap mode and draft length."""

from dataclasses import dataclass

from rayspec.scheduling.acceptance import Acceptance
from rayspec.scheduling.costs import PassCost, read_cost


@dataclass(slots=True, frozen=True)
class Forecast:
    overlap: str
    length: int
    rate: float  # tokens a second
    batch: float  # requests in a job
    draft_weight: float = 1.0  # how much of a longer draft job shows in the round's time
    verify_weight: float = 1.0


@dataclass(slots=True, frozen=True)
class Rounds:
    """The rounds of `requests` decoding requests, each with `context` tokens."""

    target: PassCost
    draft: PassCost | None
    acceptance: Acceptance
    requests: int
    context: float

    def forecast(self, overlap: str, length: int) -> Forecast:
        count, mean = self.requests, self.acceptance.mean
        tokens = count * sum(mean**position for position in range(length + 1))
        if overlap == "batches" and count > 1 and length:
            draft, verify = self.drafting(count / 2, length), self.verifying(count / 2, length)
            slower = (draft**6 + verify**6) ** (1 / 6)  # jobs vary, so each side waits now and then
            return Forecast(
                overlap, length, tokens / (2 * slower), count / 2, (draft / slower) ** 5, (verify / slower) ** 5
            )
        verify = self.verifying(count, length)
        if overlap == "ahead" and length:
            seconds, missed = min(self._ahead(length, branches, verify) for branches in range(1, min(length, 3) + 2))
            return Forecast(overlap, length, tokens / seconds, count, missed)
        return Forecast(overlap, length, tokens / (self.drafting(count, length) + verify), count)

    def drafting(self, rows: float, steps: int) -> float:
        if not (steps and self.draft):
            return 0.0
        return self.draft.overhead + steps * self.draft.seconds(rows, rows * self.context)

    def verifying(self, requests: float, length: float) -> float:
        context = requests * read_cost(self.context, length + 1)
        return self.target.overhead + self.target.seconds(requests * (length + 1), context)

    def _ahead(self, length: int, branches: int, verify: float) -> tuple[float, float]:
        """A round's time with this many branches a request, and the chance that it needs a second draft job."""
        count, mean = self.requests, self.acceptance.mean
        hit = mean ** (length + 1) + self.acceptance.runner_up * (1 - mean ** (branches - 1))
        missed = 1 - hit**count
        redraft = self.drafting(max(1, count * (1 - hit)), length)
        return max(verify, self.drafting(count * branches, length + 1)) + missed * redraft, missed
