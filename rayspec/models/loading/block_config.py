"""Reads the config of a block drafter: DFlash in z-lab's layout, or DSpark in DeepSpec's or SpecForge's."""

import dataclasses
import json
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from rayspec.errors import ModelError
from rayspec.models.hub.folder import is_block_config, read_json
from rayspec.models.hub.locate import locate
from rayspec.models.loading.description import spec_of
from rayspec.models.specs.model_spec import Attention, Block, ModelSpec

DSPARK = "Qwen3DSparkModel"  # it has its own embedding and output head
_DFLASH = "DFlashDraftModel"
_ARCHITECTURES = (_DFLASH, DSPARK, "DSparkDraftModel")
_ADVICE = "Use a DFlash drafter in z-lab's layout, or a DSpark one with Qwen3's layers and a vanilla Markov head."


def describe_block_drafter(model: str, target: ModelSpec, revision: str | None = None) -> ModelSpec | None:
    """Describe a block drafter, or return None if the model is not one."""
    source, commit, folder = locate(model, revision)
    if not is_block_config(raw := read_json(folder / "config.json")):
        return None
    if target.fallback:
        raise ModelError(
            f"{target.source} runs through transformers, which gives {model} no features. Use a draft model."
        )
    options, kind = raw | (raw.get("dflash_config") or {}), (raw.get("architectures") or [None])[0]
    _require_supported(model, kind, options)
    try:
        json.dumps(raw, allow_nan=False)  # refuses NaN and infinity anywhere in the config
        fields = {key: value for key, value in raw.items() if key != "model_type"}
        config = AutoConfig.for_model("qwen3", **fields | {"use_sliding_window": True})
        spec = spec_of(model, config, target.dtype)
        block = _block(options, kind, spec)
    except (KeyError, ValueError, TypeError, StrictDataclassError) as error:
        raise ModelError(f"Cannot read the config of {model} ({error!r}). {_ADVICE}") from error
    outputs = options.get("target_layer_ids") or _spread(target.layers, spec.layers)
    fits = spec.hidden_size == target.hidden_size and options.get("num_target_layers", target.layers) == target.layers
    if not (fits and max(outputs) < target.layers and block.mask_token < spec.vocab_size <= target.vocab_size):
        raise ModelError(
            f"{model} is for a target with {options.get('num_target_layers', 'other')} layers {spec.hidden_size} wide "
            f"and {spec.vocab_size} tokens, and {target.source} has {target.layers}, {target.hidden_size} and "
            f"{target.vocab_size}. Use a drafter trained for this target."
        )
    scales: dict[str, Any] = (
        {} if kind == DSPARK else {"embedding_scale": target.embedding_scale, "logit_scale": target.logit_scale}
    )
    return dataclasses.replace(
        spec,
        source=source,
        revision=commit,
        max_positions=target.max_positions,
        logit_cap=target.logit_cap,
        tied_embeddings=False,
        target=target,
        aux_layers=tuple(each + 1 for each in outputs),
        block=block,
        **scales,
    )


def _require_supported(model: str, kind: str | None, options: dict[str, Any]) -> None:
    markov = options.get("markov_head_type", "vanilla") if options.get("markov_rank") else "vanilla"
    obstacles = {
        f"the architecture {kind}": kind not in _ARCHITECTURES,
        "the speculators layout": "transformer_layer_config" in options,
        "a smaller vocabulary": options.get("draft_vocab_size") not in (None, 0, options.get("vocab_size")),
        f"a {markov} Markov head": markov != "vanilla",
        f"the activation {options.get('hidden_act')}": options.get("hidden_act", "silu") != "silu",
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ModelError(f"{model} has {obstacle}, which rayspec does not run. {_ADVICE}")


def _block(options: dict[str, Any], kind: str | None, spec: ModelSpec) -> Block:
    """Unless the config says otherwise, a block is causal only in its sliding layers, as in vLLM."""
    stated, rank = options.get("is_causal", options.get("causal")), options.get("markov_rank") or 0
    windows = [isinstance(each.mixer, Attention) and bool(each.mixer.window) for each in spec.stack]
    inputs = spec.hidden_size + rank * bool(options.get("confidence_head_with_markov"))
    first = 0 if options.get("sample_from_anchor", kind != _DFLASH) else 1
    return Block(
        _whole(options, "block_size", first + 1),
        _whole(options, "mask_token_id", 0),
        first,
        tuple(each if stated is None else stated for each in windows),
        rank,
        inputs if options.get("enable_confidence_head") else 0,
    )


def _whole(options: dict[str, Any], key: str, least: int) -> int:
    if not isinstance(value := options[key], int) or value < least:
        raise ValueError(f"{key} is {value}, and must be a whole number from {least}")
    return value


def _spread(target_layers: int, count: int) -> list[int]:
    """The target's layers whose outputs a DFlash drafter reads if its config names none."""
    return (
        [round(1 + n * (target_layers - 4) / (count - 1)) for n in range(count)] if count > 1 else [target_layers // 2]
    )
