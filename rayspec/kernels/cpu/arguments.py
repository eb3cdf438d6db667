"""Packs the arguments of a C kernel's call, and lays out the structs that several kernels share.

A kernel's one argument is a struct whose fields are all 8 bytes wide. A tensor becomes a pointer, None a null pointer,
an int an `i64`, and a float a `double`. Each tuple here has the fields of one C struct, in order.
"""

import array
import struct

import numpy as np
from torch import Tensor

from rayspec.kernels.interface import AttentionMetadata
from rayspec.kernels.kv_cache import KVCache
from rayspec.kernels.weight import Weight
from rayspec.kernels.weight_types import FLOAT_TYPES, TYPE_IDS, ActivationType

Argument = Tensor | int | float | None


def pack_arguments(arguments: tuple[Argument, ...]) -> bytes:
    """Pack a struct. Recording a pass packs hundreds of structs, so the most common kinds of field come first."""
    fields = array.array("q")
    for argument in arguments:
        if isinstance(argument, (int, np.integer)):
            fields.append(argument)
        elif argument is None:
            fields.append(0)
        elif isinstance(argument, float):
            fields.frombytes(struct.pack("d", argument))
        elif argument.is_contiguous():
            fields.append(argument.data_ptr())
        else:
            raise ValueError("the native kernels take contiguous tensors")
    return fields.tobytes()


def weight_fields(weight: Weight, integer_dot_inputs: int) -> tuple[Argument, ...]:
    """Return the fields of `Weight` in panels.h. With integer activations, a step has `integer_dot_inputs` inputs."""
    weight_type = weight.weight_type

    num_steps = weight.width
    if weight_type.activation_type is ActivationType.INT16:
        num_steps = -(-weight.inputs // integer_dot_inputs)

    plane_bytes = 0  # A grouped type and a block type have only one plane.
    if not weight_type.is_grouped and not weight_type.is_block_type:
        plane_bytes = weight.data.stride(0) * weight.data.itemsize

    scale_type = 0
    if weight.scale_dtype in FLOAT_TYPES:
        scale_type = TYPE_IDS[FLOAT_TYPES[weight.scale_dtype].name]

    headers, outliers = weight.packing or (None, None)
    return (
        weight.data,
        weight.scales,
        weight.bias,
        weight.zeros,
        weight.order,
        headers,
        outliers,
        TYPE_IDS[weight_type.name],
        weight.outputs,
        weight.inputs,
        num_steps,
        weight.group_size,
        plane_bytes,
        scale_type,
        weight.int8_activations,
    )


def kv_cache_fields(cache: KVCache) -> tuple[Argument, ...]:
    """Return the fields of `KVCache` in paged.h, for one layer.

    There may be gaps between the blocks. So the pointers come from the first block, which is contiguous.
    """
    keys = cache.keys
    values = cache.values
    _, num_kv_heads, head_size, _ = keys.shape
    return (
        keys[0],
        values[0],
        cache.key_scales,
        cache.value_scales,
        keys.stride(0) * keys.itemsize,
        values.stride(0) * values.itemsize,
        keys.itemsize,
        num_kv_heads,
        head_size,
        values.shape[-1],
    )


def paged_batch_fields(qkv: Tensor, cache: KVCache, metadata: AttentionMetadata) -> tuple[Argument, ...]:
    """Return the fields of `PagedBatch` in paged.h."""
    shape = cache.shape_for(qkv)
    return (
        *kv_cache_fields(cache),
        qkv,
        metadata.positions,
        metadata.tree_masks,
        metadata.table_starts,
        metadata.tables,
        len(qkv),
        shape.num_heads,
        shape.heads_per_row,
    )
