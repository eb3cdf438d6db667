"""Samples tokens from logits. The drafter and the target sample in the same way, with the same noise."""

import math
import time

import numpy as np
import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels
from rayspec.kernels.noise import noise_key
from rayspec.protocol import Array, PersistentBatch, SampleRows, Vocabulary
from rayspec.sampling.logits_processors import LogitsProcessorCache
from rayspec.sampling.masks import HostRow, add_logit_bias, apply_masks
from rayspec.sampling.penalties import apply_penalties

# The CPU time that all the grammars' masks of one step may take. A usual mask takes under a millisecond.
_MASK_SECONDS = 0.25

_NO_HISTORY: Array = np.zeros(0, np.int32)


class Sampler:
    """Applies each request's sampling settings to its logits, and samples."""

    def __init__(self, kernels: Kernels, vocabulary: Vocabulary) -> None:
        self.kernels = kernels
        self.logits_processors = LogitsProcessorCache(vocabulary)

    def sample(self, logits: Tensor, sampling_metadata: Tensor) -> Tensor:
        """Sample a token for each row of `logits` [rows, vocabulary]. A row that allows no token gets -1.

        `sampling_metadata` comes from `sampling_metadata_at`. The logits are overwritten with the noisy scores.
        """
        tokens = sampling_metadata.new_empty(len(logits))
        self.kernels.sample_into(logits, sampling_metadata, tokens)
        return tokens

    def adjust(
        self,
        logits: Tensor,
        batch: PersistentBatch,
        rows: SampleRows,
        first: int = 0,
        device_tokens: Tensor | None = None,
    ) -> dict[int, HostRow]:
        """Apply the logit bias, the penalties and the masks to `logits`, in place and in that order.

        `logits[0]` belongs to the sample row `first`. `device_tokens` [len(logits), any] has the draft tokens before
        each row that only the device knows, padded with -1. Returns the rows that have such settings, by sample row.
        """
        slots = rows.slots[first : first + len(logits)]
        host_rows = {}
        for logits_row in batch.needs_host[slots].nonzero()[0].tolist():
            sample_row = first + logits_row
            host_rows[sample_row] = self._host_row(batch, rows, sample_row)
        if not host_rows:
            return host_rows

        for sample_row, host_row in host_rows.items():
            processors = host_row.processors
            if processors is not None and len(processors.biased_tokens):
                add_logit_bias(logits[sample_row - first], processors)

        penalised = [sample_row for sample_row, host_row in host_rows.items() if host_row.sampling.penalised]
        if penalised:
            stream = self.kernels.stream
            sample_rows = np.array(penalised)
            logits_rows = sample_rows - first
            draft_tokens = stream.upload(_pad_to_matrix([rows.drafted(sample_row) for sample_row in penalised]))
            if device_tokens is not None:
                draft_tokens = torch.cat([draft_tokens, device_tokens[stream.upload(logits_rows)]], dim=1)
            apply_penalties(stream, logits, logits_rows, batch, rows.slots[sample_rows], draft_tokens)

        _mask_rows(logits, host_rows, first, may_defer=rows.may_defer)
        return host_rows

    def _host_row(self, batch: PersistentBatch, rows: SampleRows, sample_row: int) -> HostRow:
        slot = rows.slots[sample_row]
        sampling = batch.rows[slot].sampling

        history = _NO_HISTORY
        if sampling.needs_history:
            draft_tokens = np.array(rows.drafted(sample_row), np.int32)
            history = np.concatenate([batch.history(slot), draft_tokens])

        processors = None
        if sampling.logits_processors is not None:
            processors = self.logits_processors.get(sampling.logits_processors)

        return HostRow(sampling, int(rows.positions[sample_row]), history, processors)


def sampling_metadata_at(batch: PersistentBatch, slots: Array, positions: Array) -> Array:
    """Pack the `SamplingMetadata` of these requests at these positions, as `Kernels.sample_into` takes it.

    The result is int64 [rows, 5]. Four columns hold the bits of float64 values: the temperature, top-k, top-p and the
    logarithm of min-p. The last column is the key of the noise, which is not computed if every row is greedy.
    """
    metadata = np.zeros((len(slots), 5))
    metadata[:, :4] = batch.sampling_params[slots]

    temperatures = metadata[:, 0]
    if temperatures.any():
        metadata.view(np.uint64)[:, 4] = noise_key(batch.seeds[slots], positions.astype(np.uint64))
    return metadata.view(np.int64)


def _mask_rows(logits: Tensor, host_rows: dict[int, HostRow], first: int, may_defer: bool) -> None:
    """Apply each row's masks, with the quickest grammars first.

    With `may_defer`, the grammars have a time budget. A row whose turn comes too late allows no token, and is sampled
    in a later step. So a slow grammar slows only its own requests, and changes no answer.
    """
    grammar_seconds = 0.0
    for sample_row in sorted(host_rows, key=lambda sample_row: host_rows[sample_row].expected_mask_seconds):
        host_row = host_rows[sample_row]
        if host_row.processors is None:
            continue

        row_logits = logits[sample_row - first]
        grammar = host_row.processors.grammar
        if grammar is None:
            apply_masks(row_logits, host_row)
        elif may_defer and grammar_seconds > _MASK_SECONDS:
            host_row.is_deferred = True
            row_logits.fill_(-math.inf)
        else:
            start_time = time.thread_time()
            apply_masks(row_logits, host_row)
            seconds = time.thread_time() - start_time
            grammar.record_mask_time(seconds)
            grammar_seconds += seconds


def _pad_to_matrix(token_lists: list[list[int]]) -> Array:
    """Stack lists of tokens as the rows of a matrix, padded with -1."""
    width = max(len(tokens) for tokens in token_lists)
    padded = [tokens + [-1] * (width - len(tokens)) for tokens in token_lists]
    return np.array(padded, np.int64)
