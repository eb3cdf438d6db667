"""Drafts with a smaller model that has the target's tokenizer. Other proposers with a model build on it."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import numpy as np

from rayspec.kv_cache.sequence_cache import SequenceCache
from rayspec.protocol import (
    BLOCK_SIZE,
    Array,
    Drafts,
    ForwardBatch,
    PersistentBatch,
    SampleRows,
    Shape,
    Spans,
    Vocabulary,
    shared_length,
)
from rayspec.speculation.proposers.chains import Chains
from rayspec.speculation.proposers.passes import Leaves, MultiStepDraft, Runner
from rayspec.speculation.proposers.proposer import DraftRequest, Proposal, Proposer
from rayspec.speculation.proposers.tree import Trees

if TYPE_CHECKING:
    from rayspec.models.specs.plan import ModelPlan
    from rayspec.sampling.sampler import Sampler

MAX_BRANCHES = 64  # the cache's first rows are for second and later drafts of one request; slots follow
_IN_STEP = 2  # the tokens that a model which drafted in the last round can be behind


class DraftModelProposer(Proposer):
    """Drafts with a model, one forward pass for each token of a chain, or for a few leaves of a tree.

    It keeps the model's KV cache and prefix cache itself, which may fall behind and catch up later.
    """

    keeps_draft_kv = True  # the KV of an accepted draft token stays valid

    def __init__(self, runner: Runner, blocks: int, max_positions: int) -> None:
        self.runner = runner
        self._context = max_positions
        self.start_cache(blocks, blocks)

    def start_cache(self, blocks: int, slots: int) -> None:
        """Start afresh, with a model whose KV cache has this many blocks."""
        self.cache = SequenceCache(blocks, MAX_BRANCHES + slots)
        self._max_positions = min(self._context, blocks * BLOCK_SIZE)
        self._num_read = np.zeros(slots, np.int64)  # by slot: the leading tokens that the cache's row has been given
        self._branches: defaultdict[int, list[int]] = defaultdict(list)  # by slot: its further rows

    @classmethod
    def load(cls, plan: "ModelPlan", sampler: "Sampler", blocks: int, vocabulary: Vocabulary) -> Self:
        """Load the model and build the proposer. `vocabulary` is the target's."""
        from rayspec.models.loading.build import load_decoder
        from rayspec.speculation.proposers.draft_runner import DraftRunner

        return cls(DraftRunner(load_decoder(plan, sampler.kernels, blocks), sampler), blocks, plan.max_positions)

    def propose(self, request: DraftRequest) -> Proposal:
        self._adopt_branches(request.batch)
        rows, lengths = self._read_requests(request)
        proposal = Proposal(Drafts.empty(len(rows), request.max_tokens.max()))
        drafting, limits, remaining = self._catch_up(request, rows, lengths, proposal)
        read_chains = None
        if len(drafting) and request.budget.tree:
            self._grow_trees(request, drafting, rows[drafting], lengths[drafting], limits, proposal)
        elif len(drafting):
            read_chains = self._draft(request, drafting, rows[drafting], lengths[drafting], limits, proposal)
        since_end = self.runner.mark(wait=not request.is_async) if self.runner.asynchronous else lambda: 0.0

        def finish() -> float:
            if read_chains:
                read_chains()
            if remaining is not None:
                proposal.remaining = np.full(len(rows), np.nan)
                proposal.remaining[drafting] = remaining
            proposal.num_computed = np.where(rows < 0, 0, starts - lengths + self.cache.num_computed[rows])
            return since_end()

        starts, proposal.cache_usage = request.starts, self.cache.group.usage
        if request.is_async and self.runner.asynchronous:
            proposal.finish = finish
        else:
            finish()
        return proposal

    def rewind(self, slots: Array, lengths: Array) -> None:
        self._num_read[slots] = np.minimum(self._num_read[slots], lengths)

    def release(self, batch: PersistentBatch, slots: list[int]) -> None:
        for slot in slots:
            if batch.rows[slot].shares_prefix:
                self.cache.publish(MAX_BRANCHES + slot, batch.rows[slot].cache_key)
            for row in (MAX_BRANCHES + slot, *self._branches.pop(slot, ())):
                self.cache.free(row)

    # A proposer whose model has other token ids overrides these two.

    def _new_tokens(self, batch: PersistentBatch, slots: Array, starts: Array) -> Spans:
        """The requests' tokens from `starts` on, at the model's own ids and positions."""
        return batch.tokens.read(slots, starts, batch.num_tokens[slots] - starts)

    def _own_ids(self, tokens: Array) -> Array:
        return tokens

    # One that drafts a whole chain in a pass overrides these two.

    def _make_room(self, rows: Array, ends: Array, limits: Array) -> Array:
        """Allocate for drafts of up to `limits` tokens, and return how long they can be. The last token is not run."""
        self.cache.group.allocate(rows, ends + limits - 1)
        return np.minimum(limits, self.cache.group.capacity(rows) + 1 - ends)

    def _burst_length(self, chains: Chains, is_async: bool) -> int:
        return chains.burst_length(is_async) if self.runner.asynchronous else 1

    def _read_requests(self, request: DraftRequest) -> tuple[Array, Array]:
        """Give the cache the tokens that each draft is to follow. Returns its rows, or -1, and their lengths."""
        batch, cache = request.batch, self.cache
        slots, index = (
            (request.slots, ...) if request.assumed is None else np.unique(request.slots, return_inverse=True)
        )
        spans = self._new_tokens(batch, slots, self._num_read[slots])
        cache.write(Spans(slots + MAX_BRANCHES, spans.starts, spans.counts, spans.values))
        self._num_read[slots] = batch.num_tokens[slots]
        rows, lengths = request.slots + MAX_BRANCHES, (spans.starts + spans.counts)[index]
        if request.assumed is not None:
            self._fork(request.slots.tolist(), rows, lengths)
            assumed = [tokens if row >= 0 else [] for row, tokens in zip(rows, request.assumed, strict=True)]
            cache.write(spans := Spans.of_lists(rows, lengths, assumed))
            lengths = lengths + spans.counts
        return rows, lengths

    def _fork(self, slots: list[int], rows: Array, lengths: Array) -> None:
        """Give each repeat of a slot a copy of its row, or -1 if there is no room for one."""
        spare, seen = list(range(MAX_BRANCHES)), set()
        for index, slot in enumerate(slots):
            if slot in seen:
                copies = self.cache.fork(rows[index], spare[-1], lengths[index]) if spare else None
                rows[index] = -1 if copies is None else spare.pop()
                if copies is not None:
                    self.runner.copy_blocks(copies)
                    self._branches[slot].append(int(rows[index]))
            seen.add(slot)

    def _adopt_branches(self, batch: PersistentBatch) -> None:
        """Of each request's rows, keep the one whose KV agrees longest with the tokens that the target chose."""
        cache = self.cache
        while self._branches:
            slot, branches = self._branches.popitem()
            start, own = self._num_read[slot], MAX_BRANCHES + slot
            chosen = batch.tokens.data[slot, start : batch.num_tokens[slot]].tolist()
            agreed = {
                row: shared_length(chosen, cache.tokens.data[row, start : cache.num_computed[row]].tolist())
                for row in (own, *branches)
            }
            cache.swap(own, max(agreed, key=agreed.__getitem__))
            for row in branches:
                cache.free(row)

    def _catch_up(
        self, request: DraftRequest, rows: Array, lengths: Array, proposal: Proposal
    ) -> tuple[Array, Array, Array | None]:
        """Run the tokens that the model lacks.

        Returns which requests can draft, the most tokens for each, and what `Runner.prefill` predicts of them.
        """
        cache = self.cache
        chosen = ((rows >= 0) & (lengths > 0) & (lengths <= self._max_positions)).nonzero()[0]
        cache.end_at(rows[chosen], lengths[chosen])
        ends = self._spend_prefill_budget(request, chosen, rows[chosen], lengths[chosen])
        fits = ends > 0
        fits[fits] = cache.reserve(rows[chosen[fits]], ends[fits])
        chosen, ends = chosen[fits], ends[fits]
        rows, lengths = rows[chosen], lengths[chosen]

        limits = np.minimum(request.max_tokens[chosen], self._max_positions + 1 - lengths) * (ends == lengths)
        limits = self._make_room(rows, ends, limits)
        drafting = limits.nonzero()[0]
        starts = np.minimum(cache.num_computed[rows], ends - (limits > 0))
        if not (ends - starts).any():
            return drafting, limits[drafting], None

        inputs = cache.forward_batch(rows, starts, ends - starts)
        remaining = self.runner.prefill(request.batch, request.slots[chosen], inputs, drafting)
        cache.num_computed[rows] = ends
        proposal.shapes.append(inputs.shape(len(drafting)))
        for index in (inputs.counts > 4 * BLOCK_SIZE).nonzero()[0]:  # a prompt, which others may have too
            if (row := request.batch.rows[request.slots[chosen[index]]]).shares_prefix:
                cache.publish(rows[index], row.cache_key)
        return chosen[drafting], limits[drafting], remaining

    def _spend_prefill_budget(self, request: DraftRequest, chosen: Array, rows: Array, lengths: Array) -> Array:
        """How far each row is to run now. It is 0 for one that must wait for a later step."""
        cache, ends, budget = self.cache, lengths.copy(), request.budget.max_prefill
        for index in (lengths - cache.num_computed[rows] > _IN_STEP).nonzero()[0]:
            row, held = rows[index], request.batch.rows[request.slots[chosen[index]]]
            if budget and held.shares_prefix and not cache.num_computed[row]:
                cache.share_prefix(row, held.cache_key, lengths[index] - 1)
            tokens = min(budget, max(0, lengths[index] - cache.num_computed[row] - _IN_STEP))
            ends[index] = min(lengths[index], cache.num_computed[row] + tokens + _IN_STEP) if budget else 0
            budget -= tokens
        return ends

    def _draft(
        self, request: DraftRequest, chosen: Array, rows: Array, lengths: Array, limits: Array, proposal: Proposal
    ) -> Callable[[], None]:
        """Draft a chain for each of the requests at `chosen`. Returns what is left to do once the device has ended."""
        chains, tables = Chains(request, chosen, limits, proposal.drafts), self.cache.block_tables(rows)
        last, is_async = self.cache.tokens.data[rows, lengths - 1], request.is_async and self.runner.asynchronous
        while len(going := chains.going):
            first, passes = not chains.length, self._burst_length(chains, is_async)
            inputs = ForwardBatch(last, lengths[going] + (chains.length - 1), np.ones_like(going), tables[going])
            burst = MultiStepDraft(
                request.batch, chains.next_rows(), inputs, first, passes, chains.left, request.budget, is_async
            )
            output = self.runner.draft(burst)
            proposal.shapes += [Shape(len(going), len(going), int(inputs.starts.sum()))] * (passes - first)
            if output.device_tokens is not None:
                chains.stand_in(passes)
                proposal.device_tokens = output.device_tokens
                break
            if 0 < len(kept := chains.add(output)) < len(going):
                self.runner.keep(kept)
            last = self._own_ids(output.tokens[-1, kept])

        def read() -> None:
            drafts = proposal.drafts
            if output.device_tokens is not None:
                chains.add(output)
            if self.keeps_draft_kv:
                ran = np.maximum(drafts.counts[chosen] - 1, 0)
                tokens = drafts.tokens[chosen][np.arange(drafts.width) < ran[:, None]]
                self.cache.write(Spans(rows, lengths, ran, self._own_ids(tokens)))
                self.cache.num_computed[rows] = lengths + ran

        return read

    def _grow_trees(
        self, request: DraftRequest, chosen: Array, rows: Array, lengths: Array, limits: Array, proposal: Proposal
    ) -> None:
        """Draft a tree for each of the requests at `chosen`. Its KV is not kept, so accepted tokens run again."""
        batch, budget, trees = request.batch, request.budget, Trees(limits, request.budget)
        owners, tables = request.slots[chosen], self.cache.block_tables(rows)
        leaves, slots, inputs = np.arange(len(chosen)), np.zeros_like(chosen), None
        while len(leaves):
            positions = batch.num_tokens[owners[leaves]] + trees.depths[leaves, slots]
            drafted = functools.partial(trees.path, leaves, slots)
            sample = SampleRows(owners[leaves], positions, drafted, budget.may_defer)
            found = self.runner.branch(Leaves(batch, sample, inputs, trees.parent_states(leaves, slots), budget))
            if inputs:
                proposal.shapes.append(inputs.shape(len(leaves)))
            is_open = ~batch.is_stop(sample.slots[:, None], found.tokens)
            is_open &= (found.entropies <= budget.max_entropy)[:, None]
            trees.add_children(leaves, slots, found.tokens, found.scores, is_open)
            starts = lengths - 1 + trees.num_run
            leaves, slots = trees.choose_leaves()
            counts, tokens = lengths - 1 + trees.num_run - starts, self._own_ids(trees.tokens_at(leaves, slots))
            inputs = ForwardBatch(tokens, starts, counts, tables, trees.tree_masks[leaves, slots])
        proposal.drafts.put(chosen, trees.drafts())
