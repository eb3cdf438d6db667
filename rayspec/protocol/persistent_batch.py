"""A worker's copy of the scheduler's request table."""

import math

import numpy as np

from rayspec.protocol.arrays import Array, RowTable, Spans
from rayspec.protocol.forward import ForwardBatch
from rayspec.protocol.sizes import blocks_for
from rayspec.protocol.steps import NewRequest, TableUpdate


class PersistentBatch:
    """The requests that a worker keeps from step to step. Every array and table is indexed by a request's slot."""

    def __init__(self, num_slots: int) -> None:
        # Each request as the coordinator sent it.
        self.rows: dict[int, NewRequest] = {}

        # The prompt and the answer. During a round, the draft tokens lie behind them.
        self.tokens = RowTable()
        # The target's full-attention blocks.
        self.block_tables = RowTable()
        # The target's window blocks or state slots, if the target has such layers.
        self.hybrid_tables: RowTable | None = None

        # The number of tokens in the prompt and the answer so far.
        self.num_tokens = np.zeros(num_slots, np.int64)
        # The number of leading tokens whose KV is in the target's cache.
        self.num_computed = np.zeros(num_slots, np.int64)
        # Whether the request has ended. The steps that were sent before the coordinator knew that skip the request.
        self.finished = np.zeros(num_slots, bool)

        # These arrays copy fields of `NewRequest` and of `Sampling`, so that a step needs no loop over its requests.
        self.prompt_length = np.zeros(num_slots, np.int64)
        self.max_length = np.zeros(num_slots, np.int64)
        self.adapters = np.zeros(num_slots, np.int32)
        self.has_siblings = np.zeros(num_slots, bool)
        self.scores_prompt = np.zeros(num_slots, bool)
        self.seeds = np.zeros(num_slots, np.uint64)
        self.needs_host = np.zeros(num_slots, bool)
        self.needs_history = np.zeros(num_slots, bool)
        self.wants_logprobs = np.zeros(num_slots, bool)
        self.wants_processed_logprobs = np.zeros(num_slots, bool)

        # [slots, 4] The temperature, top-k, top-p and the logarithm of min-p.
        self.sampling_params = np.zeros((num_slots, 4))
        # [slots, token ids] Whether a token ends the request. The last column is false, and stands for all higher ids.
        self._is_stop: Array = np.zeros((0, 1), bool)

    def apply(self, update: TableUpdate) -> None:
        """Apply the changes that the scheduler has made to its own table."""
        for slot in update.freed:
            del self.rows[slot]

        if update.tokens is not None:
            self._write_tokens(update.tokens)
        if update.blocks is not None:
            self.block_tables.write(update.blocks)
        if update.hybrid_blocks is not None:
            if self.hybrid_tables is None:
                self.hybrid_tables = RowTable()
            self.hybrid_tables.write(update.hybrid_blocks)

        for request in update.added:
            self._add_request(request)

    def history(self, slot: int) -> Array:
        """Return a view of a request's prompt and answer."""
        return self.tokens.data[slot, : self.num_tokens[slot]]

    def is_stop(self, slots: Array, tokens: Array) -> Array:
        """Return whether each token ends the request in its slot. The two arrays must broadcast."""
        last_column = self._is_stop.shape[1] - 1
        return self._is_stop[slots, np.minimum(tokens, last_column)]

    def forward_batch(self, slots: Array, starts: Array, counts: Array) -> ForwardBatch:
        """Build the inputs of a forward pass over these spans of the requests' tokens, in the target's blocks."""
        num_blocks = blocks_for((starts + counts).max())
        inputs = ForwardBatch(
            token_ids=self.tokens.read(slots, starts, counts).values,
            starts=starts,
            counts=counts,
            block_tables=self.block_tables.data[slots, :num_blocks],
        )

        if self.hybrid_tables is not None:
            self.hybrid_tables.reserve(rows=slots.max() + 1, width=0)
            inputs.hybrid_tables = self.hybrid_tables.data[slots, :num_blocks]
            # A recurrent state stays before the request's last token. That token runs again if no token is sampled
            # after it, and the tokens behind it are drafts.
            inputs.settled = self.num_tokens[slots] - 1

        adapters = self.adapters[slots]
        if adapters.any():
            inputs.adapters = adapters
        return inputs

    def _write_tokens(self, spans: Spans) -> None:
        """Replace each request's tokens from its span's start on. The KV of the replaced tokens no longer counts."""
        slots = spans.rows
        self.tokens.write(spans)
        self.num_tokens[slots] = spans.starts + spans.counts
        self.num_computed[slots] = np.minimum(self.num_computed[slots], spans.starts)
        self.finished[slots] = False

    def _add_request(self, request: NewRequest) -> None:
        slot = request.slot
        self.rows[slot] = request
        self.num_computed[slot] = request.num_computed
        self.max_length[slot] = request.max_length
        self.adapters[slot] = request.adapter
        self.has_siblings[slot] = request.has_siblings
        self.scores_prompt[slot] = request.scores_prompt

        sampling = request.sampling
        self.prompt_length[slot] = sampling.prompt_length
        self.seeds[slot] = sampling.seed % 2**64
        self.needs_host[slot] = sampling.needs_host
        self.needs_history[slot] = sampling.needs_history
        self.wants_logprobs[slot] = sampling.logprobs is not None
        self.wants_processed_logprobs[slot] = sampling.processed_logprobs

        log_min_p = math.log(sampling.min_p) if sampling.min_p else -math.inf
        self.sampling_params[slot] = (sampling.temperature, sampling.top_k, sampling.top_p, log_min_p)
        self._set_stop_tokens(slot, np.array(sampling.stop_token_ids, np.int64))

    def _set_stop_tokens(self, slot: int, stop_tokens: Array) -> None:
        num_rows, num_columns = self._is_stop.shape

        extra_rows = 0
        if slot >= num_rows:
            extra_rows = slot + 1  # This at least doubles the rows, so that growing is rare.
        needed_columns = stop_tokens.max(initial=-1) + 2  # The last column must lie beyond every stop token.
        extra_columns = max(0, needed_columns - num_columns)
        if extra_rows or extra_columns:
            self._is_stop = np.pad(self._is_stop, ((0, extra_rows), (0, extra_columns)))

        self._is_stop[slot] = False
        self._is_stop[slot, stop_tokens] = True
