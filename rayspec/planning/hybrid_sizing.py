"""Divides a target's cache between blocks, for full attention, and pages, for sliding windows or recurrent state."""

import dataclasses

from rayspec.config.settings import Config
from rayspec.errors import ConfigError
from rayspec.kv_cache.recurrent import RecurrentCache
from rayspec.kv_cache.sliding_window import window_quota
from rayspec.models.specs.plan import LEAST_STATES, HybridCachePlan, ModelPlan
from rayspec.protocol import BLOCK_SIZE, blocks_for
from rayspec.scheduler.limits import Limits

_RESIDENT = 2  # requests that have pages, for each that runs: the others are paused, or in the prefix cache


def plan_hybrid_cache(config: Config, target: ModelPlan) -> HybridCachePlan | None:
    """Recurrent state gets at most as much memory as the blocks, and sliding windows a page for two blocks."""
    spec, resident = target.spec, _RESIDENT * config.scheduler.max_running
    if spec.recurrent:
        _require_short_chains(config, spec.source)
        return HybridCachePlan(
            LEAST_STATES, resident + 2, BLOCK_SIZE * target.kv_bytes_per_token(0) / target.state_bytes(0)
        )
    quota, chunk = window_quota(spec.window), blocks_for(config.scheduler.chunk_on(target.device))
    asked = config.target.kv_cache_tokens
    context = blocks_for(min(target.max_positions, asked or target.max_positions))
    # A reasoning step is judged whole, and can be longer than any quota.
    if not spec.window or spec.fallback or config.reward.on or 2 * quota > context:
        return None
    return HybridCachePlan(quota + chunk, resident * quota + chunk, 1 if asked else 1 / 2)


def with_hybrid_blocks(limits: Limits, target: ModelPlan) -> Limits:
    hybrid_blocks = target.hybrid_blocks_for(limits.blocks)
    if not target.spec.recurrent:
        return dataclasses.replace(limits, hybrid_blocks=hybrid_blocks, window=target.spec.window)
    state_blocks = blocks_for(-(-target.state_bytes(0) // target.kv_bytes_per_token(0)))
    running = min(limits.max_running, hybrid_blocks)
    return dataclasses.replace(
        limits, hybrid_blocks=hybrid_blocks, state_blocks=state_blocks, max_running=running, tries_trees=False
    )


def _require_short_chains(config: Config, source: str) -> None:
    most = RecurrentCache.max_lookahead
    refused = {
        "speculation.tree=true": config.speculation.tree is True,
        f"a speculation.length over {most}": (config.speculation.length or 0) > most,
        "reward.model=target": config.reward.model == "target",
    }
    for setting in (setting for setting, given in refused.items() if given):
        raise ConfigError(
            f"{source} has recurrent layers, which can take back only a chain of up to {most} tokens. Remove {setting}."
        )
