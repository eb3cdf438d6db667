"""Lengths that both sides of the wire must agree on."""

from typing import Any

import numpy as np

MAX_ADAPTERS = 256  # that an engine holds at one time
MAX_ADAPTER_RANK = 256
BLOCK_SIZE = 16  # KV slots a block
CONVOLUTION_WIDTH = 4  # in a recurrent layer
RECENT_ROWS = 24  # that a recurrent layer keeps of each sequence
MAX_UNSETTLED = RECENT_ROWS - (CONVOLUTION_WIDTH - 1)  # the positions by which it can be rolled back


def blocks_for(tokens: Any) -> Any:
    """The blocks that hold this many tokens. It takes a number or an array."""
    return -(-tokens // BLOCK_SIZE)


def first_block_in(window: int, position: Any) -> Any:
    """The first block that a token at this position attends to. It takes a number or an array."""
    return np.maximum(position + 1 - window, 0) // BLOCK_SIZE


def shared_length(one: list[int], other: list[int]) -> int:
    """The length of the common prefix."""
    length = min(len(one), len(other))
    if one[:length] == other[:length]:
        return length
    return next(index for index in range(length) if one[index] != other[index])


def padded_value_width(head_size: int) -> int:
    """The width of a cached value: the head size, padded to whole vector tiles."""
    return head_size + -head_size % 32
