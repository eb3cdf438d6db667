"""One model's KV blocks, and the prefix cache over them."""

import hashlib
import itertools
from collections import OrderedDict

import numpy as np

from rayspec.protocol import BLOCK_SIZE, Array


def extend_hashes(hashes: list[bytes], salt: str, tokens: Array) -> list[bytes]:
    """Add a hash for each further full block of int32 tokens. Each covers the salt and all tokens up to its end."""
    data, size = tokens[len(hashes) * BLOCK_SIZE :].tobytes(), BLOCK_SIZE * tokens.itemsize
    parent = hashes[-1] if hashes else hashlib.sha256(salt.encode()).digest()
    for first in range(0, len(data) - size + 1, size):
        hashes.append(parent := hashlib.sha256(parent + data[first : first + size]).digest())
    return hashes


class BlockPool:
    """Counts each block's holders. A cached block that nobody holds is free, and is evicted oldest first."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = np.zeros(size, np.int32)
        self._blank = list(reversed(range(size)))  # a stack, so that few pages are ever touched
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def take(self, count: int) -> Array:
        """Take `count` free blocks."""
        split = max(0, len(self._blank) - count)
        blocks = self._blank[split:][::-1]
        del self._blank[split:]
        for _ in range(count - len(blocks)):
            block, _ = self._evictable.popitem(last=False)
            del self._by_hash[self._hashes.pop(block)]
            blocks.append(block)
        taken = np.array(blocks, np.int32)
        self._holders[taken] = 1
        return taken

    def hold(self, blocks: list[int]) -> None:
        """Add one holder to blocks that are cached or already held."""
        self._holders[blocks] += 1
        for block in blocks:
            self._evictable.pop(block, None)

    def release(self, blocks: Array) -> None:
        """Release blocks, last first, so that a prefix outlives its continuations. A shared one may come repeatedly."""
        np.subtract.at(self._holders, blocks, 1)
        for block in dict.fromkeys(blocks[self._holders[blocks] == 0][::-1].tolist()):
            if block in self._hashes:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def find(self, hashes: list[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        return [self._by_hash[each] for each in itertools.takewhile(self._by_hash.__contains__, hashes)]

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._by_hash

    def num_held(self, blocks: list[int]) -> int:
        return int(np.count_nonzero(self._holders[blocks]))

    def num_unshared(self, blocks: Array) -> int:
        return int(np.count_nonzero(self._holders[blocks] == 1))

    def publish(self, blocks: list[int], hashes: list[bytes]) -> None:
        """Enter full blocks in the prefix cache."""
        for block, digest in zip(blocks, hashes, strict=True):
            if digest not in self._by_hash and block not in self._hashes:
                self._by_hash[digest], self._hashes[block] = block, digest

    def clear_prefix_cache(self) -> None:
        self._blank += self._evictable
        self._evictable, self._by_hash, self._hashes = OrderedDict(), {}, {}
