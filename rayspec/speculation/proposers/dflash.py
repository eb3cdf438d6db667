"""Drafts with DFlash (arXiv 2602.06036), in which one forward pass gives the hidden states of a whole chain.

That pass runs a block of rows for each request: the request's last token, and then mask tokens. In this file, a block
is such a group of rows, and not a block of the KV cache.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rayspec.models.heads.block import BlockDecoder
from rayspec.models.specs.plan import ModelPlan
from rayspec.models.weights.checkpoint import Checkpoint
from rayspec.protocol import Array, ForwardBatch, Shape, Vocabulary
from rayspec.sampling.sampler import Sampler, sampling_metadata_at
from rayspec.speculation.proposers.chains import Chains
from rayspec.speculation.proposers.draft_runner import SampledTokens
from rayspec.speculation.proposers.head import HeadProposer, HeadRunner
from rayspec.speculation.proposers.passes import MultiStepDraft, MultiStepOutput
from rayspec.speculation.proposers.proposer import DraftRequest, Proposal

# A row of the context has only its keys and values computed, and costs this share of a block's row.
_CONTEXT_ROW_COST = 0.1


class DFlashRunner(HeadRunner):
    """Runs a DFlash head. The prefill writes the context's KV, and `draft` runs one block for each request."""

    def __init__(self, checkpoint: Checkpoint, plan: ModelPlan, sampler: Sampler, num_kv_blocks: int) -> None:
        model = BlockDecoder(checkpoint, plan, sampler.kernels, num_kv_blocks)
        super().__init__(model, sampler, context_model=model.context)
        self.block = model.block
        self._chain_graph = model.kernels.replayed(self._sample_chains)

    def draft(self, multi_step: MultiStepDraft) -> MultiStepOutput:
        """Run a block after each request's last token, and sample a token from each of the block's rows in turn."""
        stream = self._stream
        rows = multi_step.rows
        num_chains = len(rows.slots)
        length = multi_step.passes
        if self.asynchronous:
            length = self.block.tokens  # On a GPU, whole chains are sampled, so that one graph serves every length.

        hidden_states = self._run_blocks(multi_step.inputs)[:, :length]
        last_tokens = stream.upload(multi_step.inputs.token_ids.astype(np.int64))
        positions = rows.positions[:, None] + np.arange(length)
        packed_metadata = sampling_metadata_at(multi_step.batch, rows.slots.repeat(length), positions.ravel())
        sampling_metadata = stream.upload(packed_metadata).view(num_chains, length, -1)

        if multi_step.batch.needs_host[rows.slots].any():
            chains = self._sample_chains(hidden_states, last_tokens, sampling_metadata, multi_step)
        else:
            chains = SampledTokens(*self._chain_graph(hidden_states, last_tokens, sampling_metadata))

        by_pass = SampledTokens(*(tensor[:, : multi_step.passes].T.contiguous() for tensor in chains))
        return self._fetch(by_pass, multi_step.is_async)

    def dummy_run(
        self, inputs: ForwardBatch, max_requests: int, make_drafts: Callable[[ForwardBatch], list[MultiStepDraft]]
    ) -> list[Array]:
        """Run every graph. A block's rows see each other, so no results can be compared with a shorter pass's."""
        self._context_model.forward(inputs)
        self.model.forward(inputs)

        num_chains = min(len(inputs.token_ids), self.model.kernels.padded(max_requests))
        first_tokens = ForwardBatch(
            token_ids=inputs.token_ids[:num_chains],
            starts=np.zeros(num_chains, int),
            counts=np.ones(num_chains, int),
            block_tables=inputs.block_tables[:1].repeat(num_chains, axis=0),
        )
        for multi_step in make_drafts(first_tokens):
            self.draft(multi_step)
        return []

    def _run_blocks(self, last_tokens: ForwardBatch) -> Tensor:
        """Run each request's block. Returns [requests, draft tokens, hidden]: the states to sample the drafts from."""
        block = self.block
        token_ids = np.full((len(last_tokens.starts), block.rows), block.mask_token, np.int32)
        token_ids[:, 0] = last_tokens.token_ids
        inputs = ForwardBatch(
            token_ids=token_ids.ravel(),
            starts=last_tokens.starts + 1,
            counts=last_tokens.counts * block.rows,
            block_tables=last_tokens.block_tables,
        )
        hidden_states = self.model.forward(inputs).unflatten(0, token_ids.shape)
        return hidden_states[:, block.first_row :]

    def _sample_chains(
        self,
        hidden_states: Tensor,
        last_tokens: Tensor,
        sampling_metadata: Tensor,
        with_logits_processors_of: MultiStepDraft | None = None,
    ) -> SampledTokens:
        """Sample from hidden states [requests, length, hidden]. Each tensor of the result is [requests, length]."""
        num_chains, length, _ = hidden_states.shape
        all_logits = self._logits(hidden_states.flatten(0, 1).contiguous()).unflatten(0, (num_chains, length))

        steps: list[SampledTokens] = []
        previous_tokens = last_tokens
        for position in range(length):
            if steps:
                previous_tokens = steps[-1].tokens.clamp_min(0)
            logits = all_logits[:, position].clone(memory_format=torch.contiguous_format)
            confidences = self._condition_on_previous(hidden_states[:, position], previous_tokens, logits)

            process_logits = None
            if with_logits_processors_of is not None:
                process_logits = functools.partial(self._apply_logits_processors, with_logits_processors_of, steps)
            sampled = self._sample(
                logits,
                sampling_metadata[:, position].clone(memory_format=torch.contiguous_format),
                with_entropies=True,
                with_runners_up=False,
                process_logits=process_logits,
            )

            if confidences is not None:
                sampled = sampled._replace(scores=confidences)
            steps.append(sampled)
        return SampledTokens.stack(steps, dim=1)

    def _condition_on_previous(self, hidden_states: Tensor, previous_tokens: Tensor, logits: Tensor) -> Tensor | None:
        """Let a subclass change one position's logits for the tokens before that position.

        The subclass may return each token's chance of being accepted, which then replaces the token's score.
        """
        return None

    def _apply_logits_processors(
        self, multi_step: MultiStepDraft, earlier_steps: list[SampledTokens], logits: Tensor
    ) -> None:
        """Apply the logits processors. If they need the chains' earlier tokens on the host, fetch those first."""
        if not (earlier_steps and multi_step.batch.needs_history[multi_step.rows.slots].any()):
            super()._apply_logits_processors(multi_step, earlier_steps, logits)
            return

        device_tokens = torch.stack([step.tokens for step in earlier_steps], dim=1)
        host_tokens = self._stream.fetch(device_tokens.clamp_min(0))
        self._stream.wait()
        rows = dataclasses.replace(
            multi_step.rows,
            positions=multi_step.rows.positions + len(earlier_steps),
            drafted=lambda row: host_tokens[row].tolist(),
        )
        self.sampler.adjust(logits, multi_step.batch, rows)


