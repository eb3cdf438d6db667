"""Drafts with an EAGLE-3 head (arXiv 2503.01840), which reads the target's hidden states.

Those are stored by the target's own blocks. So they are there after a prefix hit, and the head may fall behind and
catch up like any draft model.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from rayspec.models.checkpoint import Checkpoint
from rayspec.models.decoder import Decoder
from rayspec.models.eagle import EagleDecoder, Projector
from rayspec.models.length_head import LengthHead
from rayspec.models.loading import load_length_head
from rayspec.models.paged import Pass
from rayspec.models.plan import ModelPlan
from rayspec.models.spec import ModelSpec
from rayspec.protocol import BLOCK_SIZE, Array, ForwardBatch, HiddenStates, PersistentBatch, Vocabulary
from rayspec.sampling.sampler import Sampler
from rayspec.speculation.proposers.draft_model import DraftModelProposer
from rayspec.speculation.proposers.draft_runner import DraftRunner, spread


class Eagle3Runner(DraftRunner):
    def __init__(
        self, head: EagleDecoder, sampler: Sampler, blocks: int, vocab_size: int, length_head: LengthHead | None
    ) -> None:
        super().__init__(head, sampler)
        self._head, self._length_head, self._vocab_size = head, length_head, vocab_size
        self._width = max(vocab_size, int(head.target_ids.max()) + 1)
        self.target_states = head.kernels.zeros((blocks, BLOCK_SIZE, head.spec.hidden_size), torch.bfloat16)

    def resize(self, blocks: int) -> None:
        super().resize(blocks)
        self.target_states = self.model.kernels.zeros((blocks, *self.target_states.shape[1:]), torch.bfloat16)

    def states(self, inputs: ForwardBatch, in_target: ForwardBatch) -> Tensor:
        """Run the inputs, each with the target's state at the position before. `in_target` has the target's blocks."""
        stored, slots = self.target_states.flatten(0, 1), self._stream.upload(in_target.cache_slots(shift=-1))
        return self.model.join(inputs, lambda prepared, rows: [self._follow(prepared, stored[slots[rows]])])[0]

    def prefill(self, batch: PersistentBatch, slots: Array, inputs: ForwardBatch, drafting: Array) -> Array | None:
        states, stream = self.states(inputs, batch.forward_batch(slots, inputs.starts, inputs.counts)), self._stream
        self._hidden = states[stream.upload(inputs.counts.cumsum()[drafting] - 1)]
        if not (self._length_head and len(drafting)):
            return None
        generated = stream.upload((batch.num_tokens - batch.prompt_length)[slots[drafting]])
        return stream.fetch(self._length_head.remaining(self._hidden, generated))

    def _follow(self, prepared: Pass, hidden: Tensor) -> Tensor:
        self._head.carried(prepared)[: len(hidden)] = hidden
        return self.model.run(prepared)

    def _logits(self, hidden: Tensor) -> Tensor:
        return spread(super()._logits(hidden), self._head.target_ids, self._width)[:, : self._vocab_size].contiguous()


class Eagle3Proposer(DraftModelProposer):
    runner: Eagle3Runner
    keeps_draft_kv = False  # accepted tokens run again, on the target's real states

    @classmethod
    def load(cls, plan: ModelPlan, sampler: Sampler, blocks: int, vocabulary: Vocabulary) -> Self:
        spec, kernels, tensors = plan.spec, sampler.kernels, Checkpoint.of(plan.spec)
        assert spec.eagle is not None and spec.target is not None
        embedding = tensors if "embed_tokens.weight" in tensors else Checkpoint.of(spec.target)
        head = EagleDecoder(tensors, embedding, spec, spec.eagle, kernels, plan.int8, blocks, plan.max_positions)
        runner = Eagle3Runner(head, sampler, blocks, plan.vocab_size, load_length_head(plan, kernels))
        return cls(runner, blocks, plan.max_positions)

    @staticmethod
    def tap(target: Decoder, head: ModelSpec) -> Callable[[int], Tensor]:
        """Prepare the target. The result gives what `store` needs of the first rows of its last forward pass."""
        assert head.eagle is not None
        target.tap(head.taps)
        projector = Projector(Checkpoint.of(head), head, head.eagle, target.kernels)
        return lambda rows: projector.project(target.tapped(rows))

    def store(self, states: HiddenStates) -> None:
        upload, values = self.runner.model.kernels.stream.upload, states.values
        if isinstance(values, bytes):
            values = upload(torch.frombuffer(bytearray(values), dtype=torch.bfloat16).view(len(states.rows), -1))
        self.runner.target_states.flatten(0, 1)[upload(states.cache_slots)] = values[upload(states.rows)]

    def paged_tensors(self) -> list[Any]:
        return [self.runner.target_states]
