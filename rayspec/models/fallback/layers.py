"""Batch-invariant layers that take the place of transformers' own in a fallback model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.activations import ACT2CLS
from transformers.pytorch_utils import Conv1D

from rayspec.kernels.interface import Kernels
from rayspec.models.specs.fallback_shape import VECTOR_STEP, is_experts

_ACTIVATIONS = {entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values()}
_SIGMOIDS = (torch.sigmoid, Tensor.sigmoid)


def replace_modules(module: nn.Module, kernels: Kernels, int8: bool) -> None:
    """Replace the linear layers and the activations, and on a CPU the experts, with batch-invariant ones."""
    for name, child in list(module.named_children()):
        if type(child) in (nn.Linear, Conv1D):
            product: Any = child
            matrix = product.weight.T if isinstance(child, Conv1D) else product.weight
            setattr(module, name, _Linear(kernels, matrix, product.bias, int8))
        elif type(child) in _ACTIVATIONS:
            setattr(module, name, _PaddedActivation(child))
        else:
            replace_modules(child, kernels, int8)
            if is_experts(child) and kernels.device.type == "cpu":  # A GPU's graph cannot hold the loop.
                setattr(module, name, _Experts(child, kernels, int8))
                _InvariantRouting(kernels).apply_to(module)


class _Linear(nn.Module):
    def __init__(self, kernels: Kernels, matrix: Tensor, bias: Tensor | None, int8: bool) -> None:
        super().__init__()
        self._kernels = kernels
        self._weight = kernels.weight(matrix, bias, int8=int8)
        self.weight = torch.empty(0, device=kernels.device)  # some models look up their type and device here
        self.divert: Tensor | None = None  # for the head: where to put its input, in place of multiplying

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        if self.divert is not None:
            return self.divert.copy_(rows)[None, :, :1].clone()
        self._kernels.linear(self._weight, rows, out := rows.new_empty(len(rows), self._weight.outputs))
        return out.view(*x.shape[:-1], -1)


class _PaddedActivation(nn.Module):
    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self._activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return _on_whole_vectors(self._activation, x)


class _Experts(nn.Module):
    """Runs each expert on its rows, and adds a row's results in the order of the experts."""

    def __init__(self, stock: Any, kernels: Kernels, int8: bool) -> None:
        """The matrices are taken out of `stock`, which stays for its gate and its norm."""
        super().__init__()
        self._stock = stock
        self._up = _take_matrices(stock, "gate_up_proj" if stock.has_gate else "up_proj", kernels, int8)
        self._down = _take_matrices(stock, "down_proj", kernels, int8)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        stock = self._stock
        activate = stock._apply_gate if stock.has_gate else stock.act_fn
        output = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            rows, choices = torch.where(top_k_index == expert)
            result = self._down[expert](activate(self._up[expert](hidden_states[rows])))
            if stock.has_post_expert_norm:
                result = stock._apply_post_expert_norm(result, top_k_index[rows, choices])
            output.index_add_(0, rows, result * top_k_weights[rows, choices, None])
        return output


class _InvariantRouting(TorchFunctionMode):
    """Takes over the products and the sigmoids that a MoE block computes with functions, and not with modules."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels
        self._routers: dict[int, _Linear] = {}  # By the id of the parameter that holds the router's matrix.

    def apply_to(self, block: Any) -> None:
        block.register_forward_pre_hook(self._enter)
        block.register_forward_hook(self._leave, always_call=True)

    def __torch_function__(self, function: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None) -> Any:
        if function is nn.functional.linear:
            return self._linear(*arguments, **(options or {}))
        if function in _SIGMOIDS:
            return _on_whole_vectors(torch.sigmoid, arguments[0])
        return function(*arguments, **(options or {}))

    def _enter(self, *_: object) -> None:
        self.__enter__()

    def _leave(self, *_: object) -> None:
        self.__exit__(None, None, None)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not isinstance(weight, nn.Parameter):  # It is computed anew for each pass, so it cannot be packed once.
            return nn.functional.linear(input, weight, bias)
        if id(weight) not in self._routers:
            self._routers[id(weight)] = _Linear(self._kernels, weight, bias, int8=False)
        return self._routers[id(weight)](input)


def _take_matrices(stock: Any, name: str, kernels: Kernels, int8: bool) -> list[_Linear]:
    """Move a module's stacked matrices into a linear layer for each expert."""
    stacked = getattr(stock, name)
    delattr(stock, name)
    if stock.is_transposed:
        stacked = stacked.transpose(1, 2)
    biases = getattr(stock, f"{name}_bias") if stock.has_bias else [None] * len(stacked)
    return [_Linear(kernels, matrix, bias, int8) for matrix, bias in zip(stacked, biases, strict=True)]


def _on_whole_vectors(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply an activation to rows that are padded to whole vectors.

    torch computes the elements after a tensor's last whole vector with other code, whose last bits differ. Without
    the padding, the number of rows in the batch would decide which elements those are.
    """
    width = x.shape[-1]
    if width % VECTOR_STEP == 0:
        return activation(x)
    padded = nn.functional.pad(x, (0, -width % VECTOR_STEP))
    return activation(padded)[..., :width].contiguous()
