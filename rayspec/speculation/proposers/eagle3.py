"""Drafts with an EAGLE-3 head (arXiv 2503.01840), which reads three of the target's layers."""

from typing import Self

from torch import Tensor

from rayspec.models.heads.eagle import EagleDecoder
from rayspec.models.heads.length import LengthHead
from rayspec.models.loading.build import load_length_head
from rayspec.models.specs.plan import ModelPlan
from rayspec.models.weights.checkpoint import Checkpoint
from rayspec.protocol import Array, ForwardBatch, PersistentBatch, Vocabulary
from rayspec.sampling.sampler import Sampler
from rayspec.speculation.proposers.draft_runner import to_target_vocabulary
from rayspec.speculation.proposers.head import HeadProposer, HeadRunner


class Eagle3Runner(HeadRunner):
    """Runs an EAGLE-3 head, whose logits may cover only a part of the target's vocabulary."""

    def __init__(self, head: EagleDecoder, sampler: Sampler, vocab_size: int, length_head: LengthHead | None) -> None:
        super().__init__(head, sampler)
        self._length_head = length_head
        self._target_ids = head.target_ids
        self._vocab_size = vocab_size
        # The head may have ids beyond the tokenizer's. Their logits are computed, and then cut off.
        self._padded_vocab_size = max(vocab_size, int(head.target_ids.max()) + 1)

    def prefill(self, batch: PersistentBatch, slots: Array, inputs: ForwardBatch, drafting: Array) -> Array | None:
        """Run the inputs. With a length head, also predict the rest of each drafting request's answer."""
        super().prefill(batch, slots, inputs, drafting)
        if self._length_head is None or len(drafting) == 0:
            return None

        drafting_slots = slots[drafting]
        num_generated = batch.num_tokens[drafting_slots] - batch.prompt_length[drafting_slots]
        remaining = self._length_head.remaining(self._hidden_states, self._stream.upload(num_generated))
        return self._stream.fetch(remaining)

    def _logits(self, hidden_states: Tensor) -> Tensor:
        head_logits = super()._logits(hidden_states)
        logits = to_target_vocabulary(head_logits, self._target_ids, self._padded_vocab_size)
        return logits[:, : self._vocab_size].contiguous()


class Eagle3Proposer(HeadProposer):
    """Drafts with an EAGLE-3 head."""

    @classmethod
    def load(cls, plan: ModelPlan, sampler: Sampler, blocks: int, vocabulary: Vocabulary) -> Self:
        spec = plan.spec
        kernels = sampler.kernels
        assert spec.eagle is not None
        head = EagleDecoder(Checkpoint.of(spec), spec, spec.eagle, kernels, plan.int8, blocks, plan.max_positions)
        runner = Eagle3Runner(head, sampler, plan.vocab_size, load_length_head(plan, kernels))
        return cls(runner, blocks, plan.max_positions)
