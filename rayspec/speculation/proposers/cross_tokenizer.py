"""Drafts with a model that has another tokenizer, by token-level intersection (arXiv 2502.05202).

It drafts only tokens that both vocabularies spell alike, under the target's ids and so under the target's noise. A
target token that it lacks is read as several of its own, so its positions differ from the target's.
"""

import functools
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rayspec.models.forward.paged_model import PagedModel
from rayspec.models.loading.build import load_decoder
from rayspec.models.specs.plan import ModelPlan
from rayspec.protocol import Array, PersistentBatch, Spans, Vocabulary
from rayspec.sampling.sampler import Sampler
from rayspec.sampling.token_table import token_table
from rayspec.speculation.proposers.draft_model import DraftModelProposer
from rayspec.speculation.proposers.draft_runner import DraftRunner, spread


class _Runner(DraftRunner):
    def __init__(self, model: PagedModel, sampler: Sampler, own_ids: Array) -> None:
        super().__init__(model, sampler)
        self._ids = torch.from_numpy(own_ids).to(model.kernels.device)
        self._shared = (self._ids >= 0).nonzero().flatten()
        self._shared_own = self._ids[self._shared]

    def _own_ids(self, tokens: Tensor) -> Tensor:
        return self._ids[tokens]

    def _logits(self, hidden: Tensor) -> Tensor:
        return spread(super()._logits(hidden).index_select(1, self._shared_own), self._shared, len(self._ids))


class CrossTokenizerProposer(DraftModelProposer):
    def __init__(
        self, model: PagedModel, sampler: Sampler, target: Vocabulary, own: Vocabulary, blocks: int, positions: int
    ) -> None:
        self._target, self._own = token_table(target), token_table(own)
        known = range(min(self._own.vocab_size, model.spec.vocab_size))
        by_bytes = {self._own.decode_bytes([token]): token for token in known}
        ids = [by_bytes.get(self._target.decode_bytes([token]), -1) for token in range(self._target.vocab_size)]
        for token in target.end_tokens:
            ids[token] = self._own.eos_token if ids[token] < 0 else ids[token]
        self._ids = np.array(ids)  # by the target's id; -1 if the model has no such token
        super().__init__(_Runner(model, sampler, self._ids), blocks, positions)
        self._spelling = functools.cache(self._spell)

    def start_cache(self, blocks: int, slots: int) -> None:
        super().start_cache(blocks, slots)
        self._own_lengths = np.zeros(slots, np.int64)  # by slot: what the tokens read so far came to

    @classmethod
    def load(cls, plan: ModelPlan, sampler: Sampler, blocks: int, vocabulary: Vocabulary) -> Self:
        assert plan.drafter and plan.drafter.vocabulary
        model = load_decoder(plan, sampler.kernels, blocks)
        return cls(model, sampler, vocabulary, plan.drafter.vocabulary, blocks, plan.max_positions)

    def rewind(self, slots: Array, lengths: Array) -> None:
        """Forget changed tokens.

        Tokens that were taken back have no position of the model's own, so such a request is read again.
        """
        self._num_read[slots] *= self._num_read[slots] <= lengths

    def _new_tokens(self, batch: PersistentBatch, slots: Array, starts: Array) -> Spans:
        runs = super()._new_tokens(batch, slots, starts).lists()
        spelt = [[own for token in run for own in self._spelling(token)] for run in runs]
        spans = Spans.of_lists(slots, self._own_lengths[slots] * (starts > 0), spelt)
        self._own_lengths[slots] = spans.starts + spans.counts
        return spans

    def _own_ids(self, tokens: Array) -> Array:
        return self._ids[tokens]

    def _spell(self, token: int) -> list[int]:
        own = int(self._ids[token])
        return [own] if own >= 0 else self._own.tokenize_bytes(self._target.decode_bytes([token]))
