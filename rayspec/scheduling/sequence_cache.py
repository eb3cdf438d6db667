"""KV blocks for callers who schedule for themselves."""

from collections import OrderedDict
from collections.abc import Sequence

from rayspec.errors import RequestError
from rayspec.protocol import BLOCK_SIZE, Segment, TokenSequence, blocks_for, shared_length
from rayspec.scheduling.blocks import BlockPool, Lane


class SequenceCache:
    """Remembers what each sequence last ran, so that only the rest is run. The longest unused is evicted."""

    def __init__(self, blocks: int) -> None:
        self._pool = BlockPool(blocks)
        self._held: OrderedDict[str, tuple[Lane, list[int]]] = OrderedDict()

    def place(self, sequences: Sequence[TokenSequence], runs: list[list[int]], sizes: list[int]) -> list[Segment]:
        """The segments that bring each sequence's cache up to its run, in blocks for `size` tokens."""
        if sum(map(blocks_for, sizes)) > self._pool.size:
            raise RequestError(
                f"These sequences do not fit in a cache of {self._pool.size * BLOCK_SIZE} tokens together. "
                "Send fewer in a call, or raise target.kv_cache_tokens."
            )
        held = [self._held.pop(each.id, (Lane(), [])) for each in sequences]
        for (lane, _), size in zip(held, sizes, strict=True):
            self._pool.shrink(lane, size)
        segments = []
        for each, (lane, cached), run, size in zip(sequences, held, runs, sizes, strict=True):
            while not self._pool.grow(lane, size):
                self._pool.release(self._held.popitem(last=False)[1][0])
            start = min(shared_length(cached, run), len(each.tokens) - 1)
            segments.append(Segment(run[start:], start, list(lane.blocks)))
            self._held[each.id] = lane, list(run)
        return segments
