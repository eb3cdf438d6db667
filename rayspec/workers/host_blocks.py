"""Requests' KV blocks in host memory, on their way out of a worker's cache or into it."""

import threading

import torch
from torch import Tensor

from rayspec.protocol import Array


class HostBlocks:
    """One worker's side of the `KVConnector`.

    Safe to use from two threads: the one that runs steps, and one that moves KV between replicas.
    """

    def __init__(self) -> None:
        self.by_block: list[Tensor] = []  # every tensor of the worker that the target's blocks index, blocks first
        self.by_page: list[Tensor] = []
        self._saved: dict[str, list[Array]] = {}  # by request, the bytes of each tensor's blocks
        self._changed = threading.Condition()

    def save(self, request_id: str, blocks: list[int], pages: list[int]) -> None:
        parts = [tensor[blocks] for tensor in self.by_block] + [tensor[pages] for tensor in self.by_page]
        self.put(request_id, [part.cpu().contiguous().view(torch.uint8).numpy() for part in parts])

    def load(self, request_id: str, first: int, blocks: list[int], pages: list[int]) -> None:
        """Copy the request's saved blocks from number `first` on, and its pages, into these. Then forget them."""
        places = [(each, first, blocks) for each in self.by_block] + [(each, 0, pages) for each in self.by_page]
        for (tensor, start, ids), array in zip(places, self.take(request_id, 0), strict=True):
            if ids:
                tensor[ids] = torch.from_numpy(array[start : start + len(ids)]).view(tensor.dtype).to(tensor.device)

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
