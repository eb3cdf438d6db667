"""Reads the target's and the drafter's descriptions, and checks that they can work together."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from rayspec.config.settings import Config
from rayspec.errors import ConfigError, ModelError
from rayspec.frontend.templates.template_file import use_template
from rayspec.models.hub.sources.hugging_face import load_tokenizer_of
from rayspec.models.hub.sources.source import ModelSource
from rayspec.models.loading.description import describe, vocabulary_of
from rayspec.models.loading.partners import partner_of
from rayspec.models.loading.updates import require_native
from rayspec.models.lora.peft import PeftAdapter
from rayspec.models.specs.length_file import find_length_head
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.plan import Drafter, Models
from rayspec.models.specs.sharding import shards
from rayspec.protocol import Vocabulary
from rayspec.speculation.proposers.matching import match_drafter


@dataclass(slots=True, frozen=True)
class Pair:
    """The target and its helpers, with the target's tokenizer."""

    models: Models
    tokenizer: Any
    vocabulary: Vocabulary
    sampling_defaults: dict[str, float]
    suggestion: str | None  # This is a value to suggest for `draft.model`, if the settings name no drafter.


def read_pair(config: Config) -> Pair:
    """Describe the models, and refuse any setting that they cannot serve. No weights are loaded."""
    target = describe(config.target_model, config.target.dtype, config.target.revision, config.target.max_model_len)
    tokenizer = _load_tokenizer(config, target.source)
    if config.target.chat_template:
        use_template(tokenizer, config.target.chat_template)

    # A model's output head may be padded beyond the tokenizer's last id.
    num_token_ids = max(tokenizer.get_vocab().values()) + 1
    vocab_size = min(target.spec.vocab_size, num_token_ids)
    _check_target(config, target.spec, vocab_size)

    drafter = None
    if config.has_draft_model:
        drafter = match_drafter(config.draft_model, config.draft.revision, target, tokenizer)
        _check_drafter(config, drafter)

    reward_spec = None
    if config.reward.model and config.reward.has_actor:
        reward_spec = _reward_model(config.reward.model)

    length_head = None
    if config.routing.predictor:
        eagle_spec = drafter.spec if drafter and drafter.spec.eagle else None
        length_head = find_length_head(config.routing.predictor, target.spec, eagle_spec)

    end_tokens = set(target.end_tokens)
    if tokenizer.eos_token_id is not None:
        end_tokens.add(tokenizer.eos_token_id)

    suggestion = None
    if config.target.model and not config.draft.model:
        suggestion = partner_of(target.spec, target.source)

    return Pair(
        models=Models(target.spec, drafter, vocab_size, length_head, reward_spec),
        tokenizer=tokenizer,
        vocabulary=vocabulary_of(tokenizer, end_tokens),
        sampling_defaults=target.sampling_defaults,
        suggestion=suggestion,
    )


def _load_tokenizer(config: Config, source: ModelSource) -> Any:
    if config.target.tokenizer:
        return load_tokenizer_of(config.target.tokenizer)
    return source.load_tokenizer()


def _check_target(config: Config, spec: ModelSpec, vocab_size: int) -> None:
    # Sharding refuses a number of ranks that the model cannot be split into.
    shards(spec, config.target.tensor_parallel, vocab_size)

    if config.target.quantize != "none" and spec.quantization is not None:
        raise ConfigError(f"{config.target_model} is quantised already. Remove target.quantize.")

    max_model_len = config.target.max_model_len
    if max_model_len is not None and max_model_len > spec.max_positions:
        raise ConfigError(
            f"target.max_model_len is {max_model_len}, but {config.target_model} has "
            f"{spec.max_positions} positions. Use at most that."
        )

    # Opening an adapter refuses one that is missing or malformed.
    for source in config.lora.values():
        require_native(spec, "LoRA adapters")
        PeftAdapter(source)


def _check_drafter(config: Config, drafter: Drafter) -> None:
    block_tokens = drafter.proposer.block_tokens
    wants_more_than_a_block = config.speculation.tree is True or (config.speculation.length or 0) > block_tokens
    if block_tokens and wants_more_than_a_block:
        raise ConfigError(
            f"{config.draft_model} drafts chains of up to {block_tokens} tokens. "
            "Remove speculation.tree, and set speculation.length no higher."
        )

    if config.draft.names_window and drafter.proposer.reads_target:
        raise ConfigError(f"draft.window is for a whole draft model, and {config.draft_model} is a head. Remove it.")

    if config.reward.on and not drafter.proposer.standalone:
        raise ModelError(
            f"{config.draft_model} cannot write steps by itself. "
            "Reward-guided decoding needs a whole draft model with the target's tokenizer."
        )


def _reward_model(model: str) -> ModelSpec:
    """Describe the reward model. Its layout shows only in its tensors, which the worker checks."""
    spec = describe(model).spec
    if spec.fallback or spec.recurrent:
        raise ModelError(f"{model} is no process reward model that rayspec reads. Use a Skywork or Qwen one.")
    # A reward model has no use for an output head, and a model with tied embeddings loads none.
    return dataclasses.replace(spec, tied_embeddings=True)
