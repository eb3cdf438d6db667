"""The draft and target actors for people who write their own loop.

Each call gives the workers its sequences as new rows, and is sent with no await after the cache's update. Workers run
their steps in order, so calls may overlap.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from rayspec.actors.replica.model_loader import Loaded, ModelLoader
from rayspec.actors.replica.worker_group import WorkerGroup
from rayspec.config.settings import Config
from rayspec.errors import ConfigError, DeadEndError, EngineError, RequestError
from rayspec.kv_cache.sequence_cache import RowNames, SequenceCache
from rayspec.planning.topology import Topology
from rayspec.protocol import (
    BLOCK_SIZE,
    Array,
    DraftBudget,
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
from rayspec.speculation.proposers.proposer import DraftRequest


class TargetActor:
    """Verifies draft tokens with the target model. It owns the target's ranks and the drafter's worker."""

    def __init__(self, config: Config, topology: Topology, vocabulary: Vocabulary) -> None:
        target = dataclasses.replace(topology.target, hybrid_cache=None)  # a caller can go back to any token
        self._group = WorkerGroup(config, dataclasses.replace(topology, target=target))
        self._loader = ModelLoader(self._group, config, vocabulary)
        self._vocab_size = topology.target.vocab_size

    async def verify(self, sequences: Sequence[TokenSequence], guesses: Sequence[Sequence[int]]) -> list[list[int]]:
        """For each sequence, the draft tokens that the target agrees with, and then its own next token."""
        if len(guesses) != len(sequences):
            raise RequestError(
                f"Give one list of draft tokens, which may be empty, for each of {len(sequences)} sequences."
            )
        drafted = [list(run[: each.tokens_left - 1]) for each, run in zip(sequences, guesses, strict=True)]
        runs = [each.tokens + draft for each, draft in zip(sequences, drafted, strict=True)]
        _check(sequences, runs, self._vocab_size)
        _require_room(runs, self._loader.blocks)
        slots, drafts = np.arange(len(runs)), Drafts.empty(len(runs), max(map(len, drafted)))
        for slot, draft in enumerate(drafted):
            drafts.tokens[slot, : len(draft)], drafts.counts[slot] = draft, len(draft)
        update, rows = _as_new_rows(slots, sequences), self._names.rows([each.id for each in sequences])
        with self._cache.placed(rows, runs, drafts.counts + 1) as inputs:
            update.blocks = Spans.of_lists(slots, 0 * slots, inputs.block_tables.tolist())
            for row, start in zip(update.added, inputs.starts.tolist(), strict=True):
                row.num_computed, row.sampling = start, dataclasses.replace(row.sampling, stop_token_ids=[])
            step = Step(update, slots, inputs.counts, 0 * slots, 0 * slots, DraftBudget(may_defer=False), drafts)
            output: StepOutput = await self._group.receive("target", self._group.send("target", step))
        for error in output.errors.values():
            raise (DeadEndError if error.bad_request else EngineError)(error.message)
        return Spans(slots, slots, output.counts, output.token_ids).lists()

    async def place(self) -> None:
        if (proposer := self._group.topology.proposer) and proposer.reads_target:
            raise ConfigError("This draft head reads the target's cache, so it is no actor of its own. Use Engine.")
        if (spec := self._group.topology.target.spec).recurrent:
            raise ConfigError(f"{spec.source} has recurrent layers, which cannot go back to any token. Use Engine.")
        if self._group.topology.pool:
            raise ConfigError(
                "ModelActors has one replica, and so no pool. Set draft.placement=dedicated, or use Engine."
            )
        await self._loader.place()

    async def load(self) -> Loaded:
        loaded, blocks = await self._loader.warm_up(await self._loader.load()), self._loader.blocks
        self._cache, self._names = SequenceCache(blocks, blocks), RowNames(blocks)
        return loaded

    async def group(self) -> WorkerGroup:
        return self._group

    async def blocks(self) -> int:
        return self._loader.blocks

    async def close(self) -> None:
        self._group.stop()


class DraftActor:
    def __init__(self, group: WorkerGroup, blocks: int, lookup: str | None) -> None:
        """`lookup` names a proposer without a model, which then runs here."""
        self._group, self._blocks, self._names, self._batch = group, blocks, RowNames(blocks), PersistentBatch(blocks)
        self._lookup = lookup and proposer_class(PROPOSERS[lookup])(blocks, blocks * BLOCK_SIZE)

    async def propose(self, sequences: Sequence[TokenSequence], length: int) -> list[list[int]]:
        """For each sequence, up to `length` draft tokens."""
        if not isinstance(length, int) or length < 0:
            raise RequestError(f"The draft length must be a whole number from 0 (got {length!r}).")
        _check(sequences, [each.tokens for each in sequences], self._group.topology.target.vocab_size)
        if not (self._lookup or self._group.topology.draft):
            return [[] for _ in sequences]
        drafts = []
        for first in range(0, len(sequences), self._blocks):  # a worker has a slot for each block
            some = await self._propose(sequences[first : first + self._blocks], length)
            drafts += [tokens[:count] for tokens, count in zip(some.tokens.tolist(), some.counts.tolist(), strict=True)]
        return drafts

    async def _propose(self, sequences: Sequence[TokenSequence], length: int) -> Drafts:
        slots = self._names.rows([each.id for each in sequences])
        update, lengths = _as_new_rows(slots, sequences), np.array([min(length, e.tokens_left - 1) for e in sequences])
        if not self._lookup:
            step = DraftStep(update, slots, lengths, DraftBudget())
            return (await self._group.receive("drafter", self._group.send("drafter", step))).drafts
        known: list[list[int]] = [
            self._batch.history(slot).tolist() if slot in self._batch.rows else [] for slot in slots.tolist()
        ]
        self._lookup.rewind(
            slots, np.array([shared_length(e.tokens, k) for e, k in zip(sequences, known, strict=True)])
        )
        self._batch.apply(update)
        return self._lookup.propose(DraftRequest(self._batch, slots, lengths, DraftBudget())).drafts


def _as_new_rows(slots: Array, sequences: Sequence[TokenSequence]) -> TableUpdate:
    added = [
        NewRequest(slot, each.sampling, each.sampling.prompt_length + each.max_tokens)
        for slot, each in zip(slots.tolist(), sequences, strict=True)
    ]
    return TableUpdate(added=added, tokens=Spans.of_lists(slots, 0 * slots, [each.tokens for each in sequences]))


def _require_room(runs: list[list[int]], blocks: int) -> None:
    if sum(blocks_for(len(run)) for run in runs) > blocks:
        raise RequestError(
            f"These sequences do not fit in a cache of {blocks * BLOCK_SIZE} tokens together. "
            "Send fewer in a call, or raise target.kv_cache_tokens."
        )


def _check(sequences: Sequence[TokenSequence], runs: list[list[int]], vocab_size: int) -> None:
    if not sequences or len({each.id for each in sequences}) < len(sequences):
        raise RequestError("Give a list of one or more sequences, with none of them twice.")
    if any(each.finished for each in sequences):
        raise RequestError("One of these sequences has finished. Leave it out.")
    if not all(isinstance(token, int) and 0 <= token < vocab_size for run in runs for token in run):
        raise RequestError(f"Tokens and draft tokens must be ids from 0 to {vocab_size - 1}.")
