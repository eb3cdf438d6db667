"""Works out which of each request's own tokens a step runs."""

from dataclasses import dataclass

import numpy as np

from rayspec.protocol import Array, PersistentBatch, Step


@dataclass(slots=True)
class ScheduledTokens:
    """Where each request of a step stands before the round, and which of its tokens the target's pass runs.

    The coordinator may send a step before it has the previous step's output, so only the worker knows these numbers.
    Each array has one entry for each request of the step.
    """

    slots: Array  # The request's slot in the worker's table.
    num_tokens: Array  # The length of the prompt and the answer so far.
    num_computed: Array  # The number of leading tokens whose KV is in the target's cache.
    chunk_sizes: Array  # The number of the request's own tokens to run. A decoding request runs only its last token.
    is_sampling: Array  # Whether the chunk reaches the request's last token, so that the request can get new tokens.
    max_draft_tokens: Array  # The most draft tokens that fit in the length limit, with the target's token after them.
    num_rows: int  # The sum of the chunks' sizes.

    @classmethod
    def of(cls, batch: PersistentBatch, step: Step) -> "ScheduledTokens":
        slots = step.slots
        num_tokens = batch.num_tokens[slots]
        num_computed = batch.num_computed[slots]
        is_finished = batch.finished[slots]

        chunk_sizes = np.minimum(step.chunks, num_tokens - num_computed)
        chunk_sizes[is_finished] = 0
        is_sampling = ~is_finished & (num_computed + chunk_sizes == num_tokens)

        max_draft_tokens = np.maximum(batch.max_length[slots] - num_tokens - 1, 0)
        max_draft_tokens[~is_sampling] = 0

        return cls(
            slots=slots,
            num_tokens=num_tokens,
            num_computed=num_computed,
            chunk_sizes=chunk_sizes,
            is_sampling=is_sampling,
            max_draft_tokens=max_draft_tokens,
            num_rows=int(chunk_sizes.sum()),
        )
