"""One model's KV blocks, and the prefix cache over those blocks."""

import hashlib
from collections import OrderedDict

import numpy as np

from rayspec.protocol import BLOCK_SIZE, Array


def extend_hashes(hashes: list[bytes], salt: str, tokens: Array) -> list[bytes]:
    """Append to `hashes` a hash for each further full block of int32 tokens, and return `hashes`.

    A block's hash covers the salt and all the tokens up to the block's end.
    """
    parent_hash = hashes[-1] if hashes else _hash_of_salt(salt)

    unhashed = tokens[len(hashes) * BLOCK_SIZE :].tobytes()
    block_bytes = BLOCK_SIZE * tokens.itemsize
    for start in range(0, len(unhashed) - block_bytes + 1, block_bytes):
        parent_hash = hashlib.sha256(parent_hash + unhashed[start : start + block_bytes]).digest()
        hashes.append(parent_hash)
    return hashes


def _hash_of_salt(salt: str) -> bytes:
    return hashlib.sha256(salt.encode()).digest()


class BlockPool:
    """Hands out blocks, and counts the references to each block.

    A cached block with no reference counts as free. Such blocks are evicted in the order in which they were freed.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._ref_counts = np.zeros(size, np.int32)
        # The free blocks outside the prefix cache form a stack, so that little of the memory is ever touched.
        self._empty_blocks = list(reversed(range(size)))
        self._evictable_blocks: OrderedDict[int, None] = OrderedDict()
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty_blocks) + len(self._evictable_blocks)

    def allocate(self, num_blocks: int) -> Array:
        """Return this many free blocks, with one reference each. Cached blocks are evicted only if need be."""
        num_left_empty = max(0, len(self._empty_blocks) - num_blocks)
        blocks = self._empty_blocks[num_left_empty:]
        blocks.reverse()
        del self._empty_blocks[num_left_empty:]

        for _ in range(num_blocks - len(blocks)):
            block, _ = self._evictable_blocks.popitem(last=False)
            block_hash = self._hash_by_block.pop(block)
            del self._block_by_hash[block_hash]
            blocks.append(block)

        allocated = np.array(blocks, np.int32)
        self._ref_counts[allocated] = 1
        return allocated

    def incref(self, blocks: list[int]) -> None:
        """Add a reference to each of these blocks, which must be cached or already in use."""
        self._ref_counts[blocks] += 1
        for block in blocks:
            self._evictable_blocks.pop(block, None)

    def decref(self, blocks: Array) -> None:
        """Drop a reference to each of these blocks. A shared block may be listed more than once.

        The last block is freed first, so that a prefix stays cached for longer than its continuations.
        """
        np.subtract.at(self._ref_counts, blocks, 1)
        unreferenced = blocks[self._ref_counts[blocks] == 0]
        for block in dict.fromkeys(unreferenced[::-1].tolist()):
            if block in self._hash_by_block:
                self._evictable_blocks[block] = None
            else:
                self._empty_blocks.append(block)

    def num_in_use(self, blocks: list[int]) -> int:
        """Count those of these blocks that have a reference."""
        return int(np.count_nonzero(self._ref_counts[blocks]))

    def num_unshared(self, blocks: Array) -> int:
        """Count those of these blocks that have exactly one reference."""
        return int(np.count_nonzero(self._ref_counts[blocks] == 1))

    def is_cached(self, block_hash: bytes) -> bool:
        return block_hash in self._block_by_hash

    def find_cached_prefix(self, hashes: list[bytes]) -> list[int]:
        """Return the blocks of the leading hashes, up to the first hash that is not cached."""
        blocks = []
        for block_hash in hashes:
            block = self._block_by_hash.get(block_hash)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def publish(self, blocks: list[int], hashes: list[bytes]) -> None:
        """Enter full blocks in the prefix cache. A block or a hash that is already there is left as it is."""
        for block, block_hash in zip(blocks, hashes, strict=True):
            if block_hash not in self._block_by_hash and block not in self._hash_by_block:
                self._block_by_hash[block_hash] = block
                self._hash_by_block[block] = block_hash

    def clear_prefix_cache(self) -> None:
        self._empty_blocks.extend(self._evictable_blocks)
        self._evictable_blocks.clear()
        self._block_by_hash.clear()
        self._hash_by_block.clear()
