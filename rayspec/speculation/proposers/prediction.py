"""Predicted outputs: drafts from the text that the caller expects the answer to be.

A cursor is a position in a prediction. The tokens before the cursor match the answer's last tokens, and the draft is
the tokens from the cursor on. A window is the `_WINDOW` tokens before some position, with the latest token first.
"""

from dataclasses import dataclass

import numpy as np

from rayspec.protocol import CONFIDENCE_BINS, Array, Drafts, PersistentBatch, RowTable, first_true
from rayspec.speculation.proposers.proposer import DraftRequest, Proposal, Proposer

_WINDOW = 32
_WINDOW_OFFSETS = np.arange(1, _WINDOW + 1)

# A window of this token pads the start of each prediction. In an answer's window, it also stands for the prompt's
# tokens, so that the start of the answer matches the start of the prediction.
_PAD_TOKEN = -1
_FIRST_POSITION = _WINDOW

# An answer whose window has at most this many different tokens is taken to be in step with its prediction.
_MAX_DIFFERENCES = 8
# Being in step counts as a match of this length.
_IN_STEP_MATCH_LENGTH = 4

# The token that follows a match is right with these chances, which rise by one confidence bin at each of these match
# lengths. They are only priors, which `AcceptanceRates` calibrates.
_SCORE_THRESHOLDS = (2, 3, 4, 6, 9, 16, 24, 32)
_SCORES = np.array(CONFIDENCE_BINS[2:], np.float32)
_SCORES_BY_MATCH_LENGTH = _SCORES[np.searchsorted(_SCORE_THRESHOLDS, range(_WINDOW + 1), side="right")]


@dataclass(slots=True)
class _Match:
    """A cursor, and how many of the answer's last tokens stand before that cursor."""

    cursor: int
    length: int


