"""Reads the config of a block drafter: DFlash in z-lab's layout, or DSpark in DeepSpec's or SpecForge's."""

import dataclasses
import json

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from rayspec.errors import ModelError
from rayspec.models.hub.folder import JsonObject, is_block_config
from rayspec.models.hub.sources import locate_source
from rayspec.models.loading.description import spec_of, with_source
from rayspec.models.specs.model_spec import Block, ModelSpec

DSPARK = "Qwen3DSparkModel"  # A drafter of this architecture has its own embedding and output head.
_DFLASH = "DFlashDraftModel"
_ARCHITECTURES = (_DFLASH, DSPARK, "DSparkDraftModel")
_ADVICE = "Use a DFlash drafter in z-lab's layout, or a DSpark one with Qwen3's layers and a vanilla Markov head."


def describe_block_drafter(model: str, target: ModelSpec, revision: str | None = None) -> ModelSpec | None:
    """Describe a block drafter, or return None if the model is not a block drafter."""
    source = locate_source(model, revision)
    config = source.read_config()
    if not is_block_config(config):
        return None
    if target.fallback:
        raise ModelError(
            f"{target.source} runs through transformers, which gives {model} no features. Use a draft model."
        )

    options = config | (config.get("dflash_config") or {})
    architectures = config.get("architectures") or [None]
    architecture = architectures[0]
    _require_supported(model, architecture, options)

    try:
        spec = _describe_layers(model, config, target.dtype)
        block = _read_block(options, architecture, spec)
    except (KeyError, ValueError, TypeError, StrictDataclassError) as error:
        raise ModelError(f"Cannot read the config of {model} ({error!r}). {_ADVICE}") from error

    # The config names the layers whose outputs the drafter reads, and each output is the next layer's input.
    output_layers = options.get("target_layer_ids") or _default_target_layers(target.layers, spec.layers)
    aux_layers = tuple(index + 1 for index in output_layers)

    has_target_shape = (
        spec.hidden_size == target.hidden_size
        and options.get("num_target_layers", target.layers) == target.layers
        and max(output_layers) < target.layers
    )
    has_target_vocabulary = block.mask_token < spec.vocab_size <= target.vocab_size
    if not (has_target_shape and has_target_vocabulary):
        raise ModelError(
            f"{model} is for a target with {options.get('num_target_layers', 'other')} layers {spec.hidden_size} wide "
            f"and {spec.vocab_size} tokens, and {target.source} has {target.layers}, {target.hidden_size} and "
            f"{target.vocab_size}. Use a drafter trained for this target."
        )

    # A drafter that uses its target's embedding and output head needs their factors too.
    if architecture != DSPARK:
        spec = dataclasses.replace(spec, embedding_scale=target.embedding_scale, logit_scale=target.logit_scale)

    return dataclasses.replace(
        with_source(spec, source),
        max_positions=target.max_positions,
        logit_cap=target.logit_cap,
        tied_embeddings=False,
        target=target,
        aux_layers=aux_layers,
        block=block,
    )


def _require_supported(model: str, architecture: str | None, options: JsonObject) -> None:
    markov_head_type = "vanilla"
    if options.get("markov_rank"):
        markov_head_type = options.get("markov_head_type", "vanilla")

    features = {
        f"the architecture {architecture}": architecture not in _ARCHITECTURES,
        "the speculators layout": "transformer_layer_config" in options,
        "a smaller vocabulary": options.get("draft_vocab_size") not in (None, 0, options.get("vocab_size")),
        f"a {markov_head_type} Markov head": markov_head_type != "vanilla",
        f"the activation {options.get('hidden_act')}": options.get("hidden_act", "silu") != "silu",
    }
    for feature, is_present in features.items():
        if is_present:
            raise ModelError(f"{model} has {feature}, which rayspec does not run. {_ADVICE}")


def _describe_layers(model: str, config: JsonObject, dtype: str) -> ModelSpec:
    """Describe the drafter as a plain Qwen3 model."""
    json.dumps(config, allow_nan=False)  # This raises ValueError for a NaN or an infinity anywhere in the config.

    qwen3_config = config | {"use_sliding_window": True}
    qwen3_config.pop("model_type", None)
    return spec_of(model, AutoConfig.for_model("qwen3", **qwen3_config), dtype)


def _read_block(options: JsonObject, architecture: str | None, spec: ModelSpec) -> Block:
    # Unless the config says otherwise, a draft block is causal only in the sliding-window layers, as in vLLM.
    is_causal = options.get("is_causal", options.get("causal"))
    if is_causal is None:
        causal = tuple(bool(attention.window) for attention in spec.attention_layers.values())
    else:
        causal = (is_causal,) * spec.layers

    markov_rank = options.get("markov_rank") or 0
    confidence_inputs = 0
    if options.get("enable_confidence_head"):
        confidence_inputs = spec.hidden_size
        if options.get("confidence_head_with_markov"):
            confidence_inputs += markov_rank

    # The anchor is row 0, which has the request's last token. By default, DFlash takes no draft token from that row.
    first_row = 1
    if options.get("sample_from_anchor", architecture != _DFLASH):
        first_row = 0

    return Block(
        rows=_read_integer(options, "block_size", minimum=first_row + 1),
        mask_token=_read_integer(options, "mask_token_id", minimum=0),
        first_row=first_row,
        causal=causal,
        markov_rank=markov_rank,
        confidence_inputs=confidence_inputs,
    )


def _read_integer(options: JsonObject, key: str, minimum: int) -> int:
    value = options[key]
    if not isinstance(value, int) or value < minimum:
        raise ValueError(f"{key} is {value}, and must be a whole number from {minimum}")
    return value


def _default_target_layers(num_target_layers: int, num_draft_layers: int) -> list[int]:
    """Return the target's layers whose outputs a DFlash drafter reads if its config names none.

    There is one for each layer of the drafter, and they are spread evenly from layer 1 to the third last layer.
    """
    if num_draft_layers <= 1:
        return [num_target_layers // 2]
    span = num_target_layers - 4
    return [round(1 + index * span / (num_draft_layers - 1)) for index in range(num_draft_layers)]
