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
from typing import TYPE_CHECKING

import ray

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


class ModelHost:
    """Holds a target rank, a drafter or both, or a reward.

    To start it, call `fetch`, then `load_...` for each of its models, then `measure`, and then `allocate`. To load
    other weights, call `keep`, and then `fetch`, `load_...` and `allocate` again. They skip the models that it holds.
    """

    _worker: Worker
    _reward: Reward
    _host_blocks: "HostBlocks"
    _target: "ModelRunner"
    _ranks: tuple["Kernels", list[str], "Ranks"]  # and warnings; kept over reloads, since ranks can join only once

    def __init__(self) -> None:
        log_to_stderr("info")
        self._plans: dict[str, ModelPlan] = {}  # by role, of the models that it holds
        self._reports: dict[str, tuple[str, list[str]]] = {}  # their kernels' names, and warnings
        self._digests: dict[str, str] = {}  # of their files, as those were when they had been loaded
        self._store: WeightStore | None = None  # `ModelActors` has none, because it never loads twice
        self._samplers: dict[str, Sampler] = {}
        self._unallocated: set[str] = set()
        self._audited: set[tuple[str, bool]] = set()  # each role that is checked, and whether with adapters' kernels
        self._drafter: DraftModelProposer | None = None
        self._warm_ups: dict[str, WarmUp] = {}  # by role, for the models that have graphs
        self._gpu: int | None = None  # its index among the visible ones, once `see` has chosen those

    def location(self) -> tuple[str, str | None]:
        """The node and the GPU that Ray has given this worker."""
        return ray.get_runtime_context().get_node_id(), next(map(str, ray.get_gpu_ids()), None)

    def see(self, gpus: list[str]) -> None:
        """Make its node's ranks' GPUs visible, in the ranks' order, before CUDA starts.

        Ray shows an actor its own GPU alone, and NCCL needs its peers for direct transfers.
        """
        self._gpu, os.environ["CUDA_VISIBLE_DEVICES"] = gpus.index(str(self.location()[1])), ",".join(gpus)

    def memory(self, device: str) -> Memory:
        """Report the device's free memory, which importing torch lowers."""
        import_quickly("rayspec.workers.loading")
        if device == "cpu":
            return Memory(_node_name(), free_host_bytes())
        import torch

        self._use_own_gpu()
        return Memory(_gpu_name(), torch.cuda.mem_get_info()[0])

    def rendezvous(self, one_node: bool) -> str:
        """Where the ranks meet. torch's TCP store listens on every interface, so one node uses a file."""
        if one_node:
            context = ray.get_runtime_context()
            return f"file://{context.get_temp_dir()}/{context.get_session_name()}/ranks-{uuid.uuid4().hex}"
        with socket.socket() as probe:
            probe.bind((ray.util.get_node_ip_address(), 0))
            return "tcp://{}:{}".format(*probe.getsockname())

    def load_target(
        self,
        plan: ModelPlan,
        vocabulary: Vocabulary,
        blocks: int,
        rank: int,
        rendezvous: str,
        one_node: bool,
        seconds: float,
    ) -> tuple[str, list[str]]:
        """Load one rank of the target. Returns the kernels' name, and warnings."""
        from rayspec.models.distributed.collectives import Ranks
        from rayspec.models.distributed.shared_memory import fastest_ranks
        from rayspec.workers.loading import load_target, target_warm_up

        if not hasattr(self, "_ranks"):
            if one_node and plan.device == "cpu":
                pin_rank(rank, plan.ranks, plan.threads)
            (kernels, warnings), ranks = self._kernels(plan), Ranks(rank, plan.ranks)
            ranks.join(rendezvous, plan.device, seconds)
            if kernels.asynchronous:
                ranks.verify(kernels.device)
            self._ranks = kernels, warnings, fastest_ranks(ranks, kernels, seconds)
        if "target" not in self._plans:
            kernels, warnings, ranks = self._ranks
            with self._reading("target", plan):
                self._target = load_target(plan, kernels, _first_blocks(kernels, blocks), vocabulary, ranks)
            self._samplers["target"] = self._target.sampler
            self._loaded("target", plan, target_warm_up(self._target), warnings)
        if rank == 0:
            load_token_table(vocabulary)
        return self._reports["target"]

    def load_draft(self, plan: ModelPlan, vocabulary: Vocabulary, blocks: int) -> tuple[str, list[str]]:
        from rayspec.sampling.sampler import Sampler
        from rayspec.workers.loading import drafter_warm_up, load_drafter

        if "drafter" not in self._plans:
            kernels, warnings = self._kernels(plan)
            sampler = self._samplers["drafter"] = Sampler(kernels, vocabulary)
            with self._reading("drafter", plan):
                drafter = load_drafter(plan, sampler, _first_blocks(kernels, blocks), vocabulary)
            self._drafter = drafter
            self._loaded("drafter", plan, drafter_warm_up(drafter, plan.max_sequences), warnings)
        load_token_table(vocabulary)
        return self._reports["drafter"]

    def load_reward(
        self, source: ModelPlan | RewardFunction | str, blocks: int, delimiter: str
    ) -> tuple[str, list[str]]:
        if not isinstance(source, ModelPlan):
            self._reward = getattr(self, "_reward", None) or FunctionReward(source)
            return "", []
        from rayspec.reward.model import ModelReward

        if "reward" not in self._plans:
            kernels, warnings = self._kernels(source)
            with self._reading("reward", source):
                reward = ModelReward(source, kernels, _first_blocks(kernels, blocks), delimiter)
            self._reward = reward
            self._loaded("reward", source, reward.warm_up, warnings)
        return self._reports["reward"]

    def keep(self, plans: Mapping[str, ModelPlan | None]) -> None:
        """Free every model but those with these plans, which are by role. The lookup proposers keep their history."""
        if not (freed := [role for role, plan in self._plans.items() if plan != plans.get(role)]):
            return
        import torch

        for role in freed:
            for by_role in self._plans, self._digests, self._samplers, self._warm_ups:
                by_role.pop(role, None)
        if "target" in freed:
            del self._target, self._worker.target
        if "drafter" in freed:
            self._drafter = self._worker.drafter = None
        if "reward" in freed:
            del self._reward
        self._host_blocks.by_block, self._host_blocks.by_hybrid_block = [], []
        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()

    def fetch(self, store: WeightStore, paths: Collection[str]) -> None:
        """Bring these files of the engine's store to this node, and use that store to check what is loaded next."""
        self._store = store
        store.fetch(paths)

    def check_model(self, store: WeightStore, role: str, plan: ModelPlan) -> None:
        """Raise unless this node has the right files for a model. What it holds stays as it is."""
        require_unchanged(store, role, plan)
        store.fetch(plan.spec.updates)

    def check_embeddings(self, store: WeightStore, target: ModelPlan, adapters: Collection[str]) -> None:
        """Raise if one of these adapters was saved with other embeddings than the target's."""
        for adapter in filter(has_saved_embeddings, adapters):
            self.check_model(store, "target", target)
            require_models_own(adapter, target.spec)

    def manifest(self, role: str) -> TensorManifest:
        from rayspec.models.loading.build import manifest_of

        return manifest_of(self._plans[role].spec, self._target.model.adapters if role == "target" else None)

    def measure(self) -> Memory | None:
        """Report the memory that its models' busiest step leaves. None if they got their caches as they loaded."""
        if not self._warm_ups:
            return None
        from rayspec.workers.warm_up import spare_bytes

        return Memory(_gpu_name(), spare_bytes(list(self._warm_ups.values())), measured=True)

    def allocate(self, blocks: int, slots: int) -> None:
        """Give its models caches of `blocks` if they have none yet, and capture their graphs."""
        fresh = self._unallocated
        self._unallocated = set()
        for role, warm_up in self._warm_ups.items():
            if role in fresh:
                warm_up.resize(blocks, *[self._plans[role].hybrid_blocks_for(blocks)] if role == "target" else [])
                warm_up.capture()
        if not hasattr(self, "_worker"):
            from rayspec.workers.host_blocks import HostBlocks

            self._worker, self._host_blocks = Worker(slots, slots * BLOCK_SIZE, self._clock), HostBlocks()
        host = self._host_blocks
        host.by_block, host.by_hybrid_block = [], []
        if "target" in self._plans:
            self._worker.target, caches = self._target, self._target.model.caches
            host.by_block += caches.by_block()
            (host.by_hybrid_block if self._plans["target"].hybrid_cache else host.by_block).extend(
                caches.by_hybrid_block()
            )
        if self._drafter:
            self._drafter.start_cache(blocks, slots)
            self._worker.drafter = self._drafter
            host.by_block += self._drafter.paged_tensors()
        gc.freeze()  # see `Coordinator.serve`

    def identify(self, plan: ModelPlan, role: str, kernels: str | None) -> FingerprintParts:
        """Identify the model's files on this node, and given `kernels` its arithmetic too. May download the files."""
        from rayspec.models.loading.build import arithmetic_of

        digest = self._digests.get(role) or model_digest(plan.spec)
        if role in self._plans:  # The files of a model that stays loaded may change, since they are not read again.
            self._digests[role] = digest
        canary = self._warm_ups[role].digest if kernels and role in self._warm_ups else ""
        return identity_of(role, digest, arithmetic_of(plan, kernels) if kernels else "", canary)

    @contextlib.contextmanager
    def _reading(self, role: str, plan: ModelPlan) -> Iterator[None]:
        """Check a model's folders before it is loaded, and again afterwards, since a trainer may write at any time."""
        if self._store:
            require_unchanged(self._store, role, plan)
        yield
        if self._store:
            require_unchanged(self._store, role, plan)

    def _kernels(self, plan: ModelPlan) -> tuple["Kernels", list[str]]:
        from rayspec.models.loading.build import kernels_for

        if plan.device == "cuda":
            self._use_own_gpu()
        return kernels_for(plan)

    def _loaded(self, role: str, plan: ModelPlan, warm_up: "WarmUp", warnings: list[str]) -> None:
        self._plans[role], self._reports[role] = plan, (warm_up.model.kernels.name, warnings)
        self._unallocated.add(role)
        if warm_up.model.kernels.graph_rows:
            self._warm_ups[role] = warm_up
            if (kind := (role, plan.adapters_in_graphs)) not in self._audited:  # other weights take the same kernels
                warm_up.check()
                self._audited.add(kind)

    def _use_own_gpu(self) -> None:
        if problem := local_gpu_problem():
            raise ResourceError(
                f"The GPU of {_node_name()} cannot be used: {problem}. Correct that, or set target.device=cpu."
            )
        self._set_device()

    def _set_device(self) -> None:
        """Each thread has a current device of its own."""
        if self._gpu is not None:
            import torch

            torch.cuda.set_device(self._gpu)

    def _clock(self) -> tuple[float, float]:
        return time.time(), sum(each.kernels.seconds for each in self._samplers.values())


def _first_blocks(kernels: "Kernels", blocks: int) -> int:
    """A model with graphs gets its cache only once its other needs have been measured."""
    return 1 if kernels.graph_rows else blocks


def _node_name() -> str:
    return f"node {ray.util.get_node_ip_address()}"


def _gpu_name() -> str:
    return f"GPU {','.join(map(str, ray.get_gpu_ids()))} of {_node_name()}"
