"""Reads the target's and the drafter's descriptions, and checks that they can work together."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from rayspec.config.settings import Config
from rayspec.errors import ConfigError, ModelError
from rayspec.frontend.templates.template_file import use_template
from rayspec.models.loading.description import describe, vocabulary_of
from rayspec.models.loading.partners import partner_of
from rayspec.models.loading.updates import require_native
from rayspec.models.lora.peft import PeftAdapter
from rayspec.models.specs.length_file import find_length_head
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.plan import Models
from rayspec.models.specs.sharding import shards
from rayspec.protocol import Vocabulary
from rayspec.speculation.proposers.matching import match_drafter


@dataclass(slots=True, frozen=True)
class Pair:
    models: Models
    tokenizer: Any
    vocabulary: Vocabulary
    sampling_defaults: dict[str, float]
    suggestion: str | None  # a value for `draft.model`, if the settings name none


def read_pair(config: Config) -> Pair:
    target = describe(config.target_model, config.target.dtype, config.target.revision, config.target.max_model_len)
    tokenizer = target.source.load_tokenizer()
    if config.target.chat_template:
        use_template(tokenizer, config.target.chat_template)
    vocabulary = tokenizer.get_vocab()
    vocab_size = min(target.spec.vocab_size, max(vocabulary.values()) + 1)
    shards(target.spec, config.target.tensor_parallel, vocab_size)  # refuses an impossible size
    if (config.target.max_model_len or 0) > target.spec.max_positions:
        raise ConfigError(
            f"target.max_model_len is {config.target.max_model_len}, but {config.target_model} has "
            f"{target.spec.max_positions} positions. Use at most that."
        )
    for source in config.lora.values():  # so that a wrong one is refused before any weights load
        require_native(target.spec, "LoRA adapters")
        PeftAdapter(source)
    drafter = None
    if config.has_draft_model:
        drafter = match_drafter(config.draft_model, config.draft.revision, target, tokenizer)
        _require_reach(config, drafter.proposer.block_tokens)
    if config.reward.on and drafter and not drafter.proposer.standalone:
        raise ModelError(
            f"{config.draft_model} cannot write steps by itself. "
            "Reward-guided decoding needs a whole draft model with the target's tokenizer."
        )
    reward = _reward_model(config.reward.model) if config.reward.model and config.reward.has_actor else None
    head = drafter.spec if drafter and drafter.spec.eagle else None
    length_head = find_length_head(config.routing.predictor, target.spec, head) if config.routing.predictor else None
    end_tokens = {*target.end_tokens, *([] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id])}
    return Pair(
        Models(target.spec, drafter, vocab_size, length_head, reward),
        tokenizer,
        vocabulary_of(tokenizer, end_tokens),
        target.sampling_defaults,
        partner_of(target.spec, target.source) if config.target.model and not config.draft.model else None,
    )


def _require_reach(config: Config, block: int) -> None:
    if block and (config.speculation.tree is True or (config.speculation.length or 0) > block):
        raise ConfigError(
            f"{config.draft_model} drafts chains of up to {block} tokens. "
            "Remove speculation.tree, and set speculation.length no higher."
        )


def _reward_model(model: str) -> ModelSpec:
    """Describe the reward model. Its layout shows only in its tensors, which the worker checks."""
    spec = describe(model).spec
    if spec.fallback or spec.recurrent:
        raise ModelError(f"{model} is no process reward model that rayspec reads. Use a Skywork or Qwen one.")
    return dataclasses.replace(spec, tied_embeddings=True)  # it has no use for an output head
