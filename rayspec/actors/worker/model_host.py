"""The half of a worker's actor that loads, identifies and frees its models.

The coordinator imports this module too, which is why torch is imported only inside the methods.
"""

import contextlib
import gc
import os
import socket
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import ray

from rayspec.actors.worker.messages import LoadReport, Rendezvous, WorkerLocation
from rayspec.actors.worker.numa import pin_rank
from rayspec.actors.worker.starting_folders import require_unchanged
from rayspec.cluster.imports import import_quickly
from rayspec.cluster.weight_store import WeightStore
from rayspec.errors import ResourceError
from rayspec.files.log_output import log_to_stderr
from rayspec.models.hub.digests import model_digest
from rayspec.models.lora.saved_embeddings import has_saved_embeddings, require_models_own
from rayspec.models.specs.manifest import TensorManifest
from rayspec.models.specs.plan import ModelPlan
from rayspec.planning.fingerprint import FingerprintParts, identity_of
from rayspec.planning.kv_sizing import Memory, free_host_bytes, local_gpu_problem
from rayspec.protocol import BLOCK_SIZE, Vocabulary
from rayspec.reward.function import FunctionReward, RewardFunction
from rayspec.reward.interface import Reward
from rayspec.sampling.token_table import load_token_table
from rayspec.workers.worker import Worker

if TYPE_CHECKING:
    from rayspec.kernels.interface import Kernels
    from rayspec.models.distributed.collectives import Ranks
    from rayspec.sampling.sampler import Sampler
    from rayspec.speculation.proposers.draft_model import DraftModelProposer
    from rayspec.workers.host_blocks import HostBlocks
    from rayspec.workers.model_runner import ModelRunner
    from rayspec.workers.warm_up import WarmUp


@dataclass(slots=True)
class _LoadedModel:
    """What a worker knows of one of its models."""

    plan: ModelPlan
    report: LoadReport
    sampler: "Sampler | None"
    # Only a model that runs through graphs, as on a GPU, has a warm-up.
    warm_up: "WarmUp | None"
    # This is the digest of the model's files, as those were once the model had been loaded.
    digest: str | None = None
    is_allocated: bool = False


@dataclass(slots=True, frozen=True)
class _TargetRank:
    """This worker's place among the target's ranks. It is kept over reloads, because ranks can join only once."""

    kernels: "Kernels"
    warnings: list[str]
    ranks: "Ranks"


