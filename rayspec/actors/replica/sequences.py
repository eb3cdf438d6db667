"""The draft and target actors for people who write their own loop.

Each call gives the workers its sequences as new requests. Its step is sent with no await after the cache's update,
and workers run their steps in order, so calls may overlap.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from rayspec.actors.replica.messages import Loaded
from rayspec.actors.replica.model_loader import ModelLoader
from rayspec.actors.replica.worker_group import WorkerGroup
from rayspec.config.settings import Config
from rayspec.errors import ConfigError, DeadEndError, EngineError, RequestError
from rayspec.kv_cache.sequence_cache import RowNames, SequenceCache
from rayspec.planning.topology import Topology
from rayspec.protocol import (
    BLOCK_SIZE,
    Array,
    DraftBudget,
    DraftOutput,
    Drafts,
    DraftStep,
    NewRequest,
    PersistentBatch,
    Spans,
    Step,
    StepOutput,
    TableUpdate,
    TokenSequence,
    Vocabulary,
    blocks_for,
    shared_length,
)
from rayspec.speculation.proposers import PROPOSERS, proposer_class
from rayspec.speculation.proposers.proposer import DraftRequest, Proposer


class TargetActor:
    """Verifies draft tokens with the target model. It owns the target's ranks and the drafter's worker."""

    # These are made by `load`, which comes before any call of `verify`.
    _cache: SequenceCache
    _row_names: RowNames

    def __init__(self, config: Config, topology: Topology, vocabulary: Vocabulary) -> None:
        # A caller can go back to any token, so sliding-window layers must keep all their KV.
        target = dataclasses.replace(topology.target, hybrid_cache=None)
        self._group = WorkerGroup(config, dataclasses.replace(topology, target=target))
        self._loader = ModelLoader(self._group, config, vocabulary)
        self._vocab_size = topology.target.vocab_size

    async def verify(self, sequences: Sequence[TokenSequence], guesses: Sequence[Sequence[int]]) -> list[list[int]]:
        """For each sequence, return the draft tokens that the target agrees with, and then its own next token."""
        if len(guesses) != len(sequences):
            raise RequestError(
                f"Give one list of draft tokens, which may be empty, for each of {len(sequences)} sequences."
            )
        draft_tokens = []
        all_tokens = []
        for sequence, guess in zip(sequences, guesses, strict=True):
            draft = list(guess[: sequence.tokens_left - 1])  # The target's own token takes the last place.
            draft_tokens.append(draft)
            all_tokens.append(sequence.tokens + draft)
        _check_sequences(sequences, all_tokens, self._vocab_size)
        _require_room(all_tokens, self._loader.num_blocks)

        slots = np.arange(len(sequences))
        zeros = np.zeros_like(slots)
        drafts = _as_drafts(draft_tokens)
        update = _as_new_requests(slots, sequences)
        rows = self._row_names.rows([sequence.id for sequence in sequences])
        with self._cache.placed(rows, all_tokens, drafts.counts + 1) as inputs:
            update.blocks = Spans.of_lists(slots, zeros, inputs.block_tables.tolist())
            for request, num_computed in zip(update.added, inputs.starts.tolist(), strict=True):
                request.num_computed = num_computed
                # The caller decides where a sequence ends.
                request.sampling = dataclasses.replace(request.sampling, stop_token_ids=[])
            step = Step(update, slots, inputs.counts, zeros, zeros, DraftBudget(may_defer=False), drafts)
            output: StepOutput = await self._group.receive("target", self._group.send("target", step))

        for error in output.errors.values():
            if error.bad_request:
                raise DeadEndError(error.message)
            raise EngineError(error.message)
        return Spans(slots, slots, output.counts, output.token_ids).lists()

    async def place(self) -> None:
        """Start the workers, unless the models need a scheduler."""
        topology = self._group.topology
        if topology.proposer and topology.proposer.reads_target:
            raise ConfigError("This draft head reads the target's cache, so it is no actor of its own. Use Engine.")
        spec = topology.target.spec
        if spec.recurrent:
            raise ConfigError(f"{spec.source} has recurrent layers, which cannot go back to any token. Use Engine.")
        if topology.pool:
            raise ConfigError(
                "ModelActors has one replica, and so no pool. Set draft.placement=dedicated, or use Engine."
            )
        await self._group.start()
        await self._loader.estimate_blocks()

    async def load(self) -> Loaded:
        num_blocks = await self._loader.load()
        loaded = await self._loader.warm_up(num_blocks)
        self._cache = SequenceCache(num_blocks, num_blocks)
        self._row_names = RowNames(num_blocks)
        return loaded

    async def group(self) -> WorkerGroup:
        return self._group

    async def num_blocks(self) -> int:
        return self._loader.num_blocks

    async def close(self) -> None:
        self._group.stop()


class DraftActor:
    """Proposes draft tokens, with the draft model's worker or with a lookup that runs in this actor."""

    def __init__(self, group: WorkerGroup, num_blocks: int, lookup: str | None) -> None:
        """`lookup` names a proposer that has no model."""
        self._group = group
        self._num_slots = num_blocks  # A worker has a slot for each block.
        self._row_names = RowNames(self._num_slots)
        self._batch = PersistentBatch(self._num_slots)
        self._lookup: Proposer | None = None
        if lookup:
            lookup_class = proposer_class(PROPOSERS[lookup])
            self._lookup = lookup_class(self._num_slots, num_blocks * BLOCK_SIZE)

    async def propose(self, sequences: Sequence[TokenSequence], length: int) -> list[list[int]]:
        """For each sequence, return up to `length` draft tokens."""
        if not isinstance(length, int) or length < 0:
            raise RequestError(f"The draft length must be a whole number from 0 (got {length!r}).")
        topology = self._group.topology
        _check_sequences(sequences, [sequence.tokens for sequence in sequences], topology.target.vocab_size)
        if not (self._lookup or topology.draft):
            return [[] for _ in sequences]

        draft_tokens = []
        for first in range(0, len(sequences), self._num_slots):
            drafts = await self._propose_batch(sequences[first : first + self._num_slots], length)
            for tokens, num_tokens in zip(drafts.tokens.tolist(), drafts.counts.tolist(), strict=True):
                draft_tokens.append(tokens[:num_tokens])
        return draft_tokens

    async def _propose_batch(self, sequences: Sequence[TokenSequence], length: int) -> Drafts:
        slots = self._row_names.rows([sequence.id for sequence in sequences])
        update = _as_new_requests(slots, sequences)
        lengths = np.array([min(length, sequence.tokens_left - 1) for sequence in sequences])
        if self._lookup is None:
            step = DraftStep(update, slots, lengths, DraftBudget())
            output: DraftOutput = await self._group.receive("drafter", self._group.send("drafter", step))
            return output.drafts

        self._lookup.rewind(slots, self._unchanged_lengths(slots, sequences))
        self._batch.apply(update)
        return self._lookup.propose(DraftRequest(self._batch, slots, lengths, DraftBudget())).drafts

    def _unchanged_lengths(self, slots: Array, sequences: Sequence[TokenSequence]) -> Array:
        """Count each sequence's first tokens that its slot already had at the last call."""
        lengths = np.zeros_like(slots)
        for index, slot in enumerate(slots.tolist()):
            if slot in self._batch.rows:
                lengths[index] = shared_length(sequences[index].tokens, self._batch.history(slot).tolist())
        return lengths


