"""Turns settings and a cluster's free devices into the actors of one replica."""

import dataclasses
import math
from dataclasses import dataclass

from rayspec.config.settings import TYPICAL_CONTEXT, Config
from rayspec.errors import ConfigError, ResourceError
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.plan import ModelPlan, Models
from rayspec.planning.draft_placement import count_drafters
from rayspec.planning.hybrid_sizing import plan_hybrid_cache
from rayspec.planning.nodes import Node, count_gpus, device_for, gpu_resources
from rayspec.planning.roofline import first_estimate
from rayspec.protocol import ProposerSpec
from rayspec.speculation.proposers.draft_model import MAX_BRANCHES
from rayspec.speculation.proposers.tree import LEAVES

_TOKEN_CPU = 0.001  # an embedded cluster is ours alone, so its engines need not fence off cores
_MAX_AUTO_THREADS = 64
_ROWS_A_REQUEST = 8  # that a GPU's largest pass has room for, beside a prompt chunk


@dataclass(slots=True, frozen=True)
class Topology:
    target: ModelPlan
    draft: ModelPlan | None
    rank_bundle: dict[str, float]  # what each target rank reserves
    draft_bundle: dict[str, float] | None  # None if the drafter lives in rank 0's process
    one_node: bool
    warnings: tuple[str, ...] = ()
    sharing: int = 1  # replicas that may share a node's memory
    reward: ModelPlan | None = None  # a process reward model; on CPU it shares the first rank's cores
    pool: int = 0  # the draft actors that all replicas share, each with a `draft_bundle`

    @property
    def placement(self) -> str:
        return "pool" if self.pool else "dedicated" if self.draft_bundle else "colocated"

    @property
    def strategy(self) -> str:
        """That of the ranks' placement group."""
        return "STRICT_PACK" if self.one_node else "PACK"

    def for_prefill(self) -> "Topology":
        """The topology of a prefill replica. It keeps the draft model only if that reads the target's hidden states."""
        keeps_drafter = self.proposer and self.proposer.reads_target
        return self if keeps_drafter else dataclasses.replace(self, draft=None, draft_bundle=None, pool=0)

    def leaving_a_cpu(self) -> "Topology":
        """The same workers, each of which leaves one of its CPUs unreserved, for other tasks to share with it."""

        def smaller(bundle: dict[str, float]) -> dict[str, float]:
            return bundle | {"CPU": max(_TOKEN_CPU, bundle["CPU"] - 1)}

        draft_bundle = self.draft_bundle and smaller(self.draft_bundle)
        return dataclasses.replace(self, rank_bundle=smaller(self.rank_bundle), draft_bundle=draft_bundle)

    @property
    def proposer(self) -> ProposerSpec | None:
        """The proposer that runs the draft model, if there is a draft model."""
        return self.draft.drafter.proposer if self.draft and self.draft.drafter else None

    @property
    def predictor(self) -> str | None:
        """Which model's hidden state the length head reads: target or draft. None if there is no length head."""
        return "target" if self.target.length_head else "draft" if self.draft and self.draft.length_head else None


