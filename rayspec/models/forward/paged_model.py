"""What every model shares: a ragged batch goes in and hidden states come out, over a paged KV cache."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.interface import AttentionMetadata, Kernels
from rayspec.kernels.kv_cache import KVCache
from rayspec.models.distributed.collectives import Ranks
from rayspec.models.forward.caches import Caches
from rayspec.models.forward.workspace import PADDING_POSITION, Workspace
from rayspec.models.lora.adapters import Adapters
from rayspec.models.specs.model_spec import ModelSpec, Rope
from rayspec.models.specs.sharding import Shard
from rayspec.protocol import Array, ForwardBatch

_DEFAULT_MAX_ROWS = 512  # A pass of `states_at` has at most this many rows, if the back end has no limit of its own.
_UNLIMITED_ROWS = 1 << 30


@dataclass(slots=True)
class Pass:
    """The fixed tensors of every forward pass with one number of rows, and the recording of such a pass."""

    tokens: Tensor
    attn_metadata: AttentionMetadata  # This has the tables of full-attention blocks.
    hybrid_attn_metadata: AttentionMetadata  # This has the tables of window blocks or of state slots.
    adapter_ids: Tensor | None  # This has each row's LoRA adapter. It is None if the pass applies no adapters.
    hidden_states: Tensor  # The pass writes its result here, which is valid until the next pass.
    replay: Callable[[], None] | None = None  # The first run records this function, as a CUDA graph does.


class PagedModel(ABC):
    """A model with its caches and buffers. A subclass supplies the computation of a pass, and the logits.

    `forward` is the whole of it for most callers. A caller that must touch the tensors between the preparation of a
    pass and its run uses `join`, or `prepare` and `run`.
    """

    recordable = True  # A pass does nothing but call kernels, so it can be recorded and replayed.
    ranks = Ranks()
    adapters = Adapters()  # This default has no matrix to adapt.

    def __init__(self, spec: ModelSpec, kernels: Kernels, shard: Shard, blocks: int, max_positions: int) -> None:
        self.spec = spec
        self.kernels = kernels
        self.shard = shard
        self.max_positions = max_positions
        self.workspace = Workspace(kernels, spec.recurrent)

        ropes = {attention.rope for attention in spec.attention_layers.values()}
        self.cos_sin_caches = {rope: rotations(rope, max_positions).to(kernels.device) for rope in ropes}

        # The key is the number of rows, and whether the pass applies adapters.
        self._passes: dict[tuple[int, bool], Pass] = {}
        self.resize(blocks)

    def resize(self, blocks: int, hybrid_blocks: int = 0) -> None:
        """Replace the caches with empty caches of this size. That discards the recorded passes.

        Without `hybrid_blocks`, each full-attention block has a hybrid block with the same id, and a batch needs no
        tables of hybrid blocks.
        """
        self._passes.clear()

        # Any old caches are freed first, since the old and the new need not fit in memory together.
        with contextlib.suppress(AttributeError):
            del self.caches
        self.caches: Caches = Caches(self.spec, self.kernels, self.shard, blocks, hybrid_blocks or blocks)

    def forward(self, inputs: ForwardBatch) -> Tensor:
        """Write the inputs' KV, and return their final hidden states [rows, hidden_size], valid until the next call."""
        (hidden_states,) = self.join(inputs, lambda prepared, _: [self.run(prepared)])
        return hidden_states

    def states_at(self, inputs: ForwardBatch, rows: Array) -> Tensor:
        """Run the inputs in passes of bounded size, and return the hidden states of these rows, which must ascend."""
        max_rows = max(self.kernels.graph_rows, default=_DEFAULT_MAX_ROWS)

        selected = []
        for prepared, chunk in self.passes(inputs, max_rows):
            hidden_states = self.run(prepared)
            is_in_chunk = (chunk.start <= rows) & (rows < chunk.stop)
            rows_in_pass = self.kernels.stream.upload(rows[is_in_chunk] - chunk.start)
            selected.append(hidden_states[rows_in_pass])

        if len(selected) == 1:
            return selected[0]
        return torch.cat(selected)

    def join(
        self, inputs: ForwardBatch, run: Callable[[Pass, slice], list[Tensor]], most_rows: int = _UNLIMITED_ROWS
    ) -> list[Tensor]:
        """Call `run` on each of the inputs' `passes`, and concatenate the tensors that it returns, without padding."""
        outputs_by_pass = []
        for prepared, chunk in self.passes(inputs, most_rows):
            num_rows = chunk.stop - chunk.start
            outputs = [tensor[:num_rows] for tensor in run(prepared, chunk)]
            if chunk.stop < len(inputs.token_ids):
                outputs = [tensor.clone() for tensor in outputs]  # The next pass writes over the buffers.
            outputs_by_pass.append(outputs)

        if len(outputs_by_pass) == 1:
            return outputs_by_pass[0]
        return [torch.cat(pieces) for pieces in zip(*outputs_by_pass, strict=True)]

    def passes(self, inputs: ForwardBatch, most_rows: int = _UNLIMITED_ROWS) -> Iterator[tuple[Pass, slice]]:
        """Prepare the inputs in chunks that fit the graphs, if there are any. Yields each chunk's pass and its rows.

        The inputs' recurrent states are restored from their snapshots before the first pass, and saved after the last.
        """
        num_tokens = len(inputs.token_ids)
        max_rows = most_rows
        has_too_many_tables = False

        if self.kernels.graph_rows:
            max_rows = min(max_rows, self.kernels.graph_rows[-1])
            if inputs.tree_masks is not None:
                max_rows = min(max_rows, self.kernels.max_tree_rows)

            max_tables = self.workspace.table_entries // self.workspace.table_entries_per_sequence(inputs)
            has_too_many_tables = len(inputs.counts) > max_tables
            if has_too_many_tables:
                max_rows = min(max_rows, max(1, max_tables))  # A chunk has no more block tables than rows.

        if inputs.snapshots:
            _copy_blocks(self.caches.by_hybrid_block(), inputs.snapshots.restored)

        for start in range(0, num_tokens, max_rows):
            chunk = inputs
            if num_tokens > max_rows or has_too_many_tables:
                chunk = inputs.part(start, start + max_rows)
            yield self.prepare(chunk), slice(start, min(num_tokens, start + max_rows))

        if inputs.snapshots:
            _copy_blocks(self.caches.by_hybrid_block(), inputs.snapshots.saved)

    def prepare(self, inputs: ForwardBatch) -> Pass:
        """Write the inputs into the workspace, and return the pass that will read them."""
        caches = self.caches
        needs_hybrid_tables = inputs.hybrid_tables is None and caches.hybrid_blocks < caches.blocks
        if needs_hybrid_tables and inputs.block_tables.max() >= caches.hybrid_blocks:
            raise ValueError("This cache has fewer hybrid blocks than full-attention blocks, so a batch needs tables.")

        num_rows = self.kernels.padded(len(inputs.token_ids))
        num_table_entries = len(inputs.counts) * self.workspace.table_entries_per_sequence(inputs)
        if self.workspace.grow(num_rows, num_table_entries):
            self._passes.clear()

        applies_adapters = inputs.adapters is not None or self.adapters.in_every_pass
        key = (num_rows, applies_adapters)
        if key not in self._passes:
            self._passes[key] = self._new_pass(num_rows, applies_adapters)

        self.workspace.fill(inputs, num_rows)
        return self._passes[key]

    def run(self, prepared: Pass) -> Tensor:
        """Run a prepared pass, and return its hidden states, with any padding rows."""
        if not self.recordable:
            self._compute(prepared)
            return prepared.hidden_states

        if prepared.replay is None:
            prepared.replay = self._record(prepared)
        prepared.replay()
        self.ranks.check()
        return prepared.hidden_states

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copy each source block to its destination. Every block must have a hybrid block with the same id."""
        _copy_blocks(self.caches.by_block() + self.caches.by_hybrid_block(), copies)

    def move_slots(self, in_blocks: Array, in_hybrid_blocks: Array) -> None:
        """Copy keys and values between slots. Each argument is [2, moves]: the sources, and then the destinations."""
        self._move_slots(self.caches.full, in_blocks)
        self._move_slots(self.caches.windowed, in_hybrid_blocks)

    def sample_shards(self, hidden: Tensor, sampling_metadata: Tensor, out: Tensor) -> None:
        """Sample on every rank without gathering the logits. Only a model with several ranks is asked to do this."""
        raise NotImplementedError

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor | None:
        """Compute logits [rows, vocab_size] on rank 0, and return None on other ranks. Every rank must call this."""

    @abstractmethod
    def _compute(self, prepared: Pass) -> None:
        """Run the model's layers, and write the result to `prepared.hidden_states`."""

    def _new_pass(self, num_rows: int, applies_adapters: bool) -> Pass:
        inputs = self.workspace.input_tensors(num_rows)
        return Pass(
            tokens=inputs.token_ids,
            attn_metadata=inputs.attn_metadata,
            hybrid_attn_metadata=inputs.hybrid_attn_metadata,
            adapter_ids=inputs.adapter_ids if applies_adapters else None,
            hidden_states=self._hidden_states_buffer(num_rows),
        )

    def _hidden_states_buffer(self, num_rows: int) -> Tensor:
        return self.workspace.buffer("hidden_states", num_rows, self.spec.hidden_size)

    def _record(self, prepared: Pass) -> Callable[[], None]:
        """Record a pass. Recording may run the pass, so every row is padding meanwhile, and no state advances."""
        positions = prepared.attn_metadata.positions
        real_positions = positions.clone()
        positions.fill_(PADDING_POSITION)
        replay = self.kernels.record(lambda: self._compute(prepared), len(prepared.tokens))
        positions.copy_(real_positions)
        return replay

    def _move_slots(self, caches: list[KVCache], moves: Array) -> None:
        if moves.size == 0:
            return
        for cache in caches:
            sources = self.kernels.stream.upload(moves[0])
            destinations = self.kernels.stream.upload(moves[1])
            self.kernels.move_slots(cache, sources, destinations)


def _copy_blocks(tensors: list[Tensor], copies: Sequence[Sequence[int]]) -> None:
    """Make each copy, from a source block to a destination block, in every tensor [blocks, ...]."""
    for source, destination in copies:
        if source == destination:
            continue
        for tensor in tensors:
            tensor[destination] = tensor[source]


def rotations(rope: Rope, positions: int) -> Tensor:
    """Build RoPE's cos_sin_cache [positions, 2 * frequencies], which has the cosines and then the sines."""
    inv_freq = torch.tensor(rope.frequencies)

    # The angles are rounded to float32, as in training. Their sines are taken in float64, so that the last bits,
    # which vary with the maths library, do not survive the final rounding.
    angles = torch.outer(torch.arange(positions).float(), inv_freq).double()
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
    return (cos_sin * rope.scale).float()
