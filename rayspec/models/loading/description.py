"""Reads a model's config, through transformers, into a `ModelSpec`."""

import copy
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rayspec.errors import ModelError
from rayspec.models.families import FAMILIES, MULTIMODAL, family_class
from rayspec.models.families.llama import Family
from rayspec.models.hub.digests import digest_of
from rayspec.models.hub.folder import JsonObject
from rayspec.models.hub.sources import locate_source
from rayspec.models.hub.sources.source import ModelSource
from rayspec.models.specs.hf_config import HfConfig
from rayspec.models.specs.model_spec import Attention, FallbackShape, LayerSpec, ModelSpec, Quantization
from rayspec.models.specs.quantization_config import read_quantization, require_no_act_order
from rayspec.models.specs.rope import derive_max_positions
from rayspec.protocol import Vocabulary

# The fingerprint leaves out these keys of a config, which say where it came from or are read only by generation.
_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version", "use_cache", "eos_token_id", "pad_token_id")
_REQUIRED_KEYS = ("num_attention_heads", "num_hidden_layers", "hidden_size", "max_position_embeddings")
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(slots=True, frozen=True)
class Description:
    """What a model's metadata files say, and the source that has those files."""

    spec: ModelSpec
    source: ModelSource
    end_tokens: tuple[int, ...]
    sampling_defaults: dict[str, float]  # The model's makers recommend these sampling parameters.


def describe(model: str, dtype: str = "auto", revision: str | None = None, context: int | None = None) -> Description:
    """Locate a model and read its configs. `context` is the context length that the user asks for, if any."""
    source = locate_source(model, revision)
    config_json = source.read_config()
    hf_config = _load_hf_config(model, source, config_json)

    spec = with_source(spec_of(model, hf_config, dtype, context), source)
    significant_config = {key: value for key, value in config_json.items() if key not in _INCIDENTAL_KEYS}
    spec = dataclasses.replace(spec, config_digest=digest_of(significant_config))

    # As in transformers, config.json has a say in generation only if there is no generation config.
    generation_config = source.read_generation_config()
    if generation_config is None:
        text_config = config_json.get("text_config") or {}
        generation_config = {"eos_token_id": config_json.get("eos_token_id", text_config.get("eos_token_id"))}

    sampling_defaults = {
        key: generation_config[key] for key in _SAMPLING_KEYS if generation_config.get(key) is not None
    }
    return Description(spec, source, _end_tokens(generation_config), sampling_defaults)


def with_source(spec: ModelSpec, source: ModelSource) -> ModelSpec:
    """Record in a spec where its model comes from, so that `source_of` can find the model on any node."""
    return dataclasses.replace(spec, source=source.name, revision=source.revision, source_format=source.format)


def vocabulary_of(tokenizer: PreTrainedTokenizerFast, end_tokens: Iterable[int]) -> Vocabulary:
    """Serialise a tokenizer for the workers, which do not import transformers."""
    return Vocabulary(tokenizer.backend_tokenizer.to_str(), tuple(sorted(end_tokens)))


def spec_of(model: str, hf_config: HfConfig, dtype: str, context: int | None = None) -> ModelSpec:
    """Describe the model that a transformers config stands for or, if the model is multimodal, its text decoder."""
    text_config = _text_config(hf_config)
    family = _native_family(text_config)
    _require_supported_layer_types(model, text_config, family or Family)

    quantization_config = getattr(hf_config, "quantization_config", None)
    if not quantization_config:
        quantization_config = getattr(text_config, "quantization_config", None)
    quantization = read_quantization(model, quantization_config)
    if dtype == "auto":
        dtype = _checkpoint_dtype(hf_config, text_config, quantization)

    spec = ModelSpec(
        source=model,
        revision=None,
        dtype=dtype,
        family="",
        stack=tuple(_generic_layer(text_config, index) for index in range(text_config.num_hidden_layers)),
        hidden_size=text_config.hidden_size,
        vocab_size=text_config.vocab_size,
        max_positions=derive_max_positions(text_config, context),
        norm_epsilon=getattr(text_config, "rms_norm_eps", 0.0),
        tied_embeddings=any(getattr(config, "tie_word_embeddings", False) for config in (hf_config, text_config)),
        quantization=quantization,
    )

    if family is None:
        _require_fallback_works(spec, hf_config)
        return dataclasses.replace(spec, fallback_shape=_measure_fallback(model, text_config))

    spec = dataclasses.replace(spec, family=text_config.model_type, multimodal=hf_config.model_type in MULTIMODAL)
    spec = family.describe(text_config, spec)
    if spec.experts is not None and quantization_config:
        require_no_act_order(model, quantization_config)
    return spec


