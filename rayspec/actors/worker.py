"""The actor that holds a target rank, a drafter, or both.

It is synchronous: an async actor could reorder calls, and so the ranks' collectives. The coordinator
imports this module too, which is why torch is imported only inside the methods.
"""

import os
import socket
import uuid
from typing import TYPE_CHECKING

import ray

from rayspec.actors.memory import Memory, free_host_bytes
from rayspec.errors import ResourceError
from rayspec.protocol import Vocabulary, decode, encode
from rayspec.workers.plan import ModelPlan

if TYPE_CHECKING:
    from rayspec.workers.drafter import Drafter
    from rayspec.workers.verifier import Verifier


class Worker:
    _verifier: "Verifier"
    _drafter: "Drafter"

    def pid(self) -> int:
        return os.getpid()

    def seat(self) -> tuple[str, str | None]:
        """The node and the GPU that Ray has given this worker."""
        return ray.get_runtime_context().get_node_id(), next(map(str, ray.get_gpu_ids()), None)

    def see(self, gpus: list[str]) -> None:
        """Before CUDA starts. Ray shows an actor its own GPU alone, and NCCL needs its peers for direct transfers."""
        own = self.seat()[1]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(sorted(gpus, key=lambda gpu: gpu != own))  # its own is cuda:0

    def memory(self, device: str) -> Memory:
        node = f"node {ray.util.get_node_ip_address()}"
        if device == "cpu":
            return Memory(node, free_host_bytes())
        import torch

        if not torch.cuda.is_available():
            raise ResourceError(
                f"torch on {node} cannot use its GPU. Install a CUDA build of torch, or set target.device=cpu."
            )
        return Memory(f"GPU {ray.get_gpu_ids()[0]} of {node}", torch.cuda.mem_get_info()[0])

    def rendezvous(self, one_node: bool) -> str:
        """Where the ranks meet. torch's TCP store listens on every interface, so one node uses a file."""
        if one_node:
            session = ray._private.worker._global_node.get_session_dir_path()
            return f"file://{session}/ranks-{uuid.uuid4().hex}"
        with socket.socket() as probe:
            probe.bind((ray.util.get_node_ip_address(), 0))
            return "tcp://{}:{}".format(*probe.getsockname())

    def load_target(
        self, plan: ModelPlan, vocabulary: Vocabulary, blocks: int, rank: int, rendezvous: str, seconds: float
    ) -> tuple[str, list[str]]:
        """Returns the kernels' name, and warnings."""
        from rayspec.models.collectives import Ranks
        from rayspec.workers.loading import kernels_for, load_decoder
        from rayspec.workers.sampling import Sampler
        from rayspec.workers.verifier import Verifier

        kernels, warnings = kernels_for(plan, rank)
        Ranks(rank, plan.ranks).join(rendezvous, plan.device, seconds)
        self._verifier = Verifier(load_decoder(plan, kernels, blocks, rank), Sampler(kernels, vocabulary))
        return kernels.name, warnings

    def load_draft(self, plan: ModelPlan, vocabulary: Vocabulary, blocks: int) -> tuple[str, list[str]]:
        from rayspec.workers.loading import kernels_for, load_drafter

        kernels, warnings = kernels_for(plan, 0)
        self._drafter = load_drafter(plan, kernels, blocks, vocabulary)
        return kernels.name, warnings

    def verify(self, job: bytes) -> bytes:
        return encode(self._verifier.verify(decode(job)))

    def draft(self, job: bytes) -> bytes:
        return encode(self._drafter.draft(decode(job)))
