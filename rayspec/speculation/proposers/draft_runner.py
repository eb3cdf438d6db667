"""Runs a draft model's forward passes on its device.

Within a burst, each token goes from kernel to kernel, and the host reads them all at the end.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rayspec.models.forward.paged_model import PagedModel, Pass
from rayspec.protocol import Array, ForwardBatch, PersistentBatch
from rayspec.sampling.sampler import Sampler, draws_at
from rayspec.speculation.proposers.passes import BurstOutput, Children, Leaves, MultiStepDraft
from rayspec.speculation.proposers.tree import CHILDREN


class DraftRunner:
    """The `Runner` of a plain decoder over the target's token ids."""

    def __init__(self, model: PagedModel, sampler: Sampler) -> None:
        self.model = model
        self.sampler = sampler
        self.asynchronous = model.kernels.asynchronous
        self._stream = model.kernels.stream
        # For chains, the latest hidden state of each. For trees, that of every token that has been run.
        self._hidden = torch.empty(0)
        # It always finds entropies and runners-up, since that costs less than a second set of graphs without them.
        self._head_graph = model.kernels.replayed(
            lambda hidden, draws: self._choose(self._logits(hidden), draws, True, True)
        )

    def resize(self, blocks: int) -> None:
        """Replace the caches with empty ones of this size."""
        self.model.resize(blocks)

    def copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        self.model.copy_blocks(copies)

    def prefill(self, batch: PersistentBatch, slots: Array, inputs: ForwardBatch, drafting: Array) -> Array | None:
        self._hidden = self.model.states_at(inputs, inputs.counts.cumsum()[drafting] - 1)
        return None

    def rehearse(
        self, inputs: ForwardBatch, most: int, bursts: Callable[[ForwardBatch], list[MultiStepDraft]]
    ) -> list[Array]:
        """Run a pass, and draft after as many of its rows as there can be requests. See `Rehearsal`."""
        hidden = self.model.forward(inputs)
        count, result = min(len(hidden), self.model.kernels.padded(most)), self._stream.fetch(hidden)
        for burst in bursts(inputs.part(0, count)):
            self._hidden = hidden[:count]
            self.draft(burst)
        return [result.copy()]

    def keep(self, indices: Array) -> None:
        self._hidden = self._hidden[self._stream.upload(indices)]

    def mark(self, wait: bool) -> Callable[[], float]:
        since = self._stream.mark()
        if wait:
            self._stream.wait()
        return since

    def draft(self, burst: MultiStepDraft) -> BurstOutput:
        stream, rows, count, later = self._stream, burst.rows, len(burst.left), np.arange(burst.passes)[:, None]
        draws = draws_at(burst.batch, np.tile(rows.slots, burst.passes), (rows.positions + later).ravel())
        prepared = self.model.prepare(burst.inputs) if burst.passes > 1 or not burst.first else None
        if burst.passes > 1:  # a request that has all its tokens becomes padding, since its blocks end there
            positions = stream.upload(np.where(later < burst.left, burst.inputs.starts + later, -1).astype(np.int32))
        passes: list[list[Tensor]] = []
        for number, own_draws in enumerate(stream.upload(draws).view(-1, count, 5)):
            if prepared and number:
                prepared.tokens[:count] = self._own_ids(passes[-1][0])
                prepared.attn_metadata.positions[:count] = positions[number]
            if prepared and (number or not burst.first):
                self._hidden = self._follow(prepared, self._hidden)[:count]
            passes.append(self._pass(burst, own_draws, [each[0] for each in passes]))
        tokens, *rest = (torch.stack(each) for each in zip(*passes, strict=True))
        output = BurstOutput(*map(stream.fetch, (tokens, *rest)))
        if burst.is_async:
            output.device_tokens = tokens.flatten().clamp_min(0)  # any token will do for none, as the target decides
        else:
            stream.wait()
        return output

    def branch(self, leaves: Leaves) -> Children:
        kernels, stream, hidden, count = self.model.kernels, self._stream, self._hidden, len(leaves.parents)
        if leaves.inputs:
            parents = self._hidden[stream.upload(leaves.parents)]
            (hidden,) = self.model.join(leaves.inputs, lambda prepared, rows: [self._follow(prepared, parents[rows])])
            self._hidden = torch.cat([self._hidden, hidden])
        logits, summaries = self._logits(hidden), hidden.new_zeros(count, 3)
        if leaves.budget.max_entropy < math.inf:
            kernels.summarise_into(logits, summaries)
        self.sampler.adjust(logits, leaves.batch, leaves.rows)
        self.sampler.sample(logits, stream.upload(draws_at(leaves.batch, leaves.rows.slots, leaves.rows.positions)))
        children = Children(*map(stream.fetch, (*kernels.likeliest(logits, CHILDREN), summaries[:, 2])))
        stream.wait()
        return children

    def _pass(self, burst: MultiStepDraft, draws: Tensor, earlier: list[Tensor]) -> list[Tensor]:
        """Sample after the latest states. Returns one pass's part of a `BurstOutput`."""
        budget, adjusts = burst.budget, burst.batch.needs_host[burst.rows.slots].any()
        if self.asynchronous and not adjusts:
            tokens, scores, entropies, runners_up = self._head_graph(self._hidden, draws)
            return [tokens, scores, entropies, runners_up if budget.runners_up else runners_up.fill_(-1)]

        def adjust(logits: Tensor) -> None:
            rows = dataclasses.replace(burst.rows, positions=burst.rows.positions + len(earlier))
            self.sampler.adjust(logits, burst.batch, rows, device_tokens=torch.stack(earlier, 1) if earlier else None)

        wanted = budget.max_entropy < math.inf, budget.runners_up
        return self._choose(self._logits(self._hidden), draws, *wanted, adjust if adjusts else None)

    def _choose(
        self,
        logits: Tensor,
        draws: Tensor,
        entropies: bool,
        runners_up: bool,
        adjust: Callable[[Tensor], None] | None = None,
    ) -> list[Tensor]:
        """Sample each row, and return the fields of a `BurstOutput`. Those that are not asked for are 0, or -1."""
        kernels, (raw, noisy) = self.model.kernels, logits.new_zeros(2, len(logits), 3)
        if entropies:
            kernels.summarise_into(logits, raw)
        if adjust:
            adjust(logits)
        tokens = self.sampler.sample(logits, draws)
        kernels.summarise_into(logits, noisy)
        if runners_up:  # a draw of zeros is greedy
            seconds = self.sampler.sample(logits.scatter_(1, tokens[:, None].clamp_min(0), -math.inf), 0 * draws)
        else:
            seconds = torch.full_like(tokens, -1)
        return [tokens, noisy[:, 1].neg().exp_().nan_to_num_(0), raw[:, 2], seconds]  # no token allowed gives NaN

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
