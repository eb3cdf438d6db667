"""Lengths that both sides of the wire must agree on."""

BLOCK_SIZE = 16  # KV slots a block


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def shared_length(one: list[int], other: list[int]) -> int:
    """The length of the common prefix."""
    length = min(len(one), len(other))
    if one[:length] == other[:length]:
        return length
    return next(index for index in range(length) if one[index] != other[index])


def padded_value_width(head_size: int) -> int:
    """Cached values are padded to whole vector tiles."""
    return head_size + -head_size % 32


def slots_of(block_table: list[int], start: int, count: int) -> list[int]:
    """Where these positions are in the cache. Position -1 stands in for 0."""
    return [
        block_table[max(0, p) // BLOCK_SIZE] * BLOCK_SIZE + max(0, p) % BLOCK_SIZE for p in range(start, start + count)
    ]
