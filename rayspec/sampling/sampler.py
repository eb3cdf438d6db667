"""Turns logits into tokens, in the same way for the drafter and the target."""

import math
import time

import numpy as np
import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels
from rayspec.kernels.noise import noise_key
from rayspec.protocol import Array, PersistentBatch, SampleRows, Vocabulary
from rayspec.sampling.logits_processors import RuleCache
from rayspec.sampling.masks import HostRow, add_bias, masks_at
from rayspec.sampling.penalties import penalise

_MASK_SECONDS = 0.25  # of CPU time, for all the grammars' masks of one step; a usual mask takes under a millisecond


class Sampler:
    def __init__(self, kernels: Kernels, vocabulary: Vocabulary) -> None:
        self.kernels = kernels
        self.logits_processors = RuleCache(vocabulary)

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        """Sample each row's token, or -1 where none is allowed. The logits are overwritten with the noisy scores."""
        self.kernels.sample_into(logits, draws, tokens := draws.new_empty(len(logits)))
        return tokens

    def adjust(
        self,
        logits: Tensor,
        batch: PersistentBatch,
        rows: SampleRows,
        first: int = 0,
        device_tokens: Tensor | None = None,
    ) -> dict[int, HostRow]:
        """Apply bias, penalties and masks to the logits of `rows` from `first` on, and return the rows that have any.

        `device_tokens` [len(logits), any] has further draft tokens before each row, or -1, that only the device knows.

        With `rows.may_defer`, the masks have a time budget, and the quickest grammars go first. Rows that are left over
        allow no token. So a slow grammar slows its own requests, and changes no answer.
        """
        on_host = {}
        for index in (batch.needs_host[rows.slots[first : first + len(logits)]].nonzero()[0] + first).tolist():
            sampling = batch.rows[slot := rows.slots[index]].sampling
            history = np.zeros(0, np.int32)
            if sampling.needs_history:
                history = np.concatenate([batch.history(slot), np.array(rows.drafted(index), np.int32)])
            logits_processors = (
                self.logits_processors.get(sampling.logits_processors) if sampling.logits_processors else None
            )
            on_host[index] = HostRow(sampling, int(rows.positions[index]), history, logits_processors)
            if logits_processors and len(logits_processors.biased):
                add_bias(logits[index - first], logits_processors)
        if penalised := [index for index, row in on_host.items() if row.sampling.penalised]:
            stream, indices = self.kernels.stream, np.array(penalised)
            drafted = stream.upload(_padded([rows.drafted(index) for index in penalised]))
            if device_tokens is not None:
                drafted = torch.cat([drafted, device_tokens[stream.upload(indices - first)]], 1)
            penalise(stream, logits, indices - first, batch, rows.slots[indices], drafted)
        spent = 0.0
        for index, row in sorted(on_host.items(), key=lambda each: _mask_seconds(each[1])):
            values, logits_processors = logits[index - first], row.logits_processors
            if rows.may_defer and logits_processors and logits_processors.grammar and spent > _MASK_SECONDS:
                row.deferred = True
                values.fill_(-math.inf)
                continue
            began = time.thread_time()
            for _, forbid in masks_at(logits_processors, row) if logits_processors else ():
                forbid(values)
            if logits_processors and logits_processors.grammar:
                logits_processors.grammar.note_seconds(seconds := time.thread_time() - began)
                spent += seconds
        return on_host

    def dead_end(self, place: HostRow, width: int) -> str | None:
        """Why the request's settings allow no token at this position. None if they allow one."""
        if place.problem or not place.logits_processors:
            return place.problem
        row, applied = torch.zeros(width), []
        for name, forbid in masks_at(place.logits_processors, place):
            before = int(row.isfinite().sum())
            forbid(row)
            applied += [name] * (int(row.isfinite().sum()) < before)
            if not row.isfinite().any():
                generated = place.position - place.sampling.prompt_length
                left = f" that is left by {' and '.join(applied[:-1])}" if applied[:-1] else ""
                return f"{name}: after {generated} tokens of the answer, it forbids every token{left}. Loosen it."
        return None


def draws_at(batch: PersistentBatch, slots: Array, positions: Array) -> Array:
    """Pack the `SamplingMetadata` of each of these requests' positions, as `Kernels.sample_into` takes them."""
    draws = np.zeros((len(slots), 5))
    draws[:, :4] = batch.truncation[slots]
    if draws[:, 0].any():
        draws.view(np.uint64)[:, 4] = noise_key(batch.seeds[slots], positions.astype(np.uint64))
    return draws.view(np.int64)


def _padded(runs: list[list[int]]) -> Array:
    longest = max(map(len, runs))
    return np.array([run + [-1] * (longest - len(run)) for run in runs], np.int64)


def _mask_seconds(row: HostRow) -> float:
    return (
        row.logits_processors.grammar.mean_seconds if row.logits_processors and row.logits_processors.grammar else 0.0
    )
