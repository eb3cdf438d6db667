"""Reads a model's config, through transformers, into a `ModelSpec`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rayspec.errors import ModelError
from rayspec.models.hub import locate
from rayspec.models.spec import ModelSpec

_FAMILIES = ("llama",)
# The other kinds change their frequencies with the sequence's length, so cached keys would go stale.
_FIXED_ROPE_SCALINGS = ("linear", "llama3", "yarn")
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(slots=True, frozen=True)
class Description:
    spec: ModelSpec
    folder: Path
    end_tokens: tuple[int, ...]
    sampling_defaults: dict[str, float]  # what its makers recommend


def describe(model: str, dtype: str = "auto") -> Description:
    source, revision, folder = locate(model)
    raw = _read_json(folder / "config.json")
    if raw.get("model_type") not in _FAMILIES:
        raise ModelError(f"{model} is of type {raw.get('model_type')!r}. Use a model of type {', '.join(_FAMILIES)}.")
    if "quantization_config" in raw:
        raise ModelError(f"{model} is quantised. Use a bfloat16, float16 or float32 checkpoint.")
    try:
        config = AutoConfig.from_pretrained(folder)
    except Exception as error:
        raise ModelError(f"transformers cannot read the config of {model}: {error}") from error
    if config.hidden_act != "silu":
        raise ModelError(f"{model} uses the activation {config.hidden_act!r}. Use a model with silu.")

    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, rope_scale = _rope(model, config, head_size)
    spec = ModelSpec(
        source=source,
        revision=revision,
        dtype=str(config.dtype or "float32").removeprefix("torch.") if dtype == "auto" else dtype,
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        norm_epsilon=config.rms_norm_eps,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=rope_scale,
        tied_embeddings=config.tie_word_embeddings,
    )
    path = folder / "generation_config.json"
    generation = _read_json(path) if path.is_file() else {}
    defaults = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    return Description(spec, folder, _end_tokens(raw, generation), defaults)


def _rope(model: str, config: Any, head_size: int) -> tuple[torch.Tensor, float]:
    kind = config.rope_parameters["rope_type"]
    if kind == "default":
        return 1.0 / config.rope_parameters["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size), 1.0
    if kind not in _FIXED_ROPE_SCALINGS:
        raise ModelError(f"{model} uses {kind!r} RoPE scaling. Use a model with {', '.join(_FIXED_ROPE_SCALINGS)}.")
    return ROPE_INIT_FUNCTIONS[kind](config)


def _end_tokens(*configs: dict[str, Any]) -> tuple[int, ...]:
    tokens: set[int] = set()
    for source in configs:
        value = source.get("eos_token_id")
        tokens.update([value] if isinstance(value, int) else value or [])
    return tuple(sorted(tokens))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"Cannot read {path} ({error}). Repair it or download the model again.") from error
