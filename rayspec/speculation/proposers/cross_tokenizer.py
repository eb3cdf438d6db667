"""Drafts with a model that has another tokenizer, by token-level intersection (arXiv 2502.05202).

The model drafts only tokens that both vocabularies spell alike. They are sampled under the target's ids, and so under
the target's noise. A target token that the model lacks is read as several of the model's own tokens, so the model's
positions differ from the target's.
"""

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
from rayspec.speculation.proposers.draft_model import MAX_BRANCHES, DraftModelProposer
from rayspec.speculation.proposers.draft_runner import DraftRunner, to_target_vocabulary
from rayspec.speculation.proposers.passes import Runner
from rayspec.speculation.proposers.sequences import DraftSequences

_NOT_SHARED = -1


class _VocabularyMap:
    """Translates the target's token ids into the draft model's."""

    def __init__(self, target: Vocabulary, draft: Vocabulary, num_draft_embeddings: int) -> None:
        self._target_table = token_table(target)
        self._draft_table = token_table(draft)
        self._translations: dict[int, list[int]] = {}

        draft_id_by_bytes: dict[bytes, int] = {}
        for draft_id in range(min(self._draft_table.vocab_size, num_draft_embeddings)):
            draft_id_by_bytes[self._draft_table.decode_bytes([draft_id])] = draft_id

        draft_ids = []
        for target_id in range(self._target_table.vocab_size):
            token_bytes = self._target_table.decode_bytes([target_id])
            draft_ids.append(draft_id_by_bytes.get(token_bytes, _NOT_SHARED))
        for target_id in target.end_tokens:
            if draft_ids[target_id] == _NOT_SHARED:
                draft_ids[target_id] = self._draft_table.eos_token

        self.draft_ids = np.array(draft_ids)  # [target's vocabulary]: the same token's draft id, or `_NOT_SHARED`.

    def translate(self, target_ids: list[int]) -> list[int]:
        """Spell some of the target's tokens with the draft model's tokens."""
        draft_ids: list[int] = []
        for target_id in target_ids:
            if target_id not in self._translations:
                self._translations[target_id] = self._translate_token(target_id)
            draft_ids += self._translations[target_id]
        return draft_ids

    def _translate_token(self, target_id: int) -> list[int]:
        draft_id = int(self.draft_ids[target_id])
        if draft_id != _NOT_SHARED:
            return [draft_id]
        return self._draft_table.tokenize_bytes(self._target_table.decode_bytes([target_id]))


class _CrossTokenizerRunner(DraftRunner):
    """Samples among the shared tokens, under the target's ids."""

    def __init__(self, model: PagedModel, sampler: Sampler, vocabulary_map: _VocabularyMap) -> None:
        super().__init__(model, sampler)
        self._draft_ids = torch.from_numpy(vocabulary_map.draft_ids).to(model.kernels.device)
        self._shared_target_ids = (self._draft_ids != _NOT_SHARED).nonzero().flatten()
        self._shared_draft_ids = self._draft_ids[self._shared_target_ids]

    def _to_draft_ids(self, tokens: Tensor) -> Tensor:
        return self._draft_ids[tokens]

    def _logits(self, hidden_states: Tensor) -> Tensor:
        shared_logits = super()._logits(hidden_states).index_select(1, self._shared_draft_ids)
        return to_target_vocabulary(shared_logits, self._shared_target_ids, vocab_size=len(self._draft_ids))


class _TranslatedSequences(DraftSequences):
    """Gives the draft model's KV cache the translation of each request's tokens."""

    def __init__(
        self, runner: Runner, num_blocks: int, num_slots: int, window: int, vocabulary_map: _VocabularyMap
    ) -> None:
        super().__init__(runner, num_blocks, num_slots, MAX_BRANCHES, window)
        self._vocabulary_map = vocabulary_map
        self._translated_lengths = np.zeros(num_slots, np.int64)  # Each slot's row has this many of the model's tokens.

    def rewind(self, slots: Array, lengths: Array) -> None:
        """Read a request again from its start if tokens were taken back, since their translated position is unknown."""
        was_cut = self._num_read[slots] > lengths
        self._num_read[slots[was_cut]] = 0

    def to_draft_ids(self, tokens: Array) -> Array:
        return self._vocabulary_map.draft_ids[tokens]

    def _new_tokens(self, batch: PersistentBatch, slots: Array, starts: Array) -> Spans:
        target_runs = super()._new_tokens(batch, slots, starts).lists()
        draft_runs = [self._vocabulary_map.translate(run) for run in target_runs]
        draft_starts = np.where(starts > 0, self._translated_lengths[slots], 0)
        spans = Spans.of_lists(slots, draft_starts, draft_runs)
        self._translated_lengths[slots] = spans.starts + spans.counts
        return spans


class CrossTokenizerProposer(DraftModelProposer):
    """Drafts with a whole model whose token ids differ from the target's."""

    def __init__(
        self, runner: Runner, blocks: int, max_positions: int, window: int, vocabulary_map: _VocabularyMap
    ) -> None:
        self._vocabulary_map = vocabulary_map
        super().__init__(runner, blocks, max_positions, window)

    @classmethod
    def load(cls, plan: ModelPlan, sampler: Sampler, blocks: int, vocabulary: Vocabulary) -> Self:
        assert plan.drafter and plan.drafter.vocabulary
        model = load_decoder(plan, sampler.kernels, blocks)
        vocabulary_map = _VocabularyMap(
            target=vocabulary, draft=plan.drafter.vocabulary, num_draft_embeddings=model.spec.vocab_size
        )
        runner = _CrossTokenizerRunner(model, sampler, vocabulary_map)
        return cls(runner, blocks, plan.max_positions, plan.window, vocabulary_map)

    def _make_sequences(self, num_blocks: int, num_slots: int) -> DraftSequences:
        return _TranslatedSequences(self.runner, num_blocks, num_slots, self._window, self._vocabulary_map)
