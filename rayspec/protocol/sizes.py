"""The sizes that the coordinator and the workers must agree on."""

from typing import Any

import numpy as np

# The number of tokens whose KV one block holds.
BLOCK_SIZE = 16

# The number of LoRA adapters that an engine can hold at one time, and the highest rank that an adapter can have.
MAX_ADAPTERS = 256
MAX_ADAPTER_RANK = 256

# The width of the causal convolution in a recurrent layer.
CONVOLUTION_WIDTH = 4

# A recurrent layer keeps this many of each sequence's latest input rows, so that it can replay them.
RECENT_ROWS = 24

# A recurrent layer can be rolled back by at most this many positions. The convolution needs the other recent rows.
MAX_UNSETTLED = RECENT_ROWS - (CONVOLUTION_WIDTH - 1)

# A cached value is padded to a multiple of this width, which is a whole number of vector tiles.
_VALUE_ALIGNMENT = 32


def blocks_for(tokens: Any) -> Any:
    """Return the number of blocks that hold this many tokens. `tokens` is a number or an array."""
    return (tokens + (BLOCK_SIZE - 1)) // BLOCK_SIZE


def first_block_in(window: int, position: Any) -> Any:
    """Return the first block in the sliding window of a token at `position`, which is a number or an array."""
    first_position = np.maximum(position + 1 - window, 0)
    return first_position // BLOCK_SIZE


def shared_length(one: list[int], other: list[int]) -> int:
    """Return the length of the common prefix of two lists of tokens."""
    length = min(len(one), len(other))
    if one[:length] == other[:length]:
        return length
    return next(index for index in range(length) if one[index] != other[index])


def padded_value_width(head_size: int) -> int:
    """Return the width of one head's value in the KV cache, which is the head size with padding."""
    padding = -head_size % _VALUE_ALIGNMENT
    return head_size + padding
