"""The actor that runs a rank of the target, a drafter or both, or a reward."""

import os
from collections.abc import Callable, Collection
from typing import Any

import ray

from rayspec.actors.worker.model_host import ModelHost
from rayspec.cluster.calls import Call
from rayspec.cluster.step_socket import listen
from rayspec.protocol import Array, PackedLogitsProcessors, decode, encode

_FETCH_SECONDS = 10


class WorkerActor(ModelHost):
    """Takes the calls of a replica that serves, once `ModelHost` has loaded the models.

    The actor is synchronous, because an async actor could reorder calls, and with them the ranks' collectives.
    """

    def pid(self) -> int:
        return os.getpid()

    def open_channel(self) -> str | None:
        """Open a socket for the `CHANNEL_METHODS`, and return its path."""
        methods = [getattr(self, method.__name__) for method in CHANNEL_METHODS]
        return listen(methods, prepare_thread=self._set_device)

    # Steps. These methods take and return encoded messages, so that they can be called through the socket.

    def step(self, step: bytes) -> bytes:
        """Run a `Step` on the target's first rank."""
        assert self._worker
        output = self._worker.step(decode(step))
        return encode(output)

    def follow(self, _: bytes) -> bytes:
        """Run another rank's part of a step. The first rank sends it the inputs."""
        assert self._target
        self._target.follow()
        return b""

    def draft(self, step: bytes) -> bytes:
        """Run a `DraftStep` on a dedicated drafter."""
        assert self._worker
        output = self._worker.draft(decode(step))
        return encode(output)

    def store_hidden_states(self, hidden_states: bytes) -> bytes:
        """Keep the target's hidden states for a dedicated draft head."""
        assert self._worker
        self._worker.store(decode(hidden_states))
        return b""

    def score(self, items: bytes) -> bytes:
        """Score steps of reward-guided decoding."""
        assert self._reward
        scores = self._reward.score(decode(items))
        return encode(scores)

    def load_adapters(self, files: bytes) -> bytes:
        """Load the adapters in these files, which come by their numbers, and free all other adapters."""
        assert self._target
        self._target.model.adapters.load_only(decode(files))
        return b""

    # Copies of KV to and from host memory. These also go through the socket, to stay in order with the steps.

    def save_blocks(self, arguments: bytes) -> bytes:
        assert self._host_blocks
        request_id, blocks, hybrid_blocks = decode(arguments)
        self._host_blocks.save(request_id, blocks, hybrid_blocks)
        return b""

    def load_blocks(self, arguments: bytes) -> bytes:
        assert self._host_blocks
        request_id, first_block, blocks, hybrid_blocks = decode(arguments)
        self._host_blocks.load(request_id, first_block, blocks, hybrid_blocks)
        return b""

    def discard_blocks(self, request_id: bytes) -> bytes:
        assert self._host_blocks
        self._host_blocks.discard(decode(request_id))
        return b""

    # KV transfer. A request's KV goes from a worker's host memory to that of the same rank in another replica.

    def send_blocks(self, request_id: str, seconds: float) -> list[Array]:
        """Give up a request's KV. This waits up to `seconds`, since `save_blocks` may still be in the socket."""
        assert self._host_blocks
        return self._host_blocks.take(request_id, seconds)

    def fetch_blocks(self, request_id: str, sent: list[Call[list[Array]]]) -> None:
        """Fetch what `send_blocks` returned in another replica.

        The one reference comes in a list. Otherwise Ray would hold up every later call until it has the object.
        """
        assert self._host_blocks
        (reference,) = sent
        arrays = ray.get(reference, timeout=_FETCH_SECONDS)
        # The arrays are copied so that they do not stay in Ray's object store.
        self._host_blocks.put(request_id, [array.copy() for array in arrays])

    # Logits processors, such as grammars, are compiled on a background thread before their requests are admitted.

    def compile_logits_processors(self, logits_processors: PackedLogitsProcessors) -> bool:
        """Start compiling, and return whether that is still under way."""
        for sampler in self._samplers:
            sampler.logits_processors.start(logits_processors)
        return self.is_compiling(logits_processors.key)

    def is_compiling(self, key: str) -> bool:
        return any(sampler.logits_processors.compiling(key) for sampler in self._samplers)

    def retain_logits_processors(self, keys: Collection[str], replica_id: int) -> None:
        """Let the samplers forget the compiled logits processors, except those that the replica still needs."""
        for sampler in self._samplers:
            sampler.logits_processors.retain(keys)

    # Training

    def hidden_states(
        self, tokens: list[int], prompt_length: int, aux_layers: tuple[int, ...], with_drafter: bool
    ) -> dict[str, Any]:
        """Run one example, and return the hidden states that a head is trained on."""
        from rayspec.workers.states import read_states

        assert self._target
        drafter = self._drafter if with_drafter else None
        return read_states(self._target, drafter, tokens, prompt_length, aux_layers)


ChannelMethod = Callable[[WorkerActor, bytes], bytes]

# A call through the socket names its method by its index in this list.
CHANNEL_METHODS: list[ChannelMethod] = [
    WorkerActor.step,
    WorkerActor.follow,
    WorkerActor.draft,
    WorkerActor.store_hidden_states,
    WorkerActor.load_adapters,
    WorkerActor.save_blocks,
    WorkerActor.load_blocks,
    WorkerActor.discard_blocks,
]
