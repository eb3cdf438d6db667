"""Batch-invariant layers that take the place of transformers' own in a fallback model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.activations import ACT2CLS
from transformers.pytorch_utils import Conv1D

from rayspec.kernels.conversions import round_as_asked
from rayspec.kernels.interface import Kernels
from rayspec.models.specs.fallback_shape import VECTOR_STEP, is_experts

# An entry of transformers' table is an activation's class, or a class with its arguments.
_ACTIVATION_CLASSES = {entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values()}
_SIGMOIDS = (torch.sigmoid, Tensor.sigmoid)


@dataclass(slots=True, frozen=True)
class Rounding:
    """How the matrices are rounded as they load. The first two fields are those of `ModelPlan`."""

    int8: bool = False
    quantize: str = "none"
    lm_head: nn.Module | None = None  # `target.quantize` leaves this layer 8 bits.


def replace_modules(module: nn.Module, kernels: Kernels, rounding: Rounding) -> None:
    """Replace the linear layers and the activations, and on a CPU the experts, with batch-invariant modules."""
    for name, child in list(module.named_children()):
        if type(child) is nn.Linear:
            least_bits = 8 if child is rounding.lm_head else 4
            setattr(module, name, _Linear(kernels, child.weight, child.bias, rounding, least_bits))
        elif type(child) is Conv1D:
            weight = child.get_parameter("weight").T  # Conv1D stores its matrix as [inputs, outputs].
            setattr(module, name, _Linear(kernels, weight, child.get_parameter("bias"), rounding))
        elif type(child) in _ACTIVATION_CLASSES:
            setattr(module, name, _PaddedActivation(child))
        else:
            replace_modules(child, kernels, rounding)
            # A CUDA graph cannot hold the loop over the chosen experts.
            if is_experts(child) and kernels.device.type == "cpu":
                setattr(module, name, _Experts(child, kernels, rounding))
                _InvariantRouting(kernels).apply_to(module)


class _Linear(nn.Module):
    """A linear layer that multiplies with our kernels."""

    def __init__(
        self, kernels: Kernels, matrix: Tensor, bias: Tensor | None, rounding: Rounding, least_bits: int = 4
    ) -> None:
        super().__init__()
        self._kernels = kernels
        self._weight = kernels.weight(round_as_asked(matrix, rounding.quantize, least_bits), bias, int8=rounding.int8)
        self.weight = torch.empty(0, device=kernels.device)  # Some models look up their dtype and device here.
        # While this is set, the layer copies its input there and does not multiply. Only the output head uses it.
        self.captured_input: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        if self.captured_input is not None:
            self.captured_input.copy_(rows)
            return rows[None, :, :1].clone()  # This one column stands in for the logits, which nothing reads.

        output = rows.new_empty(len(rows), self._weight.outputs)
        self._kernels.linear(self._weight, rows, output)
        return output.view(*x.shape[:-1], -1)


class _PaddedActivation(nn.Module):
    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self._activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return _on_whole_vectors(self._activation, x)


class _Experts(nn.Module):
    """Runs each expert on its rows, and adds a row's results in the order of the experts."""

    def __init__(self, original: Any, kernels: Kernels, rounding: Rounding) -> None:
        """The matrices are taken out of transformers' module `original`, which is kept for its gate and its norm."""
        super().__init__()
        self._original = original
        if original.has_gate:
            self._up_proj = _take_expert_matrices(original, "gate_up_proj", kernels, rounding)
        else:
            self._up_proj = _take_expert_matrices(original, "up_proj", kernels, rounding)
        self._down_proj = _take_expert_matrices(original, "down_proj", kernels, rounding)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        output = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            rows, choices = torch.where(top_k_index == expert)
            intermediate = self._up_proj[expert](hidden_states[rows])
            expert_output = self._down_proj[expert](self._activate(intermediate))
            if self._original.has_post_expert_norm:
                expert_output = self._original._apply_post_expert_norm(expert_output, top_k_index[rows, choices])
            output.index_add_(0, rows, expert_output * top_k_weights[rows, choices, None])
        return output

    def _activate(self, intermediate: Tensor) -> Tensor:
        if self._original.has_gate:
            return self._original._apply_gate(intermediate)
        return self._original.act_fn(intermediate)


class _InvariantRouting(TorchFunctionMode):
    """Takes over the matmuls and the sigmoids that a MoE block computes with functions, and not with modules."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels
        self._routers: dict[int, _Linear] = {}  # The key is the `id` of the parameter that holds a router's matrix.

    def apply_to(self, moe_block: nn.Module) -> None:
        """Make this mode active during every forward call of the block."""
        moe_block.register_forward_pre_hook(self._enter)
        moe_block.register_forward_hook(self._exit, always_call=True)

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is nn.functional.linear:
            return self._linear(*args, **kwargs)
        if function in _SIGMOIDS:
            return _on_whole_vectors(torch.sigmoid, args[0])
        return function(*args, **kwargs)

    def _enter(self, *_: object) -> None:
        self.__enter__()

    def _exit(self, *_: object) -> None:
        self.__exit__(None, None, None)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        # A matrix that is not a parameter is computed anew for each pass, so it cannot be packed once.
        if not isinstance(weight, nn.Parameter):
            return nn.functional.linear(input, weight, bias)

        if id(weight) not in self._routers:
            self._routers[id(weight)] = _Linear(self._kernels, weight, bias, Rounding())
        return self._routers[id(weight)](input)


def _take_expert_matrices(experts: Any, name: str, kernels: Kernels, rounding: Rounding) -> list[_Linear]:
    """Move the stacked matrices of this name out of transformers' module, into a linear layer for each expert."""
    matrices = getattr(experts, name)
    delattr(experts, name)
    if experts.is_transposed:
        matrices = matrices.transpose(1, 2)

    biases = [None] * len(matrices)
    if experts.has_bias:
        biases = getattr(experts, f"{name}_bias")
    return [_Linear(kernels, matrix, bias, rounding) for matrix, bias in zip(matrices, biases, strict=True)]


def _on_whole_vectors(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply an activation to rows that are padded to whole vectors.

    torch computes the elements after a tensor's last whole vector with other code, whose last bits differ. Without
    the padding, the number of rows in the batch would decide which elements those are.
    """
    width = x.shape[-1]
    padding = -width % VECTOR_STEP
    if padding == 0:
        return activation(x)

    padded = nn.functional.pad(x, (0, padding))
    return activation(padded)[..., :width].contiguous()
