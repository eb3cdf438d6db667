"""Applies the repetition, presence and frequency penalties to many rows at once, on their device."""

import numpy as np
import torch
from torch import Tensor

from rayspec.kernels.stream import Stream
from rayspec.protocol import Array, PersistentBatch

# What one occurrence adds to a token's total. Repetition counts the prompt too, and the others only the output.
_IN_PROMPT, _IN_OUTPUT = 1, 2


def penalise(
    stream: Stream, logits: Tensor, rows: Array, batch: PersistentBatch, slots: Array, drafted: Tensor
) -> None:
    """Penalise these rows, which follow the tokens of `slots` and then `drafted` [rows, any], where -1 is no token."""
    requests, owners = np.unique(slots, return_inverse=True)
    owners_on_device = stream.upload(owners)
    tokens, weights = (stream.upload(each)[owners_on_device] for each in _occurrences(batch, requests))
    tokens = torch.cat([tokens, drafted], 1)
    weights = torch.nn.functional.pad(weights, (0, drafted.shape[1]), value=_IN_OUTPUT)
    known = (tokens >= 0) & (tokens < logits.shape[1])  # a draft model's vocabulary can be the smaller one
    tokens = tokens * known
    totals = weights.new_zeros(len(rows), logits.shape[1]).scatter_add_(1, tokens, weights * known).gather(1, tokens)

    settings = (batch.rows[slot].sampling for slot in slots.tolist())
    factors = np.array([(e.repetition_penalty, e.frequency_penalty, e.presence_penalty) for e in settings], np.float32)
    repetition, frequency, presence = stream.upload(factors).T[..., None]
    places, counts = (stream.upload(rows)[:, None], tokens), totals // _IN_OUTPUT
    values = logits[places]
    values = torch.where(totals > 0, torch.where(values > 0, values / repetition, values * repetition), values)
    # A token that is listed twice gets the same value twice.
    logits[places] = torch.where(counts > 0, values - (counts * frequency + presence), values)


def _occurrences(batch: PersistentBatch, slots: Array) -> tuple[Array, Array]:
    """List each request's tokens that count, and their weights: two matrices. Padding is token -1."""
    parts = []
    for slot in slots.tolist():
        prompt, output = np.split(batch.tokens.data[slot, : batch.num_tokens[slot]], [batch.prompt_length[slot]])
        parts.append((np.unique(prompt) if batch.rows[slot].sampling.repetition_penalty != 1 else prompt[:0], output))
    shape = len(slots), max(len(prompt) + len(output) for prompt, output in parts)
    tokens, weights = np.full(shape, -1), np.full(shape, _IN_OUTPUT, np.int32)
    for row, (prompt, output) in enumerate(parts):
        tokens[row, : len(prompt) + len(output)], weights[row, : len(prompt)] = np.append(prompt, output), _IN_PROMPT
    return tokens, weights
