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
    if (spec := describe_block_drafter(model, target.spec, revision)) and (block := spec.block):
        name = "dspark" if block.markov_rank or block.confidence_inputs else "dflash"
        return Drafter(spec, dataclasses.replace(PROPOSERS[name], block_tokens=block.tokens))
    if head := describe_head(model, target.spec, revision):
        return Drafter(head, PROPOSERS["eagle3"])
    drafter = describe(model, revision=revision)
    if drafter.spec.recurrent:
        raise ModelError(
            f"{model} has recurrent layers, which a draft model cannot have. Use draft.model=mtp, or a draft head."
        )
    if not drafter.source.has_same_tokenizer_as(target.source):
        own = drafter.source.load_tokenizer()
        if not _same_ids(tokenizer.get_vocab(), own.get_vocab()):
            return Drafter(drafter.spec, PROPOSERS["cross_tokenizer"], vocabulary_of(own, drafter.end_tokens))
    return Drafter(drafter.spec, PROPOSERS["draft_model"])


def _same_ids(target: dict[str, int], draft: dict[str, int]) -> bool:
    """Whether two tokenizers give the same ids.

    Members of one family may append tokens of their own, but agree on the ids that both use.
    """
    by_id = {token_id: token for token, token_id in draft.items()}
    return all(by_id.get(token_id, token) == token for token, token_id in target.items())
