"""KV blocks for callers who schedule for themselves."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rayspec.errors import RequestError
from rayspec.paging.blocks import BlockPool, Lane
from rayspec.protocol import BLOCK_SIZE, Segment, blocks_for, shared_length


@dataclass(slots=True, frozen=True)
class Need:
    sequence: str
    tokens: list[int]
    room: int  # tokens that its blocks must hold
    outputs: int = 1  # last tokens that must run even if they are cached


class SequenceCache:
    """Remembers what each sequence last ran, so that only the rest is run. The longest unused is evicted."""

    def __init__(self, blocks: int) -> None:
        self._pool = BlockPool(blocks)
        self._held: OrderedDict[str, tuple[Lane, list[int]]] = OrderedDict()

    @contextlib.contextmanager
    def placed(self, needs: Sequence[Need]) -> Iterator[list[Segment]]:
        """Gives the segments that bring each sequence's cache up to its tokens. Run them inside the block.

        Their tokens count as cached only once the block ends without an error.
        """
        if sum(blocks_for(need.room) for need in needs) > self._pool.size:
            raise RequestError(
                f"These sequences do not fit in a cache of {self._pool.size * BLOCK_SIZE} tokens together. "
                "Send fewer in a call, or raise target.kv_cache_tokens."
            )
        held = [self._held.pop(need.sequence, (Lane(), [])) for need in needs]
        for (lane, _), need in zip(held, needs, strict=True):
            self._pool.shrink(lane, need.room)
        segments, written = [], []
        for (lane, cached), need in zip(held, needs, strict=True):
            while not self._pool.grow(lane, need.room):
                self._pool.release(self._held.popitem(last=False)[1][0])
            start = min(shared_length(cached, need.tokens), len(need.tokens) - need.outputs)
            segments.append(Segment(need.tokens[start:], start, list(lane.blocks)))
            written.append(need.tokens[:start])
            self._held[need.sequence] = lane, written[-1]
        yield segments
        for tokens, segment in zip(written, segments, strict=True):
            tokens += segment.tokens  # if a later call has placed the sequence again, this list is no longer held