class DFlashProposer(HeadProposer):
    """Drafts a whole chain for each request in one pass of a DFlash head."""

    runner: DFlashRunner
    runner_class = DFlashRunner

    @classmethod
    def load(cls, plan: ModelPlan, sampler: Sampler, blocks: int, vocabulary: Vocabulary) -> Self:
        runner = cls.runner_class(Checkpoint.of(plan.spec), plan, sampler, blocks)
        return cls(runner, blocks, plan.max_positions)

    def propose(self, request: DraftRequest) -> Proposal:
        """Draft, and report the work as one pass, which is how the controller forecasts it."""
        proposal = super().propose(request)
        if proposal.shapes:
            proposal.shapes = [self._shape_of_step(prefill=proposal.shapes[0])]
        return proposal

    def _shape_of_step(self, prefill: Shape) -> Shape:
        """Return the shape of one pass that costs as much as this prefill and the blocks that follow it."""
        block = self.runner.block
        num_chains = prefill.logit_rows
        return Shape(
            rows=num_chains * block.rows + _CONTEXT_ROW_COST * prefill.rows,
            logit_rows=num_chains * block.tokens,
            context=prefill.context if num_chains else 0.0,  # Only the blocks' rows attend to the context.
        )

    def _allocate_for_drafts(self, rows: Array, ends: Array, max_tokens: Array) -> Array:
        """Allocate room for a whole block after each request that drafts, however short its draft is to be."""
        block = self.runner.block
        group = self.cache.group
        block_ends = ends + block.rows
        group.allocate(rows, np.where(max_tokens > 0, block_ends, ends))
        has_room = group.capacity(rows) >= block_ends
        return np.where(has_room, np.minimum(max_tokens, block.tokens), 0)

    def _num_passes(self, chains: Chains, is_async: bool) -> int:
        if is_async:
            return chains.num_passes_on_gpu(is_async)
        return int(chains.tokens_left.max())
