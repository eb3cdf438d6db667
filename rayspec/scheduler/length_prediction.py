"""All that the scheduler knows of length prediction.

The router may predict a request's length when the request arrives. A length head in a worker may then revise the
prediction as the answer grows. The scheduling policy orders requests by the prediction, and the outputs report it.
"""

import numpy as np

from rayspec.protocol import Array
from rayspec.scheduler.limits import Limits
from rayspec.scheduler.request import Request
from rayspec.scheduler.table import RequestTable

# If the length head reads the draft model's state, the draft model may fall behind by at most this many tokens.
_MAX_DRAFT_LAG = 16

# Such a length head predicts only in a round that drafts, and a request needs this many new tokens to have that round.
_TOKENS_FOR_A_DRAFT_ROUND = 3


class LengthPredictions:
    """Keeps each admitted request's predicted length, and gets the length head the rounds that it needs."""

    def __init__(self, limits: Limits, table: RequestTable) -> None:
        # The tokens that are still to come, according to the length head. It is NaN until the length head has run.
        self.remaining = table.add_column(np.nan)
        # The predicted length of the prompt and the output together. It is NaN if the router predicted nothing, and
        # then no prediction may change the request's place in the order.
        self.final_length = table.add_column(np.nan)

        self._table = table
        self._reads_draft_model = limits.predictor == "draft"
        table.extensions.append(self)

    @property
    def num_tokens_before_transfer(self) -> int:
        """The tokens that a prefill replica generates for a request, so that the request leaves with a prediction."""
        if self._reads_draft_model:
            return _TOKENS_FOR_A_DRAFT_ROUND
        return 1

    def load_row(self, slot: int, request: Request) -> None:
        source = request.source
        self.remaining[slot] = request.predicted_remaining
        if source.predicted is not None:
            self.final_length[slot] = len(source.prompt) + len(source.output) + source.predicted

    def save_row(self, slot: int, request: Request) -> None:
        request.predicted_remaining = float(self.remaining[slot])

    def count_down(self, slots: Array, num_new_tokens: Array) -> None:
        """Subtract newly committed tokens from the tokens that are still to come."""
        self.remaining[slots] = np.maximum(self.remaining[slots] - num_new_tokens, 0)

    def revise(self, slots: Array, remaining: Array) -> None:
        """Take the length head's figures for the tokens that are still to come. A NaN changes nothing."""
        is_predicted = ~np.isnan(remaining)
        slots = slots[is_predicted]
        remaining = remaining[is_predicted]

        self.remaining[slots] = remaining
        keeps_its_place = np.isnan(self.final_length[slots])
        self.final_length[slots] = np.where(keeps_its_place, np.nan, self._table.num_tokens[slots] + remaining)

    def adjust_draft_lengths(self, slots: Array, num_draft: Array, draft_lag: Array) -> Array:
        """Ask for a draft token wherever the length head needs the draft model's state, even if no draft pays."""
        if not self._reads_draft_model:
            return num_draft
        needs_draft = np.isnan(self.remaining[slots]) | (draft_lag > _MAX_DRAFT_LAG)
        return np.where(needs_draft, np.maximum(num_draft, 1), num_draft)

    def adjust_lookup_lengths(self, slots: Array, num_lookup: Array, num_draft: Array) -> Array:
        """Keep a lookup from taking the place of the draft that is to give a request its first prediction."""
        if not self._reads_draft_model:
            return num_lookup
        drafts_for_first_prediction = (num_draft != 0) & np.isnan(self.remaining[slots])
        return np.where(drafts_for_first_prediction, 0, num_lookup)
