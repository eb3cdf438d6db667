"""Runs the target's forward passes on its devices, and samples from the logits.

A step gives the device all of its work, and then waits for the device once.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayspec.models.forward.paged_model import PagedModel, Pass
from rayspec.protocol import Array, ForwardBatch, HiddenStates, PersistentBatch, RankPass, decode, encode
from rayspec.sampling.sampler import Sampler, sampling_metadata_at
from rayspec.workers.host_sampling import HostSampling
from rayspec.workers.length_readout import LengthPredictor, LengthReadout, readout_for
from rayspec.workers.target import Advance, Sampled, TargetPass

# The most logits that exist at one time, which is 192 rows of a large vocabulary. A GPU may have twice as many.
_MAX_LOGITS = 192 * 152_000


class SamplingMode(enum.IntEnum):
    """How a step turns hidden states into tokens. All ranks must use the same mode, as NCCL's graphs are collective."""

    GATHERED = 0  # Rank 0 gathers all the ranks' logits and samples, in a graph.
    SHARDED = 1  # Each rank samples from its own logits and the ranks compare their results, in a graph.
    HOST = 2  # Rank 0 gathers all the logits outside any graph, for penalties, masks or logprobs.


@dataclass(slots=True)
class _ForwardResult:
    """What a forward pass leaves on the device, besides its final hidden states."""

    # [rows] The pass's tokens, with the stand-ins filled in. Only an asynchronous device keeps them, to accept drafts.
    token_ids: Tensor | None
    # [rows, features] The auxiliary hidden states in bfloat16, if a draft head reads them.
    aux_hidden_states: Tensor | None


