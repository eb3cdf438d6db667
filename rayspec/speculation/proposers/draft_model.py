"""Drafts with a smaller model that has the target's tokenizer. The other proposers with a model build on this one."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from rayspec.kv_cache.sequence_cache import SequenceCache
from rayspec.protocol import BLOCK_SIZE, Array, Drafts, ForwardBatch, PersistentBatch, Shape, Vocabulary
from rayspec.speculation.proposers.catch_up import plan_catch_up, publish_prompts
from rayspec.speculation.proposers.chains import Chains
from rayspec.speculation.proposers.passes import MultiStepDraft, Runner
from rayspec.speculation.proposers.proposer import DraftRequest, Proposal, Proposer
from rayspec.speculation.proposers.sequences import NO_ROW, Contexts, DraftSequences
from rayspec.speculation.proposers.tree import grow_trees

if TYPE_CHECKING:
    from rayspec.models.specs.plan import ModelPlan
    from rayspec.sampling.sampler import Sampler

# When drafting ahead, one step has at most this many drafts beyond the first draft of each request.
MAX_BRANCHES = 64


@dataclass(slots=True)
class _Ready:
    """The contexts that the model has run to their ends, and for whose drafts the cache has room."""

    contexts: Contexts
    max_tokens: Array
    predicted_remaining: Array | None = None  # This is the result of `Runner.prefill`.


@dataclass(slots=True)
class _Unfinished:
    """What is needed to complete a proposal once the device has been waited for."""

    proposal: Proposal
    contexts: Contexts  # These are the contexts of all the drafts that were asked for.
    starts: Array  # This is `DraftRequest.starts`, from before the verification adds tokens to the batch.
    ready: _Ready
    chains: Chains | None
    seconds_since_end: Callable[[], float] | None  # This is the result of `Runner.mark`.


class DraftModelProposer(Proposer):
    """Drafts with a model: one forward pass for each token of a chain, or for a few leaves of a tree.

    The proposer manages the model's KV cache and prefix cache itself. The model may fall behind the requests, and
    catch up in a later step.
    """

    keeps_draft_kv = True  # The KV of an accepted draft token stays valid, so that token need not run again.

    def __init__(self, runner: Runner, blocks: int, max_positions: int, window: int = 0) -> None:
        """The model reads at most `window` tokens of a request, unless that is 0."""
        self.runner = runner
        self._window = window
        self._max_model_len = max_positions
        self.start_cache(blocks, slots=blocks)

    @classmethod
    def load(cls, plan: "ModelPlan", sampler: "Sampler", blocks: int, vocabulary: Vocabulary) -> Self:
        """Load the model and build the proposer. `vocabulary` is the target's."""
        # The simulator uses this class without torch, so the modules that need torch are imported only here.
        from rayspec.models.loading.build import load_decoder
        from rayspec.speculation.proposers.draft_runner import DraftRunner

        model = load_decoder(plan, sampler.kernels, blocks)
        return cls(DraftRunner(model, sampler), blocks, plan.max_positions, plan.window)

    @property
    def cache(self) -> SequenceCache:
        return self._sequences.cache

    def start_cache(self, blocks: int, slots: int) -> None:
        """Forget all requests, and start to manage a KV cache of this many blocks."""
        self._sequences = self._make_sequences(blocks, slots)
        self._max_positions = min(self._max_model_len, blocks * BLOCK_SIZE)

    def propose(self, request: DraftRequest) -> Proposal:
        contexts = self._sequences.read(request)
        proposal = Proposal(Drafts.empty(len(contexts), request.max_tokens.max()))
        ready = self._prefill_missing_tokens(request, contexts, proposal)

        chains = None
        if ready.contexts and request.budget.tree:
            grow_trees(self.runner, self._sequences, request, ready.contexts, ready.max_tokens, proposal)
        elif ready.contexts:
            chains = self._draft_chains(request, ready, proposal)

        seconds_since_end = None
        if self.runner.asynchronous:
            seconds_since_end = self.runner.mark(wait=not request.is_async)
        proposal.cache_usage = self.cache.group.usage

        unfinished = _Unfinished(proposal, contexts, request.starts, ready, chains, seconds_since_end)
        if request.is_async and self.runner.asynchronous:
            proposal.finish = functools.partial(self._finish, unfinished)
        else:
            self._finish(unfinished)
        return proposal

    def rewind(self, slots: Array, lengths: Array) -> None:
        self._sequences.rewind(slots, lengths)

    def release(self, batch: PersistentBatch, slots: list[int]) -> None:
        for slot in slots:
            self._sequences.release(batch, slot)

    def _prefill_missing_tokens(self, request: DraftRequest, contexts: Contexts, proposal: Proposal) -> _Ready:
        """Run the tokens that the model has no KV for, and return the contexts that a draft can follow."""
        cache = self.cache
        catch_up = plan_catch_up(cache, request, contexts, self._max_positions)
        running = catch_up.contexts
        ends = catch_up.ends

        # The last draft token is never run, so a draft may end one position beyond the model's limit.
        max_tokens = np.minimum(request.max_tokens[running.indices], self._max_positions + 1 - running.lengths)
        max_tokens[ends != running.lengths] = 0
        max_tokens = self._allocate_for_drafts(running.rows, ends, max_tokens)
        drafting = max_tokens.nonzero()[0]
        ready = _Ready(running.take(drafting), max_tokens[drafting])

        # A draft starts from the hidden state of its context's last token, so that token runs even if it has KV.
        latest_starts = np.where(max_tokens > 0, ends - 1, ends)
        starts = np.minimum(cache.num_computed[running.rows], latest_starts)
        num_missing = ends - starts
        if not num_missing.any():
            return ready

        inputs = cache.forward_batch(running.rows, starts, num_missing)
        slots = request.slots[running.indices]
        ready.predicted_remaining = self.runner.prefill(request.batch, slots, inputs, drafting)
        cache.num_computed[running.rows] = ends
        proposal.shapes.append(inputs.shape(len(drafting)))
        publish_prompts(cache, request, running, num_missing)
        return ready

    def _draft_chains(self, request: DraftRequest, ready: _Ready, proposal: Proposal) -> Chains:
        """Extend a chain after each ready context, a few passes at a time, until every chain has ended."""
        contexts = ready.contexts
        chains = Chains(request, contexts.indices, ready.max_tokens, proposal.drafts)
        block_tables = self.cache.block_tables(contexts.rows)
        last_tokens = self.cache.tokens.data[contexts.rows, contexts.lengths - 1]
        is_async = request.is_async and self.runner.asynchronous

        while len(chains.active):
            active = chains.active
            positions = contexts.lengths[active] + (chains.length - 1)
            multi_step = MultiStepDraft(
                batch=request.batch,
                rows=chains.next_rows(),
                inputs=ForwardBatch(last_tokens, positions, np.ones_like(active), block_tables[active]),
                first=chains.length == 0,
                passes=self._num_passes(chains, is_async),
                left=chains.tokens_left,
                budget=request.budget,
                is_async=is_async,
            )
            output = self.runner.draft(multi_step)
            proposal.shapes += _pass_shapes(multi_step)

            if output.device_tokens is not None:
                chains.add_placeholders(output, multi_step.passes)
                proposal.device_tokens = output.device_tokens
                break

            continuing = chains.add(output)
            if 0 < len(continuing) < len(active):
                self.runner.keep(continuing)
            last_tokens = self._sequences.to_draft_ids(output.tokens[-1, continuing])
        return chains

    def _finish(self, unfinished: _Unfinished) -> float:
        """Complete a proposal with the results from the device. Returns the seconds since the device made them."""
        proposal = unfinished.proposal
        contexts = unfinished.contexts
        ready = unfinished.ready

        if unfinished.chains is not None:
            unfinished.chains.replace_placeholders()
            if self.keeps_draft_kv:
                self._sequences.keep_draft_kv(ready.contexts, proposal.drafts)

        if ready.predicted_remaining is not None:
            proposal.remaining = np.full(len(contexts), np.nan)
            proposal.remaining[ready.contexts.indices] = ready.predicted_remaining

        # The cache counts the draft model's tokens, and the report counts the target's tokens.
        num_computed = unfinished.starts - contexts.lengths + self.cache.num_computed[contexts.rows]
        proposal.num_computed = np.where(contexts.rows == NO_ROW, 0, num_computed)

        if unfinished.seconds_since_end is None:
            return 0.0
        return unfinished.seconds_since_end()

    # A proposer whose model has other token ids overrides the next method.

    def _make_sequences(self, num_blocks: int, num_slots: int) -> DraftSequences:
        return DraftSequences(self.runner, num_blocks, num_slots, MAX_BRANCHES, self._window)

    # A proposer that drafts a whole chain in one pass overrides the next two methods.

    def _allocate_for_drafts(self, rows: Array, ends: Array, max_tokens: Array) -> Array:
        """Allocate blocks for drafts that start at `ends`, and return the most tokens for which each draft has room."""
        group = self.cache.group
        group.allocate(rows, ends + max_tokens - 1)  # The last draft token is never run, so it needs no KV.
        return np.minimum(max_tokens, group.capacity(rows) + 1 - ends)

    def _num_passes(self, chains: Chains, is_async: bool) -> int:
        """Return how many passes to run before the host reads their tokens."""
        if not self.runner.asynchronous:
            return 1
        return chains.num_passes_on_gpu(is_async)


def _pass_shapes(multi_step: MultiStepDraft) -> list[Shape]:
    """Return the shape of each forward pass that a multi-step draft runs."""
    num_forward_passes = multi_step.passes
    if multi_step.first:
        num_forward_passes -= 1  # The first token is sampled from the prefill's hidden state.

    num_chains = len(multi_step.left)
    shape = Shape(rows=num_chains, logit_rows=num_chains, context=int(multi_step.inputs.starts.sum()))
    return [shape] * num_forward_passes