class ModelHost:
    """Loads a rank of the target, a drafter or both, or a reward. Each model goes by its role.

    To start it, call `fetch`, then `load_...` for each of its models, then `measure`, and then `allocate`. To load
    other weights, call `keep`, and then `fetch`, `load_...` and `allocate` again. Those skip the models that were kept.
    """

    def __init__(self) -> None:
        log_to_stderr("info")
        self._models: dict[str, _LoadedModel] = {}
        self._target: ModelRunner | None = None
        self._drafter: DraftModelProposer | None = None
        self._reward: Reward | None = None
        self._target_rank: _TargetRank | None = None

        # The first call of `allocate` makes these two.
        self._worker: Worker | None = None
        self._host_blocks: HostBlocks | None = None

        # `ModelActors` has no weight store, because it never loads twice.
        self._store: WeightStore | None = None
        # These are the roles whose kernels have been checked, each with whether that included the adapters' kernels.
        self._checked_kernels: set[tuple[str, bool]] = set()
        # This is the index of the worker's own GPU among the visible ones, once `set_visible_gpus` has chosen those.
        self._gpu: int | None = None

    @property
    def _samplers(self) -> list["Sampler"]:
        models = list(self._models.values())  # Another thread may be loading a model.
        return [model.sampler for model in models if model.sampler]

    # Devices

    def location(self) -> WorkerLocation:
        node_id = ray.get_runtime_context().get_node_id()
        gpu_ids = ray.get_gpu_ids()
        if not gpu_ids:
            return WorkerLocation(node_id, gpu_id="")
        return WorkerLocation(node_id, gpu_id=str(gpu_ids[0]))

    def set_visible_gpus(self, gpu_ids: list[str]) -> None:
        """Make the GPUs of all the ranks on this node visible, in the ranks' order, before CUDA starts.

        Ray shows an actor only its own GPU, and NCCL needs to see its peers for direct transfers.
        """
        self._gpu = gpu_ids.index(self.location().gpu_id)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids)

    def memory(self, device: str) -> Memory:
        """Report the device's free memory. torch is imported first, because importing it takes memory."""
        import_quickly("rayspec.workers.loading")
        if device == "cpu":
            return Memory(_node_name(), free_host_bytes())
        import torch

        self._use_own_gpu()
        free_bytes, _ = torch.cuda.mem_get_info()
        return Memory(_gpu_name(), free_bytes)

    def rendezvous_address(self, is_one_node: bool) -> str:
        """Choose where the ranks meet. torch's TCP store listens on every interface, so one node uses a file."""
        if is_one_node:
            context = ray.get_runtime_context()
            return f"file://{context.get_temp_dir()}/{context.get_session_name()}/ranks-{uuid.uuid4().hex}"
        with socket.socket() as probe:
            probe.bind((ray.util.get_node_ip_address(), 0))
            host, port = probe.getsockname()
        return f"tcp://{host}:{port}"

    # Loading and freeing

    def fetch(self, store: WeightStore, paths: Collection[str]) -> None:
        """Bring these files of the engine's store to this node, and use that store to check what is loaded next."""
        self._store = store
        store.fetch(paths)

    def load_target(
        self, plan: ModelPlan, vocabulary: Vocabulary, num_blocks: int, rank: int, rendezvous: Rendezvous
    ) -> LoadReport:
        """Load one rank of the target."""
        from rayspec.workers.loading import load_target, target_warm_up

        if self._target_rank is None:
            self._target_rank = self._join_ranks(plan, rank, rendezvous)
        if "target" not in self._models:
            kernels = self._target_rank.kernels
            with self._checking_folders("target", plan):
                target = load_target(
                    plan, kernels, _initial_blocks(kernels, num_blocks), vocabulary, self._target_rank.ranks
                )
            self._target = target
            self._add_model("target", plan, target_warm_up(target), self._target_rank.warnings, target.sampler)
        if rank == 0:
            load_token_table(vocabulary)
        return self._models["target"].report

    def load_draft(self, plan: ModelPlan, vocabulary: Vocabulary, num_blocks: int) -> LoadReport:
        from rayspec.sampling.sampler import Sampler
        from rayspec.workers.loading import drafter_warm_up, load_drafter

        if "drafter" not in self._models:
            kernels, warnings = self._kernels(plan)
            sampler = Sampler(kernels, vocabulary)
            with self._checking_folders("drafter", plan):
                drafter = load_drafter(plan, sampler, _initial_blocks(kernels, num_blocks), vocabulary)
            self._drafter = drafter
            self._add_model("drafter", plan, drafter_warm_up(drafter, plan.max_sequences), warnings, sampler)
        load_token_table(vocabulary)
        return self._models["drafter"].report

    def load_reward_model(self, plan: ModelPlan, num_blocks: int, delimiter: str) -> LoadReport:
        from rayspec.reward.model import ModelReward

        if "reward" not in self._models:
            kernels, warnings = self._kernels(plan)
            with self._checking_folders("reward", plan):
                reward = ModelReward(plan, kernels, _initial_blocks(kernels, num_blocks), delimiter)
            self._reward = reward
            self._add_model("reward", plan, reward.warm_up, warnings, sampler=None)
        return self._models["reward"].report

    def load_reward_function(self, function: RewardFunction | str) -> LoadReport:
        if self._reward is None:
            self._reward = FunctionReward(function)
        return LoadReport()

    def measure(self) -> Memory | None:
        """Report the memory that the models' busiest step leaves free.

        Returns None if the models have no graphs. Such models were given their caches as they loaded.
        """
        warm_ups = [model.warm_up for model in self._models.values() if model.warm_up]
        if not warm_ups:
            return None
        from rayspec.workers.warm_up import spare_bytes

        return Memory(_gpu_name(), spare_bytes(warm_ups), measured=True)

    def allocate(self, num_blocks: int, num_slots: int) -> None:
        """Give each newly loaded model its KV cache, capture its graphs, and make the worker ready for steps."""
        from rayspec.workers.host_blocks import HostBlocks

        for role, model in self._models.items():
            if model.warm_up and not model.is_allocated:
                if role == "target":
                    model.warm_up.resize(num_blocks, model.plan.hybrid_blocks_for(num_blocks))
                else:
                    model.warm_up.resize(num_blocks)
                model.warm_up.capture()
            model.is_allocated = True

        if self._worker is None:
            self._worker = Worker(num_slots, num_slots * BLOCK_SIZE, self._clock)
        if self._target:
            self._worker.target = self._target
        if self._drafter:
            self._drafter.start_cache(num_blocks, num_slots)
            self._worker.drafter = self._drafter

        if self._host_blocks is None:
            self._host_blocks = HostBlocks()
        self._register_caches(self._host_blocks)

        # Without this, each full collection would walk all that was imported, in the middle of a round.
        gc.freeze()

    def keep(self, plans: Mapping[str, ModelPlan | None]) -> None:
        """Free every model whose plan is not the one given for its role. The lookup proposers keep their history."""
        freed_roles = [role for role, model in self._models.items() if model.plan != plans.get(role)]
        if not freed_roles:
            return
        import torch

        assert self._worker and self._host_blocks
        for role in freed_roles:
            del self._models[role]
        if "target" in freed_roles:
            self._target = None
            del self._worker.target
        if "drafter" in freed_roles:
            self._drafter = None
            self._worker.drafter = None
        if "reward" in freed_roles:
            self._reward = None
        self._host_blocks.by_block = []
        self._host_blocks.by_hybrid_block = []

        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()

    # Checking and identifying

    def check_model(self, store: WeightStore, role: str, plan: ModelPlan) -> None:
        """Raise unless this node has the right files for a model. The loaded models stay as they are."""
        require_unchanged(store, role, plan)
        store.fetch(plan.spec.updates)

    def check_embeddings(self, store: WeightStore, target: ModelPlan, adapters: Collection[str]) -> None:
        """Raise if one of these adapters was saved with other embeddings than the target's."""
        for adapter in adapters:
            if has_saved_embeddings(adapter):
                self.check_model(store, "target", target)
                require_models_own(adapter, target.spec)

    def manifest(self, role: str) -> TensorManifest:
        """List the tensors of a loaded model, so that a client can check new weights against them."""
        from rayspec.models.loading.build import manifest_of

        adapters = None
        if role == "target" and self._target:
            adapters = self._target.model.adapters
        return manifest_of(self._models[role].plan.spec, adapters)

    def identify(self, plan: ModelPlan, role: str, kernels: str | None) -> FingerprintParts:
        """Identify a model's files on this node, which may download them. Given `kernels`, identify its arithmetic."""
        from rayspec.models.loading.build import arithmetic_of

        model = self._models.get(role)
        if model is None:
            digest = model_digest(plan.spec)
        else:
            # The files of a model that stays loaded may change, since they are not read again.
            model.digest = model.digest or model_digest(plan.spec)
            digest = model.digest

        arithmetic = ""
        canary = ""
        if kernels:
            arithmetic = arithmetic_of(plan, kernels)
            if model and model.warm_up:
                canary = model.warm_up.digest
        return identity_of(role, digest, arithmetic, canary)

    def _join_ranks(self, plan: ModelPlan, rank: int, rendezvous: Rendezvous) -> _TargetRank:
        from rayspec.models.distributed.collectives import Ranks
        from rayspec.models.distributed.shared_memory import fastest_ranks

        if rendezvous.is_one_node and plan.device == "cpu":
            pin_rank(rank, plan.ranks, plan.threads)
        kernels, warnings = self._kernels(plan)

        ranks = Ranks(rank, plan.ranks)
        ranks.join(rendezvous.address, plan.device, rendezvous.timeout_seconds)
        if kernels.asynchronous:
            ranks.verify(kernels.device)
        return _TargetRank(kernels, warnings, fastest_ranks(ranks, kernels, rendezvous.timeout_seconds))

    def _kernels(self, plan: ModelPlan) -> tuple["Kernels", list[str]]:
        from rayspec.models.loading.build import kernels_for

        if plan.device == "cuda":
            self._use_own_gpu()
        return kernels_for(plan)

    @contextlib.contextmanager
    def _checking_folders(self, role: str, plan: ModelPlan) -> Iterator[None]:
        """Check a model's folders before it is loaded, and again afterwards, since a trainer may write at any time."""
        if self._store:
            require_unchanged(self._store, role, plan)
        yield
        if self._store:
            require_unchanged(self._store, role, plan)

    def _add_model(
        self, role: str, plan: ModelPlan, warm_up: "WarmUp", warnings: list[str], sampler: "Sampler | None"
    ) -> None:
        """Record a model that has just been loaded. If it runs through graphs, check its kernels first."""
        kernels = warm_up.model.kernels
        model = _LoadedModel(plan, LoadReport(kernels.name, warnings), sampler, warm_up=None)
        self._models[role] = model
        if not kernels.graph_rows:
            return

        model.warm_up = warm_up
        # Other weights for the same role run on the same kernels, so one check is enough.
        kernel_set = (role, plan.adapters_in_graphs)
        if kernel_set not in self._checked_kernels:
            warm_up.check()
            self._checked_kernels.add(kernel_set)

    def _register_caches(self, host_blocks: "HostBlocks") -> None:
        """List the tensors that must be copied when a request's KV is swapped or sent to another replica."""
        host_blocks.by_block = []
        host_blocks.by_hybrid_block = []
        if self._target:
            caches = self._target.model.caches
            host_blocks.by_block += caches.by_block()
            if self._models["target"].plan.hybrid_cache:
                host_blocks.by_hybrid_block += caches.by_hybrid_block()
            else:
                host_blocks.by_block += caches.by_hybrid_block()
        if self._drafter:
            host_blocks.by_block += self._drafter.paged_tensors()

    def _use_own_gpu(self) -> None:
        problem = local_gpu_problem()
        if problem:
            raise ResourceError(
                f"The GPU of {_node_name()} cannot be used: {problem}. Correct that, or set target.device=cpu."
            )
        self._set_device()

    def _set_device(self) -> None:
        """Make the worker's own GPU the current device. Each thread has a current device of its own."""
        if self._gpu is not None:
            import torch

            torch.cuda.set_device(self._gpu)

    def _clock(self) -> tuple[float, float]:
        """Return the time of day, and the seconds that the models have spent in their kernels so far."""
        kernel_seconds = sum(sampler.kernels.seconds for sampler in self._samplers)
        return time.time(), kernel_seconds


def _initial_blocks(kernels: "Kernels", num_blocks: int) -> int:
    """Return the KV blocks to load a model with. A model with graphs gets its cache after it has been measured."""
    if kernels.graph_rows:
        return 1
    return num_blocks


def _node_name() -> str:
    return f"node {ray.util.get_node_ip_address()}"


def _gpu_name() -> str:
    gpu_ids = ",".join(str(gpu_id) for gpu_id in ray.get_gpu_ids())
    return f"GPU {gpu_ids} of {_node_name()}"
