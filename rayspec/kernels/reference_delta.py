"""The reference kernel for the gated delta rule. See `Kernels.delta_rule` and `RecurrentState`."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from rayspec.kernels.interface import AttentionMetadata, DeltaWeights, RecurrentShape, RecurrentState
from rayspec.protocol import CONVOLUTION_WIDTH, RECENT_ROWS


@dataclass(slots=True, frozen=True, kw_only=True)
class DeltaSequence:
    """One sequence of a pass. Its rows have the positions from `start` up to `end`."""

    first_row: int
    start: int
    end: int
    state_slot: int
    settle_at: int  # The pass saves the state that follows this many positions.

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.end - self.start)


def sequences_of(metadata: AttentionMetadata) -> Iterator[DeltaSequence]:
    is_first_row = (metadata.offsets == 0) & (metadata.positions >= 0)
    for first_row in is_first_row.nonzero().flatten().tolist():
        table_start = int(metadata.table_starts[first_row])
        state_slot, settle_at, end = metadata.tables[table_start : table_start + 3].tolist()
        start = int(metadata.positions[first_row])
        yield DeltaSequence(first_row=first_row, start=start, end=end, state_slot=state_slot, settle_at=settle_at)


def run_sequence(
    sequence: DeltaSequence, qkv: Tensor, gates: Tensor, weights: DeltaWeights, state: RecurrentState
) -> Tensor:
    """Run one sequence's rows of `qkv` and `gates`, update its state slot, and return the rows' results."""
    slot = sequence.state_slot
    inputs = qkv[:, : weights.taps.shape[1]]
    new_rows = _prepare_rows(sequence, inputs, gates, weights, state)

    if sequence.start == 0:
        state.matrices[slot].zero_()
        replay_start = 0
    else:
        replay_start = int(state.settled[slot])
    replayed_positions = torch.arange(replay_start, sequence.start, device=qkv.device)
    replayed_rows = state.rows[slot, replayed_positions % RECENT_ROWS]

    matrices = state.matrices[slot].clone()
    results = []
    for position, row in enumerate(torch.cat([replayed_rows, new_rows]), replay_start):
        result = _advance(matrices, row, state.shape)
        if position >= sequence.start:
            results.append(result)
        if position + 1 == sequence.settle_at:
            state.matrices[slot] = matrices

    # Save the rows that a later pass may replay, or that its convolution may read.
    first_saved = max(sequence.start, sequence.settle_at + 1 - CONVOLUTION_WIDTH)
    saved_positions = torch.arange(first_saved, sequence.end, device=qkv.device)
    state.inputs[slot, saved_positions % RECENT_ROWS] = inputs[saved_positions - sequence.start]
    state.rows[slot, saved_positions % RECENT_ROWS] = new_rows[saved_positions - sequence.start]
    state.settled[slot] = sequence.settle_at
    return torch.stack(results)


def _prepare_rows(
    sequence: DeltaSequence, inputs: Tensor, gates: Tensor, weights: DeltaWeights, state: RecurrentState
) -> Tensor:
    """Return the sequence's new rows as `RecurrentState.rows` holds them: channels, step sizes and decays."""
    earlier_positions = torch.arange(sequence.start + 1 - CONVOLUTION_WIDTH, sequence.start, device=inputs.device)
    earlier_inputs = state.inputs[sequence.state_slot, earlier_positions % RECENT_ROWS]
    earlier_inputs = torch.where(earlier_positions[:, None] >= 0, earlier_inputs, 0)
    windows = torch.cat([earlier_inputs, inputs]).unfold(0, CONVOLUTION_WIDTH, 1)  # [rows, channels, width]
    channels = functional.silu((windows * weights.taps.T).sum(2))

    # Give each query and each key a length of one, in place.
    shape = state.shape
    queries_and_keys = channels[:, : 2 * shape.num_key_heads * shape.key_size].unflatten(1, (-1, shape.key_size))
    queries_and_keys *= (queries_and_keys.square().sum(2, keepdim=True) + 1e-6).rsqrt()

    step_inputs, decay_inputs = gates.chunk(2, dim=1)
    step_sizes = step_inputs.sigmoid()
    decays = (weights.rates * functional.softplus(decay_inputs + weights.biases)).exp()
    return torch.cat([channels, step_sizes, decays], dim=1)


def _advance(matrices: Tensor, row: Tensor, shape: RecurrentShape) -> Tensor:
    """Take the matrices [value heads, key size, value size] one position on, in place. Return the result there."""
    num_heads = shape.num_value_heads
    keys_width = shape.num_key_heads * shape.key_size
    widths = [keys_width, keys_width, num_heads * shape.value_size, num_heads, num_heads]
    queries, keys, values, step_sizes, decays = row.split(widths)

    # Several value heads share each key head. Each of these tensors becomes [value heads, 1, size].
    group_size = num_heads // shape.num_key_heads
    queries = queries.view(-1, 1, shape.key_size).repeat_interleave(group_size, 0)
    keys = keys.view(-1, 1, shape.key_size).repeat_interleave(group_size, 0)
    values = values.view(num_heads, 1, -1)

    matrices *= decays[:, None, None]
    deltas = step_sizes[:, None, None] * (values - keys @ matrices)
    matrices += keys.mT * deltas
    return (queries @ matrices).flatten() * shape.key_size**-0.5
