"""Builds a replica's scheduler and executor from the settings and from what its workers have loaded."""

import functools
import time

from tokenizers import Tokenizer

from rayspec.actors.replica.messages import Loaded
from rayspec.config.settings import Config
from rayspec.kv_cache.connector import KVConnector
from rayspec.planning.hybrid_sizing import with_hybrid_blocks
from rayspec.planning.kv_sizing import with_swap
from rayspec.planning.roofline import first_estimate
from rayspec.planning.topology import Topology
from rayspec.protocol import BLOCK_SIZE, Vocabulary
from rayspec.reward.guided import RewardGuided
from rayspec.scheduler.executors import build_executor
from rayspec.scheduler.executors.executor import AcceptanceRule, Executor


def executor_for(
    config: Config,
    topology: Topology,
    vocabulary: Vocabulary,
    loaded: Loaded,
    connector: KVConnector,
    free_host_bytes: int,
) -> Executor:
    """Build the executor. `free_host_bytes` is what each rank has for KV that is swapped out."""
    target_cost = first_estimate(topology.target)
    draft_cost = None
    draft_max_positions = 0
    draft_window = 0
    if topology.draft:
        draft_cost = first_estimate(topology.draft)
        draft_max_positions = topology.draft.max_positions
        draft_window = topology.draft.window

    limits = config.limits(
        topology.target.device,
        loaded.kv_cache_tokens // BLOCK_SIZE,
        loaded.max_model_len,
        draft_max_positions,
        topology.proposer,
        topology.predictor,
        draft_window,
    )
    limits = with_hybrid_blocks(limits, topology.target)
    limits = with_swap(limits, config, target_cost, topology.target.kv_bytes_per_token(0), free_host_bytes)

    return build_executor(
        limits,
        config.resolved_speculation(),
        (target_cost, draft_cost),
        time.monotonic,
        topology.placement,
        rule=_acceptance_rule(config, vocabulary),
        connector=connector,
    )


def _acceptance_rule(config: Config, vocabulary: Vocabulary) -> AcceptanceRule:
    if not config.reward.on:
        return AcceptanceRule()
    tokenizer = Tokenizer.from_str(vocabulary.tokenizer)
    detokenize = functools.partial(tokenizer.decode, skip_special_tokens=False)
    return RewardGuided(detokenize, target_scores=not config.reward.has_actor)
