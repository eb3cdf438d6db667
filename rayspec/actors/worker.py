"""The actor that holds a target rank, a drafter or both, or a reward.

It is synchronous: an async actor could reorder calls, and so the ranks' collectives. The coordinator
imports this module too, which is why torch is imported only inside the methods.
"""

import gc
import os
import socket
import time
import uuid
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import ray

from rayspec.actors.channel import listen
from rayspec.actors.identity import Identity
from rayspec.actors.imports import import_quickly
from rayspec.actors.memory import Memory, free_host_bytes, local_gpu_problem
from rayspec.actors.numa import pin_rank
from rayspec.errors import ResourceError
from rayspec.models.plan import ModelPlan
from rayspec.protocol import BLOCK_SIZE, PackedRules, Vocabulary, decode, encode
from rayspec.reward.function import FunctionReward, RewardFunction
from rayspec.reward.interface import Reward
from rayspec.sampling.token_table import load_token_table
from rayspec.workers.worker import Worker

if TYPE_CHECKING:
    from rayspec.sampling.sampler import Sampler
    from rayspec.workers.host_blocks import HostBlocks
    from rayspec.workers.model_runner import ModelRunner

CHANNEL_METHODS = ("step", "follow", "draft", "store", "copy_blocks")
_FETCH_SECONDS = 10


