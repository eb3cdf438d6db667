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

    def memory(self, device: str) -> Memory:
        node = f"node {ray.util.get_node_ip_address()}"
        if device == "cpu":
            return Memory(node, free_host_bytes())
        import torch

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
    ) -> tuple[str, str | None]:
        """Returns the kernels' name, and a warning if they are a fallback."""
        from rayspec.kernels.selection import select_kernels
        from rayspec.models.collectives import Ranks
        from rayspec.workers.loading import load_decoder
        from rayspec.workers.sampling import Sampler
        from rayspec.workers.verifier import Verifier

        Ranks(rank, plan.ranks).join(rendezvous, plan.device, seconds)
        kernels, warning = select_kernels(plan.device, plan.threads)
        self._verifier = Verifier(load_decoder(plan, kernels, blocks, rank), Sampler(kernels, vocabulary))
        return kernels.name, warning

    def load_draft(self, plan: ModelPlan, vocabulary: Vocabulary, blocks: int) -> None:
        from rayspec.kernels.selection import select_kernels
        from rayspec.workers.drafter import Drafter
        from rayspec.workers.loading import load_decoder
        from rayspec.workers.sampling import Sampler

        kernels, _ = select_kernels(plan.device, plan.threads)
        self._drafter = Drafter(load_decoder(plan, kernels, blocks), Sampler(kernels, vocabulary))

    def verify(self, job: bytes) -> bytes:
        return encode(self._verifier.verify(decode(job)))

    def draft(self, job: bytes) -> bytes:
        return encode(self._drafter.draft(decode(job)))
