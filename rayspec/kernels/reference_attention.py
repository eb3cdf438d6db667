"""The reference kernels for the rotary embedding, for writing the KV cache, and for attention."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.interface import AttentionMetadata, AttentionParameters, KVCache
from rayspec.protocol import BLOCK_SIZE

_MAX_CHUNK_ROWS = 256  # Attention keeps the scores of at most this many rows at a time.
_TREE_MASK_BITS = 32
_NO_SINK = -1e30  # This score is finite, so that a row which sees no slot gets zeros and not NaNs.


def rotate(qkv: Tensor, rotations: Tensor, cache: KVCache, metadata: AttentionMetadata) -> None:
    """Apply the rotary embedding to the queries and the keys, in place."""
    shape = cache.shape_for(qkv)
    rotary_dim = rotations.shape[1]
    heads = qkv.view(len(qkv), -1, shape.head_size)
    rotated = heads[:, : shape.num_heads + shape.num_kv_heads, :rotary_dim]

    cosine, sine = rotations[metadata.positions.long(), None].tensor_split(2, dim=-1)
    first, second = rotated.tensor_split(2, dim=-1)
    rotated.copy_(torch.cat([first * cosine - second * sine, second * cosine + first * sine], dim=-1))


def store(qkv: Tensor, cache: KVCache, metadata: AttentionMetadata) -> None:
    """Write the keys and the values of each row that is not padding to the row's slot."""
    shape = cache.shape_for(qkv)
    heads = qkv.view(len(qkv), -1, shape.head_size)
    limit = torch.finfo(cache.keys.dtype).max
    keys_and_values = heads[:, shape.num_heads :].clamp(-limit, limit).to(cache.keys.dtype)
    keys, values = keys_and_values.chunk(2, dim=1)

    slots = metadata.positions.long() + _unpack_tree_masks(metadata.tree_masks).sum(1)
    is_real = metadata.positions >= 0
    blocks = metadata.tables[metadata.table_starts + slots // BLOCK_SIZE].long()[is_real]
    offsets = slots[is_real] % BLOCK_SIZE
    cache.keys[blocks, :, :, offsets] = keys[is_real]
    cache.values[blocks, :, offsets, : shape.head_size] = values[is_real]


def attend(
    qkv: Tensor, cache: KVCache, metadata: AttentionMetadata, parameters: AttentionParameters, out: Tensor
) -> None:
    """Compute attention in chunks, each of which has some rows of one sequence."""
    shape = cache.shape_for(qkv)
    scale = parameters.scale or shape.head_size**-0.5
    queries = qkv.view(len(qkv), -1, shape.head_size)[:, : shape.num_heads] * scale
    out.zero_()

    chunk_starts = (metadata.offsets % _MAX_CHUNK_ROWS == 0).nonzero().flatten().tolist()
    for first_row, end_row in itertools.pairwise([*chunk_starts, len(qkv)]):
        rows = slice(first_row, end_row)
        context = _find_context(metadata.positions[rows], metadata.tree_masks[rows], parameters)
        if not len(context.slots):
            continue

        table_start = int(metadata.table_starts[first_row])
        blocks = metadata.tables[table_start + context.slots // BLOCK_SIZE].long()
        offsets = context.slots % BLOCK_SIZE
        keys = cache.keys[blocks, :, :, offsets].transpose(0, 1)
        values = cache.values[blocks, :, offsets, : shape.head_size].transpose(0, 1)
        out[rows] = _attend_chunk(queries[rows], keys, values, context.is_visible, parameters)


@dataclass(slots=True, frozen=True)
class _Context:
    """The slots of a sequence that a chunk reads."""

    slots: Tensor  # [slots]
    is_visible: Tensor  # bool [rows, slots]


def _find_context(positions: Tensor, tree_masks: Tensor, parameters: AttentionParameters) -> _Context:
    positions = positions[:, None]
    hidden_bits = _unpack_tree_masks(tree_masks)
    own_slots = positions + hidden_bits.sum(1, keepdim=True)

    # With a tree, read back at least as far as any mask reaches. Then the first slot's position is the slot itself.
    lookback = parameters.window
    if hidden_bits.any():
        lookback = max(lookback, _TREE_MASK_BITS)
    first_slot = max(parameters.lowest, int(positions.min()) + 1 - lookback)
    end_slot = max(first_slot, int(own_slots[-1]) + 1)
    slots = torch.arange(first_slot, end_slot, device=positions.device)

    mask_bit_of_slot = (own_slots - 1 - slots).clamp(0, _TREE_MASK_BITS - 1)
    is_hidden = hidden_bits.gather(1, mask_bit_of_slot) & (slots < own_slots)
    is_on_path = (slots <= own_slots) & ~is_hidden

    # The window counts positions, and only the slots on a row's own path have a position for that row.
    slot_positions = first_slot + is_on_path.cumsum(1) - 1
    is_in_window = slot_positions > positions - parameters.window
    return _Context(slots, is_on_path & is_in_window)


def _attend_chunk(
    queries: Tensor, keys: Tensor, values: Tensor, is_visible: Tensor, parameters: AttentionParameters
) -> Tensor:
    """Return the results [rows, heads * head_size].

    `queries` is [rows, heads, head_size], and is already scaled. `keys` and `values` are [kv_heads, slots, head_size].
    """
    num_rows, num_heads, _ = queries.shape
    num_kv_heads = len(keys)

    grouped_queries = queries.transpose(0, 1).unflatten(0, (num_kv_heads, -1))  # [kv_heads, group, rows, head_size]
    scores = (grouped_queries @ keys.float().mT[:, None]).flatten(0, 1)  # [heads, rows, slots]
    if parameters.cap:
        scores = torch.tanh(scores / parameters.cap) * parameters.cap
    scores = scores.masked_fill(~is_visible, -math.inf)

    sinks = parameters.sinks
    if sinks is None:
        sinks = scores.new_full((num_heads,), _NO_SINK)
    sink_scores = sinks[:, None, None].expand(-1, num_rows, 1)
    probabilities = torch.cat([scores, sink_scores], dim=2).softmax(2)[..., :-1]

    grouped_probabilities = probabilities.unflatten(0, (num_kv_heads, -1))
    results = grouped_probabilities @ values.float()[:, None]  # [kv_heads, group, rows, head_size]
    return results.permute(2, 0, 1, 3).flatten(1)


def _unpack_tree_masks(tree_masks: Tensor) -> Tensor:
    """Unpack masks [rows] into booleans [rows, 32]."""
    bit_indices = torch.arange(_TREE_MASK_BITS, device=tree_masks.device)
    return (tree_masks[:, None] >> bit_indices & 1).bool()
