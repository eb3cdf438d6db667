"""Runs a draft model's forward passes on its device.

Within a burst, each token goes from kernel to kernel, and the host reads them all at the end.
"""

import math

import numpy as np
import torch
from torch import Tensor

from rayspec.kernels.interface import Draw
from rayspec.models.paged import PagedModel, Pass
from rayspec.protocol import Array, ForwardBatch, PersistentBatch
from rayspec.sampling.sampler import Sampler
from rayspec.speculation.proposers.passes import Burst, BurstOutput, Children, Leaves
from rayspec.speculation.proposers.tree import CHILDREN

_GREEDY = Draw(0.0, 0, 1.0, -math.inf, 0)


class DraftRunner:
    def __init__(self, model: PagedModel, sampler: Sampler) -> None:
        self.model = model
        self.sampler = sampler
        self.asynchronous = model.kernels.asynchronous
        self._hidden = torch.empty(0)  # the state that gave each chain's last token or gives its first; or all a tree's

    def copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        self.model.copy_blocks(copies)

    def prefill(self, batch: PersistentBatch, slots: Array, inputs: ForwardBatch, drafting: Array) -> Array | None:
        self._hidden = self.model.states_at(inputs, inputs.counts.cumsum()[drafting] - 1)
        if not len(drafting):
            self.model.wait()  # so that the step's time includes it
        return None

    def keep(self, indices: Array) -> None:
        self._hidden = self._hidden[torch.from_numpy(indices)]

    def draft(self, burst: Burst) -> BurstOutput:
        kernels, count, passes, hidden = self.model.kernels, len(burst.left), burst.passes, self._hidden
        later = np.arange(passes)[:, None]
        draws = self.sampler.draws(
            burst.batch, np.tile(burst.rows.slots, passes), (burst.rows.positions + later).ravel()
        )
        greedy = kernels.draws([_GREEDY] * count) if burst.budget.runners_up else None
        # The padding keeps each pass's part aligned. The second index is first and second choice, or raw and noisy.
        tokens = torch.full((passes, 2, count + count % 2), -1, device=kernels.device)[..., :count]
        summaries = torch.zeros(passes, 2, count + -count % 4, 3, device=kernels.device)[:, :, :count]
        prepared = self.model.prepare(burst.inputs) if passes > 1 or not burst.first else None
        if passes > 1:  # a request that has all its tokens becomes padding, since its blocks end there
            padded = np.where(later < burst.left, burst.inputs.starts + later, -1).astype(np.int32)
            positions = torch.from_numpy(padded).to(kernels.device, non_blocking=True)
        for number in range(passes):
            if prepared and number:
                prepared.tokens[:count] = self._own_ids(tokens[number - 1, 0])
                prepared.layout.positions[:count] = positions[number]
            if prepared and (number or not burst.first):
                hidden = self._follow(prepared, hidden)[:count]
            logits = self._logits(hidden)
            if burst.budget.max_entropy < math.inf:
                kernels.summarise_into(logits, summaries[number, 0])
            if passes == 1:
                self.sampler.adjust(logits, burst.batch, burst.rows)
            kernels.sample_into(logits, draws[number * count : (number + 1) * count], tokens[number, 0])
            kernels.summarise_into(logits, summaries[number, 1])
            if greedy is not None:
                logits.scatter_(1, tokens[number, 0, :, None].clamp_min(0), -math.inf)
                kernels.sample_into(logits, greedy, tokens[number, 1])
        self._hidden = hidden
        choices, summary = tokens.cpu().numpy(), summaries.cpu().numpy()
        scores = np.fmax(np.exp(-summary[:, 1, :, 1]), 0)  # a row that allows no token gives NaN
        return BurstOutput(choices[:, 0], scores, summary[:, 0, :, 2], choices[:, 1])

    def branch(self, leaves: Leaves) -> Children:
        kernels, hidden, count = self.model.kernels, self._hidden, len(leaves.parents)
        if leaves.inputs:
            parents = self._hidden[torch.from_numpy(leaves.parents)]
            hidden = self._follow(self.model.prepare(leaves.inputs), parents)[:count]
            self._hidden = torch.cat([self._hidden, hidden])
        logits, summaries = self._logits(hidden), hidden.new_zeros(count, 3)
        if leaves.budget.max_entropy < math.inf:
            kernels.summarise_into(logits, summaries)
        self.sampler.sample(logits, leaves.batch, leaves.rows)
        tokens, shares = kernels.likeliest(logits, CHILDREN)
        return Children(tokens.cpu().numpy(), shares.cpu().numpy(), summaries.cpu().numpy()[:, 2])

    # A model that is not a plain decoder over the target's token ids overrides these.

    def _own_ids(self, tokens: Tensor) -> Tensor:
        return tokens

    def _follow(self, prepared: Pass, hidden: Tensor) -> Tensor:
        """Run the pass that follows the one that gave `hidden`."""
        return self.model.run(prepared)

    def _logits(self, hidden: Tensor) -> Tensor:
        """The logits over the target's token ids."""
        logits = self.model.logits(hidden)
        assert logits is not None  # a draft model has one rank
        return logits


def spread(logits: Tensor, target_ids: Tensor, width: int) -> Tensor:
    """Turn logits over some of the target's ids into logits over all of them."""
    return logits.new_full((len(logits), width), -math.inf).index_copy_(1, target_ids, logits)
