"""Reads a model's config, through transformers, into a `ModelSpec`."""

import copy
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rayspec.errors import ModelError
from rayspec.models.families import FAMILIES, MULTIMODAL, family_class
from rayspec.models.families.llama import Family
from rayspec.models.hub.digests import digest_of
from rayspec.models.hub.folder import TOKENIZER_FILES, has_any, read_json
from rayspec.models.hub.locate import locate
from rayspec.models.specs.fallback_shape import shape_of
from rayspec.models.specs.model_spec import Attention, FallbackShape, LayerSpec, ModelSpec
from rayspec.models.specs.quantization_config import quantization_of, require_one_order
from rayspec.models.specs.rope import context_length
from rayspec.protocol import Vocabulary

# Keys of a config that say where it came from, or that only generation reads.
_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version", "use_cache", "eos_token_id", "pad_token_id")
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(slots=True, frozen=True)
class Description:
    spec: ModelSpec
    folder: Path
    end_tokens: tuple[int, ...]
    sampling_defaults: dict[str, float]  # what its makers recommend


def describe(model: str, dtype: str = "auto", revision: str | None = None, context: int | None = None) -> Description:
    """Locate a model and read its configs. `context` is the length that it is wanted for: see `context_length`."""
    source, commit, folder = locate(model, revision)
    raw = read_json(folder / "config.json")
    spec = spec_of(model, _config(model, folder, raw), dtype, context)
    config_digest = digest_of({key: value for key, value in raw.items() if key not in _INCIDENTAL_KEYS})
    spec = dataclasses.replace(spec, source=source, revision=commit, config_digest=config_digest)
    # As in transformers, config.json has a say in generation only if there is no generation config.
    path, stated_end = folder / "generation_config.json", ((raw.get("text_config") or {}) | raw).get("eos_token_id")
    generation: dict[str, Any] = read_json(path) if path.is_file() else {"eos_token_id": stated_end}
    defaults = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    ends = generation.get("eos_token_id")
    return Description(spec, folder, tuple(sorted({ends} if isinstance(ends, int) else set(ends or ()))), defaults)


def load_tokenizer(model: Description) -> Any:
    advice = "Save the tokenizer beside the weights, with its tokenizer.json."
    if not has_any(model.folder, TOKENIZER_FILES):
        raise ModelError(f"{model.spec.source} has no tokenizer. {advice}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(model.folder, trust_remote_code=False)
    except Exception as error:
        raise ModelError(f"Cannot load the tokenizer of {model.spec.source} ({error!s:.200}). {advice}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(f"The tokenizer of {model.spec.source} is not one of the tokenizers library. {advice}")
    return tokenizer


def spec_of(model: str, whole: Any, dtype: str, context: int | None = None) -> ModelSpec:
    """Describe the model that a transformers config stands for, or its text decoder."""
    config, multimodal = _text_config(whole), whole.model_type in MULTIMODAL
    family = family_class(config.model_type) if config.model_type in FAMILIES else None
    family = family if family and family.runs(config) else None
    if other := set(getattr(config, "layer_types", None) or ()) - set((family or Family).mixers):
        raise ModelError(
            f"{model} has {min(other)} layers, and rayspec has no kernels for those of {config.model_type}. "
            "Use a model with only full or sliding attention, or one of the Qwen3.5 family."
        )
    stated = getattr(whole, "quantization_config", None) or getattr(config, "quantization_config", None)
    quantization = quantization_of(model, stated)
    usual = "bfloat16" if quantization and quantization.layout == "mxfp4" else "float32"  # gpt-oss names no dtype
    spec = ModelSpec(
        source=model,
        revision=None,
        dtype=str(config.dtype or whole.dtype or usual).removeprefix("torch.") if dtype == "auto" else dtype,
        family=config.model_type if family else "",
        stack=tuple(_plain_layer(config, index) for index in range(config.num_hidden_layers)),
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        max_positions=context_length(config, context),
        norm_epsilon=getattr(config, "rms_norm_eps", 0.0),
        tied_embeddings=any(getattr(each, "tie_word_embeddings", False) for each in (whole, config)),
        quantization=quantization,
        multimodal=multimodal and bool(family),
    )
    if family:
        if (spec := family.describe(config, spec)).experts and stated:
            require_one_order(model, stated)
        return spec
    _require_fallback_works(spec, whole)
    return dataclasses.replace(spec, fallback_shape=_fallback_shape(model, config))


def _text_config(config: Any) -> Any:
    return config.get_text_config() if config.model_type in MULTIMODAL else config


def _plain_layer(config: Any, index: int) -> LayerSpec:
    """A layer, as far as all configs describe it in the same way."""
    kinds, own = getattr(config, "layer_types", None), config.per_layer_config[index]
    heads, window = own.num_attention_heads, getattr(own, "sliding_window", None)
    kv_heads = getattr(own, "num_key_value_heads", None) or (1 if getattr(own, "multi_query", False) else heads)
    size = getattr(own, "head_dim", None) or config.hidden_size // heads
    attention = Attention(
        heads, kv_heads, size, window=None if kinds and kinds[index] != "sliding_attention" else window
    )
    return LayerSpec(attention, getattr(own, "intermediate_size", None) or 3 * config.hidden_size)


def _config(model: str, folder: Path, raw: dict[str, Any]) -> Any:
    if raw.get("model_type") not in (*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MULTIMODAL, *FAMILIES):
        raise ModelError(
            f"{model} is of type {raw.get('model_type')!r}. Use a causal language model that transformers knows."
        )
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ModelError(f"transformers cannot read the config of {model}: {error}") from error
    for key in "num_attention_heads", "num_hidden_layers", "hidden_size", "max_position_embeddings":
        if not isinstance(getattr(_text_config(config), key, None), int):
            raise ModelError(f"The config of {model} has no {key}. Use a text-only transformer decoder.")
    return config


def _require_fallback_works(spec: ModelSpec, config: Any) -> None:
    rope = str(getattr(config, "rope_parameters", None))
    obstacles = {
        "quantised weights": spec.quantization,
        "parts besides its text decoder": config.model_type in MULTIMODAL,
        "a soft cap on attention scores": getattr(config, "attn_logit_softcapping", None),
        "RoPE that changes with the length": "dynamic" in rope or "longrope" in rope,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ModelError(f"{spec.source} has {obstacle}, which the transformers fallback lacks. Use another model.")


def _fallback_shape(model: str, config: Any) -> FallbackShape:
    try:
        with torch.device("meta"):
            built = AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=False)
    except Exception as error:  # any model's code can raise anything
        raise ModelError(f"transformers cannot build {model} from its config: {error!s:.300}") from error
    return shape_of(built)


def vocabulary_of(tokenizer: Any, end_tokens: Iterable[int]) -> Vocabulary:
    return Vocabulary(tokenizer.backend_tokenizer.to_str(), tuple(sorted(end_tokens)))
