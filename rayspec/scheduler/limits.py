"""The fixed sizes and switches of one replica's scheduler."""

from dataclasses import dataclass

from rayspec.kv_cache.full_attention import FullAttentionCache
from rayspec.kv_cache.group import CacheGroup
from rayspec.kv_cache.recurrent import RecurrentCache
from rayspec.kv_cache.sliding_window import SlidingWindowCache
from rayspec.protocol import ProposerSpec

_MAX_PAUSED_REQUESTS = 512


@dataclass(slots=True, frozen=True)
class Limits:
    """The scheduler's configuration, once the models are known and their caches are sized."""

    blocks: int  # The number of blocks in each model's KV cache.
    max_positions: int  # The target's context length.
    draft_positions: int = 0  # The draft model can draft after this many tokens. It is zero if there is no such model.
    max_running: int = 64  # The most requests in one step.
    prompt_chunk: int = 256  # The most prompt tokens in one step.
    prefix_cache: bool = True
    proposer: ProposerSpec | None = None  # The proposer that runs the draft model.
    predictor: str | None = None  # The model whose hidden state a trained length head reads: "target" or "draft".
    ageing: float = 2.0  # A request's predicted length is lowered by this many tokens for each second that it waits.
    # Whether `speculation.tree: auto` may choose trees. A GPU would stall for the host after each pass of a tree.
    tries_trees: bool = False
    max_pause: float = 10.0  # A stream may be paused for other requests for at most this many seconds.
    draft_window: int = 0  # See `ModelPlan.window`.

    swap_blocks: int = 0  # The number of blocks that fit in host memory.
    least_swap: float = 0  # A preempted request with fewer tokens than this is quicker to compute again than to swap.
    block_bytes: int = 0  # The size of one block, over all the ranks.

    hybrid_blocks: int = 0  # The number of the target's window blocks or state slots, if it has a pool of either.
    window: int = 0  # The length of the sliding window, or zero if the hybrid blocks are state slots.
    state_blocks: int = 0  # One request's recurrent state takes as much memory as this many blocks.

    @property
    def num_slots(self) -> int:
        """The most requests that can run or be paused at one time. A worker has a slot for each block."""
        return min(self.blocks, self.max_running + _MAX_PAUSED_REQUESTS)

    def cache_group(self) -> CacheGroup:
        """Build the kind of cache that the target needs."""
        if not self.hybrid_blocks:
            return FullAttentionCache(self.blocks, self.num_slots)
        if self.window:
            return SlidingWindowCache(
                self.blocks, self.num_slots, self.hybrid_blocks, window=self.window, chunk=self.prompt_chunk
            )
        return RecurrentCache(self.blocks, self.num_slots, self.hybrid_blocks)
