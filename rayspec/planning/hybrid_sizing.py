"""Divides a hybrid model's cache between full-attention blocks, and window blocks or state slots.

"Hybrid blocks" means whichever of the last two the model has.
"""

import dataclasses
import math

from rayspec.config.settings import Config
from rayspec.errors import ConfigError
from rayspec.kv_cache.recurrent import RecurrentCache
from rayspec.kv_cache.sliding_window import window_quota
from rayspec.models.specs.plan import LEAST_STATES, HybridCachePlan, ModelPlan
from rayspec.planning.reward import rolls_back_whole_steps, target_judges_steps
from rayspec.protocol import blocks_for
from rayspec.scheduler.limits import Limits

# For each running request, this many requests have hybrid blocks. The others are paused, or in the prefix cache.
_RESIDENT_PER_RUNNING_REQUEST = 2


def plan_hybrid_cache(config: Config, target: ModelPlan) -> HybridCachePlan | None:
    """Plan the target's hybrid blocks, or return None if all of its layers use the full-attention block table."""
    num_resident_requests = _RESIDENT_PER_RUNNING_REQUEST * config.scheduler.max_running
    if target.spec.recurrent:
        return _plan_state_slots(config, target, num_resident_requests)
    return _plan_window_blocks(config, target, num_resident_requests)


def with_hybrid_blocks(limits: Limits, target: ModelPlan) -> Limits:
    """Add the hybrid blocks that go with `limits.blocks` full-attention blocks to a replica's limits."""
    num_hybrid_blocks = target.hybrid_blocks_for(limits.blocks)
    if not target.spec.recurrent:
        return dataclasses.replace(limits, hybrid_blocks=num_hybrid_blocks, window=target.spec.window)

    # In swap space, a recurrent state takes the room of this many tokens' KV.
    tokens_per_state = math.ceil(target.state_bytes(0) / target.kv_bytes_per_token(0))
    return dataclasses.replace(
        limits,
        hybrid_blocks=num_hybrid_blocks,
        state_blocks=blocks_for(tokens_per_state),
        max_running=min(limits.max_running, num_hybrid_blocks),
        tries_trees=False,
    )


def _plan_state_slots(config: Config, target: ModelPlan, num_resident_requests: int) -> HybridCachePlan:
    """Give the state slots at most as much memory as the full-attention blocks."""
    _require_short_chains(config, target.spec.source)
    return HybridCachePlan(
        least=LEAST_STATES,
        most=num_resident_requests + 2,
        per_block=target.kv_block_bytes(0) / target.state_bytes(0),
    )


def _plan_window_blocks(config: Config, target: ModelPlan, num_resident_requests: int) -> HybridCachePlan | None:
    """Plan one window block for every two full-attention blocks, or one for each if the user set the cache's size."""
    spec = target.spec
    if not spec.window or spec.fallback:
        return None
    if rolls_back_whole_steps(config):
        # A reasoning step can be longer than any request's quota of window blocks.
        return None

    requested_tokens = config.target.kv_cache_tokens
    max_context_len = target.max_positions
    window_blocks_per_block = 1 / 2
    if requested_tokens:
        max_context_len = min(max_context_len, requested_tokens)
        window_blocks_per_block = 1

    blocks_per_request = window_quota(spec.window)
    if 2 * blocks_per_request > blocks_for(max_context_len):
        # A window of more than half the context saves too little.
        return None

    blocks_per_chunk = blocks_for(config.scheduler.chunk_on(target.device))
    return HybridCachePlan(
        least=blocks_per_request + blocks_per_chunk,
        most=num_resident_requests * blocks_per_request + blocks_per_chunk,
        per_block=window_blocks_per_block,
    )


def _require_short_chains(config: Config, source: str) -> None:
    """Refuse the settings under which a recurrent layer would have to take back more than a short chain of tokens."""
    max_length = RecurrentCache.max_lookahead
    if config.speculation.tree is True:
        setting = "speculation.tree=true"
    elif (config.speculation.length or 0) > max_length:
        setting = f"a speculation.length over {max_length}"
    elif target_judges_steps(config):
        setting = "reward.model=target"
    else:
        return
    raise ConfigError(
        f"{source} has recurrent layers, which can take back only a chain of up to {max_length} tokens. "
        f"Remove {setting}."
    )
