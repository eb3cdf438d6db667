"""Chooses where the draft model runs: in the first rank, in a dedicated actor, or in a pool."""

import dataclasses
import math
import statistics
from dataclasses import dataclass
from typing import Literal

from rayspec.config.settings import TYPICAL_CONTEXT, Config
from rayspec.models.specs.plan import Drafter, Models
from rayspec.planning.draft_pool import candidate_pool_sizes, may_use_pool, requested_pool_size
from rayspec.planning.model_plans import plan_draft_model, plan_target_model
from rayspec.planning.nodes import Node, count_gpus
from rayspec.planning.reward import reward_gpus_per_replica
from rayspec.planning.roofline import first_estimate
from rayspec.planning.threads import ThreadCounts, has_cores_for_drafter, threads_with_separate_drafter
from rayspec.protocol import PassCost
from rayspec.speculation.control.forecast import Rounds
from rayspec.speculation.control.rates import AcceptanceRates

# Placements are compared at these shares of a full batch, each with the best of these draft lengths.
_BATCH_SHARES = (1 / 8, 1 / 2, 1)
_DRAFT_LENGTHS = range(6)

# A placement with fewer devices is preferred if it reaches this share of the best placement's speed.
_GOOD_ENOUGH_SHARE = 0.97


@dataclass(slots=True, frozen=True)
class DraftPlacement:
    """Where the draft model runs. An engine without a draft model counts as colocated."""

    kind: Literal["colocated", "dedicated", "pool"]
    pool_size: int = 0

    @property
    def has_own_actor(self) -> bool:
        return self.kind != "colocated"


def minimal_placement(config: Config, models: Models) -> DraftPlacement:
    """Return the placement with the fewest devices that the settings allow."""
    drafter = models.drafter
    if drafter is None:
        return DraftPlacement("colocated")

    pool_size = requested_pool_size(config, drafter)
    if pool_size:
        return DraftPlacement("pool", pool_size)

    draft = config.draft
    needs_own_actor = draft.placement == "dedicated" or config.speculation.overlaps or draft.accelerator_type
    if not needs_own_actor:
        return DraftPlacement("colocated")
    if draft.placement == "auto" and may_use_pool(config, drafter):
        return DraftPlacement("pool", pool_size=1)
    return DraftPlacement("dedicated")


def choose_placement(config: Config, models: Models, nodes: list[Node], device: str) -> DraftPlacement:
    """Choose the drafter's placement. `auto` takes the fewest spare devices that the cost model finds fast enough."""
    minimal = minimal_placement(config, models)
    if models.drafter is None or config.draft.placement != "auto" or config.draft.pooled:
        return minimal

    num_spare_devices = _count_spare_devices(config, nodes, device)
    candidates = _candidate_drafter_counts(config, models.drafter, minimal, num_spare_devices)
    if not candidates:
        return minimal

    threads = ThreadCounts()
    if device == "cpu" and num_spare_devices:
        threads = threads_with_separate_drafter(config, nodes)
    target_plan = plan_target_model(config, models, device, threads.rank)
    draft_plan = plan_draft_model(config, models, device, threads.draft)
    assert draft_plan is not None

    target_gpu_type = _target_gpu_type(config, nodes)
    draft_gpu_type = config.draft.accelerator_type or target_gpu_type
    num_drafters = count_drafters(
        target_cost=first_estimate(target_plan, target_gpu_type),
        draft_cost=first_estimate(draft_plan, draft_gpu_type),
        num_replicas=config.most_decoders,
        candidates=candidates,
        max_running=config.scheduler.max_running,
        context_len=TYPICAL_CONTEXT,
    )

    if num_drafters == config.most_decoders:
        return DraftPlacement("dedicated")
    if num_drafters > 0:
        return DraftPlacement("pool", pool_size=num_drafters)
    return DraftPlacement("colocated")


def count_drafters(
    target_cost: PassCost,
    draft_cost: PassCost,
    num_replicas: int,
    candidates: list[int],
    max_running: int,
    context_len: int,
) -> int:
    """Choose among candidate numbers of draft actors, by the cost model alone. Zero means a colocated drafter."""
    batch_sizes = [math.ceil(share * max_running) for share in _BATCH_SHARES]

    speeds = {}
    for num_drafters in candidates:
        replicas_per_drafter = 0
        if num_drafters:
            replicas_per_drafter = math.ceil(num_replicas / num_drafters)
        throughputs = [
            _best_throughput(target_cost, draft_cost, replicas_per_drafter, batch_size, context_len)
            for batch_size in batch_sizes
        ]
        speeds[num_drafters] = statistics.geometric_mean(throughputs)

    required_speed = _GOOD_ENOUGH_SHARE * max(speeds.values())
    return min(num_drafters for num_drafters in candidates if speeds[num_drafters] >= required_speed)


def _best_throughput(
    target_cost: PassCost, draft_cost: PassCost, replicas_per_drafter: int, batch_size: int, context_len: int
) -> float:
    """Forecast one replica's tokens a second. `replicas_per_drafter` is 0 for a colocated drafter."""
    if replicas_per_drafter > 1:
        # Each pass of a shared drafter has the rows of all its replicas.
        draft_cost = dataclasses.replace(
            draft_cost,
            row=replicas_per_drafter * draft_cost.row,
            context_token=replicas_per_drafter * draft_cost.context_token,
        )
    rounds = Rounds(target_cost, draft_cost, AcceptanceRates(), batch_size, context_len, draft_context=context_len)

    forecasts = []
    for draft_length in _DRAFT_LENGTHS:
        forecasts.append(rounds.forecast("none", draft_length))
        if not replicas_per_drafter:
            continue
        # Only a drafter with its own actor can overlap with the target.
        forecasts.append(rounds.forecast("batches", draft_length))
        forecasts.append(rounds.forecast("ahead", draft_length))
        if draft_length:
            forecasts.append(rounds.without_waiting(draft_length))
    return max(forecast.rate for forecast in forecasts)


def _count_spare_devices(config: Config, nodes: list[Node], device: str) -> int:
    """Count the drafters that can have a device which the target would not use."""
    if device == "cuda":
        gpus_per_replica = config.target.tensor_parallel + reward_gpus_per_replica(config)
        num_spare_gpus = count_gpus(nodes) - gpus_per_replica * config.most_replicas
        return min(num_spare_gpus, count_gpus(nodes, config.draft.accelerator_type))
    if has_cores_for_drafter(config, nodes):
        return config.most_replicas
    return 0


def _candidate_drafter_counts(
    config: Config, drafter: Drafter, minimal: DraftPlacement, num_spare_devices: int
) -> list[int]:
    """Return the numbers of draft actors that `auto` compares.

    If each replica can have a spare device, a colocated drafter is not a candidate, because a colocated drafter also
    takes the first rank's memory.
    """
    candidates = candidate_pool_sizes(config, drafter, num_spare_devices)

    # A draft head also runs in the prefill replicas.
    num_dedicated_drafters = config.most_decoders
    if drafter.proposer.reads_target:
        num_dedicated_drafters = config.most_replicas

    if num_spare_devices >= num_dedicated_drafters:
        candidates.append(config.most_decoders)
    elif not minimal.has_own_actor:
        candidates.append(0)
    return candidates


def _target_gpu_type(config: Config, nodes: list[Node]) -> str | None:
    """Return the type of GPU that the target's ranks are likely to get."""
    if config.target.accelerator_type:
        return config.target.accelerator_type
    for node in nodes:
        if node.gpus >= config.target.tensor_parallel:
            return node.gpu_type
    return None
