"""What the planning and the fingerprint need to know of a fallback model, found without its weights."""

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rayspec.models.specs.model_spec import FallbackShape

VECTOR_STEP = 32  # The most floats that one turn of torch's vectorised loops takes.


def is_experts(module: nn.Module) -> bool:
    """Whether a module holds all of a layer's experts, behind transformers' common interface for them."""
    return hasattr(module, "_apply_gate") and hasattr(module, "has_gate")


def shape_of(model: PreTrainedModel) -> FallbackShape:
    linear = 0
    experts = 0
    other = 0
    input_widths = set()
    for module in model.modules():
        count = sum(each.numel() for each in module.parameters(recurse=False))
        if type(module) is nn.Linear:
            linear += count
            input_widths.add(module.in_features)
        elif type(module) is Conv1D:
            linear += count
            input_widths.add(module.nx)
        elif is_experts(module):
            experts += count
        else:
            other += count
    return FallbackShape(linear, experts, other, has_odd_widths=any(width % VECTOR_STEP for width in input_widths))