class WorkerActor:
    _worker: Worker
    _target: "ModelRunner"
    _reward: Reward
    _host_blocks: "HostBlocks"

    def __init__(self) -> None:
        self._samplers: list[Sampler] = []  # one for each model here

    def pid(self) -> int:
        return os.getpid()

    def location(self) -> tuple[str, str | None]:
        """The node and the GPU that Ray has given this worker."""
        return ray.get_runtime_context().get_node_id(), next(map(str, ray.get_gpu_ids()), None)

    def see(self, gpus: list[str]) -> None:
        """Make these GPUs visible, before CUDA starts.

        Ray shows an actor its own GPU alone, and NCCL needs its peers for direct transfers.
        """
        own = self.location()[1]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(sorted(gpus, key=lambda gpu: gpu != own))  # its own is cuda:0

    def memory(self, device: str) -> Memory:
        """Report the device's free memory, which importing torch lowers."""
        import_quickly("rayspec.workers.loading")
        node = f"node {ray.util.get_node_ip_address()}"
        if device == "cpu":
            return Memory(node, free_host_bytes())
        import torch

        if problem := local_gpu_problem():
            raise ResourceError(f"The GPU of {node} cannot be used: {problem}. Correct that, or set target.device=cpu.")
        return Memory(f"GPU {ray.get_gpu_ids()[0]} of {node}", torch.cuda.mem_get_info()[0])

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
        from rayspec.models.collectives import Ranks
        from rayspec.models.loading import kernels_for
        from rayspec.models.shared_memory import fastest_ranks
        from rayspec.workers.loading import load_target

        if one_node and plan.device == "cpu":
            pin_rank(rank, plan.ranks, plan.threads)
        (kernels, warnings), ranks = kernels_for(plan, rank), Ranks(rank, plan.ranks)
        ranks.join(rendezvous, plan.device, seconds)
        self._target = load_target(plan, kernels, blocks, vocabulary, fastest_ranks(ranks, kernels, seconds))
        self._add_model(self._target.sampler, blocks)
        self._worker.target, cache = self._target, self._target.model.cache
        self._host_blocks.paged += [cache.keys.transpose(0, 1), cache.values.transpose(0, 1)]
        if rank == 0:
            load_token_table(vocabulary)
        gc.freeze()  # see `Coordinator.load`
        return kernels.name, warnings

    def load_draft(self, plan: ModelPlan, vocabulary: Vocabulary, blocks: int) -> tuple[str, list[str]]:
        from rayspec.models.loading import kernels_for
        from rayspec.sampling.sampler import Sampler
        from rayspec.workers.loading import load_drafter

        kernels, warnings = kernels_for(plan, 0)
        self._add_model(sampler := Sampler(kernels, vocabulary), blocks)
        self._worker.drafter = load_drafter(plan, sampler, blocks, vocabulary)
        self._host_blocks.paged += self._worker.drafter.paged_tensors()
        load_token_table(vocabulary)
        gc.freeze()
        return kernels.name, warnings

    def load_reward(
        self, source: ModelPlan | RewardFunction | str, blocks: int, delimiter: str
    ) -> tuple[str, list[str]]:
        if not isinstance(source, ModelPlan):
            self._reward = FunctionReward(source)
            return "", []
        from rayspec.models.loading import kernels_for
        from rayspec.reward.model import ModelReward

        kernels, warnings = kernels_for(source, 0)
        self._reward = ModelReward(source, kernels, blocks, delimiter)
        return kernels.name, warnings

    def score(self, items: bytes) -> bytes:
        return encode(self._reward.score(decode(items)))

    def identify(self, plan: ModelPlan, role: str, kernels: str | None) -> Identity:
        """The model as this node has it, and once it is loaded, what it runs on. Fetches the weights if need be."""
        from rayspec.models.digests import model_digest
        from rayspec.models.loading import arithmetic_of

        identity = {f"the {role}'s weights and config": model_digest(plan.spec)}
        return identity | ({f"the {role}'s kernels and device": arithmetic_of(plan, kernels)} if kernels else {})

    def start_rules(self, rules: PackedRules) -> bool:
        """Start compiling token rules in the background. Returns what `compiling_rules` does."""
        for sampler in self._samplers:
            sampler.rules.start(rules)
        return self.compiling_rules(rules.key)

    def compiling_rules(self, key: str) -> bool:
        return any(sampler.rules.compiling(key) for sampler in self._samplers)

    def retain_rules(self, needed: Collection[str], replica: int) -> None:
        for sampler in self._samplers:
            sampler.rules.retain(needed)

    def open_channel(self) -> str | None:
        return listen([getattr(self, name) for name in CHANNEL_METHODS])

    def step(self, step: bytes) -> bytes:
        return encode(self._worker.step(decode(step)))

    def follow(self, _: bytes) -> bytes:
        self._target.follow()
        return b""

    def draft(self, step: bytes) -> bytes:
        return encode(self._worker.draft(decode(step)))

    def store(self, states: bytes) -> bytes:
        self._worker.store(decode(states))
        return b""

    def states(self, tokens: list[int], prompt_length: int, taps: tuple[int, ...], draft: bool) -> dict[str, Any]:
        from rayspec.workers.states import read_states

        return read_states(self._target, self._worker.drafter if draft else None, tokens, prompt_length, taps)

    def copy_blocks(self, message: bytes) -> bytes:
        """Run a method of `HostBlocks`. The message has its name and its arguments."""
        method, *arguments = decode(message)
        getattr(self._host_blocks, method)(*arguments)
        return b""

    # A request's KV goes from a worker's host memory to that of the same rank in another replica.

    def send_blocks(self, request_id: str, seconds: float) -> list[Any]:
        """Give up a request's KV. Its saving may still be on its way through the channel."""
        return self._host_blocks.take(request_id, seconds)

    def fetch_blocks(self, request_id: str, reference: list[Any]) -> None:
        """Fetch a request's KV from another replica.

        The reference is in a list, or Ray would hold up every later call until it has the object.
        """
        saved = ray.get(reference[0], timeout=_FETCH_SECONDS)
        self._host_blocks.put(request_id, [array.copy() for array in saved])  # or they would stay in the object store

    def _add_model(self, sampler: "Sampler", blocks: int) -> None:
        from rayspec.workers.host_blocks import HostBlocks

        if not self._samplers:
            self._worker, self._host_blocks = Worker(blocks, blocks * BLOCK_SIZE, self._clock), HostBlocks()
        self._samplers.append(sampler)

    def _clock(self) -> tuple[float, float]:
        return time.time(), sum(each.kernels.seconds for each in self._samplers)
