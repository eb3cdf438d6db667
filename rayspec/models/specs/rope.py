"""Reads a config's RoPE."""

from typing import Any

import torch

from rayspec.errors import ModelError
from rayspec.models.specs.model_spec import ModelSpec, Rope

# The other kinds change their frequencies with the sequence's length, so cached keys would go stale.
_FIXED_SCALINGS = ("linear", "llama3", "longrope", "proportional", "yarn")


def rope_of(config: Any, spec: ModelSpec, head_size: int, layer_type: str | None = None, partial: bool = False) -> Rope:
    """`layer_type` is for a config with a RoPE for each. With `partial`, the config says how much of a head rotates."""
    stated = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if (kind := stated["rope_type"]) == "default":
        width = int(head_size * stated.get("partial_rotary_factor", 1)) if partial else head_size
        return Rope(tuple((1.0 / stated["rope_theta"] ** (torch.arange(0, width, 2).float() / width)).tolist()))
    if kind not in _FIXED_SCALINGS:
        raise ModelError(f"{spec.source} uses {kind!r} RoPE scaling. Use a model with {', '.join(_FIXED_SCALINGS)}.")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # a worker loads families without transformers

    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, seq_len=spec.max_positions, layer_type=layer_type)
    return Rope(tuple(frequencies.tolist()), scale)


def context_length(config: Any, wanted: int | None) -> int:
    """The most positions that the model supports, given the context that is `wanted`, if any is.

    Linear scaling and YaRN stretch the original context, whether or not `max_position_embeddings` was raised to match.
    LongRoPE has frequencies for the original context and others for a longer one, and an engine can have only one set.
    """
    rope, stated = getattr(config, "rope_parameters", None) or {}, config.max_position_embeddings
    original = rope.get("original_max_position_embeddings") or stated
    if rope.get("rope_type") == "longrope":
        return stated if (wanted or 0) > original else original
    return (
        max(stated, int(original * (rope.get("factor") or 1)))
        if rope.get("rope_type") in ("yarn", "linear")
        else stated
    )
