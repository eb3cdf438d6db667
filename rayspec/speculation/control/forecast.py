"""Predicts the tokens a second of each overlap mode and draft length."""

import itertools
from dataclasses import dataclass

from rayspec.protocol import MAX_TREE_SIZE, PassCost, context_read
from rayspec.speculation.control.rates import AcceptanceRates

_BREADTH = 3  # a typical tree's tokens for each level

Mode = tuple[str, bool, bool]  # the overlap, whether there are drafts, and `Forecast.redrafts`


@dataclass(slots=True, frozen=True)
class Forecast:
    """The predicted speed of one way to run a round."""

    overlap: str
    length: int  # of a typical draft
    rate: float  # tokens a second
    batch: float  # requests in a step
    draft_weight: float = 1.0  # how much of a longer draft step shows in the round's time
    verify_weight: float = 1.0
    tree: bool = False  # if so, `length` is its depth
    siblings: int = 0  # the tokens of a typical draft beyond its `length`
    redrafts: bool = True  # if not, a request whose outcome was not foreseen has a round without a draft
    drafted: float = 1.0  # the share of the rounds that have a draft

    @property
    def size(self) -> int:
        return self.length + self.siblings

    @property
    def mode(self) -> Mode:
        return self.overlap, self.length > 0, self.redrafts


@dataclass(slots=True, frozen=True)
class Rounds:
    """Predicts the time and the tokens of a round of `requests` decoding requests, each with `context` tokens."""

    target: PassCost
    draft: PassCost | None
    rates: AcceptanceRates
    requests: int
    context: float
    gain: float = 0.0  # by which accepted tokens are expected to exceed those of a constant length
    largest: int = MAX_TREE_SIZE  # the most tokens in a tree
    block: int = 0  # if the draft model makes a whole chain in one pass: the most tokens of that

    def forecast(self, overlap: str, length: int, tree: bool = False) -> Forecast:
        count, size = self.requests, min(_BREADTH * length, self.largest) if tree else length
        tokens, leaves = count * self.tokens(length, tree), 1 + tree  # a tree's passes run two leaves on average
        siblings = size - length
        if overlap == "batches" and count > 1 and length:
            draft, verify = self.drafting(count / 2 * leaves, length), self.verifying(count / 2, size)
            slower = (draft**6 + verify**6) ** (1 / 6)  # steps vary, so each side waits now and then
            weights = (draft / slower) ** 5, (verify / slower) ** 5
            return Forecast(overlap, length, tokens / (2 * slower), count / 2, *weights, tree, siblings)
        verify = self.verifying(count, size)
        if overlap == "ahead" and length:
            options = itertools.product(range(1, min(length, 3) + 2), {1, length})
            return Forecast(overlap, length, max(self._ahead(length, *each, verify) for each in options), count)
        rate = tokens / (self.drafting(count * leaves, length) + verify)
        return Forecast(overlap, length, rate, count, tree=tree, siblings=siblings)

    def without_waiting(self, length: int) -> Forecast:
        """Forecast drafting ahead with a target that never waits for a draft to be made again."""
        count, mean, options = self.requests, self.rates.mean, []
        for branches in range(1, min(length, 3) + 2):
            drafted = mean / (mean + 1 - self._hit(length, branches))
            drafting = self.drafting(count * (1 + drafted * (branches - 1)), length + 1)
            seconds = max(self.verifying(count, drafted * length), drafting)
            options.append((count * (1 + drafted * (self.tokens(length) - 1)) / seconds, drafted))
        rate, drafted = max(options)
        return Forecast("ahead", length, rate, count, redrafts=False, drafted=drafted)

    def drafting(self, rows: float, steps: int) -> float:
        """The seconds for `steps` passes of the draft model, each of this many rows."""
        if not (steps and self.draft):
            return 0.0
        if self.block:
            return self.draft.overhead + self.draft.seconds(rows * self.block, rows * self.context)
        return self.draft.overhead + steps * self.draft.seconds(rows, rows * self.context)

    def verifying(self, requests: float, length: float) -> float:
        """The seconds for the target to verify a draft of this length for each request."""
        context = requests * context_read(self.context, length + 1)
        return self.target.overhead + self.target.seconds(requests * (length + 1), context)

    def level_chance(self, tree: bool) -> float:
        """The chance that one more level of a draft has the target's token."""
        return self.rates.mean + tree * (1 - self.rates.mean) * self.rates.runner_up

    def tokens(self, length: int, tree: bool = False) -> float:
        """The tokens that a round gives one request."""
        mean, length = self.level_chance(tree), min(length, self.block or length)
        return 1 + (1 + self.gain) * (mean * (1 - mean**length) / (1 - mean) if mean < 0.999 else length)

    def _hit(self, length: int, branches: int) -> float:
        """The chance that one of a request's branches foresees the outcome of its verification."""
        return self.rates.mean ** (length + 1) + self.rates.runner_up * (1 - self.rates.mean ** (branches - 1))

    def _ahead(self, length: int, branches: int, redrafted: int, verify: float) -> float:
        """The rate when drafting ahead, with `branches` a request and `redrafted` draft tokens after a miss."""
        count, hit = self.requests, self._hit(length, branches)
        redraft = (1 - hit**count) * self.drafting(max(1, count * (1 - hit)), redrafted)
        tokens = count * (hit * self.tokens(length) + (1 - hit) * self.tokens(redrafted))
        return tokens / (max(verify, self.drafting(count * branches, length + 1)) + redraft)
