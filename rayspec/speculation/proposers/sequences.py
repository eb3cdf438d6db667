"""Keeps the rows of a draft model's KV cache in step with the requests' tokens.

Each slot has a row of its own. When drafting ahead, a request has a draft for each of several outcomes of its
verification. Its first draft uses the slot's row, and each further draft borrows a branch row until the next step.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from rayspec.kv_cache.sequence_cache import SequenceCache
from rayspec.protocol import (
    NUM_SINK_TOKENS,
    Array,
    Drafts,
    PersistentBatch,
    Spans,
    flat_index,
    num_skipped_tokens,
    shared_length,
)
from rayspec.speculation.proposers.passes import Runner
from rayspec.speculation.proposers.proposer import DraftRequest

NO_ROW = -1


@dataclass(slots=True)
class Contexts:
    """The token sequences that some drafts are to follow. Each array has an entry for each of those drafts."""

    indices: Array  # These say which entries of the request's `slots` the drafts are for.
    rows: Array  # These are the rows of the KV cache. A draft for which there was no room has `NO_ROW`.
    lengths: Array  # These count the draft model's own tokens.

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, selection: Array) -> "Contexts":
        """Return the contexts that an index array or a mask selects."""
        return Contexts(self.indices[selection], self.rows[selection], self.lengths[selection])


class DraftSequences:
    """Gives a draft model's KV cache the tokens of each request, for a model that has the target's token ids."""

    def __init__(self, runner: Runner, num_blocks: int, num_slots: int, num_branch_rows: int, window: int) -> None:
        # The branch rows come first, so the row of a slot is `num_branch_rows + slot`.
        self.cache = SequenceCache(num_blocks, num_branch_rows + num_slots)
        self._runner = runner
        self._num_branch_rows = num_branch_rows
        self._window = window
        self._num_read = np.zeros(num_slots, np.int64)  # Each slot's row is up to date with this many tokens.
        self._num_skipped = np.zeros(num_slots, np.int64)  # The window has left this many of those out of the row.
        self._branch_rows: defaultdict[int, list[int]] = defaultdict(list)  # The keys are slots.

    def read(self, request: DraftRequest) -> Contexts:
        """Write the tokens that each draft is to follow into a row of the cache. The model does not run them yet."""
        self._adopt_branches(request.batch)
        indices = np.arange(len(request.slots))
        rows = request.slots + self._num_branch_rows
        if request.assumed is None:
            return Contexts(indices, rows, self._read_slots(request.batch, request.slots))

        unique_slots, slot_indices = np.unique(request.slots, return_inverse=True)
        lengths = self._read_slots(request.batch, unique_slots)[slot_indices]
        self._fork_repeated_slots(request.slots.tolist(), rows, lengths)

        assumed_tokens = list(request.assumed)
        for index in (rows == NO_ROW).nonzero()[0]:
            assumed_tokens[index] = []
        assumed = Spans.of_lists(rows, lengths, assumed_tokens)
        self.cache.write(assumed)
        return Contexts(indices, rows, lengths + assumed.counts)

    def keep_draft_kv(self, contexts: Contexts, drafts: Drafts) -> None:
        """Record that the cache holds the KV of each chain's tokens, except the last token, which was never run."""
        num_run = np.maximum(drafts.counts[contexts.indices] - 1, 0)
        was_run = np.arange(drafts.width) < num_run[:, None]
        tokens = self.to_draft_ids(drafts.tokens[contexts.indices][was_run])
        self.cache.write(Spans(contexts.rows, contexts.lengths, num_run, tokens))
        self.cache.num_computed[contexts.rows] = contexts.lengths + num_run

    def release(self, batch: PersistentBatch, slot: int) -> None:
        """Offer a request's blocks to the prefix cache, and free its rows."""
        row = self._num_branch_rows + slot
        if batch.rows[slot].shares_prefix:
            self.cache.publish(row, batch.rows[slot].cache_key)

        self.cache.free(row)
        for branch_row in self._branch_rows.pop(slot, ()):
            self.cache.free(branch_row)

    # The sequences of a model with other token ids override the next three methods.

    def rewind(self, slots: Array, lengths: Array) -> None:
        """Note that these requests' tokens must be read again from these lengths on."""
        num_skipped = self._num_skipped[slots]
        is_before_window = (num_skipped > 0) & (lengths <= NUM_SINK_TOKENS + num_skipped)
        self._num_read[slots] = np.where(is_before_window, 0, np.minimum(self._num_read[slots], lengths))

    def to_draft_ids(self, tokens: Array) -> Array:
        """Turn draft tokens, which have the target's ids, into the draft model's ids."""
        return tokens

    def _new_tokens(self, batch: PersistentBatch, slots: Array, starts: Array) -> Spans:
        """Return the requests' tokens from `starts` on, with the draft model's ids and positions."""
        num_tokens = batch.num_tokens[slots]
        num_skipped = self._num_skipped[slots]
        if not num_skipped.any():
            return batch.tokens.read(slots, starts, num_tokens - starts)

        # A request is read either from its beginning, or from a token in its window. The draft model's positions are
        # the request's, less the skipped tokens that lie between the first block and the window.
        own_starts = np.maximum(starts - num_skipped, 0)
        counts = num_tokens - num_skipped - own_starts
        spans, offsets = flat_index(counts)
        positions = own_starts[spans] + offsets
        positions += np.where(positions < NUM_SINK_TOKENS, 0, num_skipped[spans])
        return Spans(slots, own_starts, counts, batch.tokens.data[slots[spans], positions])

    def _move_windows(self, batch: PersistentBatch, slots: Array) -> None:
        """Empty the row of each request whose window has jumped. The prefix cache may have the new window."""
        num_skipped = num_skipped_tokens(self._window, batch.num_tokens[slots])
        for slot in slots[num_skipped != self._num_skipped[slots]].tolist():
            self.cache.free(self._num_branch_rows + slot)
            self._num_read[slot] = 0
        self._num_skipped[slots] = num_skipped

    def _read_slots(self, batch: PersistentBatch, slots: Array) -> Array:
        """Append each request's new tokens to its slot's row, and return the rows' lengths."""
        if self._window:
            self._move_windows(batch, slots)
        new_tokens = self._new_tokens(batch, slots, self._num_read[slots])
        rows = slots + self._num_branch_rows
        self.cache.write(Spans(rows, new_tokens.starts, new_tokens.counts, new_tokens.values))
        self._num_read[slots] = batch.num_tokens[slots]
        return new_tokens.starts + new_tokens.counts

    def _fork_repeated_slots(self, slots: list[int], rows: Array, lengths: Array) -> None:
        """Replace the entry of `rows` for each repeat of a slot with a copy of the slot's row, or with `NO_ROW`."""
        free_rows = list(range(self._num_branch_rows))
        seen_slots: set[int] = set()
        for index, slot in enumerate(slots):
            if slot not in seen_slots:
                seen_slots.add(slot)
                continue

            copies = None
            if free_rows:
                copies = self.cache.fork(rows[index], free_rows[-1], lengths[index])
            if copies is None:
                rows[index] = NO_ROW
                continue

            self._runner.copy_blocks(copies)
            branch_row = free_rows.pop()
            self._branch_rows[slot].append(branch_row)
            rows[index] = branch_row

    def _adopt_branches(self, batch: PersistentBatch) -> None:
        """Of each request's rows, keep the row whose KV agrees longest with the tokens that the target chose."""
        cache = self.cache
        while self._branch_rows:
            slot, branch_rows = self._branch_rows.popitem()
            slot_row = self._num_branch_rows + slot
            start = self._num_read[slot]
            target_tokens = batch.tokens.data[slot, start : batch.num_tokens[slot]].tolist()
            own_start = max(0, start - self._num_skipped[slot])

            num_agreed: dict[int, int] = {}
            for row in (slot_row, *branch_rows):
                computed_tokens = cache.tokens.data[row, own_start : cache.num_computed[row]].tolist()
                num_agreed[row] = shared_length(target_tokens, computed_tokens)
            best_row = max(num_agreed, key=num_agreed.__getitem__)

            cache.swap(slot_row, best_row)
            for row in branch_rows:
                cache.free(row)
