"""Requests' KV blocks in host memory, on their way out of a worker's cache or into it."""

import threading

import torch
from torch import Tensor

from rayspec.protocol import Array


class HostBlocks:
    """Safe to use from two threads: the one that runs steps, and one that moves KV between replicas."""

    def __init__(self) -> None:
        self.paged: list[Tensor] = []  # every tensor of the worker that the target's blocks index, blocks first
        self._saved: dict[str, list[Array]] = {}  # by request, the bytes of each tensor's blocks
        self._changed = threading.Condition()

    def save(self, request_id: str, blocks: list[int]) -> None:
        self.put(request_id, [tensor[blocks].cpu().contiguous().view(torch.uint8).numpy() for tensor in self.paged])

    def load(self, request_id: str, first: int, blocks: list[int]) -> None:
        """Write the saved blocks from `first` on into these, and forget them."""
        saved = self.take(request_id, 0)
        for tensor, array in zip(self.paged, saved, strict=True) if blocks else ():
            tensor[blocks] = torch.from_numpy(array[first : first + len(blocks)]).view(tensor.dtype).to(tensor.device)

    def discard(self, request_id: str) -> None:
        with self._changed:
            self._saved.pop(request_id, None)

    def put(self, request_id: str, arrays: list[Array]) -> None:
        with self._changed:
            self._saved[request_id] = arrays
            self._changed.notify_all()

    def take(self, request_id: str, seconds: float) -> list[Array]:
        """Remove a request's blocks and return them, after waiting up to `seconds` for them to be saved."""
        with self._changed:
            self._changed.wait_for(lambda: request_id in self._saved, seconds)
            return self._saved.pop(request_id)
