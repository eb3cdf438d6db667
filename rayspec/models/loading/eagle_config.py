"""Reads the config of an EAGLE-3 head, in SafeAILab's, SpecForge's or speculators' layout."""

import dataclasses
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from rayspec.errors import ModelError
from rayspec.models.hub.folder import is_eagle_config, read_json
from rayspec.models.hub.locate import locate
from rayspec.models.loading.description import spec_of
from rayspec.models.specs.model_spec import Eagle, ModelSpec


def default_aux_layers(layers: int) -> tuple[int, ...]:
    return tuple(max(0, min(layers - 1, tap)) for tap in (2, layers // 2, layers - 3))


def describe_head(model: str, target: ModelSpec, revision: str | None = None) -> ModelSpec | None:
    """Describe an EAGLE-3 head, or return None if the model is not one."""
    source, commit, folder = locate(model, revision)
    raw = read_json(folder / "config.json")
    if not is_eagle_config(raw):
        return None
    if target.fallback:
        raise ModelError(
            f"{target.source} runs through transformers, which gives an EAGLE-3 head no features. Use a draft model."
        )
    fields = dict(raw.get("transformer_layer_config", raw))
    family = "qwen3" if "transformer_layer_config" in raw and fields.get("model_type") == "qwen3" else "llama"
    fields.pop("model_type", None)
    try:
        spec = spec_of(model, AutoConfig.for_model(family, **fields), target.dtype)
    except (ValueError, TypeError, StrictDataclassError) as error:
        raise ModelError(f"transformers cannot read the config of {model}: {error}") from error
    eagle, aux_layers = _eagle(raw, spec.vocab_size), _taps(raw) or default_aux_layers(target.layers)
    made_for = raw.get("target_hidden_size") or spec.hidden_size
    if made_for != target.hidden_size or not all(0 <= tap < target.layers for tap in aux_layers):
        raise ModelError(
            f"{model} reads layers {list(aux_layers)} of a target {made_for} wide, and {target.source} has "
            f"{target.layers} layers {target.hidden_size} wide. Use a head trained for this target."
        )
    if spec.layers != 1:
        raise ModelError(f"{model} has {spec.layers} layers. Use an EAGLE-3 head with one.")
    # A head's own context is only the length that it was trained at.
    return dataclasses.replace(
        spec,
        source=source,
        revision=commit,
        max_positions=target.max_positions,
        target=target,
        aux_layers=aux_layers,
        eagle=eagle,
    )


def _taps(raw: dict[str, Any]) -> tuple[int, ...]:
    flat = "transformer_layer_config" not in raw
    layers = (raw.get("eagle_config") or {} if flat else raw).get("eagle_aux_hidden_state_layer_ids") or ()
    return tuple(each + 1 if flat else each for each in layers)  # SpecForge counts layers' outputs


def _eagle(raw: dict[str, Any], vocab_size: int) -> Eagle:
    """Read the head's options. They mean the same in every layout, as in vLLM and SGLang."""
    options = raw | (raw.get("eagle_config") or {})
    return Eagle(
        "layers.0" if "transformer_layer_config" in raw else "midlayer",
        raw.get("draft_vocab_size") or vocab_size,
        norms_each_feature=bool(options.get("fc_norm")),
        norms_all_features=bool(options.get("norm_before_fc")),
        norms_residual=bool(options.get("norm_before_residual")),
        norms_state=bool(options.get("norm_output")),
    )
