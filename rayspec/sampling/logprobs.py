"""Computes the logprobs of many rows at once, on their device."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels
from rayspec.protocol import Array, Logprob


def start_logprobs(kernels: Kernels, logits: Tensor, tokens: Tensor, tops: Array) -> Callable[[], list[Logprob]]:
    """Start to compute each token's logprob and rank, and its row's `tops` likeliest tokens of those that are possible.

    The result gives them after the stream's next `wait`. As in vLLM, a token among the likeliest has its place there
    as its rank. Any other token's rank is the number of tokens that are at least as likely.
    """
    stream = kernels.stream
    summaries_on_device = logits.new_empty(len(logits), 3)
    kernels.summarise_into(logits, summaries_on_device)
    token_logits = logits.gather(1, tokens.clamp_min(0)[:, None])
    summaries = stream.fetch(summaries_on_device)
    ids = stream.fetch(tokens)
    own = stream.fetch(token_logits)
    ranks = stream.fetch((logits >= token_logits).sum(dim=1, dtype=torch.int32))
    likeliest = []
    for top in np.unique(tops[tops > 0]).tolist():  # apart, so that no row's ties fall by what its neighbours ask for
        rows = (tops == top).nonzero()[0]
        best = (logits if len(rows) == len(logits) else logits[stream.upload(rows)]).topk(min(top, logits.shape[1]))
        likeliest.append((rows, stream.fetch(best.indices), stream.fetch(best.values)))

    def read() -> list[Logprob]:
        def normalised(values: Array, rows: Array | slice) -> list[list[float]]:
            return (values.astype(float) - summaries[rows, :1] - summaries[rows, 1:2]).tolist()

        results = [
            Logprob(token, value, {}, rank)
            for token, (value,), rank in zip(ids.tolist(), normalised(own, slice(None)), ranks.tolist(), strict=True)
        ]
        for rows, indices, values in likeliest:
            for row, some, logprobs in zip(rows.tolist(), indices.tolist(), normalised(values, rows), strict=True):
                result = results[row]
                result.top.update(each for each in zip(some, logprobs, strict=True) if each[1] != -math.inf)
                if result.token_id in result.top:
                    result.rank = some.index(result.token_id) + 1
        return results

    return read
