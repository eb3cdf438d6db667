"""Reads the target's and the drafter's descriptions, and checks that they can work together."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from transformers import AutoTokenizer

from rayspec.actors.topology import Models
from rayspec.config import Config
from rayspec.errors import ConfigError, ModelError
from rayspec.models.description import Description, describe
from rayspec.models.eagle_config import describe_head
from rayspec.models.length_file import find_length_head
from rayspec.models.sharding import shards
from rayspec.protocol import Vocabulary


@dataclass(slots=True, frozen=True)
class Pair:
    models: Models
    tokenizer: Any
    vocabulary: Vocabulary
    sampling_defaults: dict[str, float]


def read_pair(config: Config) -> Pair:
    target = describe(config.target_model, config.target.dtype)
    tokenizer = _tokenizer(target)
    vocabulary = tokenizer.get_vocab()
    vocab_size = min(target.spec.vocab_size, max(vocabulary.values()) + 1)
    shards(target.spec, config.target.tensor_parallel, vocab_size)  # refuses an impossible size
    if (config.target.max_model_len or 0) > target.spec.max_positions:
        raise ConfigError(
            f"target.max_model_len is {config.target.max_model_len}, but {config.target_model} has "
            f"{target.spec.max_positions} positions. Use at most that."
        )
    draft, foreign = describe_head(config.draft_model, target.spec) if config.has_draft_model else None, None
    if config.has_draft_model and draft is None:
        drafter = describe(config.draft_model)
        draft = drafter.spec
        if _tokenizer_file(drafter) != (_tokenizer_file(target) or True):
            own = _tokenizer(drafter)
            foreign = None if _same_ids(vocabulary, own.get_vocab()) else vocabulary_of(own, drafter.end_tokens)
    length_head = find_length_head(config.routing.predictor, target.spec, draft) if config.routing.predictor else None
    end_tokens = {*target.end_tokens, *([] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id])}
    return Pair(
        Models(target.spec, draft, vocab_size, foreign, length_head),
        tokenizer,
        vocabulary_of(tokenizer, end_tokens),
        target.sampling_defaults,
    )


def vocabulary_of(tokenizer: Any, end_tokens: Iterable[int]) -> Vocabulary:
    return Vocabulary(tokenizer.backend_tokenizer.to_str(), tuple(sorted(end_tokens)))


def _tokenizer_file(model: Description) -> bytes | None:
    path = model.folder / "tokenizer.json"
    return path.read_bytes() if path.is_file() else None


def _tokenizer(model: Description) -> Any:
    advice = "Save the tokenizer beside the weights, with its tokenizer.json."
    if not any((model.folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise ModelError(f"{model.spec.source} has no tokenizer. {advice}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(model.folder, trust_remote_code=False)
    except Exception as error:
        raise ModelError(f"Cannot load the tokenizer of {model.spec.source} ({error!s:.200}). {advice}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(f"The tokenizer of {model.spec.source} is not one of the tokenizers library. {advice}")
    return tokenizer


def _same_ids(target: dict[str, int], draft: dict[str, int]) -> bool:
    """Members of one family may append tokens of their own, but agree on the ids that both use."""
    by_id = {token_id: token for token, token_id in draft.items()}
    return all(by_id.get(token_id, token) == token for token, token_id in target.items())
