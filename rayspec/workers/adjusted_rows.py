"""Samples the rows of a pass in which some request has penalties, masks or logprobs."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rayspec.protocol import Array, Logprob, PersistentBatch, RowError
from rayspec.sampling.logprobs import start_logprobs
from rayspec.sampling.masks import HostRow
from rayspec.sampling.sampler import Sampler
from rayspec.workers.target import Sampled, TargetPass

_NOT_FINITE = "The model's logits are not finite. Check the checkpoint, or try another target.dtype."


class AdjustedRows:
    """Samples one pass's logits a part at a time, and computes the logprobs that its requests ask for.

    Rows are numbered through the pass's sample rows, and then through the rows of its `targets`.
    """

    def __init__(self, sampler: Sampler, batch: PersistentBatch, work: TargetPass, token_ids: Tensor | None) -> None:
        """`token_ids` are the pass's, with the unread ones filled in."""
        self._sampler, self._batch, self._work, self._token_ids = sampler, batch, work, token_ids
        self._upload = sampler.kernels.stream.upload
        self._on_host: dict[int, HostRow] = {}
        self._width = 0
        self._logprobs: list[tuple[Array, Callable[[], list[Logprob]]]] = []

    def sample(self, logits: Tensor, draws: Tensor, first: int) -> Tensor:
        """Take the logits of the rows from `first` on. The leading ones have `draws`, and get tokens."""
        batch, work, kernels, count = self._batch, self._work, self._sampler.kernels, len(draws)
        self._score_targets(logits[count:], first + count)
        if not count:
            return draws.new_empty(0)
        slots, self._width = work.rows.slots[first : first + count], logits.shape[1]
        scored = batch.wants_logprobs[slots].nonzero()[0]
        scores = logits[indices := self._upload(scored)]  # a copy, since adjusting and sampling overwrite the logits
        self._on_host |= self._sampler.adjust(logits[:count], batch, work.rows, first, self._unread(first, count))
        if len(processed := batch.wants_processed[slots[scored]].nonzero()[0]):
            temperatures = batch.truncation[slots[scored[processed]], :1].astype(np.float32)
            places, rows = self._upload(processed), self._upload(scored[processed])
            tempered = logits[rows] / self._upload(np.where(temperatures > 0, temperatures, 1))
        tokens = self._sampler.sample(logits[:count], draws)
        if len(processed):  # the tokens that were truncated are those that sampling has set to -inf
            scores[places] = tempered.masked_fill_(logits[rows].isneginf(), -math.inf)
        if len(scored):
            tops = np.array([batch.rows[slot].sampling.logprobs for slot in slots[scored].tolist()])
            self._logprobs.append((first + scored, start_logprobs(kernels, scores, tokens[indices], tops)))
        return tokens

    def read_logprobs(self, sampled: Sampled) -> None:
        """Put the logprobs in `sampled`. The device must have been waited for."""
        for rows, read in self._logprobs:
            if rows[0] < len(self._work.sample_at):
                sampled.logprobs.update(zip(rows.tolist(), read(), strict=True))
            else:
                sampled.target_logprobs += read()

    def explain(self, index: int) -> RowError | None:
        """Say why a sample row has no token. None if it was only deferred, and will be sampled in a later step."""
        row = self._on_host.get(index)
        if row and row.deferred:
            return None
        cause = row and self._sampler.dead_end(row, self._width)
        return RowError(cause or _NOT_FINITE, bad_request=bool(cause))

    def _score_targets(self, logits: Tensor, first: int) -> None:
        """Start on the logprobs of given tokens, for the rows from `first` on. These all follow the sample rows."""
        if len(logits):
            targets = self._work.targets[first - len(self._work.sample_at) :][: len(logits)]
            given, tops = np.array([(each.token, each.top) for each in targets]).T
            read = start_logprobs(self._sampler.kernels, logits, self._upload(given), tops)
            self._logprobs.append((np.arange(first, first + len(logits)), read))

    def _unread(self, first: int, count: int) -> Tensor | None:
        """The draft tokens before each of these rows that the host has not seen, or -1. They are chains."""
        work, part = self._work, slice(first, first + count)
        if work.device_tokens is None or self._token_ids is None:
            return None
        depths = work.rows.positions[part] - self._batch.num_tokens[work.rows.slots[part]]
        back = np.arange(depths.max())
        places = np.maximum(work.sample_at[part, None] - back, 0)
        is_unread = (back < depths[:, None]) & (work.inputs.token_ids[places] < 0)
        return torch.where(self._upload(is_unread), self._token_ids[self._upload(places)], -1)
