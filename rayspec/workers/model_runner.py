"""Runs the target's forward passes on its devices, and samples from the logits.

A step gives the device all its work, and then waits for it once.
"""

import enum
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rayspec.models.forward.paged_model import PagedModel, Pass
from rayspec.models.heads.length import LengthHead
from rayspec.protocol import Array, ForwardBatch, HiddenStates, PersistentBatch, decode, encode
from rayspec.sampling.sampler import Sampler, draws_at
from rayspec.workers.adjusted_rows import AdjustedRows
from rayspec.workers.length_readout import LengthReadout
from rayspec.workers.online_probe import OnlineProbe
from rayspec.workers.target import Advance, Sampled, TargetPass

_LOGIT_ELEMENTS = 192 * 152_000  # held at one time; that is 192 rows of a large vocabulary, and twice that on a GPU


class Head(enum.IntEnum):
    """How a step turns hidden states into tokens. All ranks must do the same, since NCCL's graphs are collective."""

    GATHERED = 0  # rank 0 samples from all ranks' logits, in a graph
    SHARDED = 1  # each rank samples from its own logits, and they compare, in a graph
    ADJUSTED = 2  # rank 0 gets all the logits, for penalties, masks or logprobs


class ModelRunner:
    """Runs the target on one rank.

    Rank 0 decides what each pass runs, and tells the other ranks, which call `follow` once for each step.
    """

    def __init__(
        self,
        model: PagedModel,
        sampler: Sampler,
        aux_hidden_states: Callable[[int], Tensor] | None = None,
        length_predictor: LengthHead | OnlineProbe | None = None,
    ) -> None:
        """If the proposer reads the target, `tapped(n)` gives the features of the last pass's first n rows."""
        kernels = model.kernels
        self.model = model
        self.sampler = sampler
        self.aux_hidden_states = aux_hidden_states
        fitting = max(1, _LOGIT_ELEMENTS * (1 + kernels.asynchronous) // model.spec.vocab_size)
        self.logit_rows = max((size for size in kernels.graph_rows if size <= fitting), default=fitting)
        self._heads = {Head.GATHERED: kernels.replayed(self._sample_gathered)}
        if model.ranks.size > 1 and kernels.max_shard_top_k:
            self._heads[Head.SHARDED] = kernels.replayed(self._sample_sharded)
        self._acceptance = kernels.replayed(self._accept)
        self._ranks, self._stream = model.ranks, kernels.stream
        self._lengths = length_predictor and LengthReadout(kernels.stream, length_predictor)
        self.hidden = torch.empty(0)  # of the last pass
        self._inputs: ForwardBatch

    def run(self, batch: PersistentBatch, work: TargetPass) -> Sampled:
        stream, head, count = self._stream, self._head_for(batch, work), len(work.sample_at)
        wanted = np.append(work.sample_at, np.array([scored_token.row for scored_token in work.targets], np.int64))
        draws = draws_at(batch, work.rows.slots, work.rows.positions)
        if self._ranks.size > 1:
            self._ranks.broadcast(encode((work.inputs, wanted, draws, int(head))))
        token_ids, features = self._forward(work.inputs, work.device_tokens)
        adjusted = AdjustedRows(self.sampler, batch, work, token_ids)
        tokens = self._sample(head, wanted, draws, adjusted)
        sampled = Sampled(stream.fetch(tokens), explain=adjusted.explain)
        if count and token_ids is not None:
            (reached,) = self._acceptance(tokens, token_ids[stream.upload(work.sample_at)], stream.upload(work.parents))
            sampled.reached = stream.fetch(reached)
            if self._lengths:
                self._lengths.read_ahead(batch, work, self.hidden, reached)
        values = features if features is None or work.keeps_states else stream.fetch(features.view(torch.uint8))
        stream.wait()
        adjusted.read_logprobs(sampled)
        if values is not None:
            slots = work.inputs.cache_slots()
            stored = values if isinstance(values, Tensor) else values.tobytes()
            sampled.hidden_states = HiddenStates(slots, np.arange(len(slots)), stored)
        return sampled

    def move(self, sources: Array, destinations: Array) -> None:
        inputs, rows = self._inputs, np.stack([sources, destinations])
        moves = inputs.cache_slots()[rows], inputs.cache_slots(tables=inputs.hybrid_tables)[rows]
        if self._ranks.size > 1:
            self._ranks.broadcast(encode(moves))
        self.model.move_slots(*moves)

    def skip(self) -> None:
        if self._ranks.size > 1:
            self._ranks.broadcast(encode(None))

    def follow(self) -> None:
        """Take this rank's part in a step."""
        if work := decode(self._ranks.broadcast(b"")):
            inputs, wanted, draws, head = work
            self._forward(inputs, None)
            self._sample(Head(head), wanted, draws, None)
            if inputs.tree_masks is not None:
                self.model.move_slots(*decode(self._ranks.broadcast(b"")))
            self._stream.wait()

    def predict_lengths(self, batch: PersistentBatch, advance: Advance) -> Array | None:
        return self._lengths.predict(batch, advance, self.hidden) if self._lengths else None

    def _head_for(self, batch: PersistentBatch, work: TargetPass) -> Head:
        slots = work.rows.slots
        if work.targets or batch.needs_host[slots].any() or batch.wants_logprobs[slots].any():
            return Head.ADJUSTED
        if Head.SHARDED not in self._heads:
            return Head.GATHERED
        temperature, top_k, top_p, _ = batch.truncation[slots].T
        can_shard = (temperature == 0) | np.where(top_k > 0, top_k <= self.model.kernels.max_shard_top_k, top_p >= 1)
        return Head.SHARDED if can_shard.all() else Head.GATHERED

    def _forward(self, inputs: ForwardBatch, device_tokens: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """Run the pass. Returns its tokens if the device is to accept them, and the proposer's features if any."""
        upload, places = self._stream.upload, (inputs.token_ids < 0).nonzero()[0]
        tokens = upload(inputs.token_ids.astype(np.int64)) if self.model.kernels.asynchronous else None
        if tokens is not None and len(places):
            if device_tokens is not None:
                tokens[upload(places)] = device_tokens[upload(-1 - inputs.token_ids[places])]
            self._ranks.share(tokens)

        def run(prepared: Pass, rows: slice) -> list[Tensor]:
            if tokens is not None and len(places):
                prepared.tokens[: rows.stop - rows.start] = tokens[rows]
            hidden = self.model.run(prepared)
            return (
                [hidden, self.aux_hidden_states(rows.stop - rows.start).bfloat16()]
                if self.aux_hidden_states
                else [hidden]
            )

        self._inputs, (self.hidden, *features) = inputs, self.model.join(inputs, run)
        return tokens, features[0] if features else None

    def _sample(self, head: Head, rows: Array, draws: Array, adjusted: AdjustedRows | None) -> Tensor:
        """Compute the logits of these rows of the last pass, a part at a time, and sample those that have draws."""
        on_device, parts = self._stream.upload(draws), list[Tensor]()
        for first in range(0, len(rows), self.logit_rows):
            part = slice(first, first + self.logit_rows)
            states = self.hidden[self._stream.upload(rows[part])]
            if head in self._heads:
                parts += self._heads[head](states, on_device[part])
            elif (logits := self.model.logits(states)) is not None and adjusted:
                parts.append(adjusted.sample(logits, on_device[part], first))
        return parts[0] if len(parts) == 1 else torch.cat([on_device.new_empty(0), *parts])

    def _sample_gathered(self, states: Tensor, draws: Tensor) -> list[Tensor]:
        logits = self.model.logits(states)
        return [] if logits is None else [self.sampler.sample(logits, draws)]

    def _sample_sharded(self, states: Tensor, draws: Tensor) -> list[Tensor]:
        self.model.sample_shards(states, draws, tokens := draws.new_empty(len(draws)))
        return [tokens]

    def _accept(self, sampled: Tensor, tokens: Tensor, parents: Tensor) -> list[Tensor]:
        self.model.kernels.accept_into(sampled, tokens, parents, reached := torch.empty_like(tokens, dtype=torch.bool))
        return [reached]
