"""Requests' KV blocks in host memory, on their way out of a worker's cache or into it."""

import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from rayspec.protocol import Array

# Scattered blocks are gathered on the device on their way to or from the host. The KV cache leaves little room for
# that, so a copy is made in pieces of at most this size.
_PIECE_BYTES = 64 << 20


class HostBlocks:
    """One worker's side of the `KVConnector`.

    Safe to use from two threads: the one that runs steps, and one that moves KV between replicas.
    """

    def __init__(self) -> None:
        self.by_block: list[Tensor] = []  # every tensor of the worker that the target's blocks index, blocks first
        self.by_hybrid_block: list[Tensor] = []
        self._saved: dict[str, list[Array]] = {}  # by request, the bytes of each tensor's blocks
        self._changed = threading.Condition()

    def save(self, request_id: str, blocks: list[int], hybrid_blocks: list[int]) -> None:
        arrays = [_to_host(tensor, blocks) for tensor in self.by_block]
        arrays += [_to_host(tensor, hybrid_blocks) for tensor in self.by_hybrid_block]
        self.put(request_id, arrays)

    def load(self, request_id: str, first: int, blocks: list[int], hybrid_blocks: list[int]) -> None:
        """Copy the request's saved blocks from number `first` on, and its pages, into these. Then forget them."""
        arrays = self.take(request_id, 0)
        page_arrays_start = len(self.by_block)
        for tensor, array in zip(self.by_block, arrays[:page_arrays_start], strict=True):
            _to_device(array[first : first + len(blocks)], tensor, blocks)
        for tensor, array in zip(self.by_hybrid_block, arrays[page_arrays_start:], strict=True):
            _to_device(array[: len(hybrid_blocks)], tensor, hybrid_blocks)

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


def _to_host(tensor: Tensor, ids: list[int]) -> Array:
    """Return the bytes of the blocks with these ids."""
    saved = torch.empty(len(ids), *tensor.shape[1:], dtype=tensor.dtype)
    for blocks, layers in _pieces(tensor, len(ids)):
        saved[blocks, layers] = tensor[ids[blocks], layers].cpu()
    return saved.view(torch.uint8).numpy()


def _to_device(array: Array, tensor: Tensor, ids: list[int]) -> None:
    """Write saved bytes into the blocks with these ids."""
    for blocks, layers in _pieces(tensor, len(ids)):
        piece = torch.from_numpy(array).view(tensor.dtype)[blocks, layers]
        tensor[ids[blocks], layers] = piece.to(tensor.device)


def _pieces(tensor: Tensor, count: int) -> Iterator[tuple[slice, slice]]:
    """Divide a copy of `count` blocks of a tensor [blocks, layers, ...] into ranges of blocks and of layers.

    A piece holds whole blocks, unless one block is too large, as a recurrent state can be.
    """
    blocks_per_piece = max(1, _PIECE_BYTES // tensor[0].nbytes)
    layers_per_piece = max(1, _PIECE_BYTES // tensor[0, 0].nbytes)
    for block in range(0, count, blocks_per_piece):
        for layer in range(0, tensor.shape[1], layers_per_piece):
            yield slice(block, block + blocks_per_piece), slice(layer, layer + layers_per_piece)
