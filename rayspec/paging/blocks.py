"""One model's KV blocks, and the prefix cache over them."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from rayspec.protocol import BLOCK_SIZE, blocks_for


@dataclass(slots=True)
class Lane:
    """One request's place in one model's cache."""

    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # leading committed tokens whose KV is in the blocks
    published: int = 0  # leading blocks that the prefix cache has been offered


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))  # a stack, so that few pages are ever touched
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unheld, oldest first
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def room(self, lane: Lane) -> int:
        """The tokens that the lane could hold without taking from another."""
        return (len(lane.blocks) + self.free) * BLOCK_SIZE

    def grow(self, lane: Lane, tokens: int) -> bool:
        """Make the lane hold `tokens`, or change nothing and return False."""
        missing = blocks_for(tokens) - len(lane.blocks)
        if missing > 0 and missing > self.free:
            return False
        for _ in range(missing):
            lane.blocks.append(self._take())
        return True

    def shrink(self, lane: Lane, tokens: int) -> None:
        """Release the blocks beyond `tokens`, last first, so that a prefix outlives its continuations."""
        for _ in range(len(lane.blocks) - blocks_for(tokens)):
            block = lane.blocks.pop()
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._hashes:
                    self._evictable[block] = None
                else:
                    self._blank.append(block)

    def release(self, lane: Lane) -> None:
        self.shrink(lane, 0)
        lane.computed = lane.published = 0

    def reuse(self, lane: Lane, hashes: Iterable[bytes]) -> None:
        """Start an empty lane with the longest cached prefix."""
        for digest in hashes:
            block = self._by_hash.get(digest)
            if block is None:
                break
            self._evictable.pop(block, None)
            self._holders[block] += 1
            lane.blocks.append(block)
        lane.published = len(lane.blocks)
        lane.computed = lane.published * BLOCK_SIZE

    def publish(self, lane: Lane, hashes: list[bytes]) -> None:
        """Offer the lane's full, computed blocks to other requests."""
        for index in range(lane.published, lane.computed // BLOCK_SIZE):
            if hashes[index] not in self._by_hash:
                self._by_hash[hashes[index]] = lane.blocks[index]
                self._hashes[lane.blocks[index]] = hashes[index]
            lane.published = index + 1

    def forget_prefixes(self) -> None:
        self._blank += self._evictable
        self._evictable, self._by_hash, self._hashes = OrderedDict(), {}, {}

    def _take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._by_hash[self._hashes.pop(block)]
        self._holders[block] = 1
        return block
