"""The reference kernels for the rotary embedding, for writing the KV cache, and for attention."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.interface import AttentionMetadata, AttentionParameters
from rayspec.kernels.kv_cache import MAX_CODES, SMALLEST_PEAK, KVCache, hadamard_order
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

    if cache.is_quantized:
        heads.copy_(hadamard_transform(heads))


def hadamard_transform(heads: Tensor) -> Tensor:
    """Multiply each run of the last dimension by an orthonormal Hadamard matrix, which is built as Sylvester did."""
    order = hadamard_order(heads.shape[-1])
    transformed = heads * (1 / heads.new_tensor(order).sqrt())

    distance = 1
    while distance < order:
        first, second = transformed.unflatten(-1, (-1, 2, distance)).unbind(-2)
        transformed = torch.stack([first + second, first - second], dim=-2).flatten(-3)
        distance *= 2
    return transformed


def quantize_heads(heads: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the codes of heads [..., head_size], and the scale of each head."""
    max_code = heads.new_tensor(MAX_CODES[dtype])
    peaks = heads.abs().amax(-1).clamp_min(SMALLEST_PEAK)
    codes = (heads * (max_code / peaks)[..., None]).round()
    return codes.to(dtype), peaks / max_code


def store(qkv: Tensor, cache: KVCache, metadata: AttentionMetadata) -> None:
    """Write the keys and the values of each row that is not padding to the row's slot."""
    shape = cache.shape_for(qkv)
    heads = qkv.view(len(qkv), -1, shape.head_size)
    is_real = metadata.positions >= 0
    slots = metadata.positions.long() + _unpack_tree_masks(metadata.tree_masks).sum(1)
    blocks = metadata.tables[metadata.table_starts + slots // BLOCK_SIZE].long()

    keys, values = heads[is_real, shape.num_heads :].chunk(2, dim=1)
    write_slots(cache, blocks[is_real], slots[is_real] % BLOCK_SIZE, keys, values)


def write_slots(cache: KVCache, blocks: Tensor, offsets: Tensor, keys: Tensor, values: Tensor) -> None:
    """Convert keys and values [slots, kv_heads, head_size] to the cache's type, and write them to these slots."""
    dtype = cache.keys.dtype
    if cache.key_scales is None or cache.value_scales is None:
        limit = torch.finfo(dtype).max
        keys = keys.clamp(-limit, limit).to(dtype)
        values = values.clamp(-limit, limit).to(dtype)
    else:
        keys, cache.key_scales[blocks, :, offsets] = quantize_heads(keys, dtype)
        values, cache.value_scales[blocks, :, offsets] = quantize_heads(values, dtype)

    cache.keys[blocks, :, :, offsets] = keys
    cache.values[blocks, :, offsets, : values.shape[-1]] = values


def dequantized(cache: KVCache) -> tuple[Tensor, Tensor]:
    """Return a cache's keys and values, each as float32 [blocks, kv_heads, BLOCK_SIZE, head_size]."""
    keys = cache.keys.mT.float()
    values = cache.values[..., : keys.shape[-1]].float()
    if cache.key_scales is None or cache.value_scales is None:
        return keys, values
    return keys * cache.key_scales[..., None], values * cache.value_scales[..., None]


def _read_slots(cache: KVCache, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the keys and the values of these slots, each as float32 [kv_heads, slots, head_size]."""
    used_blocks, block_indices = blocks.unique(return_inverse=True)
    keys, values = dequantized(cache.map(lambda tensor: tensor[used_blocks]))
    return keys[block_indices, :, offsets].transpose(0, 1), values[block_indices, :, offsets].transpose(0, 1)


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
        keys, values = _read_slots(cache, blocks, context.slots % BLOCK_SIZE)
        results = _attend_chunk(queries[rows], keys, values, context.is_visible, parameters)
        if cache.is_quantized:
            results = hadamard_transform(results)
        out[rows] = results.flatten(1)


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
    """Return the results [rows, heads, head_size].

    `queries` is [rows, heads, head_size], and is already scaled. `keys` and `values` are [kv_heads, slots, head_size].
    """
    num_rows, num_heads, _ = queries.shape
    num_kv_heads = len(keys)

    grouped_queries = queries.transpose(0, 1).unflatten(0, (num_kv_heads, -1))  # [kv_heads, group, rows, head_size]
    scores = (grouped_queries @ keys.mT[:, None]).flatten(0, 1)  # [heads, rows, slots]
    if parameters.cap:
        scores = torch.tanh(scores / parameters.cap) * parameters.cap
    scores = scores.masked_fill(~is_visible, -math.inf)

    sinks = parameters.sinks
    if sinks is None:
        sinks = scores.new_full((num_heads,), _NO_SINK)
    sink_scores = sinks[:, None, None].expand(-1, num_rows, 1)
    probabilities = torch.cat([scores, sink_scores], dim=2).softmax(2)[..., :-1]

    grouped_probabilities = probabilities.unflatten(0, (num_kv_heads, -1))
    results = grouped_probabilities @ values[:, None]  # [kv_heads, group, rows, head_size]
    return results.permute(2, 0, 1, 3).flatten(1, 2)


def _unpack_tree_masks(tree_masks: Tensor) -> Tensor:
    """Unpack masks [rows] into booleans [rows, 32]."""
    bit_indices = torch.arange(_TREE_MASK_BITS, device=tree_masks.device)
    return (tree_masks[:, None] >> bit_indices & 1).bool()
