"""Works out what a worker's copy of the request table lacks."""

import numpy as np

from rayspec.kv_cache.group import CacheGroup
from rayspec.protocol import Array, NewRequest, RowTable, Spans, TableUpdate
from rayspec.scheduler.table import RequestTable


class Mirror:
    """Tracks how much of the request table one worker holds, or will once it has run the steps in flight."""

    def __init__(self, table: RequestTable, cache: CacheGroup) -> None:
        self._table, self._cache = table, cache
        self.serial = np.zeros_like(table.serial)
        self.num_tokens = np.zeros_like(table.serial)
        self.num_blocks = np.zeros_like(table.serial)
        self.num_hybrid_blocks = np.zeros_like(table.serial)

    def reset(self) -> None:
        """Start again for a worker that holds nothing. It will get every row as new."""
        self.serial[:] = 0

    def update(self, slots: Array) -> TableUpdate:
        """Return the differences to send with a step that runs these slots, and count them as sent."""
        table, update = self._table, TableUpdate()
        freed = ((self.serial != table.serial) & (self.serial > 0)).nonzero()[0]
        self.serial[freed], update.freed = 0, freed.tolist()
        for slot in dict.fromkeys(slots[self.serial[slots] == 0].tolist()):
            self.serial[slot] = table.serial[slot]
            self.num_tokens[slot] = self.num_blocks[slot] = self.num_hybrid_blocks[slot] = 0
            update.added.append(self._new_row(slot))
        update.tokens = self._missing(table.tokens, self.num_tokens, table.num_tokens)
        update.blocks = self._missing(self._cache.block_tables, self.num_blocks, self._cache.num_blocks)
        update.hybrid_blocks = self._missing(
            self._cache.hybrid_tables, self.num_hybrid_blocks, self._cache.num_hybrid_blocks
        )
        return update

    def _missing(self, values: RowTable, sent: Array, lengths: Array) -> Spans | None:
        rows = ((sent < lengths) & (self.serial > 0)).nonzero()[0]
        if not len(rows):
            return None
        starts, sent[rows] = sent[rows], lengths[rows]
        return values.read(rows, starts, lengths[rows] - starts)

    def _new_row(self, slot: int) -> NewRequest:
        request = self._table.requests[slot]
        source = request.source
        return NewRequest(
            slot=slot,
            sampling=source.sampling,
            max_length=request.max_length,
            num_computed=int(self._table.num_cached[slot]),
            cache_key=source.cache_key,
            shares_prefix=request.shares_prefix,
            scores_prompt=request.prompt_logprobs is not None,
            adapter=source.adapter,
            has_siblings=bool(source.group),
            caller=source.caller,
            history_key=source.history_key,
            history_is_temporary=bool(source.unnamed_call),
        )
