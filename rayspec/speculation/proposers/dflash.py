"""Drafts with DFlash (arXiv 2602.06036): one forward pass gives the states of a whole chain."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rayspec.models.heads.block import BlockDecoder
from rayspec.models.specs.plan import ModelPlan
from rayspec.models.weights.checkpoint import Checkpoint
from rayspec.protocol import Array, ForwardBatch, Shape, Vocabulary
from rayspec.sampling.sampler import Sampler, draws_at
from rayspec.speculation.proposers.chains import Chains
from rayspec.speculation.proposers.head import HeadProposer, HeadRunner
from rayspec.speculation.proposers.passes import BurstOutput, MultiStepDraft
from rayspec.speculation.proposers.proposer import DraftRequest, Proposal

_CONTEXT_SHARE = 0.1  # of a block row's cost, for a row that only has its keys and values made

Adjust = Callable[[list[Tensor], Tensor], None]  # given the tokens so far, changes the next one's logits


class DFlashRunner(HeadRunner):
    def __init__(self, tensors: Checkpoint, plan: ModelPlan, sampler: Sampler, blocks: int) -> None:
        model = BlockDecoder(tensors, plan, sampler.kernels, blocks)
        super().__init__(model, sampler)
        self.block, self._reader = model.block, model.context
        self._chain_graph = model.kernels.replayed(self._chain)

    def draft(self, burst: MultiStepDraft) -> BurstOutput:
        """Run the blocks that follow the burst's inputs, and sample a token from each of their rows in turn."""
        block, stream, last, rows = self.block, self._stream, burst.inputs, burst.rows
        tokens = np.full((len(last.starts), block.rows), block.mask_token, np.int32)
        tokens[:, 0], adjusts = last.token_ids, burst.batch.needs_host[rows.slots].any()
        inputs = ForwardBatch(tokens.ravel(), last.starts + 1, last.counts * block.rows, last.block_tables)
        length = block.tokens if self.asynchronous else burst.passes  # one graph serves every length
        states = self.model.forward(inputs).unflatten(0, tokens.shape)[:, block.first_row :][:, :length]
        draws = draws_at(burst.batch, rows.slots.repeat(length), (rows.positions[:, None] + np.arange(length)).ravel())
        given = states, stream.upload(tokens[:, 0].astype(np.int64)), stream.upload(draws).view(-1, length, 5)
        found = self._chain(*given, partial(self._adjust, burst)) if adjusts else self._chain_graph(*given)
        drafted, *rest = (each[:, : burst.passes].T.contiguous() for each in found)
        output = BurstOutput(*map(stream.fetch, (drafted, *rest)))
        if burst.is_async:
            output.device_tokens = drafted.flatten().clamp_min(0)
        else:
            stream.wait()
        return output

    def rehearse(
        self, inputs: ForwardBatch, most: int, bursts: Callable[[ForwardBatch], list[MultiStepDraft]]
    ) -> list[Array]:
        """Run every graph. There are no results to compare with a shorter pass's, as a block's rows see each other."""
        for model in self._reader, self.model:
            model.forward(inputs)
        count = min(len(inputs.token_ids), self.model.kernels.padded(most))
        firsts = ForwardBatch(
            inputs.token_ids[:count], np.zeros(count, int), np.ones(count, int), inputs.block_tables[[0] * count]
        )
        for burst in bursts(firsts):
            self.draft(burst)
        return []

    def _chain(self, states: Tensor, last: Tensor, draws: Tensor, adjust: Adjust | None = None) -> list[Tensor]:
        """Sample from states [requests, length, hidden]. Returns the fields of a `BurstOutput`, transposed."""
        logits = self._logits(states.flatten(0, 1).contiguous()).unflatten(0, states.shape[:2])
        steps: list[list[Tensor]] = []
        for index in range(states.shape[1]):
            before = steps[-1][0].clamp_min(0) if steps else last
            own = logits[:, index].clone(memory_format=torch.contiguous_format)
            confidence = self._condition(states[:, index], before, own)
            changes = adjust and partial(adjust, [each[0] for each in steps])
            own_draws = draws[:, index].clone(memory_format=torch.contiguous_format)
            tokens, scores, entropies, runners_up = self._choose(own, own_draws, True, False, changes)
            steps.append([tokens, scores if confidence is None else confidence, entropies, runners_up])
        return [torch.stack(each, dim=1) for each in zip(*steps, strict=True)]

    def _condition(self, states: Tensor, before: Tensor, logits: Tensor) -> Tensor | None:
        """Change one position's logits for the tokens before it. It may return the chance of acceptance there."""
        return None

    def _adjust(self, burst: MultiStepDraft, earlier: list[Tensor], logits: Tensor) -> None:
        rows = dataclasses.replace(burst.rows, positions=burst.rows.positions + len(earlier))
        device_tokens = torch.stack(earlier, 1) if earlier else None
        if device_tokens is not None and burst.batch.needs_history[rows.slots].any():
            known = self._stream.fetch(device_tokens.clamp_min(0))
            self._stream.wait()
            rows.drafted, device_tokens = lambda row: known[row].tolist(), None
        self.sampler.adjust(logits, burst.batch, rows, device_tokens=device_tokens)


class DFlashProposer(HeadProposer):
    runner: DFlashRunner
    runner_class = DFlashRunner

    @classmethod
    def load(cls, plan: ModelPlan, sampler: Sampler, blocks: int, vocabulary: Vocabulary) -> Self:
        return cls(cls.runner_class(Checkpoint.of(plan.spec), plan, sampler, blocks), blocks, plan.max_positions)

    def propose(self, request: DraftRequest) -> Proposal:
        """Draft, and report the work as one pass, which is how the controller forecasts it."""
        proposal = super().propose(request)
        if proposal.shapes:
            context, block = proposal.shapes[0], self.runner.block
            blocks = context.logit_rows
            rows = blocks * block.rows + _CONTEXT_SHARE * context.rows
            proposal.shapes = [Shape(rows, blocks * block.tokens, context.context * bool(blocks))]
        return proposal

    def _make_room(self, rows: Array, ends: Array, limits: Array) -> Array:
        block, group = self.runner.block, self.cache.group
        group.allocate(rows, ends + block.rows * (limits > 0))
        return np.minimum(limits, block.tokens) * (group.capacity(rows) >= ends + block.rows)

    def _burst_length(self, chains: Chains, is_async: bool) -> int:
        return chains.burst_length(is_async) if is_async else int(chains.left.max())
