"""Runs a draft model's forward passes on its device.

On a GPU, each token of a multi-step draft goes from kernel to kernel, and the host reads all the tokens at the end.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayspec.models.forward.paged_model import PagedModel, Pass
from rayspec.protocol import Array, DraftBudget, ForwardBatch, PersistentBatch, SampleRows
from rayspec.sampling.sampler import Sampler, sampling_metadata_at
from rayspec.speculation.proposers.passes import Children, Leaves, MultiStepDraft, MultiStepOutput
from rayspec.speculation.proposers.tree import CHILDREN

# `Kernels.summarise_into` writes these columns for each row of logits.
_SUMMARY_WIDTH = 3
_LOG_TOTAL = 1
_ENTROPY = 2

_PADDING_POSITION = -1


class SampledTokens(NamedTuple):
    """The arrays of a `MultiStepOutput`, as tensors on the device. It is a tuple so that a graph can return it."""

    tokens: Tensor
    scores: Tensor
    entropies: Tensor
    runners_up: Tensor

    @classmethod
    def stack(cls, steps: list["SampledTokens"], dim: int) -> "SampledTokens":
        """Join the samples of consecutive positions along a new dimension."""
        return cls(*(torch.stack(tensors, dim) for tensors in zip(*steps, strict=True)))


class DraftRunner:
    """The `Runner` of a plain decoder that has the target's token ids."""

    def __init__(self, model: PagedModel, sampler: Sampler) -> None:
        self.model = model
        self.sampler = sampler
        self.asynchronous = model.kernels.asynchronous
        self._stream = model.kernels.stream
        # For chains, this is the latest hidden state of each chain. For trees, it has a row for every node run so far.
        self._hidden_states = torch.empty(0)
        self._sampling_graph = model.kernels.replayed(self._sample_in_graph)

    def resize(self, blocks: int) -> None:
        """Replace the caches with empty caches of this size."""
        self.model.resize(blocks)

    def copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        self.model.copy_blocks(copies)

    def prefill(self, batch: PersistentBatch, slots: Array, inputs: ForwardBatch, drafting: Array) -> Array | None:
        last_rows = inputs.counts.cumsum()[drafting] - 1
        self._hidden_states = self.model.states_at(inputs, last_rows)
        return None

    def draft(self, multi_step: MultiStepDraft) -> MultiStepOutput:
        if not self.asynchronous:
            return self._draft_one_token(multi_step)

        rows = multi_step.rows
        num_chains = len(multi_step.left)
        num_passes = multi_step.passes
        offsets = np.arange(num_passes)[:, None]  # [passes, 1]
        packed_metadata = sampling_metadata_at(
            multi_step.batch, np.tile(rows.slots, num_passes), (rows.positions + offsets).ravel()
        )

        prepared = None
        if num_passes > 1 or not multi_step.first:
            prepared = self.model.prepare(multi_step.inputs)
        if num_passes > 1:
            # A chain that has all its tokens becomes padding, because its blocks end there.
            host_positions = np.where(offsets < multi_step.left, multi_step.inputs.starts + offsets, _PADDING_POSITION)
            positions = self._stream.upload(host_positions.astype(np.int32))
        sampling_metadata = self._stream.upload(packed_metadata).view(num_passes, num_chains, -1)

        steps: list[SampledTokens] = []
        for step in range(num_passes):
            if step > 0:
                assert prepared is not None
                prepared.tokens[:num_chains] = self._to_draft_ids(steps[-1].tokens)
                prepared.attn_metadata.positions[:num_chains] = positions[step]
            if step > 0 or not multi_step.first:
                assert prepared is not None
                self._hidden_states = self._forward(prepared, self._hidden_states)[:num_chains]
            steps.append(self._sample_step(multi_step, sampling_metadata[step], steps))

        return self._fetch(SampledTokens.stack(steps, dim=0), multi_step.is_async)

    def keep(self, indices: Array) -> None:
        self._hidden_states = self._hidden_states[self._stream.upload(indices)]

    def branch(self, leaves: Leaves) -> Children:
        hidden_states = self._hidden_states
        if leaves.inputs is not None:
            parent_states = self._hidden_states[self._stream.upload(leaves.parents)]
            (hidden_states,) = self.model.join(
                leaves.inputs, lambda prepared, rows: [self._forward(prepared, parent_states[rows])]
            )
            self._hidden_states = torch.cat([self._hidden_states, hidden_states])
        return self._likeliest_tokens(hidden_states, leaves.batch, leaves.rows, leaves.budget, CHILDREN)

    def mark(self, wait: bool) -> Callable[[], float]:
        seconds_since_mark = self._stream.mark()
        if wait:
            self._stream.wait()
        return seconds_since_mark

    def dummy_run(
        self, inputs: ForwardBatch, max_requests: int, make_drafts: Callable[[ForwardBatch], list[MultiStepDraft]]
    ) -> list[Array]:
        """Make a dummy run for the warm-up, and return the hidden states of `inputs` for the warm-up to compare.

        After the pass, this drafts from as many of its rows as there can be requests. `make_drafts` makes
        the multi-step drafts that follow those rows.
        """
        hidden_states = self.model.forward(inputs)
        num_chains = min(len(hidden_states), self.model.kernels.padded(max_requests))
        host_states = self._stream.fetch(hidden_states)

        for multi_step in make_drafts(inputs.part(0, num_chains)):
            self._hidden_states = hidden_states[:num_chains]
            self.draft(multi_step)
        return [host_states.copy()]

    def _draft_one_token(self, multi_step: MultiStepDraft) -> MultiStepOutput:
        """Extend each chain by one token, on a device whose results the host can read at no cost."""
        assert multi_step.passes == 1
        if not multi_step.first:
            self._hidden_states = self._forward(self.model.prepare(multi_step.inputs), self._hidden_states)

        budget = multi_step.budget
        choices = self._likeliest_tokens(self._hidden_states, multi_step.batch, multi_step.rows, budget, count=2)
        runners_up = choices.tokens[:, 1]
        if not budget.runners_up:
            runners_up[:] = -1

        # Each array of the output is [passes, chains], and there is one pass.
        return MultiStepOutput(
            tokens=choices.tokens[None, :, 0],
            scores=choices.scores[None, :, 0],
            entropies=choices.entropies[None],
            runners_up=runners_up[None],
        )

    def _likeliest_tokens(
        self, hidden_states: Tensor, batch: PersistentBatch, rows: SampleRows, budget: DraftBudget, count: int
    ) -> Children:
        """Find the best next tokens after each hidden state, under its request's noise, and wait for them."""
        kernels = self.model.kernels
        stream = self._stream
        logits = self._logits(hidden_states)

        entropies = np.zeros(len(rows.slots), np.float32)
        if budget.max_entropy < math.inf:
            summaries = logits.new_empty(len(logits), _SUMMARY_WIDTH)
            kernels.summarise_into(logits, summaries)
            entropies = stream.fetch(summaries[:, _ENTROPY])

        # Sampling adds each request's noise to the logits in place. A greedy request has no noise.
        self.sampler.adjust(logits, batch, rows)
        temperatures = batch.sampling_params[rows.slots, 0]
        if temperatures.any():
            self.sampler.sample(logits, stream.upload(sampling_metadata_at(batch, rows.slots, rows.positions)))

        tokens, scores = kernels.likeliest(logits, count)
        children = Children(stream.fetch(tokens), stream.fetch(scores), entropies)
        stream.wait()
        return children

    def _sample_step(
        self, multi_step: MultiStepDraft, sampling_metadata: Tensor, earlier_steps: list[SampledTokens]
    ) -> SampledTokens:
        """Sample each chain's next token from its latest hidden state."""
        budget = multi_step.budget
        has_logits_processors = multi_step.batch.needs_host[multi_step.rows.slots].any()
        if not has_logits_processors:
            sampled = SampledTokens(*self._sampling_graph(self._hidden_states, sampling_metadata))
            if not budget.runners_up:
                sampled.runners_up.fill_(-1)
            return sampled

        return self._sample(
            self._logits(self._hidden_states),
            sampling_metadata,
            with_entropies=budget.max_entropy < math.inf,
            with_runners_up=budget.runners_up,
            process_logits=functools.partial(self._apply_logits_processors, multi_step, earlier_steps),
        )

    def _sample_in_graph(self, hidden_states: Tensor, sampling_metadata: Tensor) -> SampledTokens:
        """Sample with entropies and runners-up, which costs less than keeping a second set of graphs without them."""
        return self._sample(self._logits(hidden_states), sampling_metadata, with_entropies=True, with_runners_up=True)

    def _sample(
        self,
        logits: Tensor,
        sampling_metadata: Tensor,
        *,
        with_entropies: bool,
        with_runners_up: bool,
        process_logits: Callable[[Tensor], None] | None = None,
    ) -> SampledTokens:
        """Sample a token from each row, overwriting `logits`. Entropies not asked for are 0, and runners-up are -1."""
        kernels = self.model.kernels
        raw_summaries, noisy_summaries = logits.new_zeros(2, len(logits), _SUMMARY_WIDTH)
        if with_entropies:
            kernels.summarise_into(logits, raw_summaries)
        if process_logits is not None:
            process_logits(logits)

        # Sampling leaves the noise in the logits, and picks their peak.
        tokens = self.sampler.sample(logits, sampling_metadata)
        kernels.summarise_into(logits, noisy_summaries)

        if with_runners_up:
            logits.scatter_(1, tokens[:, None].clamp_min(0), -math.inf)
            greedy_metadata = 0 * sampling_metadata
            runners_up = self.sampler.sample(logits, greedy_metadata)
        else:
            runners_up = torch.full_like(tokens, -1)

        # The peak's share of the softmax is exp(-log total). That is NaN in a row where no token is allowed.
        scores = noisy_summaries[:, _LOG_TOTAL].neg().exp_().nan_to_num_(0)
        return SampledTokens(tokens, scores, raw_summaries[:, _ENTROPY], runners_up)

    def _apply_logits_processors(
        self, multi_step: MultiStepDraft, earlier_steps: list[SampledTokens], logits: Tensor
    ) -> None:
        """Apply the requests' penalties and masks to the logits of the position that follows `earlier_steps`."""
        rows = dataclasses.replace(multi_step.rows, positions=multi_step.rows.positions + len(earlier_steps))
        device_tokens = None
        if earlier_steps:
            device_tokens = torch.stack([step.tokens for step in earlier_steps], dim=1)
        self.sampler.adjust(logits, multi_step.batch, rows, device_tokens=device_tokens)

    def _fetch(self, sampled: SampledTokens, is_async: bool) -> MultiStepOutput:
        """Start to copy samples [passes, chains] to the host, and wait for the copies unless the draft is async."""
        stream = self._stream
        output = MultiStepOutput(
            tokens=stream.fetch(sampled.tokens),
            scores=stream.fetch(sampled.scores),
            entropies=stream.fetch(sampled.entropies),
            runners_up=stream.fetch(sampled.runners_up),
        )
        if is_async:
            # Where no token was allowed, any token will do, because the target decides what is accepted.
            output.device_tokens = sampled.tokens.flatten().clamp_min(0)
        else:
            stream.wait()
        return output

    # The runner of a model that is not a plain decoder with the target's token ids overrides the next three methods.

    def _to_draft_ids(self, tokens: Tensor) -> Tensor:
        """Turn sampled tokens, which have the target's ids, into the model's ids."""
        return tokens

    def _forward(self, prepared: Pass, previous_states: Tensor) -> Tensor:
        """Run a pass, and return its hidden states. `previous_states` are those of each row's previous token."""
        return self.model.run(prepared)

    def _logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logits over the target's token ids."""
        logits = self.model.logits(hidden_states)
        assert logits is not None  # A draft model has only one rank.
        return logits


def to_target_vocabulary(logits: Tensor, target_ids: Tensor, vocab_size: int) -> Tensor:
    """Turn logits over the tokens `target_ids` into logits over all the target's tokens. The others get -inf."""
    all_logits = logits.new_full((len(logits), vocab_size), -math.inf)
    return all_logits.index_copy_(1, target_ids, logits)
