"""Works out what a worker's copy of the request table lacks."""

import numpy as np

from rayspec.kv_cache.group import CacheGroup
from rayspec.protocol import Array, NewRequest, RowTable, Spans, TableUpdate
from rayspec.scheduler.table import RequestTable


class Mirror:
    """Tracks how much of the request table one worker will hold, once the worker has run the steps in flight."""

    def __init__(self, table: RequestTable, cache: CacheGroup) -> None:
        self._table = table
        self._cache = cache
        # For each slot, the serial number of the request that the worker holds, or zero.
        self.serial = np.zeros_like(table.serial)
        # For each slot, how much of the request the worker holds.
        self.num_tokens = np.zeros_like(table.serial)
        self._num_blocks = np.zeros_like(table.serial)
        self._num_hybrid_blocks = np.zeros_like(table.serial)

    def reset(self) -> None:
        """Start again for a worker that holds nothing. The worker will get every request as a new request."""
        self.serial[:] = 0

    def forget_freed_blocks(self) -> None:
        """Note that requests have lost blocks, so that the worker is sent the blocks that take their place."""
        np.minimum(self._num_blocks, self._cache.num_blocks, out=self._num_blocks)
        np.minimum(self._num_hybrid_blocks, self._cache.num_hybrid_blocks, out=self._num_hybrid_blocks)

    def update(self, slots: Array) -> TableUpdate:
        """Return the differences to send with a step that runs these slots, and count the differences as sent."""
        table = self._table
        cache = self._cache

        is_stale = (self.serial != table.serial) & (self.serial > 0)
        freed_slots = is_stale.nonzero()[0]
        self.serial[freed_slots] = 0

        # A draft step can list a slot more than once.
        new_slots = dict.fromkeys(slots[self.serial[slots] == 0].tolist())
        new_requests = [self._add(slot) for slot in new_slots]

        return TableUpdate(
            freed=freed_slots.tolist(),
            added=new_requests,
            tokens=self._take_unsent(table.tokens, table.num_tokens, self.num_tokens),
            blocks=self._take_unsent(cache.block_tables, cache.num_blocks, self._num_blocks),
            hybrid_blocks=self._take_unsent(cache.hybrid_tables, cache.num_hybrid_blocks, self._num_hybrid_blocks),
        )

    def _take_unsent(self, values: RowTable, lengths: Array, num_sent: Array) -> Spans | None:
        """Return the ends of the rows that the worker lacks, and raise `num_sent` to the rows' `lengths`."""
        slots = ((num_sent < lengths) & (self.serial > 0)).nonzero()[0]
        if len(slots) == 0:
            return None
        starts = num_sent[slots]
        ends = lengths[slots]
        num_sent[slots] = ends
        return values.read(slots, starts, ends - starts)

    def _add(self, slot: int) -> NewRequest:
        """Start to track a request that the worker does not hold yet, and describe the request for the worker."""
        self.serial[slot] = self._table.serial[slot]
        self.num_tokens[slot] = 0
        self._num_blocks[slot] = 0
        self._num_hybrid_blocks[slot] = 0

        request = self._table.requests[slot]
        source = request.source
        return NewRequest(
            slot=slot,
            sampling=source.sampling,
            max_length=request.max_length,
            num_computed=int(self._table.num_cached[slot]),
            cache_key=source.cache_key,
            shares_prefix=request.shares_prefix,
            scores_prompt=request.unreported_prompt_logprobs is not None,
            adapter=source.adapter,
            has_siblings=bool(source.group),
            caller=source.caller,
            history_key=source.history_key,
            history_is_temporary=bool(source.unnamed_call),
        )
