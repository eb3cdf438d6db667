"""The actor that runs a target rank, a drafter or both, or a reward."""

import os
from collections.abc import Collection
from typing import Any

import ray

from rayspec.actors.worker.model_host import ModelHost
from rayspec.cluster.step_socket import listen
from rayspec.protocol import PackedLogitsProcessors, decode, encode

CHANNEL_METHODS = ("step", "follow", "draft", "store", "copy_blocks", "hold_adapters")
_FETCH_SECONDS = 10


class WorkerActor(ModelHost):
    """Takes the calls of a replica that serves, once `ModelHost` has loaded the models.

    It is synchronous: an async actor could reorder calls, and so the ranks' collectives.
    """

    def pid(self) -> int:
        return os.getpid()

    def compile_logits_processors(self, logits_processors: PackedLogitsProcessors) -> bool:
        """Start compiling token rules in the background. Returns what `compiling_logits_processors` does."""
        for sampler in list(self._samplers.values()):
            sampler.logits_processors.start(logits_processors)
        return self.compiling_logits_processors(logits_processors.key)

    def compiling_logits_processors(self, key: str) -> bool:
        return any(sampler.logits_processors.compiling(key) for sampler in list(self._samplers.values()))

    def retain_logits_processors(self, needed: Collection[str], replica: int) -> None:
        for sampler in list(self._samplers.values()):
            sampler.logits_processors.retain(needed)

    def open_channel(self) -> str | None:
        return listen([getattr(self, name) for name in CHANNEL_METHODS], self._set_device)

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

    def score(self, items: bytes) -> bytes:
        return encode(self._reward.score(decode(items)))

    def hold_adapters(self, files: bytes) -> bytes:
        self._target.model.adapters.hold(decode(files))
        return b""

    def states(self, tokens: list[int], prompt_length: int, aux_layers: tuple[int, ...], draft: bool) -> dict[str, Any]:
        from rayspec.workers.states import read_states

        return read_states(self._target, self._worker.drafter if draft else None, tokens, prompt_length, aux_layers)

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
