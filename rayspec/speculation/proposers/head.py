"""What the proposers that read the target's hidden states share.

Those are stored by the target's own blocks. So they are there after a prefix hit, and a head may fall behind and catch
up like any draft model.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rayspec.models.decoder import Decoder
from rayspec.models.forward.paged_model import PagedModel, Pass
from rayspec.models.heads.head import Projector, allocate_target_states, carried
from rayspec.models.heads.length import LengthHead
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.weights.checkpoint import Checkpoint
from rayspec.protocol import Array, ForwardBatch, HiddenStates, PersistentBatch
from rayspec.sampling.sampler import Sampler
from rayspec.speculation.proposers.draft_model import DraftModelProposer
from rayspec.speculation.proposers.draft_runner import DraftRunner


class HeadRunner(DraftRunner):
    def __init__(self, model: PagedModel, sampler: Sampler, length_head: LengthHead | None = None) -> None:
        super().__init__(model, sampler)
        self._reader = model  # the part of the head that takes the target's states
        self._length_head = length_head
        self.target_states = self._no_states()

    def resize(self, blocks: int) -> None:
        super().resize(blocks)
        self.target_states = self._no_states()

    def states(self, inputs: ForwardBatch, in_target: ForwardBatch) -> Tensor:
        """Run the inputs, each with the target's state at the position before. `in_target` has the target's blocks."""
        stored, slots = self.target_states.flatten(0, 1), self._stream.upload(in_target.cache_slots(shift=-1))
        return self._reader.join(inputs, lambda prepared, rows: [self._follow(prepared, stored[slots[rows]])])[0]

    def prefill(self, batch: PersistentBatch, slots: Array, inputs: ForwardBatch, drafting: Array) -> Array | None:
        states, stream = self.states(inputs, batch.forward_batch(slots, inputs.starts, inputs.counts)), self._stream
        self._hidden = states[stream.upload(inputs.counts.cumsum()[drafting] - 1)]
        if not (self._length_head and len(drafting)):
            return None
        generated = stream.upload((batch.num_tokens - batch.prompt_length)[slots[drafting]])
        return stream.fetch(self._length_head.remaining(self._hidden, generated))

    def _follow(self, prepared: Pass, hidden: Tensor) -> Tensor:
        carried(self._reader, prepared)[: len(hidden)] = hidden
        return self._reader.run(prepared)

    def _no_states(self) -> Tensor:
        return allocate_target_states(self.model)


class HeadProposer(DraftModelProposer):
    runner: HeadRunner
    keeps_draft_kv = False  # accepted tokens run again, on the target's real states

    @staticmethod
    def capture_aux_layers(target: Decoder, head: ModelSpec) -> Callable[[int], Tensor]:
        """Prepare the target. The result gives what `store` needs of the first rows of its last forward pass."""
        target.capture_aux_layers(head.aux_layers)
        projector = Projector(Checkpoint.of(head), head, target.kernels)
        return lambda rows: projector.project(target.aux_hidden_states(rows))

    def store(self, states: HiddenStates) -> None:
        upload, values = self.runner.model.kernels.stream.upload, states.values
        if isinstance(values, bytes):
            values = upload(torch.frombuffer(bytearray(values), dtype=torch.bfloat16).view(len(states.rows), -1))
        self.runner.target_states.flatten(0, 1)[upload(states.cache_slots)] = values[upload(states.rows)]

    def paged_tensors(self) -> list[Any]:
        return [self.runner.target_states]