def _load_hf_config(model: str, source: ModelSource, config_json: JsonObject) -> HfConfig:
    """Have transformers read a config, and refuse any model but a transformer decoder."""
    model_type = config_json.get("model_type")
    if model_type not in (*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MULTIMODAL, *FAMILIES):
        raise ModelError(f"{model} is of type {model_type!r}. Use a causal language model that transformers knows.")

    try:
        hf_config = source.load_hf_config()
    except Exception as error:
        raise ModelError(f"transformers cannot read the config of {model}: {error}") from error

    text_config = _text_config(hf_config)
    for key in _REQUIRED_KEYS:
        if not isinstance(getattr(text_config, key, None), int):
            raise ModelError(f"The config of {model} has no {key}. Use a text-only transformer decoder.")
    return hf_config


def _end_tokens(generation_config: JsonObject) -> tuple[int, ...]:
    eos_token_id = generation_config.get("eos_token_id")
    if isinstance(eos_token_id, int):
        return (eos_token_id,)
    return tuple(sorted(set(eos_token_id or ())))


def _text_config(hf_config: HfConfig) -> HfConfig:
    if hf_config.model_type in MULTIMODAL:
        return hf_config.get_text_config()
    return hf_config


def _native_family(text_config: HfConfig) -> type[Family] | None:
    """Return the family that runs a config, or None if the model is left to transformers."""
    if text_config.model_type not in FAMILIES:
        return None
    family = family_class(text_config.model_type)
    if not family.supports(text_config):
        return None
    return family


def _require_supported_layer_types(model: str, text_config: HfConfig, family: type[Family]) -> None:
    layer_types = getattr(text_config, "layer_types", None) or ()
    unsupported = set(layer_types) - set(family.layer_types)
    if unsupported:
        raise ModelError(
            f"{model} has {min(unsupported)} layers, and rayspec has no kernels for those of {text_config.model_type}. "
            "Use a model with only full or sliding attention, or one of the Qwen3.5 family."
        )


def _checkpoint_dtype(hf_config: HfConfig, text_config: HfConfig, quantization: Quantization | None) -> str:
    dtype = text_config.dtype or hf_config.dtype
    if dtype:
        return str(dtype).removeprefix("torch.")
    if quantization is not None and quantization.layout == "mxfp4":
        return "bfloat16"  # gpt-oss names no dtype.
    return "float32"


def _generic_layer(text_config: HfConfig, layer_index: int) -> LayerSpec:
    """Describe a layer as far as all configs describe it in the same way. A family completes the description."""
    layer_config = text_config.per_layer_config[layer_index]
    num_heads = layer_config.num_attention_heads
    head_size = getattr(layer_config, "head_dim", None) or text_config.hidden_size // num_heads

    num_kv_heads = num_heads
    if getattr(layer_config, "num_key_value_heads", None):
        num_kv_heads = layer_config.num_key_value_heads
    elif getattr(layer_config, "multi_query", False):
        num_kv_heads = 1

    # A config without layer types has its sliding window, if it has one, in every layer.
    layer_types = getattr(text_config, "layer_types", None)
    window = None
    if not layer_types or layer_types[layer_index] == "sliding_attention":
        window = getattr(layer_config, "sliding_window", None)

    mlp_size = getattr(layer_config, "intermediate_size", None) or 3 * text_config.hidden_size
    return LayerSpec(Attention(num_heads, num_kv_heads, head_size, window=window), mlp_size)


def _require_fallback_works(spec: ModelSpec, hf_config: HfConfig) -> None:
    rope_parameters = str(getattr(hf_config, "rope_parameters", None))
    features = {
        "quantised weights": spec.quantization is not None,
        "parts besides its text decoder": hf_config.model_type in MULTIMODAL,
        "a soft cap on attention scores": bool(getattr(hf_config, "attn_logit_softcapping", None)),
        "RoPE that changes with the length": "dynamic" in rope_parameters or "longrope" in rope_parameters,
    }
    for feature, is_present in features.items():
        if is_present:
            raise ModelError(f"{spec.source} has {feature}, which the transformers fallback lacks. Use another model.")


def _measure_fallback(model: str, hf_config: HfConfig) -> FallbackShape:
    """Count a fallback model's parameters, by building it without memory."""
    # This import brings transformers' model code, which takes a second, and which no native family needs.
    from rayspec.models.specs.fallback_shape import fallback_shape_of

    try:
        with torch.device("meta"):
            empty_model = AutoModelForCausalLM.from_config(copy.deepcopy(hf_config), trust_remote_code=False)
    except Exception as error:  # A model's own code can raise anything.
        raise ModelError(f"transformers cannot build {model} from its config: {error!s:.300}") from error
    return fallback_shape_of(empty_model)