class ModelRunner:
    """Runs the target on one rank. It implements `Target`.

    Rank 0 decides what each pass runs, and tells the other ranks. Each other rank calls `follow` once for each step.
    """

    def __init__(
        self,
        model: PagedModel,
        sampler: Sampler,
        aux_hidden_states: Callable[[int], Tensor] | None = None,
        length_predictor: LengthPredictor | None = None,
    ) -> None:
        """If a draft head reads the target, `aux_hidden_states(n)` returns its input for a pass's first n rows."""
        kernels = model.kernels
        self.model = model
        self.sampler = sampler
        self.aux_hidden_states = aux_hidden_states
        self.max_logit_rows = _max_logit_rows(model)
        self._ranks = model.ranks
        self._stream = kernels.stream

        # On a GPU, each of these functions replays a graph.
        self._graph_samplers = {SamplingMode.GATHERED: kernels.replayed(self._sample_gathered)}
        if model.ranks.size > 1 and kernels.max_shard_top_k:
            self._graph_samplers[SamplingMode.SHARDED] = kernels.replayed(self._sample_sharded)
        self._accept_in_graph = kernels.replayed(self._accept)

        self._length_readout: LengthReadout | None = None
        if length_predictor is not None:
            self._length_readout = readout_for(length_predictor, kernels.stream)

        # The final hidden states [rows, hidden] and the inputs of the last pass.
        self.hidden = torch.empty(0)
        self._last_inputs: ForwardBatch | None = None

    def run(self, batch: PersistentBatch, work: TargetPass) -> Sampled:
        stream = self._stream

        query_rows = np.array([query.pass_row for query in work.queries], np.int64)
        rank_pass = RankPass(
            inputs=work.inputs,
            logit_rows=np.concatenate([work.sample_at, query_rows]),
            sampling_metadata=sampling_metadata_at(batch, work.rows.slots, work.rows.positions),
            sampling_mode=int(self._sampling_mode(batch, work)),
        )
        self._tell_other_ranks(rank_pass)

        # Queue the forward pass and the sampling.
        forward = self._forward(work.inputs, work.device_tokens)
        host_sampling = HostSampling(self.sampler, batch, work, forward.token_ids)
        tokens = self._sample(rank_pass, host_sampling)
        sampled = Sampled(stream.fetch(tokens), explain_missing_token=host_sampling.explain_missing_token)

        # Queue the acceptance, on a device that may be the only one to know the draft tokens.
        if forward.token_ids is not None and len(work.sample_at):
            sample_row_tokens = forward.token_ids[stream.upload(work.sample_at)]
            (reached,) = self._accept_in_graph(tokens, sample_row_tokens, stream.upload(work.parents))
            sampled.reached = stream.fetch(reached)
            if self._length_readout is not None:
                self._length_readout.prefetch(batch, work, self.hidden, reached)

        # Queue the copy of the hidden states, for a draft head in another worker.
        fetched_states = None
        if forward.aux_hidden_states is not None and not work.keep_states_on_device:
            fetched_states = stream.fetch(forward.aux_hidden_states.view(torch.uint8))

        # Wait, and read the results.
        stream.wait()
        host_sampling.read_logprobs(sampled)
        if fetched_states is not None:
            sampled.hidden_states = _hidden_states(work.inputs, fetched_states.tobytes())
        elif forward.aux_hidden_states is not None:
            sampled.hidden_states = _hidden_states(work.inputs, forward.aux_hidden_states)
        return sampled

    def move(self, sources: Array, destinations: Array) -> None:
        inputs = self._last_inputs
        assert inputs is not None

        rows = np.stack([sources, destinations])
        full_attention_slots = inputs.cache_slots()[rows]
        window_slots = inputs.cache_slots(tables=inputs.hybrid_tables)[rows]
        self._tell_other_ranks([full_attention_slots, window_slots])
        self.model.move_slots(full_attention_slots, window_slots)

    def skip(self) -> None:
        self._tell_other_ranks(None)

    def predict_lengths(self, batch: PersistentBatch, advance: Advance) -> Array | None:
        if self._length_readout is None:
            return None
        return self._length_readout.predict(batch, advance, self.hidden)

    def follow(self) -> None:
        """Take part in a step on a rank other than 0, while rank 0 calls `skip`, or `run` and perhaps `move`."""
        rank_pass: RankPass | None = self._hear_from_first_rank()
        if rank_pass is None:
            return

        self._forward(rank_pass.inputs, device_tokens=None)
        self._sample(rank_pass, host_sampling=None)
        if rank_pass.inputs.tree_masks is not None:
            full_attention_slots, window_slots = self._hear_from_first_rank()
            self.model.move_slots(full_attention_slots, window_slots)
        self._stream.wait()

    def _tell_other_ranks(self, message: RankPass | list[Array] | None) -> None:
        if self._ranks.size > 1:
            self._ranks.broadcast(encode(message))

    def _hear_from_first_rank(self) -> Any:
        return decode(self._ranks.broadcast(b""))

    def _sampling_mode(self, batch: PersistentBatch, work: TargetPass) -> SamplingMode:
        slots = work.rows.slots
        if work.queries or batch.needs_host[slots].any() or batch.wants_logprobs[slots].any():
            return SamplingMode.HOST
        if SamplingMode.SHARDED not in self._graph_samplers:
            return SamplingMode.GATHERED

        # The ranks exchange only their top k logits. So top-k must be small, and top-p works only within a top-k.
        temperature, top_k, top_p, _ = batch.sampling_params[slots].T
        can_truncate_shards = np.where(top_k > 0, top_k <= self.model.kernels.max_shard_top_k, top_p >= 1)
        is_greedy = temperature == 0
        if (is_greedy | can_truncate_shards).all():
            return SamplingMode.SHARDED
        return SamplingMode.GATHERED

    def _forward(self, inputs: ForwardBatch, device_tokens: Tensor | None) -> _ForwardResult:
        """Run the model's layers, and keep the final hidden states in `hidden`."""
        token_ids = None
        has_stand_ins = False
        if self.model.kernels.asynchronous:
            token_ids = self._stream.upload(inputs.token_ids.astype(np.int64))
            has_stand_ins = bool((inputs.token_ids < 0).any())
            if has_stand_ins:
                self._fill_stand_ins(token_ids, inputs, device_tokens)

        # A large batch is run in several parts, each of which fits a graph.
        def run_part(part: Pass, rows: slice) -> list[Tensor]:
            num_rows = rows.stop - rows.start
            if token_ids is not None and has_stand_ins:
                part.tokens[:num_rows] = token_ids[rows]

            outputs = [self.model.run(part)]
            if self.aux_hidden_states is not None:
                outputs.append(self.aux_hidden_states(num_rows).bfloat16())
            return outputs

        outputs = self.model.join(inputs, run_part)
        self.hidden = outputs[0]
        self._last_inputs = inputs
        if self.aux_hidden_states is None:
            return _ForwardResult(token_ids, aux_hidden_states=None)
        return _ForwardResult(token_ids, aux_hidden_states=outputs[1])

    def _fill_stand_ins(self, token_ids: Tensor, inputs: ForwardBatch, device_tokens: Tensor | None) -> None:
        """Write the draft tokens over their stand-ins. Only rank 0 has `device_tokens`, and it shares the result."""
        if device_tokens is not None:
            rows = (inputs.token_ids < 0).nonzero()[0]
            draft_indices = -1 - inputs.token_ids[rows]
            draft_tokens = device_tokens[self._stream.upload(draft_indices)]
            token_ids[self._stream.upload(rows)] = draft_tokens
        self._ranks.share(token_ids)

    def _sample(self, rank_pass: RankPass, host_sampling: HostSampling | None) -> Tensor:
        """Compute the logits of the last pass, a part at a time, and return the token of each sample row."""
        mode = SamplingMode(rank_pass.sampling_mode)
        metadata = self._stream.upload(rank_pass.sampling_metadata)

        token_parts: list[Tensor] = []
        for first in range(0, len(rank_pass.logit_rows), self.max_logit_rows):
            part = slice(first, first + self.max_logit_rows)
            hidden = self.hidden[self._stream.upload(rank_pass.logit_rows[part])]
            if mode != SamplingMode.HOST:
                token_parts += self._graph_samplers[mode](hidden, metadata[part])
                continue

            logits = self.model.logits(hidden)  # Every rank takes part, and only rank 0 gets the logits.
            if logits is not None and host_sampling is not None:
                token_parts.append(host_sampling.sample(logits, metadata[part], first))

        if not token_parts:
            return metadata.new_empty(0)
        if len(token_parts) == 1:
            return token_parts[0]
        return torch.cat(token_parts)

    def _sample_gathered(self, hidden: Tensor, metadata: Tensor) -> list[Tensor]:
        logits = self.model.logits(hidden)
        if logits is None:
            return []
        return [self.sampler.sample(logits, metadata)]

    def _sample_sharded(self, hidden: Tensor, metadata: Tensor) -> list[Tensor]:
        tokens = metadata.new_empty(len(metadata))
        self.model.sample_shards(hidden, metadata, tokens)
        return [tokens]

    def _accept(self, sampled: Tensor, tokens: Tensor, parents: Tensor) -> list[Tensor]:
        reached = torch.empty_like(tokens, dtype=torch.bool)
        self.model.kernels.accept_into(sampled, tokens, parents, reached)
        return [reached]


def _max_logit_rows(model: PagedModel) -> int:
    """Return the most rows whose logits are computed at one time. If there are graphs, it is the size of a graph."""
    max_logits = _MAX_LOGITS
    if model.kernels.asynchronous:
        max_logits *= 2

    max_rows = max(1, max_logits // model.spec.vocab_size)
    fitting_graph_sizes = [size for size in model.kernels.graph_rows if size <= max_rows]
    return max(fitting_graph_sizes, default=max_rows)


def _hidden_states(inputs: ForwardBatch, values: Tensor | bytes) -> HiddenStates:
    cache_slots = inputs.cache_slots()
    return HiddenStates(cache_slots, rows=np.arange(len(cache_slots)), values=values)
