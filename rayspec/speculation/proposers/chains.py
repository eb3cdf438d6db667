"""Grows chains of draft tokens, all together, until each chain has ended or a further token would not pay."""

import numpy as np

from rayspec.protocol import MAX_DRAFT_LENGTH, MODEL, Array, DraftBudget, Drafts, SampleRows, confidence_bins
from rayspec.speculation.proposers.passes import MultiStepOutput
from rayspec.speculation.proposers.proposer import DraftRequest


class Chains:
    """Collects the draft model's tokens in `drafts`, and decides which chains go on.

    Chain `i` is the draft at `indices[i]` of the request and of `drafts`, and has at most `max_tokens[i]` tokens.
    """

    def __init__(self, request: DraftRequest, indices: Array, max_tokens: Array, drafts: Drafts) -> None:
        self.active = np.arange(len(indices))  # These chains are still growing.
        self.length = 0  # Every active chain has this many tokens.
        self._request = request
        self._indices = indices
        self._max_tokens = max_tokens
        self._drafts = drafts
        self._chances = np.ones(len(indices))  # Each chain is accepted whole with this chance.
        self._unread_output: MultiStepOutput | None = None

    @property
    def tokens_left(self) -> Array:
        """How many more tokens each active chain may have."""
        return self._max_tokens[self.active] - self.length

    def next_rows(self) -> SampleRows:
        """Return the position of each active chain's next token."""
        request = self._request
        drafts = self._drafts
        indices = self._indices[self.active]

        def unverified_tokens(row: int) -> list[int]:
            index = indices[row]
            draft_tokens = drafts.tokens[index, : drafts.counts[index]].tolist()
            if request.assumed:
                return request.assumed[index] + draft_tokens
            return draft_tokens

        positions = request.starts[indices] + self.length
        return SampleRows(request.slots[indices], positions, unverified_tokens, request.budget.may_defer)

    def num_passes_on_gpu(self, is_async: bool) -> int:
        """Return how many passes a GPU runs before the host reads a token. An async draft has only these passes."""
        request = self._request
        most_tokens_left = int(self.tokens_left.max())
        typical_length = request.budget.typical_length

        if is_async and not request.budget.token_price:
            return most_tokens_left
        if is_async:
            return max(1, min(most_tokens_left, typical_length))

        # If the sampling settings depend on the tokens so far, the host must read each token before the next pass.
        slots = request.slots[self._indices[self.active]]
        if request.batch.needs_history[slots].any():
            return 1

        if self.length > 0:
            num_passes = typical_length // 2
        elif request.exempt is not None:
            num_passes = typical_length + 1
        else:
            num_passes = typical_length
        return max(1, min(most_tokens_left, num_passes))

    def add(self, output: MultiStepOutput) -> Array:
        """Append the tokens of a multi-step draft. Returns the columns of `output` whose chains stay active."""
        request = self._request
        budget = request.budget
        drafts = self._drafts
        active = self.active
        indices = self._indices[active]
        slots = request.slots[indices]
        max_tokens = self._max_tokens[active]

        is_open = np.ones(len(active), bool)
        drafts.counts[indices] = self.length
        for step, tokens in enumerate(output.tokens):
            scores = output.scores[step]
            drafts.tokens[indices, self.length] = tokens
            drafts.scores[indices, self.length] = scores
            drafts.runners_up[indices, self.length] = output.runners_up[step]
            self.length += 1

            is_open &= tokens >= 0
            drafts.counts[indices[is_open]] = self.length

            token_chances = budget.chances[MODEL, confidence_bins(scores)]
            is_uncertain = output.entropies[step] > budget.max_entropy
            if request.exempt is not None:
                is_exempt = self.length <= request.exempt[indices]
                token_chances[is_exempt] = 1
                is_uncertain[is_exempt] = False
            self._chances[active] *= token_chances

            has_ended = (self.length >= max_tokens) | request.batch.is_stop(slots, tokens) | is_uncertain
            is_open &= ~has_ended

        continuing = _worth_extending(self._chances[active], is_open, self.length, budget)
        self.active = active[continuing]
        return continuing

    def add_placeholders(self, output: MultiStepOutput, num_passes: int) -> None:
        """Write placeholders for the chains' tokens, which are all still on the device. See `Proposal`."""
        drafts = self._drafts
        indices = self._indices
        device_indices = np.arange(num_passes * len(indices)).reshape(num_passes, -1)
        drafts.tokens[indices, :num_passes] = -1 - device_indices.T
        drafts.scores[indices, :num_passes] = 1
        drafts.counts[indices] = np.minimum(self.tokens_left, num_passes)
        self._unread_output = output

    def replace_placeholders(self) -> None:
        """Write the real tokens over any placeholders. The device must have been waited for."""
        if self._unread_output is not None:
            self.add(self._unread_output)
            self._unread_output = None


def _worth_extending(chances: Array, is_open: Array, length: int, budget: DraftBudget) -> Array:
    """Return the indices of the open chains that get another token, given each chain's chance of being accepted whole.

    A further token's gain, in tokens, is its chance of being accepted less its price. No chain goes on unless the
    gains together cover the price of the forward pass.
    """
    discount = budget.discounts[min(length, MAX_DRAFT_LENGTH)]
    gains = chances * budget.mean_chance - budget.token_price + discount
    gaining = (is_open & (gains >= 0)).nonzero()[0]
    if gains[gaining].sum() >= budget.pass_price:
        return gaining
    return gaining[:0]
