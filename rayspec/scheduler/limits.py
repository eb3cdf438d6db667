"""The fixed sizes and switches of one replica's scheduler."""

from dataclasses import dataclass

from rayspec.kv_cache.full_attention import FullAttentionCache
from rayspec.kv_cache.group import CacheGroup
from rayspec.kv_cache.recurrent import RecurrentCache
from rayspec.kv_cache.sliding_window import SlidingWindowCache
from rayspec.protocol import ProposerSpec

_MOST_PAUSED = 512  # requests


@dataclass(slots=True, frozen=True)
class Limits:
    blocks: int  # in each model's KV cache
    max_positions: int  # the target's context
    draft_positions: int = 0  # the draft model's context; zero if there is none
    max_running: int = 64
    prompt_chunk: int = 256  # prompt tokens in one step
    prefix_cache: bool = True
    proposer: ProposerSpec | None = None  # the one that runs the draft model
    predictor: str | None = None  # whose state a trained length head reads: the target's or the draft's
    ageing: float = 2.0  # a request's predicted length is lowered by this for each second that it waits
    tries_trees: bool = False  # under `speculation.tree: auto`; a GPU would stall for the host after each draft pass
    max_pause: float = 10.0  # the seconds for which a stream may be held back for others
    swap_blocks: int = 0  # that fit in host memory
    least_swap: float = 0  # a preempted request with fewer tokens is quicker to compute again than to swap
    block_bytes: int = 0  # over all the ranks
    hybrid_blocks: int = 0  # for the target's sliding windows or its recurrent state, if those are kept apart
    window: int = 0  # zero if the pages are for recurrent state
    state_blocks: int = 0  # that take as much memory as one request's recurrent state

    @property
    def num_slots(self) -> int:
        """The most requests that can run or be paused at one time. A worker has a slot for each block."""
        return min(self.blocks, self.max_running + _MOST_PAUSED)

    def cache_group(self) -> CacheGroup:
        if not self.hybrid_blocks:
            return FullAttentionCache(self.blocks, self.num_slots)
        if self.window:
            return SlidingWindowCache(self.blocks, self.num_slots, self.hybrid_blocks, self.window, self.prompt_chunk)
        return RecurrentCache(self.blocks, self.num_slots, self.hybrid_blocks)
