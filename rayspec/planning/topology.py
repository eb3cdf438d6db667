"""Turns the settings and a cluster's free devices into the plan of one replica's actors."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from rayspec.config.settings import Config
from rayspec.errors import ConfigError
from rayspec.models.specs.plan import ModelPlan, Models
from rayspec.planning.activations import choose_activations
from rayspec.planning.demand import require_cpus, require_gpus
from rayspec.planning.draft_placement import DraftPlacement, choose_placement
from rayspec.planning.length_prediction import model_with_length_head
from rayspec.planning.model_plans import plan_draft_model, plan_target_model
from rayspec.planning.nodes import Bundle, Node, count_gpus, device_for, gpu_resources
from rayspec.planning.reward import plan_reward_model, reward_warnings
from rayspec.planning.threads import (
    ThreadCounts,
    replicas_per_node,
    threads_with_colocated_drafter,
    threads_with_separate_drafter,
)
from rayspec.protocol import ProposerSpec

# A worker that need not fence off any cores reserves this much of a CPU.
_CPU_SLIVER = 0.001


@dataclass(slots=True, frozen=True)
class Topology:
    """The models of one replica, and the resources that each of the replica's actors reserves."""

    target: ModelPlan
    draft: ModelPlan | None
    # Each target rank reserves one such bundle.
    rank_bundle: Bundle
    # This is None if the drafter runs in the process of rank 0.
    draft_bundle: Bundle | None
    # This is true if some node has room for all of the ranks.
    one_node: bool
    warnings: tuple[str, ...] = ()
    # This many replicas may share one node's memory.
    sharing: int = 1
    # This is the plan of a process reward model. On the CPU, the reward model shares the first rank's cores.
    reward: ModelPlan | None = None
    # All replicas share this many draft actors, each of which reserves a `draft_bundle`.
    pool: int = 0

    @property
    def placement(self) -> str:
        """Where the drafter runs: `pool`, `dedicated` or `colocated`."""
        if self.pool:
            return "pool"
        if self.draft_bundle:
            return "dedicated"
        return "colocated"

    @property
    def strategy(self) -> str:
        """The strategy of the ranks' placement group."""
        return "STRICT_PACK" if self.one_node else "PACK"

    @property
    def proposer(self) -> ProposerSpec | None:
        """The proposer that runs the draft model, if there is a draft model."""
        if self.draft and self.draft.drafter:
            return self.draft.drafter.proposer
        return None

    @property
    def predictor(self) -> str | None:
        """The model whose hidden states the length head reads, `target` or `draft`, or None without a length head."""
        return model_with_length_head(self.target, self.draft)

    def for_prefill(self) -> "Topology":
        """Return a prefill replica's topology, which keeps only a drafter that reads the target's hidden states."""
        if self.proposer and self.proposer.reads_target:
            return self
        return dataclasses.replace(self, draft=None, draft_bundle=None, pool=0)

    def leaving_a_cpu(self) -> "Topology":
        """Return the same workers, but each leaves one of its CPUs unreserved, so that other tasks can share it."""
        draft_bundle = None
        if self.draft_bundle:
            draft_bundle = _with_one_cpu_fewer(self.draft_bundle)
        return dataclasses.replace(self, rank_bundle=_with_one_cpu_fewer(self.rank_bundle), draft_bundle=draft_bundle)


def plan_topology(
    config: Config, models: Models, nodes: list[Node], embedded: bool, has_bfloat16: Callable[[], bool] = lambda: False
) -> Topology:
    """Plan one replica, and check that the nodes have the devices for all replicas.

    `embedded` says that the cluster was started for this engine. `has_bfloat16` asks whether every node has
    instructions for that type. Raises ResourceError if more devices would help, and ConfigError if the settings must
    change.
    """
    device = device_for(config.device, nodes)
    config = config.with_activations(choose_activations(config.target, models.target, device, has_bfloat16))
    placement = choose_placement(config, models, nodes, device)

    if device == "cuda":
        threads = ThreadCounts()
        require_gpus(config, models, placement, nodes)
        warnings = []
        num_replicas_per_node = 1
    else:
        threads = _choose_threads(config, nodes, placement)
        warnings = require_cpus(config, models, placement, nodes, threads, embedded)
        num_replicas_per_node = replicas_per_node(config, nodes)

    rank_bundle = _worker_bundle(device, threads.rank, config.target.accelerator_type, embedded)
    draft_bundle = None
    if placement.has_own_actor:
        draft_bundle = _worker_bundle(device, threads.draft, config.draft.accelerator_type, embedded)

    # In the worst case, one actor of a pool serves all decode replicas.
    max_replicas_served = 1
    if placement.kind == "pool":
        max_replicas_served = config.most_decoders

    topology = Topology(
        target=plan_target_model(config, models, device, threads.rank),
        draft=plan_draft_model(config, models, device, threads.draft, max_replicas_served),
        rank_bundle=rank_bundle,
        draft_bundle=draft_bundle,
        one_node=any(_fits_all_ranks(config, node, rank_bundle) for node in nodes),
        warnings=(*warnings, *reward_warnings(config)),
        sharing=num_replicas_per_node,
        reward=plan_reward_model(config, models, device, threads.rank),
        pool=placement.pool_size,
    )

    has_standalone_drafter = topology.proposer is not None and topology.proposer.standalone
    if config.speculation.overlap == "ahead" and not has_standalone_drafter:
        raise ConfigError(
            "speculation.overlap=ahead needs a whole draft model with the target's tokenizer. Use batches or auto."
        )
    return topology


def _choose_threads(config: Config, nodes: list[Node], placement: DraftPlacement) -> ThreadCounts:
    if placement.has_own_actor:
        return threads_with_separate_drafter(config, nodes, placement.pool_size)
    return threads_with_colocated_drafter(config, nodes)


def _worker_bundle(device: str, num_threads: int, gpu_type: str | None, embedded: bool) -> Bundle:
    bundle: Bundle = {"CPU": num_threads}
    if embedded:
        # No other job runs on an embedded cluster, so its workers need not fence off cores.
        bundle["CPU"] = _CPU_SLIVER
    if device == "cuda":
        bundle.update(gpu_resources(gpu_type))
    return bundle


def _with_one_cpu_fewer(bundle: Bundle) -> Bundle:
    return bundle | {"CPU": max(_CPU_SLIVER, bundle["CPU"] - 1)}


def _fits_all_ranks(config: Config, node: Node, rank_bundle: Bundle) -> bool:
    num_ranks = config.target.tensor_parallel
    has_cpus = node.cpus >= num_ranks * rank_bundle["CPU"]
    has_gpus = count_gpus([node], config.target.accelerator_type) >= num_ranks * rank_bundle.get("GPU", 0)
    return has_cpus and has_gpus
