"""Says where a GGUF file has each of transformers' tensors, and what llama.cpp's converter did to it.

The converter stacks the experts, reorders the rows of some matrices, and stores some vectors ready for use. A quantised
matrix is presented as its blocks, uint8 [outputs, blocks, bytes of a block], with its type in place of ".weight".
"""

import dataclasses
import enum
from dataclasses import dataclass

import numpy
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from rayspec.errors import ModelError
from rayspec.models.hub.folder import JsonObject
from rayspec.models.hub.gguf.header import Header, TensorInfo, damaged_error
from rayspec.models.hub.gguf.tensor_names import CONFIG_TENSORS, FUSED_EXPERT_MATRIX, transformers_name
from rayspec.models.hub.gguf.types import FLOAT_TYPES

Indices = NDArray[numpy.int64]

# These architectures rotate neighbouring dimensions of a head, where transformers rotates its two halves.
_INTERLEAVED_ROPE = ("llama", "mistral3", "smollm3", "granite")
# In these architectures a norm multiplies by one plus its weight, and the file has that sum.
_NORMS_PLUS_ONE = ("gemma2", "gemma3", "qwen35", "qwen35moe")
_MAX_EXPERTS = 4096


class Stored(enum.Enum):
    """What the file has in place of a tensor's values."""

    UNCHANGED = enum.auto()
    PLUS_ONE = enum.auto()
    MINUS_EXPONENTIAL = enum.auto()


@dataclass(slots=True, frozen=True)
class TensorView:
    """One of transformers' tensors, as a run of a file's bytes."""

    type_name: str
    offset: int
    shape: tuple[int, ...]
    row_order: Indices | None = None  # This has the stored row of each of the tensor's rows.
    input_order: Indices | None = None  # This has the input that each stored column multiplies.
    stored: Stored = Stored.UNCHANGED


def views_of(header: Header, architecture: str, config: JsonObject) -> dict[str, TensorView]:
    """Return the views of one file's tensors, by their names. Refuse a file with a tensor that no family has."""
    views: dict[str, TensorView] = {}
    for tensor in header.tensors:
        if tensor.name in CONFIG_TENSORS:
            continue
        name = transformers_name(tensor.name, architecture, config["num_hidden_layers"])
        if name is None:
            raise ModelError(
                f"{header.path} has the tensor {tensor.name!r:.100}, which rayspec's {architecture} does not use. "
                "Convert the model with llama.cpp's default options, or use its safetensors checkpoint."
            )

        try:
            if "{}" in name:
                views |= _expert_views(name, tensor)
            else:
                view = _view(tensor, tensor.shape, tensor.offset)
                views[_with_type(name, tensor)] = _undo_conversion(name, view, architecture, config)
        except (ValueError, LookupError, ArithmeticError) as error:
            raise damaged_error(header.path, f"{tensor.name} has the shape {list(tensor.shape)}") from error
    return views


def _view(tensor: TensorInfo, shape: tuple[int, ...], offset: int) -> TensorView:
    if tensor.type_name in FLOAT_TYPES:
        return TensorView(tensor.type_name, offset, shape)
    outputs, inputs = shape
    block_size, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[tensor.type_name]]
    return TensorView(tensor.type_name, offset, (outputs, inputs // block_size, block_bytes))


def _with_type(name: str, tensor: TensorInfo) -> str:
    if tensor.type_name in FLOAT_TYPES:
        return name
    return f"{name.removesuffix('.weight')}.{tensor.type_name.lower()}"


def _expert_views(name: str, tensor: TensorInfo) -> dict[str, TensorView]:
    """Cut a tensor that has all the experts into a view for each expert, or two if it has both the gate and up."""
    names = [name]
    if FUSED_EXPERT_MATRIX in name:
        names = [name.replace(FUSED_EXPERT_MATRIX, part) for part in ("gate_proj", "up_proj")]

    num_experts, num_rows, *row_shape = tensor.shape
    if num_experts > _MAX_EXPERTS or num_rows % len(names):
        raise ValueError
    shape = (num_rows // len(names), *row_shape)
    view_bytes = tensor.num_bytes // (num_experts * len(names))

    views = {}
    offset = tensor.offset
    for expert in range(num_experts):
        for part_name in names:
            views[_with_type(part_name.format(expert), tensor)] = _view(tensor, shape, offset)
            offset += view_bytes
    return views


def _undo_conversion(name: str, view: TensorView, architecture: str, config: JsonObject) -> TensorView:
    if ".linear_attn." in name:
        return _undo_delta_net_conversion(name, view, config)

    module = name.split(".")[-2]
    if architecture in _NORMS_PLUS_ONE and "norm" in module:
        return dataclasses.replace(view, stored=Stored.PLUS_ONE)

    if architecture in _INTERLEAVED_ROPE and module in ("q_proj", "k_proj"):
        # Within a head, the file has the rows of the two halves in turns.
        stored_rows = numpy.arange(view.shape[0]).reshape(-1, config["head_dim"] // 2, 2)
        return dataclasses.replace(view, row_order=stored_rows.swapaxes(1, 2).flatten())

    if module == "shared_expert_gate" and len(view.shape) == 1:
        return dataclasses.replace(view, shape=(1, *view.shape))
    return view


def _undo_delta_net_conversion(name: str, view: TensorView, config: JsonObject) -> TensorView:
    """transformers has the value heads of each key head together. The file has the key heads' value heads in turns."""
    module = name.removesuffix(".weight").rpartition(".")[2]
    if module == "norm":
        return view

    num_key_heads = config["linear_num_key_heads"]
    num_value_heads = config["linear_num_value_heads"]
    head_size = config["linear_value_head_dim"]
    if module in ("in_proj_a", "in_proj_b", "A_log", "dt_bias"):
        head_size = 1
    if num_value_heads * head_size > numpy.prod(view.shape):
        raise ValueError
    stored_channels = numpy.arange(num_value_heads * head_size).reshape(-1, num_key_heads, head_size)
    order = stored_channels.swapaxes(0, 1).flatten()

    if module == "out_proj":
        return dataclasses.replace(view, input_order=order.argsort())

    # In in_proj_qkv and conv1d, the values follow the queries and the keys.
    num_other_rows = view.shape[0] - len(order)
    if num_other_rows < 0:
        raise ValueError
    view = dataclasses.replace(
        view, row_order=numpy.concatenate([numpy.arange(num_other_rows), num_other_rows + order])
    )
    if module == "conv1d":
        num_channels, width = view.shape
        return dataclasses.replace(view, shape=(num_channels, 1, width))
    if module == "A_log":
        return dataclasses.replace(view, stored=Stored.MINUS_EXPONENTIAL)
    return view
