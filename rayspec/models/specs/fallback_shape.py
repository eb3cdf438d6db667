"""Counts the parameters of a fallback model without its weights, for the memory plan and the fingerprint."""

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rayspec.models.specs.model_spec import FallbackShape

VECTOR_STEP = 32  # One iteration of torch's vectorised loops takes at most this many floats.


def is_experts(module: nn.Module) -> bool:
    """Return whether a module holds all of a layer's experts, behind transformers' common interface for experts."""
    # The interface is added by a decorator, so there is no base class to test for.
    return hasattr(module, "_apply_gate") and hasattr(module, "has_gate")


def fallback_shape_of(model: PreTrainedModel) -> FallbackShape:
    """Sort a transformers model's parameters into linear layers, experts and the rest."""
    linear_parameters = 0
    expert_parameters = 0
    other_parameters = 0
    input_sizes = set()

    for module in model.modules():
        num_parameters = sum(parameter.numel() for parameter in module.parameters(recurse=False))
        if type(module) is nn.Linear:
            linear_parameters += num_parameters
            input_sizes.add(module.in_features)
        elif type(module) is Conv1D:
            linear_parameters += num_parameters
            input_sizes.add(module.nx)
        elif is_experts(module):
            expert_parameters += num_parameters
        else:
            other_parameters += num_parameters

    has_odd_widths = any(size % VECTOR_STEP != 0 for size in input_sizes)
    return FallbackShape(linear_parameters, expert_parameters, other_parameters, has_odd_widths)