class PredictionProposer(Proposer):
    """Follows each answer through its prediction, and drafts what comes next in the prediction.

    Where the answer departs from the prediction, the cursor moves to the end of the longest match of the answer's last
    tokens. Among equal matches, it takes the first match from its old position on, since an edit seldom goes back.

    A single different token is taken to replace the predicted token. If the answer bears that out, the later
    occurrences of the predicted token are expected to be replaced too, as when a name changes.
    """

    def __init__(self, num_slots: int, num_tokens: int) -> None:
        self._original_tokens = RowTable()  # These are the predictions as the callers gave them.
        self._expected_tokens = RowTable()  # These are the predictions with the replacements.
        self._ends = np.zeros(num_slots, np.int64)  # A prediction's end is 0 until the prediction has been loaded.
        self._sure_cursors = np.zeros(num_slots, np.int64)  # Each answer was last found for certain at this cursor.
        self._cursor_offsets = np.zeros(num_slots, np.int64)  # While in step, the cursor is this plus `num_tokens`.

    def propose(self, request: DraftRequest) -> Proposal:
        batch = request.batch
        slots = request.slots
        for slot in slots[self._ends[slots] == 0].tolist():
            self._load_prediction(batch, slot)
        cursors, match_lengths = self._move_cursors(batch, slots)

        ends = self._ends[slots]
        counts = np.minimum(request.max_tokens, ends - cursors)
        counts[match_lengths == 0] = 0
        drafts = Drafts.empty(len(slots), counts.max())

        columns = np.arange(drafts.width)
        positions = np.minimum(cursors[:, None] + columns, ends[:, None] - 1)
        drafts.tokens = self._expected_tokens.data[slots[:, None], positions].clip(0)
        drafts.counts = counts
        drafts.scores = _SCORES_BY_MATCH_LENGTH[np.minimum(match_lengths[:, None] + columns, _WINDOW)]
        return Proposal(drafts)

    def rewind(self, slots: Array, lengths: Array) -> None:
        self._ends[slots[lengths == 0]] = 0

    def _load_prediction(self, batch: PersistentBatch, slot: int) -> None:
        tokens = [_PAD_TOKEN] * _FIRST_POSITION + batch.rows[slot].sampling.prediction
        self._original_tokens.write_row(slot, 0, tokens)
        self._expected_tokens.write_row(slot, 0, tokens)
        self._ends[slot] = len(tokens)
        self._sure_cursors[slot] = _FIRST_POSITION
        self._cursor_offsets[slot] = _FIRST_POSITION - batch.prompt_length[slot]

    def _move_cursors(self, batch: PersistentBatch, slots: Array) -> tuple[Array, Array]:
        """Find each answer's end in its prediction. Returns the cursors, and the lengths of the matches before them."""
        lengths = batch.num_tokens[slots]
        ends = self._ends[slots]
        positions = lengths[:, None] - _WINDOW_OFFSETS
        is_in_answer = positions >= batch.prompt_length[slots, None]
        answer_windows = np.where(is_in_answer, batch.tokens.data[slots[:, None], positions.clip(0)], _PAD_TOKEN)

        # Most answers have simply gone on in step.
        cursors = (lengths + self._cursor_offsets[slots]).clip(_FIRST_POSITION, ends)
        expected_windows = self._expected_tokens.data[slots[:, None], cursors[:, None] - _WINDOW_OFFSETS]
        match_lengths = first_true(expected_windows != answer_windows)

        has_departed = (match_lengths < _WINDOW) & (ends > _FIRST_POSITION)
        for row in has_departed.nonzero()[0]:
            match = self._realign(slots[row], cursors[row], answer_windows[row])
            cursors[row] = match.cursor
            match_lengths[row] = match.length

        is_sure = match_lengths > 1  # A single token can match by chance, far from the true position.
        self._sure_cursors[slots[is_sure]] = cursors[is_sure]
        self._cursor_offsets[slots] = cursors - lengths
        return cursors, match_lengths

    def _realign(self, slot: int, cursor: int, answer_window: Array) -> _Match:
        """Find the cursor of an answer whose window differs from the prediction's window before `cursor`.

        The cursor stays if the answer seems only to have replaced a few tokens, and no long match is found.
        """
        differs = self._expected_tokens.data[slot, cursor - _WINDOW_OFFSETS] != answer_window
        has_few_differences = differs.sum() <= _MAX_DIFFERENCES
        if has_few_differences:
            self._learn_replacements(slot, cursor, answer_window, differs)

        best_match = self._search(slot, answer_window)
        last_two_differ = differs[0] and differs[1]
        is_in_step = has_few_differences and not last_two_differ and cursor < self._ends[slot]
        if is_in_step and best_match.length < _IN_STEP_MATCH_LENGTH:
            return _Match(cursor, _IN_STEP_MATCH_LENGTH)
        return best_match

    def _learn_replacements(self, slot: int, cursor: int, answer_window: Array, differs: Array) -> None:
        """Take each different token between two matching tokens as a replacement, from its position on."""
        is_alone = differs[1:-1] & ~differs[:-2] & ~differs[2:]
        is_replacement = is_alone & (answer_window[1:-1] != _PAD_TOKEN)
        window_indices = 1 + is_replacement.nonzero()[0]

        # The oldest replacement goes first, so that a later replacement of the same token overrides it.
        for window_index in reversed(window_indices.tolist()):
            position = cursor - 1 - window_index
            if position >= _FIRST_POSITION:
                original_tokens = self._original_tokens.data[slot, position : self._ends[slot]]
                occurrences = position + (original_tokens == original_tokens[0]).nonzero()[0]
                self._expected_tokens.data[slot, occurrences] = answer_window[window_index]

    def _search(self, slot: int, answer_window: Array) -> _Match:
        """Find the longest match of an answer's last tokens anywhere in its prediction."""
        expected_tokens = self._expected_tokens.data[slot, : self._ends[slot]]
        cursors = np.arange(_FIRST_POSITION, len(expected_tokens))
        match_length = 0
        for token in answer_window:
            still_matching = cursors[expected_tokens[cursors - match_length - 1] == token]
            if len(still_matching) == 0:
                break
            cursors = still_matching
            match_length += 1

        # Take the first match from the last sure cursor on. If there is no such match, take the earliest match.
        index = cursors.searchsorted(self._sure_cursors[slot]) % len(cursors)
        return _Match(int(cursors[index]), match_length)
