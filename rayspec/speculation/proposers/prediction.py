"""Predicted outputs: drafts from the text that the caller expects the answer to be."""

import numpy as np

from rayspec.protocol import CONFIDENCE_BINS, Array, Drafts, PersistentBatch, RowTable, first_true
from rayspec.speculation.proposers.proposer import DraftRequest, Proposal, Proposer

_LOOK_BACK = np.arange(1, 33)
_PADDING = len(_LOOK_BACK)  # before each prediction
_START = -1  # fills the padding, and stands for the prompt's tokens, so that the two starts match each other

# By the length of the match, the chance that its next token is right. They are only priors: see `AcceptanceRates`.
_SCORES = np.array(CONFIDENCE_BINS, np.float32)[2 + np.searchsorted((2, 3, 4, 6, 9, 16, 24, 32), range(33), "right")]


class PredictionProposer(Proposer):
    """Follows each answer's place in its prediction, and drafts what comes next there.

    Where the answer departs from it, the new place is the end of the longest match of the answer's last tokens.
    Among equals it is the first one from the old place on, since an edit seldom goes back.
    """

    def __init__(self, num_slots: int, num_tokens: int) -> None:
        self._tokens = RowTable()
        self._ends = np.zeros(num_slots, np.int64)  # of each prediction; 0 until it has been read
        self._places = np.zeros(num_slots, np.int64)  # where the answer was last found
        self._lengths = np.zeros(num_slots, np.int64)  # the request's length at that time

    def propose(self, request: DraftRequest) -> Proposal:
        batch, slots = request.batch, request.slots
        for slot in slots[self._ends[slots] == 0].tolist():
            self._read(batch, slot)
        lengths, ends = batch.num_tokens[slots], self._ends[slots]
        positions = lengths[:, None] - _LOOK_BACK
        in_answer = positions >= batch.prompt_length[slots, None]
        latest = np.where(in_answer, batch.tokens.data[slots[:, None], positions.clip(0)], _START)
        places = (self._places[slots] + lengths - self._lengths[slots]).clip(_PADDING, ends)
        matched = self._match(slots, places, latest)
        for row in ((matched < len(_LOOK_BACK)) & (ends > _PADDING)).nonzero()[0]:
            places[row], matched[row] = self._search(slots[row], latest[row])
        sure = matched > 1  # one token can match by chance, far from the true place
        self._places[slots[sure]], self._lengths[slots[sure]] = places[sure], lengths[sure]

        counts = np.minimum(request.max_tokens, ends - places) * (matched > 0)
        drafts = Drafts.empty(len(slots), counts.max())
        following = np.minimum(places[:, None] + np.arange(drafts.width), ends[:, None] - 1)
        drafts.tokens, drafts.counts = self._tokens.data[slots[:, None], following].clip(0), counts
        drafts.scores = _SCORES[np.minimum(matched[:, None] + np.arange(drafts.width), len(_LOOK_BACK))]
        return Proposal(drafts)

    def rewind(self, slots: Array, lengths: Array) -> None:
        self._ends[slots[lengths == 0]] = 0

    def _read(self, batch: PersistentBatch, slot: int) -> None:
        tokens = [_START] * _PADDING + batch.rows[slot].sampling.prediction
        self._tokens.write_row(slot, 0, tokens)
        self._ends[slot], self._places[slot], self._lengths[slot] = len(tokens), _PADDING, batch.prompt_length[slot]

    def _match(self, slots: Array, places: Array, latest: Array) -> Array:
        """How many of the `latest` tokens, which go backwards, stand before each of these places."""
        return first_true(self._tokens.data[slots[:, None], places[:, None] - _LOOK_BACK] != latest)

    def _search(self, slot: int, latest: Array) -> tuple[int, int]:
        """Return the best place in a request's prediction, and the length of its match."""
        before = self._tokens.data[slot, : self._ends[slot]]
        places, matched = np.arange(_PADDING, len(before)), 0
        for token in latest:
            if not len(longer := places[before[places - matched - 1] == token]):
                break
            places, matched = longer, matched + 1
        return int(places[places.searchsorted(self._places[slot]) % len(places)]), matched
