"""The base of the draft heads, which read the target's hidden states.

The target's states are stored by the target's own block ids. So they are still there after a hit in the prefix cache,
and a head may fall behind and catch up like any draft model.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from rayspec.models.decoder import Decoder
from rayspec.models.forward.paged_model import PagedModel, Pass
from rayspec.models.heads.head import Projector, allocate_target_states, carried
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.weights.checkpoint import Checkpoint
from rayspec.protocol import Array, ForwardBatch, HiddenStates, PersistentBatch
from rayspec.sampling.sampler import Sampler
from rayspec.speculation.proposers.draft_model import DraftModelProposer
from rayspec.speculation.proposers.draft_runner import DraftRunner


class HeadRunner(DraftRunner):
    """Runs a head, whose input at each position is a token and the hidden state of the position before.

    For a request's own tokens, that hidden state is the target's. For a draft token, it is the head's own.
    """

    def __init__(self, model: PagedModel, sampler: Sampler, context_model: PagedModel | None = None) -> None:
        """`context_model` is the part of the head that takes the target's states, if that is not the whole head."""
        super().__init__(model, sampler)
        self._context_model = context_model or model
        self.target_states = allocate_target_states(self.model)  # [blocks, BLOCK_SIZE, hidden]

    def resize(self, blocks: int) -> None:
        super().resize(blocks)
        self.target_states = allocate_target_states(self.model)

    def states(self, inputs: ForwardBatch, in_target: ForwardBatch) -> Tensor:
        """Run each token with the target's state of the position before, and return the head's hidden states.

        `in_target` has the same positions as `inputs`, with the target's block tables.
        """
        target_states = self.target_states.flatten(0, 1)
        previous_slots = self._stream.upload(in_target.cache_slots(shift=-1))
        (hidden_states,) = self._context_model.join(
            inputs, lambda prepared, rows: [self._forward(prepared, target_states[previous_slots[rows]])]
        )
        return hidden_states

    def prefill(self, batch: PersistentBatch, slots: Array, inputs: ForwardBatch, drafting: Array) -> Array | None:
        in_target = batch.forward_batch(slots, inputs.starts, inputs.counts)
        hidden_states = self.states(inputs, in_target)
        last_rows = inputs.counts.cumsum()[drafting] - 1
        self._hidden_states = hidden_states[self._stream.upload(last_rows)]
        return None

    def _forward(self, prepared: Pass, previous_states: Tensor) -> Tensor:
        input_states = carried(self._context_model, prepared)
        input_states[: len(previous_states)] = previous_states
        return self._context_model.run(prepared)


class HeadProposer(DraftModelProposer):
    """Drafts with a head, and stores the target's hidden states for it."""

    runner: HeadRunner
    keeps_draft_kv = False  # Accepted tokens run again, with the target's real hidden states.

    @staticmethod
    def capture_aux_layers(target: Decoder, head: ModelSpec) -> Callable[[int], Tensor]:
        """Make the target keep the hidden states that the head reads.

        The result takes a number of rows, and returns what `store` needs of the first rows of the target's last pass.
        """
        target.capture_aux_layers(head.aux_layers)
        projector = Projector(Checkpoint.of(head), head, target.kernels)
        return lambda num_rows: projector.project(target.aux_hidden_states(num_rows))

    def store(self, states: HiddenStates) -> None:
        stream = self.runner.model.kernels.stream
        values = states.values
        if isinstance(values, bytes):  # The target is in another worker.
            host_values = torch.frombuffer(bytearray(values), dtype=torch.bfloat16)
            values = stream.upload(host_values.view(len(states.rows), -1))

        values = values[stream.upload(states.rows)]
        target_states = self.runner.target_states.flatten(0, 1)
        target_states[stream.upload(states.cache_slots)] = values

    def paged_tensors(self) -> list[Tensor]:
        return [self.runner.target_states]
