"""Resolves `target.kv_cache_dtype`, the type in which a model keeps its keys and values."""

import dataclasses

from rayspec.errors import ConfigError
from rayspec.models.specs.model_spec import ModelSpec


def with_kv_cache_dtype(spec: ModelSpec, kv_cache_dtype: str, multiplies_integers: bool) -> ModelSpec:
    """Return the spec of a model with its type of KV cache.

    Under `auto`, a model whose matmuls round their activations to integers has an int16 cache. That is about as precise
    as float16, and lets attention multiply integers too.
    """
    has_even_heads = all(attention.head_size % 2 == 0 for attention in spec.attention_layers.values())
    if kv_cache_dtype == "int8" and not has_even_heads:
        raise ConfigError(
            f"target.kv_cache_dtype=int8 needs heads of an even size, which {spec.source} does not have. Remove it."
        )

    if kv_cache_dtype == "int8":
        return dataclasses.replace(spec, quantized_kv="int8")
    if multiplies_integers and has_even_heads:
        return dataclasses.replace(spec, quantized_kv="int16")
    return spec
