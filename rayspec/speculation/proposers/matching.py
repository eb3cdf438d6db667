"""Finds the proposer that runs a draft checkpoint with a given target."""

import dataclasses
from typing import Any

from rayspec.errors import ModelError
from rayspec.models.heads.mtp import describe_mtp
from rayspec.models.loading.block_config import describe_block_drafter
from rayspec.models.loading.description import Description, describe, vocabulary_of
from rayspec.models.loading.eagle_config import describe_head
from rayspec.models.specs.plan import Drafter
from rayspec.speculation.proposers import PROPOSERS


def match_drafter(model: str, revision: str | None, target: Description, tokenizer: Any) -> Drafter:
    """Choose the proposer for a draft checkpoint. `tokenizer` is the target's."""
    if model == "mtp":
        return Drafter(describe_mtp(target.spec, target.source), PROPOSERS["mtp"])

    block_spec = describe_block_drafter(model, target.spec, revision)
    if block_spec is not None and block_spec.block is not None:
        block = block_spec.block
        proposer = PROPOSERS["dflash"]
        if block.markov_rank or block.confidence_inputs:
            proposer = PROPOSERS["dspark"]
        return Drafter(block_spec, dataclasses.replace(proposer, block_tokens=block.tokens))

    eagle_spec = describe_head(model, target.spec, revision)
    if eagle_spec is not None:
        return Drafter(eagle_spec, PROPOSERS["eagle3"])

    return _match_whole_model(model, revision, target, tokenizer)


def _match_whole_model(model: str, revision: str | None, target: Description, target_tokenizer: Any) -> Drafter:
    """Choose the proposer for a checkpoint that is not a draft head, by whether it has the target's token ids."""
    draft = describe(model, revision=revision)
    if draft.spec.recurrent:
        raise ModelError(
            f"{model} has recurrent layers, which a draft model cannot have. Use draft.model=mtp, or a draft head."
        )

    # Comparing the files first saves loading a tokenizer.
    if draft.source.has_same_tokenizer_as(target.source):
        return Drafter(draft.spec, PROPOSERS["draft_model"])

    draft_tokenizer = draft.source.load_tokenizer()
    if _has_same_token_ids(target_tokenizer.get_vocab(), draft_tokenizer.get_vocab()):
        return Drafter(draft.spec, PROPOSERS["draft_model"])
    return Drafter(draft.spec, PROPOSERS["cross_tokenizer"], vocabulary_of(draft_tokenizer, draft.end_tokens))


def _has_same_token_ids(target_vocab: dict[str, int], draft_vocab: dict[str, int]) -> bool:
    """Return whether two tokenizers agree on every id that both use.

    The members of one model family may each append tokens of their own.
    """
    draft_tokens = {token_id: token for token, token_id in draft_vocab.items()}
    return all(draft_tokens.get(token_id, token) == token for token, token_id in target_vocab.items())