def plan_topology(config: Config, models: Models, nodes: list[Node], embedded: bool) -> Topology:
    target, draft, ranks = config.target, config.draft, config.target.tensor_parallel
    device = device_for(config.device, nodes)
    placement, pool = _place_drafter(config, models, nodes, device)
    apart = placement != "colocated"
    ranks_needed, drafters = count_workers(config, models, placement, pool)
    rank_threads, draft_threads = _threads(config, nodes, apart, pool) if device == "cpu" else (1, 1)

    def bundle(threads: int, kind: str | None) -> dict[str, float]:
        return {"CPU": _TOKEN_CPU if embedded else threads} | (gpu_resources(kind) if device == "cuda" else {})

    warnings = []
    if device == "cuda":
        if (target.threads, draft.threads) != ("auto", "auto"):
            raise ConfigError(
                "target.threads and draft.threads apply to the CPU. Remove them, or set target.device=cpu."
            )
        ranks_needed += reward_workers(config, models)
        _require("GPUs", ranks_needed + drafters, count_gpus(nodes), config, placement)
        _require_kinds(config, nodes, ranks_needed, drafters)
    elif target.matmul == "cublas" or target.kernels == "one_tile":
        setting = "matmul=cublas" if target.matmul == "cublas" else f"kernels={target.kernels}"
        raise ConfigError(f"target.{setting} needs a GPU. Remove it, or set target.device=cuda.")
    else:
        needed, cores = ranks_needed * rank_threads + drafters * draft_threads, sum(node.cores for node in nodes)
        if embedded and target.threads == draft.threads == "auto" and cores < needed <= 2 * cores:
            warnings.append(f"{needed} workers share {cores} cores, which is slow. Lower replicas or tensor_parallel.")
        else:
            _require("CPUs", needed, cores, config, placement)

    if config.reward.on:
        warnings.append("Reward-guided decoding is lossy: the answers are not the target's own.")
    target_plan, draft_plan, reward_plan = _model_plans(config, models, device, rank_threads, draft_threads, pool > 0)
    rank_bundle = bundle(rank_threads, target.accelerator_type)
    one_node = any(
        node.cpus >= ranks * rank_bundle["CPU"]
        and count_gpus([node], target.accelerator_type) >= ranks * rank_bundle.get("GPU", 0)
        for node in nodes
    )
    draft_bundle = bundle(draft_threads, draft.accelerator_type) if apart else None
    topology = Topology(
        target_plan,
        draft_plan,
        rank_bundle,
        draft_bundle,
        one_node,
        tuple(warnings),
        _sharing(config, nodes) if device == "cpu" else 1,
        reward_plan,
        pool,
    )
    if config.speculation.overlap == "ahead" and not (topology.proposer and topology.proposer.standalone):
        raise ConfigError(
            "speculation.overlap=ahead needs a whole draft model with the target's tokenizer. Use batches or auto."
        )
    return topology


def asked_placement(config: Config, models: Models) -> tuple[str, int]:
    """The placement with the fewest devices that the settings allow, and the size of its pool."""
    draft, drafter = config.draft, models.drafter
    if drafter and draft.pooled:
        if drafter.proposer.reads_target:
            raise ConfigError(
                f"{config.draft_model} reads the target's hidden states, so it cannot be in a pool. "
                "Set draft.placement=colocated, without draft.replicas."
            )
        return "pool", draft.replicas or 1
    apart = draft.placement == "dedicated" or config.speculation.overlaps or draft.accelerator_type
    if drafter and apart and draft.placement == "auto" and _may_pool(config, models):
        return "pool", 1
    return "dedicated" if drafter and apart else "colocated", 0


def count_workers(config: Config, models: Models, placement: str, pool: int) -> tuple[int, int]:
    """Count the target ranks and the draft actors of all replicas together."""
    replicas = config.replicas + config.prefill_replicas
    in_prefill_too = models.drafter and models.drafter.proposer.reads_target
    dedicated = (placement == "dedicated") * (replicas if in_prefill_too else config.replicas)
    return replicas * config.target.tensor_parallel, min(pool, config.replicas) + dedicated


def reward_workers(config: Config, models: Models) -> int:
    """Count the reward models of all replicas. Each needs a GPU; on the CPU, it shares its replica's cores."""
    return (config.replicas + config.prefill_replicas) * (models.reward is not None)


