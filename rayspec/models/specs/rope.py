"""Reads the rotary position embedding from a config."""

import torch

from rayspec.errors import ModelError
from rayspec.models.specs.hf_config import HfConfig
from rayspec.models.specs.model_spec import ModelSpec, Rope

# The other kinds of scaling change their frequencies with the sequence's length, so cached keys would go stale.
_STATIC_SCALINGS = ("linear", "llama3", "longrope", "proportional", "yarn")


def get_rope(
    config: HfConfig, spec: ModelSpec, head_size: int, *, layer_type: str | None = None, partial_rotary: bool = False
) -> Rope:
    """Compute a layer's RoPE frequencies.

    `layer_type` is for a config that has a RoPE for each type of layer. With `partial_rotary`, the config's
    `partial_rotary_factor` says how much of a head rotates.
    """
    parameters = config.rope_parameters
    if layer_type:
        parameters = parameters[layer_type]

    rope_type = parameters["rope_type"]
    if rope_type == "default":
        rotary_dim = head_size
        if partial_rotary:
            rotary_dim = int(head_size * parameters.get("partial_rotary_factor", 1))
        exponents = torch.arange(0, rotary_dim, 2).float() / rotary_dim
        inv_freq = 1.0 / parameters["rope_theta"] ** exponents
        return Rope(tuple(inv_freq.tolist()))

    if rope_type not in _STATIC_SCALINGS:
        supported = ", ".join(_STATIC_SCALINGS)
        raise ModelError(f"{spec.source} uses {rope_type!r} RoPE scaling. Use a model with {supported}.")

    # A worker imports this module with the families, and must not pay for importing transformers.
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    inv_freq, scale = ROPE_INIT_FUNCTIONS[rope_type](config, seq_len=spec.max_positions, layer_type=layer_type)
    return Rope(tuple(inv_freq.tolist()), scale)


def derive_max_positions(config: HfConfig, max_model_len: int | None) -> int:
    """Return the most positions that a model supports, given the context length that the user asks for, if any."""
    parameters = getattr(config, "rope_parameters", None) or {}
    rope_type = parameters.get("rope_type")
    configured_length = config.max_position_embeddings
    original_length = parameters.get("original_max_position_embeddings") or configured_length

    # LongRoPE has frequencies for the original context and others for a longer one. An engine can have only one set.
    if rope_type == "longrope":
        if max_model_len is not None and max_model_len > original_length:
            return configured_length
        return original_length

    # These stretch the original context, whether or not `max_position_embeddings` was raised to match.
    if rope_type in ("yarn", "linear"):
        factor = parameters.get("factor") or 1
        return max(configured_length, int(original_length * factor))

    return configured_length
