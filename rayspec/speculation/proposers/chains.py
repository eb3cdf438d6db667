"""Grows chains of draft tokens, all together, until each has ended or stops paying."""

import numpy as np

from rayspec.protocol import MAX_DRAFT_LENGTH, MODEL, Array, DraftBudget, Drafts, SampleRows, confidence_bins
from rayspec.speculation.proposers.passes import BurstOutput
from rayspec.speculation.proposers.proposer import DraftRequest


class Chains:
    """The drafts of the requests at `chosen`, of at most `limits` tokens. They are written to `drafts`."""

    def __init__(self, request: DraftRequest, chosen: Array, limits: Array, drafts: Drafts) -> None:
        self.going = np.arange(len(chosen))  # among the chosen
        self.length = 0  # of every draft that is still going
        self._request, self._chosen, self._limits, self._drafts = request, chosen, limits, drafts
        self._chances = np.ones(len(chosen))

    @property
    def left(self) -> Array:
        return self._limits[self.going] - self.length

    def next_rows(self) -> SampleRows:
        request, drafts, index = self._request, self._drafts, self._chosen[self.going]

        def drafted(row: int) -> list[int]:
            assumed = request.assumed[index[row]] if request.assumed else []
            return assumed + drafts.tokens[index[row], : drafts.counts[index[row]]].tolist()

        return SampleRows(request.slots[index], request.starts[index] + self.length, drafted, request.budget.may_defer)

    def burst_length(self, is_async: bool) -> int:
        """The passes to run on a GPU before the host looks at any. If it is `is_async`, they are the whole draft."""
        request, longest = self._request, int(self.left.max())
        typical = request.budget.typical_length
        if is_async:
            return max(1, min(longest, typical)) if request.budget.token_price else longest
        if request.batch.needs_history[request.slots[self._chosen[self.going]]].any():
            return 1
        return max(1, min(longest, typical // 2 if self.length else typical + (request.exempt is not None)))

    def stand_in(self, passes: int) -> None:
        """Write stand-ins for a first burst's tokens, which are still on the device. See `Proposal.device_tokens`."""
        drafts, index = self._drafts, self._chosen
        drafts.tokens[index, :passes] = -1 - np.arange(passes * len(index)).reshape(passes, -1).T
        drafts.scores[index, :passes], drafts.counts[index] = 1, np.minimum(self.left, passes)

    def add(self, output: BurstOutput) -> Array:
        """Take a burst's tokens. Returns which of its requests go on."""
        request, drafts, going, budget = self._request, self._drafts, self.going, self._request.budget
        index, is_open = self._chosen[going], np.ones(len(going), bool)
        drafts.counts[index] = self.length
        for tokens, scores, entropies, runners_up in zip(
            output.tokens, output.scores, output.entropies, output.runners_up, strict=True
        ):
            drafts.tokens[index, self.length], drafts.scores[index, self.length] = tokens, scores
            drafts.runners_up[index, self.length] = runners_up
            is_open &= tokens >= 0
            drafts.counts[index] += is_open
            self.length += 1
            counted = self.length > (0 if request.exempt is None else request.exempt[index])
            self._chances[going] *= np.where(counted, budget.chances[MODEL, confidence_bins(scores)], 1)
            is_open &= (self.length < self._limits[going]) & ~request.batch.is_stop(request.slots[index], tokens)
            is_open &= ~(counted & (entropies > budget.max_entropy))
        kept = _worth_extending(self._chances[going], is_open, self.length, budget)
        self.going = going[kept]
        return kept


def _worth_extending(chances: Array, is_open: Array, length: int, budget: DraftBudget) -> Array:
    """Which open drafts get another token, given each one's chance of being accepted whole."""
    gains = chances * budget.mean_chance - budget.token_price + budget.discounts[min(length, MAX_DRAFT_LENGTH)]
    kept = (is_open & (gains >= 0)).nonzero()[0]
    return kept if gains[kept].sum() >= budget.pass_price else kept[:0]
