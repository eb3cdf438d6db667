"""Samples a pass in which some request has penalties, masks or logprobs, which the sampling graphs cannot do."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rayspec.protocol import Array, PersistentBatch, RowError
from rayspec.sampling.logprobs import PendingLogprobs
from rayspec.sampling.masks import HostRow, explain_dead_end
from rayspec.sampling.sampler import Sampler
from rayspec.workers.target import Sampled, TargetPass

_NOT_FINITE = "The model's logits are not finite. Check the checkpoint, or try another target.dtype."


@dataclass(slots=True)
class _SampleLogprobs:
    """The logprobs of the tokens that were sampled at some sample rows."""

    sample_rows: Array
    logprobs: PendingLogprobs


class HostSampling:
    """Samples one pass's logits a part at a time, and computes the logprobs that the pass's requests ask for.

    The rows of logits are numbered through the pass's sample rows, and then on through the pass's logprob queries.
    """

    def __init__(self, sampler: Sampler, batch: PersistentBatch, work: TargetPass, token_ids: Tensor | None) -> None:
        """`token_ids` [rows of the pass] is on the device, and has the draft tokens in place of their stand-ins."""
        self._sampler = sampler
        self._batch = batch
        self._work = work
        self._token_ids = token_ids
        self._stream = sampler.kernels.stream

        self._vocab_size = 0
        self._host_rows: dict[int, HostRow] = {}  # The keys are sample rows.
        self._sample_logprobs: list[_SampleLogprobs] = []
        self._query_logprobs: list[PendingLogprobs] = []

    def sample(self, logits: Tensor, metadata: Tensor, first: int) -> Tensor:
        """Take the logits of the rows from `first` on, and return the tokens of the sample rows among them.

        The sample rows come first, and `metadata` has their sampling metadata.
        """
        num_samples = len(metadata)
        if num_samples < len(logits):
            first_query = first + num_samples - len(self._work.sample_at)
            self._start_queries(logits[num_samples:], first_query)
        if num_samples == 0:
            return metadata.new_empty(0)

        self._vocab_size = logits.shape[1]
        logits = logits[:num_samples]
        slots = self._work.rows.slots[first : first + num_samples]
        if self._batch.wants_logprobs[slots].any():
            return self._sample_with_logprobs(logits, metadata, first, slots)

        self._adjust(logits, first)
        return self._sampler.sample(logits, metadata)

    def read_logprobs(self, sampled: Sampled) -> None:
        """Put the logprobs in `sampled`. The device must have been waited for."""
        for part in self._sample_logprobs:
            sampled.logprobs.update(zip(part.sample_rows.tolist(), part.logprobs.read(), strict=True))
        for logprobs in self._query_logprobs:
            sampled.query_logprobs += logprobs.read()

    def explain_missing_token(self, sample_row: int) -> RowError | None:
        """Say why a sample row has no token. Returns None if the row was deferred, so that a later step samples it."""
        host_row = self._host_rows.get(sample_row)
        if host_row is not None:
            if host_row.is_deferred:
                return None
            dead_end = explain_dead_end(host_row, self._vocab_size)
            if dead_end:
                return RowError(dead_end, bad_request=True)
        return RowError(_NOT_FINITE, bad_request=False)

    def _sample_with_logprobs(self, logits: Tensor, metadata: Tensor, first: int, slots: Array) -> Tensor:
        """Sample, and start on the logprobs of the rows that want them.

        Adjusting and sampling both overwrite the logits. So raw logprobs need a copy from before the adjusting, and
        processed logprobs need a copy from between the adjusting and the sampling.
        """
        batch = self._batch
        upload = self._stream.upload
        rows = batch.wants_logprobs[slots].nonzero()[0]
        row_indices = upload(rows)
        reported_logits = logits[row_indices]

        self._adjust(logits, first)

        processed = batch.wants_processed_logprobs[slots[rows]].nonzero()[0]  # These are indices in `rows`.
        if len(processed):
            processed_indices = upload(rows[processed])
            processed_logits = logits[processed_indices] / self._temperatures(slots[rows[processed]])
            tokens = self._sampler.sample(logits, metadata)
            was_truncated = logits[processed_indices].isneginf()
            reported_logits[upload(processed)] = processed_logits.masked_fill_(was_truncated, -math.inf)
        else:
            tokens = self._sampler.sample(logits, metadata)

        num_top = np.array([batch.rows[slot].sampling.logprobs for slot in slots[rows].tolist()])
        logprobs = PendingLogprobs(self._sampler.kernels, reported_logits, tokens[row_indices], num_top)
        self._sample_logprobs.append(_SampleLogprobs(first + rows, logprobs))
        return tokens

    def _temperatures(self, slots: Array) -> Tensor:
        """Return what these requests' logits are divided by: [len(slots), 1]. A greedy request's divisor is 1."""
        temperatures = self._batch.sampling_params[slots, :1].astype(np.float32)
        return self._stream.upload(np.where(temperatures > 0, temperatures, 1))

    def _adjust(self, logits: Tensor, first: int) -> None:
        """Apply the bias, the penalties and the masks to the logits of the sample rows from `first` on."""
        device_tokens = self._device_draft_tokens(slice(first, first + len(logits)))
        self._host_rows |= self._sampler.adjust(logits, self._batch, self._work.rows, first, device_tokens)

    def _device_draft_tokens(self, sample_rows: slice) -> Tensor | None:
        """Return the draft tokens before each of these rows that the host has not seen: [rows, depth], padded with -1.

        Such drafts are always chains, so a row's ancestors are the rows just before it in the pass.
        """
        work = self._work
        if work.device_tokens is None or self._token_ids is None:
            return None

        slots = work.rows.slots[sample_rows]
        depths = work.rows.positions[sample_rows] - self._batch.num_tokens[slots]
        distances = np.arange(depths.max())
        pass_rows = np.maximum(work.sample_at[sample_rows, None] - distances, 0)

        is_draft_token = distances < depths[:, None]
        is_stand_in = is_draft_token & (work.inputs.token_ids[pass_rows] < 0)
        tokens = self._token_ids[self._stream.upload(pass_rows)]
        return torch.where(self._stream.upload(is_stand_in), tokens, -1)

    def _start_queries(self, logits: Tensor, first_query: int) -> None:
        """Start on the logprobs of the queries from `first_query` on, which have a row of `logits` each."""
        queries = self._work.queries[first_query : first_query + len(logits)]
        tokens = self._stream.upload(np.array([query.token for query in queries]))
        num_top = np.array([query.num_top for query in queries])
        self._query_logprobs.append(PendingLogprobs(self._sampler.kernels, logits, tokens, num_top))
