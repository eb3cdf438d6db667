"""Predicted outputs: drafts from the text that the caller expects the answer to be."""

import numpy as np

from rayspec.protocol import CONFIDENCE_BINS, Array, Drafts, PersistentBatch, RowTable, first_true
from rayspec.speculation.proposers.proposer import DraftRequest, Proposal, Proposer

_LOOK_BACK = np.arange(1, 33)
_PADDING = len(_LOOK_BACK)  # before each prediction
_START = -1  # fills the padding, and stands for the prompt's tokens, so that the two starts match each other
_MOST_DIFFERENT = 8  # with up to so many different tokens among the latest, the answer is taken to be in step
_IN_STEP_MATCH = 4  # being in step counts as a match of this length

# By the length of the match, the chance that its next token is right. They are only priors: see `AcceptanceRates`.
_SCORES = np.array(CONFIDENCE_BINS, np.float32)[2 + np.searchsorted((2, 3, 4, 6, 9, 16, 24, 32), range(33), "right")]


class PredictionProposer(Proposer):
    """Follows each answer's place in its prediction, and drafts what comes next there.

    Where the answer departs from it, the new place is the end of the longest match of the answer's last tokens.
    Among equals it is the first one from the old place on, since an edit seldom goes back.

    A single different token is taken to replace the predicted one. If the answer bears that out, the later ones
    of its kind are expected to be replaced too, as when a name changes.
    """

    def __init__(self, num_slots: int, num_tokens: int) -> None:
        self._given, self._tokens = RowTable(), RowTable()  # before and after the replacements
        self._ends = np.zeros(num_slots, np.int64)  # of each prediction; 0 until it has been read
        self._places = np.zeros(num_slots, np.int64)  # where the answer was last found for sure
        self._offsets = np.zeros(num_slots, np.int64)  # the place of its last draft, less its length at that time

    def propose(self, request: DraftRequest) -> Proposal:
        batch, slots = request.batch, request.slots
        for slot in slots[self._ends[slots] == 0].tolist():
            self._read(batch, slot)
        lengths, ends = batch.num_tokens[slots], self._ends[slots]
        positions = lengths[:, None] - _LOOK_BACK
        in_answer = positions >= batch.prompt_length[slots, None]
        latest = np.where(in_answer, batch.tokens.data[slots[:, None], positions.clip(0)], _START)
        places = (lengths + self._offsets[slots]).clip(_PADDING, ends)
        matched = self._match(slots, places, latest)
        for row in ((matched < len(_LOOK_BACK)) & (ends > _PADDING)).nonzero()[0]:
            places[row], matched[row] = self._realign(slots[row], places[row], latest[row])
        sure = matched > 1  # one token can match by chance, far from the true place
        self._places[slots[sure]], self._offsets[slots] = places[sure], places - lengths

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
        self._given.write_row(slot, 0, tokens)
        self._tokens.write_row(slot, 0, tokens)
        self._ends[slot], self._places[slot] = len(tokens), _PADDING
        self._offsets[slot] = _PADDING - batch.prompt_length[slot]

    def _match(self, slots: Array, places: Array, latest: Array) -> Array:
        """How many of the `latest` tokens, which go backwards, stand before each of these places."""
        return first_true(self._tokens.data[slots[:, None], places[:, None] - _LOOK_BACK] != latest)

    def _realign(self, slot: int, place: int, latest: Array) -> tuple[int, int]:
        """Find the place of an answer that differs from its prediction, and the length of the match there.

        It stays at `place` if it seems only to have replaced a few tokens, and `_search` finds no better match.
        """
        differs = self._tokens.data[slot, place - _LOOK_BACK] != latest
        alone = differs[1:-1] & ~differs[:-2] & ~differs[2:] & (latest[1:-1] != _START)
        if differs.sum() <= _MOST_DIFFERENT:
            for back in (1 + alone.nonzero()[0])[::-1].tolist():
                self._replace(slot, place - 1 - back, latest[back])
        found = self._search(slot, latest)
        goes_on = differs.sum() <= _MOST_DIFFERENT and not (differs[0] and differs[1]) and place < self._ends[slot]
        return (place, _IN_STEP_MATCH) if goes_on and found[1] < _IN_STEP_MATCH else found

    def _replace(self, slot: int, start: int, token: int) -> None:
        """Expect `token` wherever the prediction has the one at `start`, from there on."""
        given = self._given.data[slot, start : self._ends[slot]]
        if start >= _PADDING:
            self._tokens.data[slot, start + (given == given[0]).nonzero()[0]] = token

    def _search(self, slot: int, latest: Array) -> tuple[int, int]:
        """Return the best place in a request's prediction, and the length of its match."""
        before = self._tokens.data[slot, : self._ends[slot]]
        places, matched = np.arange(_PADDING, len(before)), 0
        for token in latest:
            if not len(longer := places[before[places - matched - 1] == token]):
                break
            places, matched = longer, matched + 1
        return int(places[places.searchsorted(self._places[slot]) % len(places)]), matched
