"""The rules for planning a draft pool, whose draft actors are shared by all replicas."""

from rayspec.config.settings import Config
from rayspec.errors import ConfigError
from rayspec.models.specs.plan import Drafter
from rayspec.planning.reward import drafter_decides_tokens


def requested_pool_size(config: Config, drafter: Drafter) -> int:
    """Return the number of draft actors in the pool that the settings ask for, or 0 if they ask for no pool."""
    if not config.draft.pooled:
        return 0
    if drafter.proposer.reads_target:
        raise ConfigError(
            f"{config.draft_model} reads the target's hidden states, so it cannot be in a pool. "
            "Set draft.placement=colocated, without draft.replicas."
        )
    return config.draft.replicas or 1


def may_use_pool(config: Config, drafter: Drafter) -> bool:
    """Return whether `draft.placement=auto` may choose a pool."""
    if drafter.proposer.reads_target or drafter_decides_tokens(config):
        return False
    return config.most_decoders > 1


def candidate_pool_sizes(config: Config, drafter: Drafter, num_spare_devices: int) -> list[int]:
    """Return the pool sizes that `auto` compares. A pool has fewer actors than there are decode replicas."""
    if not may_use_pool(config, drafter):
        return []
    max_size = min(num_spare_devices, config.most_decoders - 1)
    return list(range(1, max_size + 1))


def replicas_served_on_node(config: Config, pool_size: int, replicas_per_node: int) -> int:
    """Return how many replicas on a pool actor's own node use that actor."""
    return min(replicas_per_node, config.most_decoders // pool_size)