def _as_drafts(draft_tokens: list[list[int]]) -> Drafts:
    longest = max(len(tokens) for tokens in draft_tokens)
    drafts = Drafts.empty(len(draft_tokens), longest)
    for row, tokens in enumerate(draft_tokens):
        drafts.tokens[row, : len(tokens)] = tokens
        drafts.counts[row] = len(tokens)
    return drafts


def _as_new_requests(slots: Array, sequences: Sequence[TokenSequence]) -> TableUpdate:
    added = []
    for slot, sequence in zip(slots.tolist(), sequences, strict=True):
        max_length = sequence.sampling.prompt_length + sequence.max_tokens
        added.append(NewRequest(slot, sequence.sampling, max_length))
    tokens = Spans.of_lists(slots, np.zeros_like(slots), [sequence.tokens for sequence in sequences])
    return TableUpdate(added=added, tokens=tokens)


def _require_room(all_tokens: list[list[int]], num_blocks: int) -> None:
    if sum(blocks_for(len(tokens)) for tokens in all_tokens) > num_blocks:
        raise RequestError(
            f"These sequences do not fit in a cache of {num_blocks * BLOCK_SIZE} tokens together. "
            "Send fewer in a call, or raise target.kv_cache_tokens."
        )


def _check_sequences(sequences: Sequence[TokenSequence], all_tokens: list[list[int]], vocab_size: int) -> None:
    sequence_ids = {sequence.id for sequence in sequences}
    if not sequences or len(sequence_ids) < len(sequences):
        raise RequestError("Give a list of one or more sequences, with none of them twice.")
    if any(sequence.finished for sequence in sequences):
        raise RequestError("One of these sequences has finished. Leave it out.")
    for tokens in all_tokens:
        if not all(isinstance(token, int) and 0 <= token < vocab_size for token in tokens):
            raise RequestError(f"Tokens and draft tokens must be ids from 0 to {vocab_size - 1}.")
