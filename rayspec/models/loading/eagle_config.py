"""Reads the config of an EAGLE-3 head, in the layout of SafeAILab, of SpecForge or of the speculators library."""

import dataclasses

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from rayspec.errors import ModelError
from rayspec.models.hub.folder import JsonObject, is_eagle_config
from rayspec.models.hub.sources import locate_source
from rayspec.models.loading.description import spec_of, with_source
from rayspec.models.specs.model_spec import Eagle, ModelSpec

# Only the speculators layout has this key, under which it nests the config of the head's layer.
_LAYER_CONFIG_KEY = "transformer_layer_config"
_AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"


def default_aux_layers(layers: int) -> tuple[int, ...]:
    """Return the low, middle and high layers of the target that EAGLE-3 reads, if its config names none."""
    last_layer = layers - 1
    return tuple(max(0, min(last_layer, index)) for index in (2, layers // 2, layers - 3))


def describe_head(model: str, target: ModelSpec, revision: str | None = None) -> ModelSpec | None:
    """Describe an EAGLE-3 head, or return None if the model is not such a head."""
    source = locate_source(model, revision)
    config = source.read_config()
    if not is_eagle_config(config):
        return None
    if target.fallback:
        raise ModelError(
            f"{target.source} runs through transformers, which gives an EAGLE-3 head no features. Use a draft model."
        )

    spec = _describe_layer(model, config, target.dtype)
    aux_layers = _configured_aux_layers(config) or default_aux_layers(target.layers)

    target_hidden_size = config.get("target_hidden_size") or spec.hidden_size
    has_all_layers = all(0 <= index < target.layers for index in aux_layers)
    if target_hidden_size != target.hidden_size or not has_all_layers:
        raise ModelError(
            f"{model} reads layers {list(aux_layers)} of a target {target_hidden_size} wide, and {target.source} has "
            f"{target.layers} layers {target.hidden_size} wide. Use a head trained for this target."
        )
    if spec.layers != 1:
        raise ModelError(f"{model} has {spec.layers} layers. Use an EAGLE-3 head with one.")

    return dataclasses.replace(
        with_source(spec, source),
        max_positions=target.max_positions,  # A head's own context is only the length that it was trained at.
        target=target,
        aux_layers=aux_layers,
        eagle=_read_options(config, spec.vocab_size),
    )


def _describe_layer(model: str, config: JsonObject, dtype: str) -> ModelSpec:
    """Describe the head as a plain Llama model or, if the speculators layout says so, as a Qwen3 model."""
    layer_config = dict(config.get(_LAYER_CONFIG_KEY, config))
    model_type = layer_config.pop("model_type", None)

    family = "llama"
    if _LAYER_CONFIG_KEY in config and model_type == "qwen3":
        family = "qwen3"

    try:
        return spec_of(model, AutoConfig.for_model(family, **layer_config), dtype)
    except (ValueError, TypeError, StrictDataclassError) as error:
        raise ModelError(f"transformers cannot read the config of {model}: {error}") from error


def _configured_aux_layers(config: JsonObject) -> tuple[int, ...]:
    """Return the target's layers whose inputs the head reads. The result is empty if the config names none."""
    if _LAYER_CONFIG_KEY in config:
        return tuple(config.get(_AUX_LAYERS_KEY) or ())

    # SpecForge names the layers whose outputs the head reads, and each output is the next layer's input.
    eagle_config = config.get("eagle_config") or {}
    output_layers = eagle_config.get(_AUX_LAYERS_KEY) or ()
    return tuple(index + 1 for index in output_layers)


def _read_options(config: JsonObject, vocab_size: int) -> Eagle:
    """Read the head's options. They mean the same in every layout, as in vLLM and SGLang."""
    prefix = "midlayer"
    if _LAYER_CONFIG_KEY in config:
        prefix = "layers.0"

    options = config | (config.get("eagle_config") or {})
    return Eagle(
        prefix=prefix,
        draft_vocab_size=config.get("draft_vocab_size") or vocab_size,
        fc_norm=bool(options.get("fc_norm")),
        norm_before_fc=bool(options.get("norm_before_fc")),
        norm_before_residual=bool(options.get("norm_before_residual")),
        norm_output=bool(options.get("norm_output")),
    )
