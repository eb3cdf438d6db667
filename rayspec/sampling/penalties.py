"""Applies the repetition, presence and frequency penalties to many rows at once, on the rows' device."""

import numpy as np
import torch
from torch import Tensor

from rayspec.kernels.stream import Stream
from rayspec.protocol import Array, PersistentBatch

# The repetition penalty counts the prompt and the output, and the other two penalties count only the output. One sum
# of weights for each token serves all three. A token of the prompt adds 1, once, and each occurrence in the output adds
# 2. So the token has been seen if the sum is positive, and half the sum, rounded down, is its count in the output.
_PROMPT_WEIGHT = 1
_OUTPUT_WEIGHT = 2


def apply_penalties(
    stream: Stream, logits: Tensor, rows: Array, batch: PersistentBatch, slots: Array, draft_tokens: Tensor
) -> None:
    """Penalise some rows of `logits` in place.

    `slots` [rows] has each row's request. A row comes after its request's tokens and then after its `draft_tokens`
    [rows, any], which are padded with -1. Only the logits of those tokens are read and written.
    """
    tokens, weights = _earlier_tokens(stream, batch, slots, draft_tokens)  # Both are [rows, length].

    # The padding stands in as token 0, with no weight. So do the tokens beyond a draft model's smaller vocabulary.
    vocab_size = logits.shape[1]
    is_ignored = (tokens < 0) | (tokens >= vocab_size)
    tokens = tokens.masked_fill(is_ignored, 0)
    weights = weights.masked_fill(is_ignored, 0)

    sums_by_token = weights.new_zeros(len(rows), vocab_size).scatter_add_(1, tokens, weights)
    weight_sums = sums_by_token.gather(1, tokens)  # [rows, length]
    was_seen = weight_sums > 0
    output_counts = weight_sums // _OUTPUT_WEIGHT

    repetition, frequency, presence = stream.upload(_penalties_of(batch, slots)).T[..., None]  # Each is [rows, 1].
    indices = (stream.upload(rows)[:, None], tokens)
    values = logits[indices]

    repeated_values = torch.where(values > 0, values / repetition, values * repetition)
    values = torch.where(was_seen, repeated_values, values)
    values = torch.where(output_counts > 0, values - (output_counts * frequency + presence), values)

    # A token that is listed twice in a row is written twice, with the same value.
    logits[indices] = values


def _penalties_of(batch: PersistentBatch, slots: Array) -> Array:
    """Return the repetition, frequency and presence penalty of each of these requests: [len(slots), 3]."""
    penalties = []
    for slot in slots.tolist():
        sampling = batch.rows[slot].sampling
        penalties.append((sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty))
    return np.array(penalties, np.float32)


def _earlier_tokens(
    stream: Stream, batch: PersistentBatch, slots: Array, draft_tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the tokens before each row, padded with -1, and their weights. A request's tokens are uploaded once."""
    unique_slots, request_of_row = np.unique(slots, return_inverse=True)
    request_tokens, request_weights = _request_tokens(batch, unique_slots)

    request_indices = stream.upload(request_of_row)
    tokens = stream.upload(request_tokens)[request_indices]
    weights = stream.upload(request_weights)[request_indices]

    tokens = torch.cat([tokens, draft_tokens], dim=1)
    weights = torch.nn.functional.pad(weights, (0, draft_tokens.shape[1]), value=_OUTPUT_WEIGHT)
    return tokens, weights


def _request_tokens(batch: PersistentBatch, slots: Array) -> tuple[Array, Array]:
    """Return the tokens that count for each request, padded with -1, and their weights. Both are [requests, length]."""
    prompts = []
    outputs = []
    for slot in slots.tolist():
        history = batch.history(slot)
        prompt_length = batch.prompt_length[slot]
        if batch.rows[slot].sampling.repetition_penalty == 1:
            prompts.append(history[:0])
        else:
            prompts.append(np.unique(history[:prompt_length]))
        outputs.append(history[prompt_length:])

    length = max(len(prompt) + len(output) for prompt, output in zip(prompts, outputs, strict=True))
    tokens = np.full((len(slots), length), -1)
    weights = np.full((len(slots), length), _OUTPUT_WEIGHT, np.int32)
    for index, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
        output_start = len(prompt)
        tokens[index, :output_start] = prompt
        tokens[index, output_start : output_start + len(output)] = output
        weights[index, :output_start] = _PROMPT_WEIGHT
    return tokens, weights