def _model_plans(
    config: Config, models: Models, device: str, rank_threads: int, draft_threads: int, pooled: bool = False
) -> tuple[ModelPlan, ModelPlan | None, ModelPlan | None]:
    """Make the plans of the target, the draft model and the reward model."""
    target, draft, ranks = config.target, config.draft, config.target.tensor_parallel
    positions = target.max_model_len or models.target.max_positions
    _require_weights_for(target.activations, models.target)
    target_plan = ModelPlan(
        models.target,
        device,
        rank_threads,
        models.vocab_size,
        positions,
        ranks,
        cublas=target.matmul == "cublas",
        kernels=target.kernels,
        max_rows=config.scheduler.chunk_on(device) + _ROWS_A_REQUEST * config.scheduler.max_running,
        activations=target.activations,
    )
    draft_plan = None
    if drafter := models.drafter:
        own_ids = drafter.spec.vocab_size
        drafts = config.scheduler.max_running * (LEAVES if config.speculation.tree is True else 1)
        sequences = drafts * (config.most_decoders if pooled else 1) + MAX_BRANCHES
        draft_plan = dataclasses.replace(
            target_plan,
            spec=drafter.spec,
            threads=draft_threads,
            vocab_size=own_ids if drafter.vocabulary else min(models.vocab_size, own_ids),
            max_positions=min(positions, drafter.spec.max_positions),
            ranks=1,
            max_rows=max(target_plan.max_rows, sequences * (drafter.spec.block.rows if drafter.spec.block else 1)),
            max_sequences=sequences,
            int8=draft.quantize == "int8" or (draft.quantize == "auto" and device == "cpu" and not config.reward.on),
            drafter=drafter,
        )
    reward = models.reward
    reward_plan = (
        ModelPlan(reward, device, rank_threads, reward.vocab_size, reward.max_positions, kernels=target.kernels)
        if reward
        else None
    )
    files = {models.length_head.reads: models.length_head.path} if models.length_head else {}
    head = drafter if drafter and drafter.proposer.reads_target else None
    target_plan = dataclasses.replace(
        target_plan,
        hybrid_cache=plan_hybrid_cache(config, target_plan),
        drafter=head,
        length_head=files.get("target"),
        learns_lengths=not files,
        adapters_in_graphs=device == "cuda" and bool(config.lora),
    )
    draft_plan = draft_plan and dataclasses.replace(draft_plan, length_head=files.get("draft"))
    return target_plan, draft_plan, reward_plan


def _require_weights_for(activations: str, spec: ModelSpec) -> None:
    if activations == "bfloat16" and (spec.quantization or spec.dtype != "bfloat16"):
        stored, fix = (
            (f"{spec.quantization.bits}-bit", "")
            if spec.quantization
            else (spec.dtype, ", or set target.dtype=bfloat16")
        )
        raise ConfigError(
            f"target.activations=bfloat16 needs bfloat16 weights, and {spec.source} would have {stored} ones. "
            f"Remove it{fix}."
        )


def _may_pool(config: Config, models: Models) -> bool:
    alone = config.reward.on or (models.drafter is not None and models.drafter.proposer.reads_target)
    return config.most_decoders > 1 and not alone


def _place_drafter(config: Config, models: Models, nodes: list[Node], device: str) -> tuple[str, int]:
    """Choose the drafter's placement, and the size of its pool.

    `auto` takes the fewest of the spare devices that the cost model finds as fast as any. If there is one for each
    replica it takes at least one, since a colocated drafter also takes the first rank's memory.
    """
    least, replicas = asked_placement(config, models), config.most_decoders
    if models.drafter is None or config.draft.placement != "auto" or config.draft.pooled:
        return least
    spare = _spare_devices(config, nodes, device)
    each_has_one = spare >= (config.most_replicas if models.drafter.proposer.reads_target else replicas)
    counts = [*range(1, min(spare + 1, replicas))] if _may_pool(config, models) else []
    counts += [replicas] if each_has_one else [0] * (least[0] == "colocated")
    if not counts:
        return least
    threads = _threads(config, nodes, True, 0) if device == "cpu" and spare else (1, 1)
    target, draft, _ = _model_plans(config, models, device, *threads)
    assert draft is not None
    gpu = config.target.accelerator_type or next((node.gpu_type for node in nodes if node.gpus >= target.ranks), None)
    costs = first_estimate(target, gpu), first_estimate(draft, config.draft.accelerator_type or gpu)
    count = count_drafters(*costs, replicas, counts, config.scheduler.max_running, TYPICAL_CONTEXT)
    return ("dedicated", 0) if count == replicas else ("pool" if count else "colocated", count)


