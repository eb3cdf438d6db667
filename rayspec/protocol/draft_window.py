"""The part of a long request that a draft model reads.

The model reads a request's first block, and then its latest tokens as if nothing lay between. The first block stays
because attention rests on a sequence's first tokens (StreamingLLM, arXiv 2309.17453).

The window does not slide, since a token's KV holds only for its own position. Once the window is full, it jumps ahead
by three quarters of its size, and the model prefills the quarter that is left. Where the window lies depends only on a
request's length, so requests with a common prefix can share the window's blocks.
"""

from typing import Any

import numpy as np

from rayspec.protocol.sizes import BLOCK_SIZE

NUM_SINK_TOKENS = BLOCK_SIZE
MIN_DRAFT_WINDOW = 8 * BLOCK_SIZE


def num_skipped_tokens(window: int, num_tokens: Any) -> Any:
    """Return how many of a request's tokens, after the first block, a draft model does not read.

    A window of 0 has no limit. `num_tokens` is a number or an array.
    """
    if window == 0:
        return 0 * num_tokens

    jump = 3 * window // 4
    num_jumps = np.maximum(num_tokens - window + jump - 1, 0) // jump
    return num_jumps * jump
