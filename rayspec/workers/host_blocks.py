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

    Two threads may use it at once: the thread that runs steps, and a thread that moves KV between replicas.
    """

    def __init__(self) -> None:
        # The worker's tensors [blocks, layers, ...] that are indexed by the target's full-attention blocks.
        self.by_block: list[Tensor] = []
        # The worker's tensors that are indexed by the target's window blocks or state slots.
        self.by_hybrid_block: list[Tensor] = []

        # By request id, the saved bytes from each tensor of `by_block` and then from each of `by_hybrid_block`.
        self._saved: dict[str, list[Array]] = {}
        self._saved_changed = threading.Condition()

    def save(self, request_id: str, blocks: list[int], hybrid_blocks: list[int]) -> None:
        """Copy a request's full-attention blocks, and its window blocks or state slots, to host memory."""
        arrays = [_to_host(tensor, blocks) for tensor in self.by_block]
        arrays += [_to_host(tensor, hybrid_blocks) for tensor in self.by_hybrid_block]
        self.put(request_id, arrays)

    def load(self, request_id: str, first: int, blocks: list[int], hybrid_blocks: list[int]) -> None:
        """Copy what was saved of a request into these blocks, and free the host memory.

        The first `first` saved full-attention blocks are skipped, because the prefix cache has supplied them.
        """
        arrays = self.take(request_id, seconds=0)
        block_arrays = arrays[: len(self.by_block)]
        hybrid_arrays = arrays[len(self.by_block) :]

        for tensor, array in zip(self.by_block, block_arrays, strict=True):
            _to_device(array[first : first + len(blocks)], tensor, blocks)
        for tensor, array in zip(self.by_hybrid_block, hybrid_arrays, strict=True):
            _to_device(array[: len(hybrid_blocks)], tensor, hybrid_blocks)

    def discard(self, request_id: str) -> None:
        """Free what was saved of a request, if anything was."""
        with self._saved_changed:
            self._saved.pop(request_id, None)

    def put(self, request_id: str, arrays: list[Array]) -> None:
        """Keep a request's blocks, which `save` has copied or which `take` has returned in another replica."""
        with self._saved_changed:
            self._saved[request_id] = arrays
            self._saved_changed.notify_all()

    def take(self, request_id: str, seconds: float) -> list[Array]:
        """Remove a request's blocks and return them, after waiting up to `seconds` for them to be saved."""
        with self._saved_changed:
            self._saved_changed.wait_for(lambda: request_id in self._saved, seconds)
            return self._saved.pop(request_id)


def _to_host(tensor: Tensor, block_ids: list[int]) -> Array:
    """Return the bytes of the blocks with these ids."""
    saved = torch.empty(len(block_ids), *tensor.shape[1:], dtype=tensor.dtype)
    for blocks, layers in _pieces(tensor, len(block_ids)):
        saved[blocks, layers] = tensor[block_ids[blocks], layers].cpu()
    return saved.view(torch.uint8).numpy()


def _to_device(array: Array, tensor: Tensor, block_ids: list[int]) -> None:
    """Write saved bytes into the blocks with these ids."""
    for blocks, layers in _pieces(tensor, len(block_ids)):
        piece = torch.from_numpy(array).view(tensor.dtype)[blocks, layers]
        tensor[block_ids[blocks], layers] = piece.to(tensor.device)


def _pieces(tensor: Tensor, num_blocks: int) -> Iterator[tuple[slice, slice]]:
    """Divide a copy of `num_blocks` blocks of a tensor [blocks, layers, ...] into ranges of blocks and of layers.

    A piece has whole blocks, unless a single block is too large, as a recurrent state can be.
    """
    blocks_per_piece = max(1, _PIECE_BYTES // tensor[0].nbytes)
    layers_per_piece = max(1, _PIECE_BYTES // tensor[0, 0].nbytes)
    for block in range(0, num_blocks, blocks_per_piece):
        for layer in range(0, tensor.shape[1], layers_per_piece):
            yield slice(block, block + blocks_per_piece), slice(layer, layer + layers_per_piece)