def _spare_devices(config: Config, nodes: list[Node], device: str) -> int:
    """Count the drafters that can have a device which the target would not use. A core is worth more to the target."""
    ranks, threads = config.target.tensor_parallel, config.target.threads
    if device == "cuda":
        spare = count_gpus(nodes) - (ranks + config.reward.has_actor) * config.most_replicas
        return min(spare, count_gpus(nodes, config.draft.accelerator_type))
    taken = ranks * (_MAX_AUTO_THREADS if threads == "auto" else threads)
    wanted = max(1, taken // 4) if config.draft.threads == "auto" else config.draft.threads
    return config.most_replicas if _cores_each(config, nodes) >= taken + wanted else 0


def _sharing(config: Config, nodes: list[Node]) -> int:
    """How many replicas the largest node is to hold, once the engine has scaled up as far as it may."""
    cores = [node.cores for node in nodes]
    return max(1, math.ceil(config.most_replicas * max(cores) / max(1, sum(cores))))


def _cores_each(config: Config, nodes: list[Node]) -> int:
    return max(node.cores for node in nodes) // _sharing(config, nodes)


def _threads(config: Config, nodes: list[Node], apart: bool, pool: int) -> tuple[int, int]:
    """Choose the thread counts of each rank and of the drafter. `auto` divides up the largest node's cores."""
    ranks, rank_threads, draft_threads = config.target.tensor_parallel, config.target.threads, config.draft.threads
    cores = _cores_each(config, nodes)
    served = min(_sharing(config, nodes), config.most_decoders // pool) if pool else 1  # on its node, by one drafter
    if apart and draft_threads == "auto":
        spare = cores // 4 if rank_threads == "auto" else cores - ranks * rank_threads
        draft_threads = max(1, min(served * spare, _MAX_AUTO_THREADS // 4))
    if rank_threads == "auto":
        given_up = math.ceil(int(draft_threads) / served) if apart else 0
        rank_threads = max(1, min((cores - given_up) // ranks, _MAX_AUTO_THREADS))
    if draft_threads == "auto":
        draft_threads = rank_threads
    elif not apart and draft_threads > ranks * rank_threads:
        raise ConfigError(
            f"draft.threads is {draft_threads}, but a colocated drafter has only the target's {ranks * rank_threads}. "
            "Lower it, or set draft.placement=dedicated."
        )
    return rank_threads, draft_threads


def _require_kinds(config: Config, nodes: list[Node], ranks: int, drafters: int) -> None:
    for section, needed in ("target", ranks), ("draft", drafters):
        if needed > (free := count_gpus(nodes, kind := getattr(config, section).accelerator_type)):
            kinds = ", ".join(sorted({node.gpu_type for node in nodes if node.gpu_type and node.gpus})) or "none"
            raise ResourceError(
                f"{section}.accelerator_type asks for {needed} x {kind}, and the cluster has {free} free. "
                f"Add nodes, or name one of its kinds ({kinds})."
            )


def _require(devices: str, needed: int, free: int, config: Config, placement: str) -> None:
    if needed > free:
        dedicated = placement == "dedicated"
        actors = f"{config.target.tensor_parallel} target rank(s)" + (" and a dedicated drafter" if dedicated else "")
        actors += " and a reward model" * (devices == "GPUs" and config.reward.model not in (None, "target"))
        actors += f", in each of {config.replicas} replicas," * (config.replicas > 1)
        actors += " and the draft pool" * (placement == "pool")
        fixes = (
            ["add nodes"]
            + ["lower replicas"] * (config.replicas + config.prefill_replicas > 1)
            + ["lower target.tensor_parallel"] * (config.target.tensor_parallel > 1)
        )
        fixes += ["set draft.placement=colocated"] * (placement != "colocated")
        fixes += ["lower target.threads" if devices == "CPUs" else "set target.device=cpu"]
        raise ResourceError(
            f"{actors} need {needed} {devices}, and the cluster has {free} free. To fix it, {', or '.join(fixes)}."
        )
