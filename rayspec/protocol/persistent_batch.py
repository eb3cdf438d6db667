"""A worker's copy of the scheduler's request table."""

import math

import numpy as np

from rayspec.protocol.arrays import Array, RowTable
from rayspec.protocol.forward import ForwardBatch
from rayspec.protocol.sizes import blocks_for
from rayspec.protocol.steps import NewRequest, TableUpdate


class PersistentBatch:
    """The requests that a worker holds from step to step, as arrays indexed by slot."""

    def __init__(self, num_slots: int) -> None:
        self.rows: dict[int, NewRequest] = {}
        self.tokens = RowTable()
        self.block_tables = RowTable()
        self.hybrid_tables: RowTable | None = None  # if the target has pages
        self.num_tokens = np.zeros(num_slots, np.int64)
        self.num_computed = np.zeros(num_slots, np.int64)
        self.prompt_length = np.zeros(num_slots, np.int64)
        self.max_length = np.zeros(num_slots, np.int64)
        self.adapters = np.zeros(num_slots, np.int32)
        self.has_siblings = np.zeros(num_slots, bool)
        self.finished = np.zeros(num_slots, bool)  # so that the steps already on their way skip it
        self.seeds = np.zeros(num_slots, np.uint64)
        self.truncation = np.zeros((num_slots, 4))  # temperature, top-k, top-p and the logarithm of min-p
        self.needs_host = np.zeros(num_slots, bool)
        self.needs_history = np.zeros(num_slots, bool)
        self.wants_logprobs = np.zeros(num_slots, bool)
        self.wants_processed = np.zeros(num_slots, bool)  # see `Sampling.processed_logprobs`
        self.scores_prompt = np.zeros(num_slots, bool)
        self._is_stop: Array = np.zeros((0, 1), bool)  # [slot, token id]; the last column stands for all higher ids

    def apply(self, update: TableUpdate) -> None:
        for slot in update.freed:
            del self.rows[slot]
        if spans := update.tokens:
            self.tokens.write(spans)
            self.num_tokens[spans.rows] = spans.starts + spans.counts
            self.num_computed[spans.rows] = np.minimum(self.num_computed[spans.rows], spans.starts)
            self.finished[spans.rows] = False
        if update.blocks:
            self.block_tables.write(update.blocks)
        if update.hybrid_blocks:
            self.hybrid_tables = self.hybrid_tables or RowTable()
            self.hybrid_tables.write(update.hybrid_blocks)
        for row in update.added:
            self._add(row)

    def history(self, slot: int) -> Array:
        """A view of the request's tokens."""
        return self.tokens.data[slot, : self.num_tokens[slot]]

    def is_stop(self, slots: Array, tokens: Array) -> Array:
        """Whether each token ends its request. The two arrays must broadcast."""
        return self._is_stop[slots, np.minimum(tokens, self._is_stop.shape[1] - 1)]

    def forward_batch(self, slots: Array, starts: Array, counts: Array) -> ForwardBatch:
        """Build the inputs of a forward pass over these spans of the requests' tokens, in the target's blocks."""
        width, tokens = blocks_for((starts + counts).max()), self.tokens.read(slots, starts, counts).values
        inputs = ForwardBatch(tokens, starts, counts, self.block_tables.data[slots, :width])
        if self.hybrid_tables:
            self.hybrid_tables.reserve(slots.max() + 1, 0)
            # The last token runs again if it gives none, and all after it are drafts.
            inputs.hybrid_tables, inputs.settled = self.hybrid_tables.data[slots, :width], self.num_tokens[slots] - 1
        if (adapters := self.adapters[slots]).any():
            inputs.adapters = adapters
        return inputs

    def _add(self, row: NewRequest) -> None:
        slot, sampling = row.slot, row.sampling
        self.rows[slot], self.adapters[slot] = row, row.adapter
        self.num_computed[slot], self.max_length[slot] = row.num_computed, row.max_length
        self.prompt_length[slot], self.seeds[slot] = sampling.prompt_length, sampling.seed % 2**64
        log_min_p = math.log(sampling.min_p) if sampling.min_p else -math.inf
        self.truncation[slot] = sampling.temperature, sampling.top_k, sampling.top_p, log_min_p
        self.needs_host[slot], self.scores_prompt[slot] = sampling.needs_host, row.scores_prompt
        self.needs_history[slot], self.wants_logprobs[slot] = sampling.needs_history, sampling.logprobs is not None
        self.wants_processed[slot], self.has_siblings[slot] = sampling.processed_logprobs, row.has_siblings
        self._set_stops(slot, np.array(sampling.stop_token_ids, np.int64))

    def _set_stops(self, slot: int, stops: Array) -> None:
        slots, width = self._is_stop.shape
        more_slots, more_ids = (slot + 1) * (slot >= slots), max(0, stops.max(initial=-1) + 2 - width)
        if more_slots or more_ids:
            self._is_stop = np.pad(self._is_stop, ((0, more_slots), (0, more_ids)))
        self._is_stop[slot] = False
        self._is_stop[slot, stops] = True
